"""The problem solved at the end of a stage: the exact loss of the rows held, plus a quadratic for all earlier ones."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.loss import SLOPE
from polyak.engine.sweep import RowCurvatures
from polyak.objective.cholesky import Cholesky
from polyak.objective.design import Collector, sweep_rows
from polyak.objective.hessian import Hessian, LeverageSampler
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.line_search import Trial, search
from polyak.solvers.metric import add_penalty
from polyak.solvers.proximal import ProximalMetric
from polyak.solvers.stream.levels import LevelCurves, has_levels

DAMPING = 0.01  # leaves some curvature in rows whose loss is nearly straight
_MOST_STEPS, _MOST_TRIALS = 25, 30
_SLIGHT, _PLAIN_MOVE = 0.2, 0.3  # of the gain that would be enough to stop, and of a rare row's margin
_MOST_RARE = 1000  # rows that may be held for their rarity
_MOST_HALVINGS = 1000  # enough to bring any float down to 1
_OVERFLOW = 1e170  # the engine's exponential levels off near the largest float, and derivatives need room


class Quadratic(NamedTuple):
    """gradient·(θ − anchor) + ½(θ − anchor)ᵀ·hessian·(θ − anchor), with a Hessian over the flattened parameters.

    With `levels`, the share of the Hessian that each has grows and shrinks exponentially away from the anchor.
    """

    anchor: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    levels: LevelCurves | None = None

    def at(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value and the gradient."""
        move = theta - self.anchor
        gradient = self.gradient + (self.hessian @ move.ravel()).reshape(move.shape)
        value = float(np.vdot(self.gradient + gradient, move)) / 2
        if self.levels is None:
            return value, gradient
        rises = self.levels.rates @ move.ravel()
        excess = np.expm1(rises) - rises
        value += float(self.levels.masses @ (excess - rises**2 / 2))
        return value, gradient + ((self.levels.masses * excess) @ self.levels.rates).reshape(move.shape)

    def hessian_at(self, theta: np.ndarray) -> np.ndarray:
        if self.levels is None or not (move := theta - self.anchor).any():
            return self.hessian
        rates, masses = self.levels
        return self.hessian + (rates.T * (masses * np.expm1(rates @ move.ravel()))) @ rates


class StageResult(NamedTuple):
    past: Quadratic  # of all rows that are no longer held, anchored at the solution
    hessian: np.ndarray  # of the summed loss of all rows, held or not
    kept: DesignRows  # the rows that are still to be held
    sample: DesignRows | None = None  # stands for the rows that this stage folded


@dataclass(frozen=True)
class RaritySampler(LeverageSampler):
    """Sets the rarest rows aside, and draws from the others.

    A row is rare if it is long in these precisions. High curvature counts towards that, but low curvature does not
    count against it, since a level that is running off to infinity has none.
    """

    bar: float = np.inf

    def digest(self, rows: DesignRows, found: RowCurvatures) -> Any:
        curvatures = found.curvatures.sum(axis=0)
        lengths = found.sizes * np.maximum(curvatures / curvatures.mean(), 1)
        if np.count_nonzero(rare := lengths > self.bar) > _MOST_RARE:
            rare[np.argpartition(lengths, -_MOST_RARE)[:-_MOST_RARE]] = False
        (sample,) = super().digest(rows, found)
        return rows.take(np.flatnonzero(rare)), sample.take(~rare[sample.picks])


@dataclass
class StageProblem:
    """Values and gradients are means over all rows so far, but a point's `mean_loss` is over those held."""

    problem: Problem  # on the rows held, with the penalty of the whole stream
    past: Quadratic  # the summed loss of earlier rows
    weight: float  # of all rows

    def evaluate(self, theta: np.ndarray, collector: Collector | None = None) -> Point:
        problem, rows, own = self.problem, self.problem.design.visit(), self.problem.design.weight
        (loss, excess, _), gradient, collected = sweep_rows(problem.loss, theta, True, collector, rows)
        (past_loss, past_gradient), pull = self.past.at(theta), problem.penalty.gradient(theta)
        value = np.inf if loss > _OVERFLOW else (loss + past_loss) / self.weight + problem.penalty.value(theta, pull)
        gradient = (gradient + past_gradient) / self.weight + pull
        return Point(theta, value, gradient, loss / own, excess / own, 0.0, collected)

    def solve(self, point: Point, enough: float) -> StageResult:
        """Take Newton steps until a whole one gains at most `enough` in units of the noise's variance.

        If a `RaritySampler` went with the first point, all but the rare rows are then folded into the quadratic.
        """
        problem, loss, design = self.problem, self.problem.loss, self.problem.design
        kept, sample = point.collected or (design.visit(), None)
        for steps in range(_MOST_STEPS):
            if loss.log_link and (steps or point.value == np.inf):
                point = self._retreat(point)
            folded, hessian = self._hessians(measured_at := point.theta, sample, kept)
            if not np.isfinite(point.value + hessian.sum()):  # better to lose these rows than all the others
                return StageResult(self.past, self.past.hessian, kept.take(slice(0)))
            step, fall = self._newton_step(point, hessian / self.weight)
            noise = loss.dispersion(point.mean_loss) * design.weight / design.size
            if sample and 2 * fall * self.weight <= _SLIGHT * enough * noise and self._is_plain(step, kept):
                change = (hessian @ step.ravel()).reshape(step.shape) / self.weight + problem.penalty.gradient(step)
                point = point._replace(theta=point.theta + step, gradient=point.gradient + change)
                break
            if not (trial := search(partial(self._try, point.theta, step), point.value, -2 * fall, _MOST_TRIALS)):
                break
            point = trial.found
            is_exact = loss.quadratic and not sample  # a sampled Hessian leaves a share of a long step still to go
            if trial.length == 1 and (2 * fall * self.weight <= enough * noise or is_exact):
                break

        if sample is None:
            return StageResult(Quadratic(point.theta, self.past.at(point.theta)[1], folded), hessian, kept)
        # A level's curvature counts its expected events, so it must be from the same place as its gradient.
        if has_levels(loss) and np.abs(sample.products(point.theta - measured_at)).max(initial=0) > _PLAIN_MOVE:
            folded, hessian = self._hessians(point.theta, sample, kept)
        gradient = (point.gradient - problem.penalty.gradient(point.theta)) * self.weight
        gradient -= kept.transposed(kept.terms(loss, point.theta)[SLOPE] * kept.weights) if kept.size else 0.0
        return StageResult(Quadratic(point.theta, gradient, folded), hessian, kept, sample)

    def _hessians(
        self, theta: np.ndarray, sample: DesignRows | None, kept: DesignRows
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return that of the past with the rows to be folded, and that of all rows."""
        loss, earlier = self.problem.loss, self.past.hessian_at(theta)
        # Damping would let one row that is far out on a hinge's flat side stall its column.
        hessian_of = Hessian(loss, theta, damping=0.0 if loss.kinked and loss.classifies else DAMPING).whole
        folded = earlier + hessian_of(sample) if sample else earlier
        return folded, folded + hessian_of(kept) if kept.size else folded

    def _is_plain(self, step: np.ndarray, rare: DesignRows) -> bool:
        """Whether the quadratic model holds along a slight step, which then needs no pass to check it."""
        if not self.problem.penalty.smooth or self.problem.loss.kinked:
            return False
        return not rare.size or bool(np.abs(rare.products(step)).max() < _PLAIN_MOVE)

    def _try(self, theta: np.ndarray, step: np.ndarray, length: float) -> Trial:
        penalty = self.problem.penalty
        point = self.evaluate(penalty.clip(theta + length * step))
        slope = float(np.vdot(point.gradient, step)) + penalty.slope_along(step, point.theta)
        return Trial(length, point.value, slope, point)

    def _newton_step(self, point: Point, hessian: np.ndarray) -> tuple[np.ndarray, float]:
        problem = self.problem
        if not problem.penalty.smooth:
            return ProximalMetric(problem, hessian, np.inf).step(point.theta, point.gradient * problem.free)
        add_penalty(problem, hessian)
        step = -Cholesky(hessian, problem.free.ravel()).solve(point.gradient.ravel()).reshape(point.theta.shape)
        return step, -float(np.vdot(step, point.gradient)) / 2

    def _retreat(self, point: Point) -> Point:
        """Halve the coefficients while that helps. Newton's method comes down an exponential only one unit a step."""
        factors = np.r_[1.0, np.full(self.problem.design.width, 0.5)]
        for _ in range(_MOST_HALVINGS):
            trial = self.evaluate(self.problem.penalty.clip(point.theta * factors))
            if not (trial.value < point.value or point.value == np.inf):
                break
            point = trial
        return point
