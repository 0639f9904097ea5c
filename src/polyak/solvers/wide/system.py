"""The objective's quadratic model at a point, with the wide levels eliminated.

The Hessian is [[A, Bᵀ], [B, W]], where W is over the levels. The projection Γ = W⁻¹B holds each narrow column's
regression on the levels, and A − BᵀΓ is the Hessian that is left for the narrow columns.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.lanes import spread
from polyak.engine.loss import CURVATURE, SLOPE, VALUE, Loss
from polyak.io.block import Block
from polyak.objective.cholesky import Cholesky
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point, Problem
from polyak.objective.quads import QUAD, load_quad, new_table, store_quad
from polyak.objective.rows import loss_terms
from polyak.objective.wide import WideLayout, WideRows
from polyak.solvers.wide.levels import ROUNDING, LevelSolution, LevelSystem
from polyak.solvers.wide.links import Links

FINE = 1e-9  # the error of a projection, as a share of what it leaves of its column, that no error bar can notice
_FEW_COLUMNS = 16  # whose Hessian is quickest from the dense rows that are at hand, however many are zero


class NewtonStep(NamedTuple):
    step: np.ndarray  # shaped like theta
    gain: float  # how far the model falls along it
    error: float  # an estimate of how much further it could fall


@dataclass
class _Moments:
    """Sums over the rows."""

    value: float
    narrow: np.ndarray  # A, and then the gradient
    table: np.ndarray  # B, whose first column is the diagonal of W, and then the levels' gradient

    @classmethod
    def zeros(cls, layout: WideLayout) -> "_Moments":
        return cls(0.0, np.zeros((layout.narrow, layout.narrow + 1)), new_table(layout.levels, layout.columns))

    @property
    def hessian(self) -> np.ndarray:
        return self.narrow[:, :-1]

    @property
    def nbytes(self) -> int:
        return self.table.nbytes

    def merge(self, other: "_Moments") -> "_Moments":
        for name in vars(self):
            vars(self)[name] += vars(other)[name]
        return self


@dataclass(frozen=True)
class _Parabolas:
    """The point about which each row's loss is replaced by a parabola."""

    layout: WideLayout
    loss: Loss
    theta: np.ndarray  # of the narrow columns
    effects: np.ndarray | None
    near_targets: bool
    fisher: bool
    damping: float
    kept: np.ndarray | None  # the curvatures, if the rows are in memory and so have room for them

    def add(self, moments: _Moments, block: Block) -> None:
        size = self.layout.narrow
        for rows in self.layout.pieces(block):
            tile, margins = rows.dense(self.theta)
            heights, slopes, curvatures = self._terms(rows, margins)
            if self.kept is not None:
                self.kept[rows.block.first :][: rows.block.size] = curvatures
            _weigh_lines(tile, curvatures, slopes, size, weighted := np.empty(tile.shape))
            rows.scatter(weighted, moments.table)
            with np.errstate(all="ignore"):
                moments.value += float(heights.sum())
                if size <= _FEW_COLUMNS:
                    moments.narrow += (tile.T @ weighted)[:size, : size + 1]
                else:
                    moments.narrow += np.column_stack([rows.narrow.gram(curvatures), (slopes @ tile)[:size]])

    def weigh(self, block: Block) -> np.ndarray:
        if self.loss.name == "squared":
            return block.weights
        if self.kept is not None:
            return self.kept[block.first :][: block.size]
        pieces = self.layout.pieces(block)
        return np.concatenate([self._terms(rows, rows.narrow.margins(self.theta))[-1] for rows in pieces])

    def _terms(self, rows: WideRows, margins: np.ndarray) -> np.ndarray:
        """Return the weighted losses, slopes and curvatures. The margins arrive without the levels' effects."""
        block = rows.block
        if self.effects is not None:
            rows.gather(self.effects, margins[0])
        with np.errstate(all="ignore"):  # a trial point may overflow, and is then rejected
            terms = loss_terms(self.loss, block.y, margins, self.damping)[:, 0]
            if self.near_targets:
                near = np.log((block.y + np.exp(margins)) / 2)
                terms[SLOPE:] = loss_terms(self.loss, block.y, near)[SLOPE:, 0]
                terms[SLOPE] += terms[CURVATURE] * (margins - near)[0]
            if self.fisher:
                terms[CURVATURE] = loss_terms(self.loss, np.exp(margins[0]), margins)[CURVATURE, 0]
            return terms[VALUE:] * block.weights if len(block.weights) else terms[VALUE:]


class WideSystem:
    """All is in the units of the mean loss, but for `levels`, which is in sums over the rows."""

    point: Point
    levels: LevelSystem
    _start: np.ndarray | None
    _solved: LevelSolution | None
    _tolerance: tuple[float, float]

    def __init__(
        self,
        problem: Problem,
        theta: np.ndarray,
        earlier: "WideSystem | None" = None,
        near_targets: bool = False,
        fisher: bool = False,
        damping: float = 0.0,
    ) -> None:
        """Take one pass. An earlier system gives a start to the solves.

        With `near_targets`, the parabola of a log link is taken halfway from the row's mean to its target. That suits
        a first step, which would otherwise overshoot every level whose targets are large. With `fisher`, it has the
        curvature that the model expects, and not the observed one. `damping` gives one to a robust loss's tails.
        """
        design, self.theta, self.near_targets = problem.design, theta, near_targets
        self.layout = layout = WideLayout.of(design)
        effects, is_kept = theta[0, layout.narrow :], design.in_memory and problem.loss.name != "squared"
        kept, moved = np.empty(design.size) if is_kept else None, effects if effects.any() else None
        narrow = theta[:, : layout.narrow]
        expansion = _Parabolas(layout, problem.loss, narrow, moved, near_targets, fisher, damping, kept)
        design.reads.add(1.0)
        self._moments = design.source.accumulate(partial(_Moments.zeros, layout), expansion.add, _Moments.merge)
        self._links = Links(design, layout, expansion.weigh)
        self._pose(problem, earlier)

    def with_penalty(self, penalty: Penalty) -> "WideSystem":
        """This takes no pass, but for the solves that follow a change in the levels' ridge."""
        other = copy(self)
        other._pose(replace(self.problem, penalty=penalty), self)
        if np.array_equal(other.levels.ridge, self.levels.ridge):
            other.levels, other._solved, other._tolerance = self.levels, self._solved, self._tolerance
        return other

    @property
    def diagonal(self) -> np.ndarray:
        """The curvature of the loss in each level."""
        return self._moments.table[:, 0] / self.problem.design.weight

    def level_means(self, span: slice) -> np.ndarray:
        """Each narrow column's mean within these levels, weighted by curvature, as [level, 1 + narrow column]."""
        sums = self._moments.table[span, : self.layout.narrow]
        return sums / np.maximum(sums[:, :1], 1e-300)

    @property
    def hessian(self) -> np.ndarray:
        """The loss's Hessian over the narrow columns, before the elimination."""
        return self._moments.hessian / self.problem.design.weight

    @property
    def step_tolerance(self) -> float:
        """The share of error to which the levels' own step has been solved."""
        return self._tolerance[1]

    @property
    def projection(self) -> np.ndarray:
        """Γ, as [level, 1 + narrow column]. It is as exact as the last `eliminate` has made it."""
        return self._solution.values[:, : self.layout.narrow]

    @property
    def schur(self) -> np.ndarray:
        """The loss's Hessian over the narrow columns, after the elimination. The levels' ridge is part of it."""
        size = self.layout.narrow
        return (self._moments.hessian - self._solution.energies[:size, :size]) / self.problem.design.weight

    def eliminate(self, tolerance: float = FINE, for_step: float = 1.0) -> None:
        """Solve for the projection, and for the levels' own step, to these shares of error."""
        if tolerance >= self._tolerance[0] and for_step >= self._tolerance[1]:
            return
        size, right = self.layout.narrow, self._moments.table
        if self.levels.ridge.any():
            right = right.copy()
            right[:, size] += self.levels.ridge * self.theta[0, size:]
        tolerances, totals = np.ones(right.shape[1]), np.full(right.shape[1], np.nan)
        tolerances[:size][self.free], tolerances[size] = tolerance, for_step
        totals[:size] = self._moments.hessian.diagonal()
        if self.problem.loss.quadratic:  # its step is judged by the objective that it leaves
            totals[size] = 2 * self.point.value * self.problem.design.weight
        self._solved = self.levels.solve(right, tolerances, self._start, totals)
        self._start, self._tolerance = self._solved.rest, (tolerance, for_step)

    def newton_step(self, free: np.ndarray | None = None) -> NewtonStep:
        """Minimise the model as far as the last `eliminate` allows, moving only these of the narrow parameters."""
        size, weight, (values, energies, errors, _) = self.layout.narrow, self.problem.design.weight, self._solution
        gradient = self.point.gradient[0, :size] - energies[:size, size] / weight
        factor = self.factor(self.free if free is None else free)
        narrow = -factor.solve(gradient)
        mixture = np.r_[narrow, 1.0, np.zeros(len(errors) - size - 1)]
        gain = float(energies[size, size] / weight - gradient @ narrow) / 2
        # The narrow Hessian is a difference of larger sums, so its rounding goes with those.
        rounding = ROUNDING * (gain + float(np.abs(narrow) @ np.sqrt(self.hessian.diagonal())) ** 2)
        error = float(np.abs(mixture) @ np.sqrt(errors)) ** 2 / weight + rounding
        return NewtonStep(np.r_[narrow, values @ -mixture][None], gain, error)

    def solve(self, right: np.ndarray, tolerance: float) -> np.ndarray:
        """Multiply each row, laid out like theta, by the inverse of the objective's Hessian."""
        size, factor = self.layout.narrow, self.factor(self.free)
        levels = self.levels.solve(right[:, size:].T * self.problem.design.weight, tolerance).values
        narrow = np.array([factor.solve(row) for row in right[:, :size] - right[:, size:] @ self.projection])
        return np.column_stack([narrow, levels.T - narrow @ self.projection.T])

    def _pose(self, problem: Problem, earlier: "WideSystem | None") -> None:
        size, weight, moments = self.layout.narrow, problem.design.weight, self._moments
        self.problem, self.free = problem, problem.free[0, :size].copy()
        self.free[0] &= not any(category.absorbed for category in problem.design.wide)  # which span the intercept
        ridge = problem.penalty.l2[size:] * weight
        self.levels = LevelSystem(self._links, moments.table[:, 0], ridge, earlier.levels if earlier else None)
        self._start = earlier._start if earlier else None
        if earlier and self._start is not None and earlier.theta is not self.theta:
            self._start = self._start.copy()
            self._start[:, size] = 0  # the step has been taken
        self._solved, self._tolerance = None, (np.inf, np.inf)
        with np.errstate(all="ignore"):
            pull, mean_loss = problem.penalty.gradient(self.theta), moments.value / weight
            gradient = (np.r_[moments.narrow[:, size], moments.table[:, size]] / weight + pull) * problem.free
            self.point = Point(
                self.theta, mean_loss + problem.penalty.value(self.theta, pull), gradient, mean_loss, 0, 0
            )

    @property
    def _solution(self) -> LevelSolution:
        if self._solved is None:
            self.eliminate()
        assert self._solved is not None
        return self._solved

    def factor(self, free: np.ndarray) -> Cholesky:
        """Factorise the objective's narrow Hessian, after the elimination, over these parameters."""
        narrow_penalty(self.problem.penalty, self.layout).add_curvature(matrix := self.schur)
        return Cholesky(matrix, free)


def narrow_penalty(penalty: Penalty, layout: WideLayout) -> Penalty:
    size = layout.narrow
    return Penalty(penalty.l2[:size], penalty.l1[:size], penalty.lower[:size], penalty.upper[:size], penalty.blocks)


@kernel
def _weigh_lines(tile: np.ndarray, curvatures: np.ndarray, slopes: np.ndarray, spare: int, out: np.ndarray) -> None:
    """Multiply each row by its curvature, and put its slope in the spare column."""
    width = tile.shape[1]
    for c in range(0, width, QUAD):
        for i in range(len(tile)):
            store_quad(out, i * width + c, spread(curvatures[i]) * load_quad(tile, i * width + c))
    for i in range(len(tile)):
        out[i, np.uint64(spare)] = slopes[i]
