"""Choose the strength of each block of a penalty by its marginal likelihood, on the way to the optimum.

Each Newton step has a quadratic model of the loss in hand. Under that model the likelihood of every strength has a
closed form, so choosing them takes no pass of its own (Gu's performance iteration; Wood 2017, section 6.5).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.objective.cholesky import Cholesky
from polyak.objective.evidence import Evidence
from polyak.objective.penalty import Penalty, QuadraticBlock
from polyak.objective.problem import Point, Problem
from polyak.solvers.driver import Iterate, Solver, Stop, drive
from polyak.solvers.line_search import Trial, search
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import NewtonModel
from polyak.solvers.outliers import has_linear_tails

Dispersion = Callable[[Problem, np.ndarray, float], float]  # from a problem, its theta and their degrees of freedom

_MOST_STEPS, _TRIALS = 25, 25
SETTLED = 0.05  # a gain in log likelihood, from a term's best strength or from a step, that is no longer worth having
_SETTLED_ON_SAMPLE = 0.3  # which leaves the best strength itself about this uncertain
_TRIFLING = 0.005  # and one for which a strength is not even moved
# In log odds or log means: how far a new strength may move a term, since the quadratic model holds no further, and the
# largest deviation of a prior, since classes that a curve separates would take it to infinity.
_REACH, WIDEST_PRIOR = 2.0, 5.0
# Under a strong prior, the rows' information is a small difference, and so mostly rounding. These limit how far a
# strength falls in one round, and how much of that fall the blocks after it see.
_DEEPEST_FALL, _SEEN_FALL = 1e-7, 1e-3
_CHEAP_ROUNDS = 3  # of choosing strengths on one Hessian, at most, while they cost less than a pass
_LARGER_SAMPLE = 2  # than a descent's own, since here the Hessian decides more than the speed
LEAST_NOISE = 1e-22  # of the first dispersion, for targets that are fitted exactly
TAIL_DAMPING = 0.5  # without curvature, a row in a robust loss's tail would pass for infinite evidence
# With this many parameters a row in several terms, the first priors let the fit pass through every row. The
# dispersion may then change only by this factor in a round, so that the priors have time to tighten.
_CROWDED, _NOISE_STEP = 0.5, 4.0


def choose_strengths(
    problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: Dispersion
) -> tuple[Solution, Penalty]:
    """Return a point near the optimum, and the penalty with the strengths that were chosen."""
    solver = _PerformanceIteration(problem, monitor, start, dispersion)
    return drive(solver), solver.problem.penalty


def has_log_scale(problem: Problem) -> bool:
    return problem.loss.can_separate or problem.loss.log_link


class _PerformanceIteration(Solver):
    name = "Newton's method with each term's prior chosen by marginal likelihood"
    gives_up = Stop.SLOW

    def __init__(self, problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: Dispersion) -> None:
        super().__init__(problem, monitor)
        self.model, self.start, self.dispersion = NewtonModel(problem, thorough=True), start, dispersion
        self.df = 1.0
        # Without such a scale, nothing would bound the harm that a poor sample can do.
        rows = _LARGER_SAMPLE * self.model.sample_size if has_log_scale(problem) else 4 * problem.design.size
        self.model.sample_size, self.model.single = rows, False

    def iterates(self) -> Iterator[Iterate]:
        model, point, hessian, first = self.model, self._evaluate(self.start), None, 0.0
        if not np.isfinite(point.value):
            self.problem.design.check_finite()
        self.monitor.goal.set_floor_for(self.problem, point.value)  # the next solver starts too near the optimum
        dispersion, has_several = 0.0, len(self.problem.penalty.blocks) > 1
        is_crowded = has_several and self.problem.free.sum() > _CROWDED * self.problem.design.size
        for _ in range(_MOST_STEPS):
            model.damping = max(model.damping, TAIL_DAMPING * has_linear_tails(self.problem.loss))
            if hessian is None or not (self.problem.loss.quadratic and model.exact):
                hessian = model.measure_hessian(point)[0]
            settled = SETTLED if model.exact else _SETTLED_ON_SAMPLE
            first = first or self.dispersion(self.problem, point.theta, 1.0) or 1.0
            slopes = point.gradient - self.problem.penalty.gradient(point.theta)
            newton = self._newton(hessian, slopes, point.theta)
            for _ in range(1 + int(min(_CHEAP_ROUNDS - 1, model.rebuild.a_pass / model.rebuild.factorising / 4))):
                # A quadratic loss's residuals are known ahead of the step, and hold the signal until it is taken.
                ahead = point.theta + newton[1] * self.problem.loss.quadratic
                measured = max(self.dispersion(self.problem, ahead, self.df), LEAST_NOISE * first)
                last = dispersion or first
                dispersion = min(max(measured, last / _NOISE_STEP), last * _NOISE_STEP) if is_crowded else measured
                noise = dispersion / self.problem.design.weight
                ends = point.theta.ravel(), (point.theta + newton[1]).ravel()
                penalty, self.df, gain = best_blocks(self.problem, newton[0], *ends, noise)
                gain = max(gain, 2 * settled * (dispersion != measured))
                model.problem = self.problem = replace(self.problem, penalty=penalty)
                newton = self._newton(hessian, slopes, point.theta)
                if gain <= settled:
                    break
            penalty, step = self.problem.penalty, newton[1]
            value = point.mean_loss + penalty.value(point.theta)
            slope = float(np.vdot(slopes + penalty.gradient(point.theta), step))
            gap, allowance = max(-slope / 2 / max(self.df, 1), gain * noise), settled * noise
            if gap <= allowance:
                yield Iterate(point.theta + step, value + slope / 2, gap, allowance)
            if trial := search(partial(self._try, point.theta, step), value, slope, _TRIALS):
                point = trial.found
                model.took(trial.length)
            else:
                point = self._evaluate(point.theta)
            yield Iterate(point.theta, point.value, gap, allowance)

    def _evaluate(self, theta: np.ndarray) -> Point:
        with np.errstate(all="ignore"):
            return self.problem.evaluate(theta, self.model.collector(theta))

    def _try(self, theta: np.ndarray, step: np.ndarray, length: float) -> Trial:
        point = self._evaluate(theta + length * step)
        with np.errstate(all="ignore"):
            return Trial(length, point.value, float(np.vdot(point.gradient, step)), point)

    def _newton(self, hessian: np.ndarray, slopes: np.ndarray, theta: np.ndarray) -> tuple[Cholesky, np.ndarray]:
        """The factor of the objective's Hessian and its step, from the loss's Hessian and gradient."""
        penalty, matrix = self.problem.penalty, hessian.copy()
        penalty.add_curvature(matrix)
        factor = Cholesky(matrix, self.problem.free.ravel())
        if self.problem.outputs == 1:
            self.model.factor = factor
        return factor, -factor.solve((slopes + penalty.gradient(theta)).ravel()).reshape(theta.shape)


def best_blocks(
    problem: Problem, factor: Cholesky, current: np.ndarray, optimum: np.ndarray, noise: float
) -> tuple[Penalty, float, float]:
    """Give each block in turn its best strength. Also return the degrees of freedom, and the most that one gained.

    Each sees the moves before it, by Woodbury's identity. Terms that can stand in for each other would otherwise
    keep swapping.
    """
    blocks, most, total = [], 0.0, float(len(factor.live))
    positions = [block.positions(problem.free) for block in problem.penalty.blocks]
    order = np.concatenate(positions)
    inverse, theta = factor.inverse(order), optimum[order]
    for block, own in zip(problem.penalty.blocks, positions, strict=True):
        size = len(own)
        evidence = Evidence.of(block, inverse[:size, :size], theta[:size])
        strength, gain = _best(problem, block, evidence, inverse[:size, :size] @ evidence.axes, current[own], noise)
        links, inverse, theta = inverse[size:, :size], inverse[size:, size:], theta[size:]
        if strength != block.strength:
            links, seen = links @ evidence.axes, max(strength, _SEEN_FALL * block.strength) * evidence.prior
            pulls = links * ((seen - block.strength * evidence.prior) / (evidence.information + seen + 1e-300))
            inverse -= pulls @ links.T
            theta -= pulls @ evidence.scores
        df, most = float(evidence.degrees_of_freedom(strength)), max(most, gain)
        block = replace(block, strength=strength, df=df, noise=noise, df_at=evidence.degrees_of_freedom)
        if has_linear_tails(problem.loss):
            block = replace(block, likelihood_at=partial(_likelihood_at, evidence, noise))
        blocks.append(block)
        total -= size - df
    return replace(problem.penalty, blocks=tuple(blocks)), total, most


def _likelihood_at(evidence: Evidence, noise: float, precisions: np.ndarray) -> np.ndarray:
    """A prior's precision, unlike its strength, stays the same when the loss is rescaled."""
    return evidence.log_likelihood(precisions * noise, noise)


def _best(
    problem: Problem,
    block: QuadraticBlock,
    evidence: Evidence,
    directions: np.ndarray,
    current: np.ndarray,
    noise: float,
) -> tuple[float, float]:
    """One block's best strength, and its gain in log likelihood. `directions` turn estimates into parameters."""
    strengths = evidence.strengths(_SEEN_FALL * block.strength if block.is_independent else np.inf)
    strengths = np.r_[strengths[strengths > _DEEPEST_FALL * block.strength], block.strength]
    likelihoods = evidence.log_likelihood(strengths, noise)
    if has_log_scale(problem):
        moves = np.abs(evidence.estimates(strengths) @ directions.T - current).max(axis=1)
        too_weak = strengths < min(noise / WIDEST_PRIOR**2, block.strength)
        likelihoods[too_weak | (moves > max(_REACH, moves[-1]))] = -np.inf
    gain = float(likelihoods.max() - likelihoods[-1])
    return float(strengths[likelihoods.argmax()]) if gain > _TRIFLING else block.strength, gain
