"""The default ridge: the strength on a fixed grid, and for a wide matrix the scaling, with the least held-out loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from polyak.api.folds import Fold, Splits
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor
from polyak.solvers.plan import solve
from polyak.solvers.row_space import in_row_space, shrinks_in_row_space

_ENOUGH_HELD_OUT = 5000
_WEAKEST, _STRONGEST = -14, 16  # powers of 2 around a ridge of one row's worth


def choose_ridge(problem: Problem, mask: float | np.ndarray, try_as_given: bool, monitor: Monitor) -> np.ndarray:
    """l2 for each parameter. Numeric columns are penalised in proportion to their variance, so units do not matter.

    With `try_as_given`, one l2 for all columns is tried too: those of text and images already share a unit.
    """
    splits = Splits(problem, monitor)
    folds, shapes = cache(partial(splits.folds, _ENOUGH_HELD_OUT)), [splits.spread.units(problem) * mask]
    if try_as_given:
        shapes.insert(0, np.ones(problem.design.width) * mask)
    best: _Search | None = None
    for shape in shapes:
        search = _Search(problem, splits, folds, shape, monitor)
        search.descend(best.loss(best.power) if best else np.inf)
        if best is None or search.loss(search.power) < best.loss(best.power):
            best = search
    assert best is not None
    return best.l2(best.power)


class _Search:
    """Held-out loss as a function of the power of 2 that multiplies a shape."""

    def __init__(
        self, problem: Problem, splits: Splits, folds: Callable[[], list[Fold]], shape: np.ndarray, monitor: Monitor
    ) -> None:
        self.monitor = monitor
        # The unit of the grid is a row's curvature times its squared length, so that the grid suits any units.
        length = np.divide(splits.spread.variances, shape, out=np.zeros(len(shape)), where=shape > 0).sum() or 1.0
        weight, totals = problem.design.targets[:2]
        curvature = totals[0] / weight if problem.loss.log_link and problem.loss.unit_dispersion else 1.0
        self.unit = np.r_[0, shape] * float(f"{length * curvature * (problem.loss.max_curvature or 1):.1e}")
        rows = problem.design.size * splits.distinct / max(splits.block.size, 1)
        self.centre = self.power = -round(np.log2(rows))
        self.losses: dict[int, float] = {}
        self.solutions: dict[int, list[np.ndarray]] = {}
        self.tol = 1e-7 if splits.block.rows.stored < 20_000 else 1e-3
        sample = replace(problem.on(splits.block), penalty=problem.penalty.with_l2(self.unit))
        if shrinks_in_row_space(sample):  # one product of the rows then serves every fold and strength
            restated = in_row_space(sample)[0]
            self.folds, self.fold_unit = splits.folds(_ENOUGH_HELD_OUT, restated), restated.penalty.l2
        else:
            self.folds, self.fold_unit = folds(), self.unit

    def l2(self, power: int) -> np.ndarray:
        return self.unit * 2.0**power

    def descend(self, rival: float) -> None:
        """Walk downhill by factors of 4, then of 2. Give up early on a shape that is far behind its rival."""
        for stride in (2, 1) if self.folds else ():
            for move in (stride, -stride):
                while _WEAKEST <= self.power + move - self.centre <= _STRONGEST:
                    here, there = self.loss(self.power), self.loss(self.power + move)
                    if not there < here - 1e-4 * max(self.losses.values()):
                        break
                    self.power += move
                    if there - 4 * (here - there) > rival:
                        return
            if self.loss(self.power) > 1.02 * rival:
                return

    def loss(self, power: int) -> float:
        if power not in self.losses and self.folds:
            near = min(self.solutions, key=lambda other: abs(other - power), default=None)
            total, self.solutions[power] = 0.0, []
            for k, (training, validation, scale) in enumerate(self.folds):
                fold = replace(training, penalty=training.penalty.with_l2(self.fold_unit * 2.0**power * scale))
                theta = solve(
                    fold, self.monitor.aside(self.tol), None if near is None else self.solutions[near][k]
                ).theta
                total += validation.evaluate(theta, gradient=False).mean_loss * validation.design.weight
                self.solutions[power].append(theta)
            self.losses[power] = total / sum(fold.validation.design.weight for fold in self.folds)
        return self.losses.get(power, 0.0)
