"""Choose the strength of each block of a penalty by its marginal likelihood, on the way to the optimum.

Each Newton step has a quadratic model of the loss in hand. Under that model the likelihood of every strength has a
closed form, so choosing them takes no pass of its own (Gu's performance iteration; Wood 2017, section 6.5).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import lapack

from polyak.objective.cholesky import Cholesky
from polyak.objective.evidence import Evidence
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point, Problem
from polyak.solvers.driver import Iterate, Solver, Stop, drive
from polyak.solvers.line_search import Trial, search
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import NewtonModel

Dispersion = Callable[[Problem, np.ndarray, float], float]  # from a problem, its theta and their degrees of freedom

_MOST_STEPS, _TRIALS = 25, 25
_SETTLED = 0.05  # a gain in log likelihood, from a term's best strength or from a step, that is no longer worth having
_BOLD_STEPS = 3  # after these, strengths move half way, or terms that can stand in for each other would keep swapping
_CHEAP_ROUNDS = 3  # of choosing strengths on one Hessian, at most, while they cost less than a pass
_LARGER_SAMPLE = 2  # than a descent's own, since here the Hessian decides more than the speed
_LEAST_NOISE = 1e-12  # of the first dispersion, for targets that are fitted exactly


def choose_strengths(
    problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: Dispersion
) -> tuple[Solution, Penalty]:
    """Return a point near the optimum, and the penalty with the strengths that were chosen."""
    solver = _PerformanceIteration(problem, monitor, start, dispersion)
    return drive(solver), solver.problem.penalty


class _PerformanceIteration(Solver):
    name = "Newton's method with each term's prior chosen by marginal likelihood"
    gives_up = Stop.SLOW

    def __init__(self, problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: Dispersion) -> None:
        super().__init__(problem, monitor)
        self.model, self.start, self.dispersion = NewtonModel(problem, thorough=True), start, dispersion
        self.model.sample_size, self.model.single = _LARGER_SAMPLE * self.model.sample_size, False
        self.df = 1.0

    def iterates(self) -> Iterator[Iterate]:
        model, point, hessian, first = self.model, self._evaluate(self.start), None, 0.0
        if not np.isfinite(point.value):
            self.problem.design.check_finite()
        for count in range(_MOST_STEPS):
            if hessian is None or not (self.problem.loss.quadratic and model.exact):
                hessian = model.measure_hessian(point)[0]
            first = first or self.dispersion(self.problem, point.theta, 1.0) or 1.0
            slopes = point.gradient - self.problem.penalty.gradient(point.theta)
            newton = self._newton(hessian, slopes, point.theta)
            for _ in range(1 + int(min(_CHEAP_ROUNDS - 1, model.rebuild.a_pass / model.rebuild.factorising / 4))):
                # A quadratic loss's residuals are known ahead of the step, and hold the signal until it is taken.
                ahead = point.theta + newton[1] * self.problem.loss.quadratic
                dispersion = max(self.dispersion(self.problem, ahead, self.df), _LEAST_NOISE * first)
                noise = dispersion / self.problem.design.weight
                gain = self._choose(newton[0], point.theta + newton[1], noise, 1.0 if count < _BOLD_STEPS else 0.5)
                newton = self._newton(hessian, slopes, point.theta)
                if gain <= _SETTLED:
                    break
            penalty, step = self.problem.penalty, newton[1]
            value = point.mean_loss + penalty.value(point.theta)
            slope = float(np.vdot(slopes + penalty.gradient(point.theta), step))
            gap, allowance = max(-slope / 2 / max(self.df, 1), gain * noise), _SETTLED * noise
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

    def _choose(self, factor: Cholesky, optimum: np.ndarray, noise: float, share: float) -> float:
        """Move each strength this share of the way to its best, and return the most that any one's best would gain."""
        problem, blocks, gain = self.problem, [], 0.0
        root = np.zeros((factor.size, len(factor.live)))
        root[factor.live] = np.tril(lapack.dtrtri(factor.root, lower=True)[0]).T * factor.scale[:, None]
        self.df = float(len(factor.live))
        for block in problem.penalty.blocks:
            own = block.positions(problem.free)
            evidence = Evidence.of(block, root[own] @ root[own].T, optimum.ravel()[own])
            strengths = np.r_[evidence.strengths(), block.strength]
            likelihoods = evidence.log_likelihood(strengths, noise)
            best = int(likelihoods[:-1].argmax())
            strength = float(strengths[best] ** share * block.strength ** (1 - share))
            gain = max(gain, float(likelihoods[best] - likelihoods[-1]))
            df = float(evidence.degrees_of_freedom(strength))
            blocks.append(replace(block, strength=strength, df=df, noise=noise))
            self.df -= len(own) - df
        self.model.problem = self.problem = replace(problem, penalty=replace(problem.penalty, blocks=tuple(blocks)))
        return gain
