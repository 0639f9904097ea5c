"""Choose the ridge of each wide category by its marginal likelihood, with no matrix over the levels.

Under the loss's quadratic model, that likelihood peaks where each term's ridge·‖levels‖² equals the noise times its
degrees of freedom (Schall 1991). Those are traces of the inverse Hessian, and one solve for a vector of signs gives
them all more closely than the rows settle the ridges (Hutchinson 1989). The descent, that solve and the ridges advance
in turns, each from where it was.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyak.objective.evidence import LevelEvidence
from polyak.objective.penalty import Shrinkage
from polyak.objective.problem import Problem
from polyak.solvers.descent import Descent
from polyak.solvers.marginal import WIDEST_PRIOR, has_log_scale
from polyak.solvers.monitor import Monitor
from polyak.solvers.response import respond, settle
from polyak.solvers.shrunk.curvature import ShrunkModel

_Dispersion = Callable[[Problem, np.ndarray], float]  # at a theta, allowing only for the unpenalised parameters

_MOST_TURNS = 40
_FIRST_REACH, _REACH = 5.0, 2.5  # how far a ridge's logarithm may move in the first turn, and in a later one
_MOVES = np.linspace(-1, 1, 201)  # the shares of that reach that are tried
_SETTLED, _TRIFLING = 0.06, 0.02  # a move in that logarithm, or a gain in log likelihood, that needs no further turn
# The shares of the least degrees of freedom that the descent's next step, and that of the signs' solve, may still gain.
_FIT_ERROR, _TRACE_ERROR = 1e-3, 1e-3
_AMPLE_SLACK = 0.1  # the ridges' share of two terms' curvature, from which those errors need no tightening
_LOOSER = 30  # how many times that will do while the ridges are still far off
_NOTHING = 1e-3  # degrees of freedom, under which a term may as well be absent
_WEAKEST = 1e-9  # the least ridge beside a level's curvature, and the least noise beside the first, for an exact fit
_SIGNS_VALUES, _MOST_PROBES = 100_000, 8  # small problems can afford several vectors of signs
# One vector misses a trace by about a degree of freedom, so a term of fewer levels needs more of them, up to so many.
_ENOUGH_LEVELS, _MOST_FOR_FEW = 50, 64


def choose_ridges(
    problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: _Dispersion, observations: float
) -> tuple[Problem, np.ndarray]:
    """Return the problem with its ridges chosen, and a point near its optimum.

    `observations` are those that estimate the dispersion, or infinity if the model itself gives it.
    """
    turns = _Turns(problem, monitor, start, dispersion, observations)
    if np.isnan(problem.penalty.shrunk[0].df):
        turns.first()
    for _ in range(_MOST_TURNS):
        if turns.next() < _SETTLED:
            break
    return turns.descent.problem, turns.descent.point.theta


class _Probe:
    """A sign for each level, and the optimum's response to it."""

    def __init__(self, problem: Problem, orders: list[np.ndarray], rng: np.random.Generator) -> None:
        """`orders` rank each term's levels by what their rows hold, so that their names make no difference."""
        self.signs, self.coupled = np.zeros((2, *problem.free.shape))
        for term, order in zip(problem.penalty.shrunk, orders, strict=True):
            self.signs[:, term.parameters][:, order] = rng.choice([-1.0, 1.0], (problem.outputs, len(order)))
        self.signs -= self.signs.mean(axis=0) * (problem.outputs > 1)  # a change common to all classes has no effect

    def traces(self, descent: Descent, model: ShrunkModel, alone: np.ndarray, error: float) -> np.ndarray:
        """Estimate each term's degrees of freedom, and the information on its ridge, its own and shared with others.

        `alone` has those that each would have by itself. The signs are scaled so that a faint term is not drowned.
        """
        assert model.moments is not None and model.metric is not None
        penalty, force = descent.problem.penalty, np.zeros(self.signs.shape)
        spans = [term.parameters for term in penalty.shrunk]
        scales = np.sqrt(penalty.ridges * [self.signs[:, span].size for span in spans] / alone)
        for span, scale in zip(spans, scales, strict=True):
            force[:, span] = scale * self.signs[:, span]
        curvatures = model.moments[:, 1].mean(axis=0)
        inverse = np.divide(1, curvatures + penalty.l2, out=np.zeros(force.shape), where=force != 0)
        tolerance, direct = error * float(np.vdot(force * inverse, force * inverse * curvatures)), force * inverse
        answer, residual = respond(
            descent.problem, descent.point, model.metric, force, direct + self.coupled, tolerance
        )
        self.coupled = answer - direct
        answer = answer + residual * inverse  # a faint term's trace is a small difference, which this makes exact
        found = []
        for span, factor in zip(spans, penalty.ridges / scales, strict=True):
            fitted = self.signs[:, span] - factor * answer[:, span]
            found.append((np.vdot(self.signs[:, span], fitted), np.vdot(fitted, fitted) / 2))
        return np.array(found).T


class _Turns:
    def __init__(
        self, problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: _Dispersion, observations: float
    ) -> None:
        self.model, self.dispersion, self.observations = ShrunkModel(problem), dispersion, observations
        self.descent = Descent(self.model, monitor.aside(0.0), start)
        next(self.descent.iterates())
        self.spans = [term.parameters for term in problem.penalty.shrunk]
        # Rounding leaves the order of levels that are alike to chance, and not to the order of the rows.
        keys = np.abs(self.descent.point.gradient).sum(axis=0).astype(np.float32)
        orders, rng = [keys[span].argsort(kind="stable") for span in self.spans], np.random.default_rng(problem.seed)
        count = np.clip(_SIGNS_VALUES // problem.design.stored, 1, _MOST_PROBES)
        for_few = min((_ENOUGH_LEVELS // min(map(len, orders))) ** 2, _MOST_FOR_FEW)
        count = max(count, for_few // problem.outputs)  # each class has signs of its own
        self.probes = [_Probe(problem, orders, rng) for _ in range(count)]
        self.reaches, self.moves = np.full(len(self.spans), _FIRST_REACH), np.zeros(len(self.spans))
        self.noise = self._measured_noise() or 1.0
        self.least_noise, self.looseness = _WEAKEST * self.noise, float(_LOOSER)

    def first(self) -> None:
        """Take each term as if it stood alone, which needs no pass."""
        point, alone = self.descent.point, self._alone()
        diagonal = self._curvatures + self.descent.problem.penalty.l2
        levels = point.theta - np.divide(point.gradient, diagonal, out=np.zeros(diagonal.shape), where=diagonal > 0)
        self._rescore(levels, alone, np.zeros(len(alone)))
        self.reaches[:], self.moves[:] = _REACH, 0

    def next(self) -> float:
        """Descend, estimate the traces and move the ridges. Return the largest move that was worth making."""
        alone, is_far = self._alone(), self.looseness > 1
        enough = self.looseness * (_FIT_ERROR * alone.min() + _TRIFLING / 4) * self.noise
        self.model.stale |= is_far and not self.descent.problem.loss.quadratic
        settle(self.descent, enough * self._seen_share(alone))
        alone, error = self._alone(), self.looseness * _TRACE_ERROR
        df, information = np.mean([probe.traces(self.descent, self.model, alone, error) for probe in self.probes], 0)
        self.noise = max(self._measured_noise(), self.least_noise)
        moved = self._rescore(self.descent.point.theta, np.clip(df, _NOTHING * alone, alone), information)
        self.looseness = max(1.0, _LOOSER * min(moved, 1) ** 2)
        return max(moved, _SETTLED * is_far * (error > 4 * _TRACE_ERROR))

    @property
    def _curvatures(self) -> np.ndarray:
        assert self.model.moments is not None
        return self.model.moments[:, 1]

    def _alone(self) -> np.ndarray:
        pairs = zip(
            (self._curvatures[:, span] for span in self.spans), self.descent.problem.penalty.ridges, strict=True
        )
        return np.array([max(np.sum(own / (own + ridge)), 1e-300) for own, ridge in pairs])

    def _seen_share(self, alone: np.ndarray) -> float:
        """How much of its gap the descent can see. Between nested terms, only their ridges curve the objective."""
        slacks = np.sort(1 - alone / [max(np.count_nonzero(self._curvatures[:, span]), 1) for span in self.spans])
        return float(np.clip(slacks[:2].sum() / _AMPLE_SLACK, 1e-3, 1)) ** 2 if len(slacks) > 1 else 1.0

    def _measured_noise(self) -> float:
        """The priors' share of the objective stands in for the degrees of freedom that they leave, as in REML."""
        problem, theta = self.descent.problem, self.descent.point.theta
        return self.dispersion(problem, theta) / problem.design.weight + (
            2 * problem.penalty.value(theta) / self.observations
        )

    def _rescore(self, theta: np.ndarray, df: np.ndarray, information: np.ndarray) -> float:
        """Move every ridge at once. Each is held back by the information that it shares, or they would overshoot."""
        problem, terms, largest = self.descent.problem, [], 0.0
        before, after = problem.penalty.ridges, problem.penalty.ridges
        for k, (span, ridge) in enumerate(zip(self.spans, before, strict=True)):
            evidence = LevelEvidence.of(self._curvatures[:, span], theta[:, span], ridge, df[k])
            moves = self.reaches[k] * _MOVES
            ridges = ridge * np.exp(moves)
            gains = evidence.gains(ridges, ridge, self.noise, self.observations)
            gains -= max(information[k] - evidence.fisher_information(ridge), 0) * np.expm1(-moves) ** 2 / 2
            gains += _likeness(ridges, np.delete(before, k))
            weakest = self.noise / WIDEST_PRIOR**2 if has_log_scale(problem) else _WEAKEST * evidence.information.max()
            strongest = float(evidence.counts @ evidence.information) / _NOTHING
            gains[(ridges < min(weakest, ridge)) | (ridges > max(strongest, ridge))] = -np.inf
            best, gain = int(gains.argmax()), gains.max() - gains[len(moves) // 2]
            after[k], largest = ridges[best], max(largest, abs(moves[best]) * (gain > _TRIFLING))
            if moves[best] * self.moves[k] < 0:  # it swings, so the answer lies within the last move
                self.reaches[k] = max(min(self.reaches[k], abs(self.moves[k]) * 0.7), 2 * _SETTLED)
            self.moves[k] = moves[best]
            terms.append(
                Shrinkage(span, evidence.degrees_of_freedom(after[k]), self.noise, evidence.degrees_of_freedom)
            )
        self.descent.retarget(
            replace(problem, penalty=replace(problem.penalty.with_ridges(after), shrunk=tuple(terms)))
        )
        return largest


def _likeness(ridges: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The log of a weak prior, by which a term's deviation is within a few times that of the others.

    It decides what the rows cannot, such as how to share a variance among dozens of columns of near-unique ids. Its
    tails are straight, so it moves a deviation whose logarithm has a standard error of s by under s².
    """
    if not len(others):
        return np.zeros(len(ridges))
    return -np.hypot(1, (np.log(ridges) - np.log(others).mean()) / 2) * len(others) / (len(others) + 1)
