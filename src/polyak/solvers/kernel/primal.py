"""A fixed basis, on any number of rows: the linear descent on a design whose rows are made as they are needed.

As in Falkon (Rudi, Carratino and Rosasco 2017), a pass costs one evaluation of each function at each row and holds
none of them. Only the Hessian's sample is ever whitened, since whitening a row costs as much as the basis squared.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from polyak.engine.loss import CURVATURE, SLOPE, VALUE, Loss
from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import in_parallel
from polyak.features.kernels.basis import Basis
from polyak.features.kernels.coordinates import Coordinates, split
from polyak.features.kernels.products import Products
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.centring import Centring
from polyak.objective.design import Collector, Design
from polyak.objective.hessian import Hessian, over_sample
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.curvature import CurvatureModel, Proposal
from polyak.solvers.descent import Descent
from polyak.solvers.driver import drive
from polyak.solvers.kernel.batch import block_terms
from polyak.solvers.lbfgs import Lbfgs
from polyak.solvers.metric import MatrixMetric
from polyak.solvers.monitor import Monitor, Solution

_ROWS_A_FUNCTION, _FEWEST_ROWS = 10, 20_000  # in the Hessian's sample
_PROBES = 6  # random directions, whose mean square gives a row's leverage
_FEW_PASSES, _PATIENCE = 6, 200  # under the first, a run cannot get far from nothing
_PILOT_TOL = 1e-3
_MEMORY = 30  # pairs for L-BFGS
_FAR = 0.18  # a fall in the objective that is worth a new Hessian
_DAMPING = 0.1  # for a regression, whose curvature can vanish far from the targets
_NEGLIGIBLE = 1e-3  # the share of the mean curvature under which a row is left out of the Hessian


def descend(
    problem: Problem, coordinates: Coordinates, basis: Basis, products: Products, l2: float, monitor: Monitor
) -> Solution:
    """theta[output] is the intercept and a coefficient for each of the basis's vectors."""

    def run(rows: Problem, l2: float, monitor: Monitor, start: np.ndarray | None) -> Solution:
        design = KernelDesign(rows.design, coordinates, basis, products)
        own = rows.in_columns(design, Penalty.of(design.width, l2))
        descent = Descent(_SampledModel(own, monitor), monitor, own.start() if start is None else start)
        return drive(descent, _PATIENCE if monitor.unlimited else np.inf)

    start = None
    if monitor.remaining < _FEW_PASSES:
        pilot = problem.on_sample(_sample_size(len(basis.vectors)))
        start = run(pilot, l2 * problem.design.size / pilot.design.size, monitor.aside(_PILOT_TOL), None).theta
    solution = run(problem, l2, monitor, start)
    intercepts, w = solution.theta[:, 0], solution.theta[:, 1:]
    theta = np.column_stack([intercepts, basis.coefficients(w.T).T])
    return replace(solution, theta=theta, step=None, details={"penalty": l2 * float(np.vdot(w, w)) / 2})


class KernelDesign(Design):
    """The basis's functions at another design's rows, whitened so that the kernel's norm is an ordinary ridge."""

    def __init__(self, inner: Design, coordinates: Coordinates, basis: Basis, products: Products) -> None:
        vars(self).update(vars(inner))
        self.inner, self.coordinates, self.basis, self.products = inner, coordinates, basis, products
        self.right, self.width, self.categories = products.right(basis.vectors), len(basis.vectors), ()
        self.stored, self.centring = self.size * self.width, Centring(frozen(np.zeros(self.width)))

    def rows(self, block: Block) -> DesignRows:
        values = self.products.matrix(self._left(block), self.right)
        features = np.concatenate(list(in_parallel(self.basis.whiten, np.array_split(values, 4))))
        return super().rows(block._replace(rows=Dense(frozen(features))))

    def sweep(self, loss: Loss, theta: np.ndarray, gradient: bool, collector: Collector | None) -> Any:
        coefficients = self.basis.coefficients(theta[:, 1:].T)

        def react(block: Block, rows: slice, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            part = block.between(rows.start, rows.stop)
            terms, weights = block_terms(loss, part, margins + theta[:, 0]), part.full_weights()
            slopes = (terms[SLOPE] * weights).T
            return slopes, slopes.sum(axis=0), float(weights @ terms[VALUE, 0])

        sums = (
            self.products.there_and_back(self._left(part), self.right, coefficients, partial(react, part))
            for part in self._parts(0)
        )
        along, level, total = reduce(add_up, sums)
        return (total, 0.0, 0.0), np.column_stack([level, self.basis.whiten(along.T)]), None

    def products_by_part(self, vectors: np.ndarray) -> Iterator[tuple[Block, np.ndarray]]:
        """One pass that gives blocks of the inner rows, each with its products [row, vector]."""
        coefficients = self.basis.coefficients(vectors[:, 1:].T)
        for part in self._parts(len(vectors)):
            yield part, self.products.times(self._left(part), self.right, coefficients) + vectors[:, 0]

    def _parts(self, columns: int) -> Iterator[Block]:
        """Every row, in blocks small enough to hold as points with this many more columns."""
        return (part for block in self.blocks() for part in split(block, self.coordinates.width + columns))

    def _left(self, block: Block) -> Any:
        return self.products.left(self.coordinates.points(block))


class _SampledModel(CurvatureModel):
    """A Hessian for each output, from an even sample and then, if a pass can be spared, from the rows that matter."""

    name = "preconditioned L-BFGS"

    def __init__(self, problem: Problem, monitor: Monitor) -> None:
        super().__init__(problem)
        assert isinstance(problem.design, KernelDesign)
        self.design, self.monitor, self.lbfgs = problem.design, monitor, Lbfgs(_MEMORY, rescale=False)
        self.metric: MatrixMetric | None = None

    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        if self.metric is None or self.moved_far(point.value, _FAR):
            self._rebuild(point)
        elif previous is not None:
            self.lbfgs.learn(previous, point)
        assert self.metric is not None
        step, fall = self.lbfgs.step(self.metric, self.problem.penalty, point)
        return Proposal(step, fall, 2 * fall)  # doubled, as the Hessian is only an estimate

    def distrust(self) -> None:
        self.lbfgs.forget()

    def _rebuild(self, point: Point) -> None:
        design, self.built_value = self.design, point.value
        hessian = Hessian(self.problem.loss, point.theta, design.weight, _DAMPING * (not self.problem.loss.classifies))
        sample = design.inner.sample(_sample_size(design.width)).block
        self._factorise(replace(hessian, weight=sample.total_weight), [sample])
        if sample.size < design.size and self.monitor.remaining >= 3:
            self._factorise(hessian, self._by_leverage(hessian, self._probes()))
        self.lbfgs.forget()

    def _factorise(self, hessian: Hessian, blocks: Iterable[Block]) -> None:
        self.metric, size = None, self.design.width + 1  # so that two are never held at once
        matrices = [np.zeros((size, size)) for _ in hessian.theta]
        for rows in (self.design.rows(part) for block in blocks for part in split(block, size)):
            for matrix, curvatures in zip(matrices, hessian.curvatures(rows), strict=True):
                counts = curvatures > _NEGLIGIBLE * curvatures.mean()
                weighted = replace(rows.take(counts), multipliers=curvatures[counts])
                matrix += over_sample([weighted], lambda own: own.gram(np.asarray(own.multipliers)), np.inf)
        self.metric = MatrixMetric(self.problem, matrices)

    def _probes(self) -> np.ndarray:
        """Random parameter vectors, a few for each output, whose covariance is that output's inverse Hessian."""
        assert self.metric is not None
        rng = np.random.default_rng(self.problem.seed)
        return np.array([factor.draw(rng) for factor in self.metric.factors for _ in range(_PROBES)])

    def _by_leverage(self, hessian: Hessian, probes: np.ndarray) -> Iterator[Block]:
        """Rows kept in proportion to their leverage, which is the variance of their margins under the probes.

        An even sample misses the outlying rows that alone pin some directions down, and steps overshoot along those.
        """
        count, rng = len(hessian.theta), np.random.default_rng(self.problem.seed + 1)
        for part, z in self.design.products_by_part(np.vstack([hessian.theta, probes])):
            variances = np.mean(z[:, count:].reshape(part.size, count, _PROBES) ** 2, axis=2)
            curvatures = block_terms(hessian.loss, part, z[:, :count], hessian.damping)[CURVATURE]
            leverages = np.vecdot(curvatures.T, variances) * part.full_weights() / hessian.weight
            chances = np.minimum(2 * _ROWS_A_FUNCTION * leverages / count**0.5, 1)
            kept = np.flatnonzero(rng.random(part.size) < chances)
            yield part.take(kept)._replace(weights=frozen(part.full_weights()[kept] / chances[kept]))


def _sample_size(functions: int) -> int:
    return max(_ROWS_A_FUNCTION * (functions + 1), _FEWEST_ROWS)
