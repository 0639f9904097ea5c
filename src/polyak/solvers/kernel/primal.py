"""The method for a fixed basis, on any number of rows: passes of L-BFGS, preconditioned by a sampled Hessian.

As in Falkon (Rudi, Carratino and Rosasco 2017), a pass costs one evaluation of each function at each row and holds
none of them. Only the sample is ever whitened, since whitening a row costs as much as the basis squared.
"""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from polyak.engine.loss import CURVATURE, SLOPE, VALUE
from polyak.engine.threads import in_parallel
from polyak.features.kernels.basis import Basis
from polyak.features.kernels.coordinates import Coordinates, split
from polyak.features.kernels.products import Products
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point, Problem
from polyak.solvers.kernel.batch import loss_terms
from polyak.solvers.kernel.goal import Goal
from polyak.solvers.monitor import FLOOR, Monitor, Solution
from polyak.solvers.secants import Secants

_ROWS_A_FUNCTION = 10  # in the Hessian's sample
_PROBES = 6
_FEW_PASSES, _MOST_PASSES = 6, 200


def descend(
    problem: Problem, coordinates: Coordinates, basis: Basis, products: Products, l2: float, goal: Goal
) -> Solution:
    """theta[output] is the intercept and a coefficient for each of the basis's vectors."""
    objective, monitor = _Objective(problem, coordinates, basis, products, l2), goal.monitor
    theta = np.zeros((problem.outputs, 1 + len(basis.vectors)))
    theta[:, 0] = problem.start()[:, 0]
    if monitor.remaining < _FEW_PASSES:  # too few to get far from nothing, so begin at a sample's solution
        sample = _sample(problem, theta)
        pilot = _Objective(problem.on(sample), coordinates, basis, products, l2 * problem.source.size / sample.size)
        theta = _minimise(pilot, theta, Goal(monitor.aside(1e-3)))[0].theta
    point, gap, stuck = _minimise(objective, theta, goal)
    theta = np.column_stack([point.theta[:, 0], basis.coefficients(point.theta[:, 1:].T).T])
    return goal.solution(theta, gap, point.value, point.value - point.mean_loss, "preconditioned L-BFGS", stuck)


def _minimise(objective: "_Objective", theta: np.ndarray, goal: Goal) -> tuple[Point, float, bool]:
    """The last point, its gap, and whether progress had stopped."""
    problem, monitor = objective.problem, goal.monitor
    point, secants = objective.evaluate(theta), Secants(30, rescale=False)
    monitor.spend()
    monitor.floor = FLOOR * point.value
    hessian, built_at, stuck = None, np.inf, False
    while True:
        if hessian is None or (not problem.loss.quadratic and point.value < 0.85 * built_at):
            del hessian  # before its successor takes as much memory
            hessian, built_at = _Hessian.at(objective, point.theta, monitor), point.value
            secants.forget()
        step, fall = secants.step(hessian, objective.penalty, point)
        gap, penalty = 2 * fall, point.value - point.mean_loss  # doubled, as the Hessian is only an estimate
        monitor.record(point.value, monitor.relative(gap, point.value))
        stuck |= monitor.passes > _MOST_PASSES and monitor.budget == np.inf
        if goal.met(gap, point.value, penalty) or stuck or monitor.remaining < 1 or not np.isfinite(gap):
            break
        length, stuck = 1.0, True
        while monitor.remaining >= 1 and length > 1e-8:
            trial = objective.evaluate(point.theta + length * step)
            monitor.spend()
            if trial.value <= point.value - 1e-4 * length * fall:
                secants.learn(point, trial)
                point, stuck = trial, False
                break
            rise = trial.value - point.value + 2 * length * fall
            length *= min(max(length * fall / rise, 0.02), 0.5) if np.isfinite(rise) else 0.1
        stuck &= monitor.remaining >= 1
    return point, gap, stuck


class _Objective:
    """The problem in whitened coefficients, where the penalty is an ordinary ridge."""

    def __init__(self, problem: Problem, coordinates: Coordinates, basis: Basis, products: Products, l2: float) -> None:
        self.problem, self.coordinates, self.basis, self.products = problem, coordinates, basis, products
        self.penalty, self.right = Penalty.of(len(basis.vectors), l2), products.right(basis.vectors)

    def evaluate(self, theta: np.ndarray) -> Point:
        problem, coefficients = self.problem, self.basis.coefficients(theta[:, 1:].T)

        def react(block: Block, rows: slice, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            part = block.between(rows.start, rows.stop)
            terms, weights = loss_terms(problem.loss, part, margins + theta[:, 0]), part.full_weights()
            slopes = (terms[SLOPE] * weights).T
            return slopes, slopes.sum(axis=0), float(weights @ terms[VALUE, 0])

        sums = (
            self.products.there_and_back(self.left(part), self.right, coefficients, partial(react, part))
            for part in self.parts()
        )
        with np.errstate(all="ignore"):  # a trial point may overflow, and is then rejected
            along, level, total = reduce(add_up, sums)
            gradient = np.column_stack([level * problem.has_intercept, self.basis.whiten(along.T)]) / problem.weight
            mean_loss = total / problem.weight
            value = mean_loss + self.penalty.value(theta)
        return Point(theta, value, gradient + self.penalty.l2 * theta, mean_loss, 0.0, 0.0)

    def parts(self, columns: int = 0) -> Iterator[Block]:
        """Every row, in blocks small enough to hold as points with this many more columns."""
        for block in self.problem.source.blocks():
            yield from split(block, self.coordinates.width + columns)

    def left(self, block: Block) -> Any:
        return self.products.left(self.coordinates.points(block))


class _Hessian:
    """One factorised matrix for each output, from blocks whose weights make their sum stand for the mean."""

    def __init__(self, objective: _Objective, theta: np.ndarray, blocks: Iterable[Block]) -> None:
        problem, (outputs, size) = objective.problem, theta.shape
        self.shift, matrices = np.zeros(size - 1), np.zeros((outputs, size, size))

        def features(values: np.ndarray) -> np.ndarray:
            return np.column_stack([np.full(len(values), problem.has_intercept), objective.basis.whiten(values)])

        for part in (part for block in blocks for part in split(block, size)):
            values = objective.products.matrix(objective.left(part), objective.right)
            rows = np.concatenate(list(in_parallel(features, np.array_split(values, 4))))
            for matrix, h in zip(matrices, _curvatures(problem, part, rows @ theta.T), strict=True):
                counts = h > 1e-3 * h.mean()
                scaled = rows[counts] * np.sqrt(h[counts, None])
                for product in in_parallel(lambda half: half.T @ half, np.array_split(scaled, 2)):
                    matrix += product
        for matrix in matrices:
            matrix.flat[:: size + 1] += objective.penalty.l2 + 1e-11 * matrix.diagonal() + 1e-300
            matrix[0, 0] += not problem.has_intercept
        self.factors = [cho_factor(matrix.T, overwrite_a=True, check_finite=False) for matrix in matrices]

    @classmethod
    def at(cls, objective: _Objective, theta: np.ndarray, monitor: Monitor) -> "_Hessian":
        """From an even sample and then, if that left rows out and a pass can be spared, from the rows that matter."""
        problem = objective.problem
        sample = _sample(problem, theta)
        rough = cls(objective, theta, [sample._replace(weights=sample.full_weights() / sample.total_weight)])
        if sample.size == problem.source.size or monitor.remaining < 3:
            return rough
        monitor.spend()
        probes = rough.probes(np.random.default_rng(problem.seed))
        del rough  # so that two are never held at once
        return cls(objective, theta, _by_leverage(objective, theta, probes))

    def solve(self, vector: np.ndarray) -> np.ndarray:
        pairs = zip(self.factors, vector, strict=True)
        solved = np.array([cho_solve(factor, row, check_finite=False) for factor, row in pairs])
        return solved - solved.mean(axis=0) if len(solved) > 1 else solved  # a softmax's optimum sums to zero

    solve_shifted = solve  # the features are not centred

    def probes(self, rng: np.random.Generator) -> np.ndarray:
        """Random parameter vectors, a few for each output, whose covariance is that output's inverse Hessian."""
        noise = rng.standard_normal((len(self.factors[0][0]), _PROBES))
        return np.vstack([solve_triangular(factor, noise, check_finite=False).T for factor, _ in self.factors])


def _by_leverage(objective: _Objective, theta: np.ndarray, probes: np.ndarray) -> Iterator[Block]:
    """Rows kept with chances in proportion to their leverage, which is the variance of their margins under the probes.

    An even sample misses the outlying rows that alone pin some directions down, and steps then overshoot along those.
    """
    problem, both = objective.problem, np.vstack([theta, probes])
    rng, coefficients = np.random.default_rng(problem.seed + 1), objective.basis.coefficients(both[:, 1:].T)
    for part in objective.parts(len(both)):
        z = objective.products.times(objective.left(part), objective.right, coefficients)
        z += both[:, 0] * problem.has_intercept
        variances = np.mean(z[:, len(theta) :].reshape(part.size, len(theta), _PROBES) ** 2, axis=2)
        leverages = np.vecdot(_curvatures(problem, part, z[:, : len(theta)]).T, variances) / problem.weight
        chances = np.minimum(2 * _ROWS_A_FUNCTION * leverages / len(theta) ** 0.5, 1)
        kept = np.flatnonzero(rng.random(part.size) < chances)
        yield part.take(kept)._replace(weights=part.full_weights()[kept] / (chances[kept] * problem.weight))


def _sample(problem: Problem, theta: np.ndarray) -> Block:
    return problem.sample(max(_ROWS_A_FUNCTION * theta.shape[1], 20_000))


def _curvatures(problem: Problem, block: Block, margins: np.ndarray) -> np.ndarray:
    caution = 0.0 if problem.loss.classifies else 0.1
    return loss_terms(problem.loss, block, margins, caution)[CURVATURE] * block.full_weights()
