"""Dual coordinate ascent, for wide ridge problems in memory whose rows interact weakly, as text does."""

from collections.abc import Iterator

import numpy as np

from polyak.engine.dual import DualState, ascend
from polyak.engine.order import shuffle
from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.objective.certificate import Plane, lower_bound
from polyak.objective.problem import Problem
from polyak.solvers.driver import Iterate, Solver, Stop, drive
from polyak.solvers.monitor import Monitor, Solution

_CHUNK_VALUES = 20_000_000  # between chances to hear Ctrl-C
_SAMPLE_ROWS = 100
_LEAST_REACH, _INTERCEPT_SHARE = 1e-3, 1 / 4  # the intercept moves by that share of a typical row's reach
_ROUND_COST = 1 / 50  # the Python around a round of visits, in passes
_AGE = 0.8  # epochs by which the gap seen during an epoch lags the one at its end
_FIRST_EPOCHS = 6  # before the rate of convergence can be judged


def suits_dual(problem: Problem) -> bool:
    design = problem.design
    plain = problem.penalty.is_ridge and problem.outputs == 1 and problem.free[0, 1:].all()
    return bool(plain and design.in_memory and design.width and not design.centring.moves)


def reach(problem: Problem) -> float:
    """How far a typical row moves its own margin for a unit change of its slope: mean Σⱼ xⱼ²/(n·l2ⱼ)."""
    few = problem.design.sample(_SAMPLE_ROWS)
    squares = few.moments(np.ones((1, few.size)))[0, 1, 1:]
    return float(squares @ (1 / problem.penalty.l2[1:])) / max(few.size, 1) / problem.design.size


def dual_ascent(problem: Problem, monitor: Monitor, start: np.ndarray | None, patience: float) -> Solution | None:
    """Return None if it ends too far from the optimum to be worth going on from. A start is of no use to it."""
    solution = drive(_DualAscent(problem, monitor, patience))
    return solution if solution.gap < 1 or monitor.remaining < 1 else None


class _DualAscent(Solver):
    """It gives up as soon as it is clear that `patience` passes will not do."""

    name = "dual coordinate ascent"
    gives_up = Stop.SLOW

    def __init__(self, problem: Problem, monitor: Monitor, patience: float) -> None:
        super().__init__(problem, monitor)
        design, l2 = problem.design, problem.penalty.l2[1:]
        self.limit, self.rng = design.reads.count + patience, np.random.default_rng(problem.seed)
        self.theta, self.duals = problem.start(), np.zeros((design.size, 3))
        self.duals[:, 2] = np.nan
        self.reach, self.lightness = reach(problem), design.size / design.weight
        steps = frozen(1 / (design.weight * (l2[:1] if l2.min() == l2.max() else l2)))
        intercept_step = _INTERCEPT_SHARE * max(self.reach, _LEAST_REACH) * self.lightness * design.has_intercept
        self.state = DualState(self.theta[0], self.duals, steps, intercept_step)

    def iterates(self) -> Iterator[Iterate]:
        problem, monitor, theta, total = self.problem, self.monitor, self.theta, self.problem.design.weight
        order, seen, last_plane = np.arange(problem.design.size), [], None
        while True:
            seen.append(self._epoch(order) / total)
            if not np.isfinite(seen[-1]):
                problem.design.check_finite()
                raise InputError("the loss overflows: the target or the offset is too large for it")
            monitor.goal.set_floor(seen[0])
            plane = self._plane()
            dual = plane.height + plane.tilt * theta[0, 0] - problem.penalty.value(theta)  # if the intercept is right
            rate = min(seen[-1] / max(seen[-2], 1e-300), 1.0) if len(seen) > 1 else 1.0
            at = Iterate(theta, dual + seen[-1], seen[-1], monitor.goal.allowance(max(dual, 0.0)))
            left = self.limit - problem.design.reads.count
            hopeless = left <= 0 or (len(seen) > _FIRST_EPOCHS and _epochs_to(at.allowance, seen) > 2 * left)
            if (seen[-1] * rate**_AGE <= at.allowance or hopeless or monitor.remaining < 2) and monitor.remaining >= 1:
                objective = problem.evaluate(theta, gradient=False).value
                intercepts_gain = plane.tilt**2 * total * (self.reach + 4) * self.lightness / 2
                proved = objective - lower_bound(problem, plane, last_plane, objective)
                at = Iterate(
                    theta, objective, objective - dual + intercepts_gain, monitor.goal.allowance(objective), proved
                )
            yield at
            if hopeless:
                return
            last_plane = plane
            theta[0, 0] -= self.state.intercept_step * plane.tilt * total  # centre its ridge on where it now is

    def _epoch(self, order: np.ndarray) -> float:
        """Visit every row, and return the summed gap that they showed."""
        slopes, size = self.duals[:, 0], len(order)
        before, gap = slopes.copy(), self._visit(order)
        if self.problem.loss.kinked and self.monitor.unlimited:
            # Most rows' slopes rest at a limit. Spend up to another pass's work on those that are still moving.
            work, moving = 0.0, order
            while 0 < len(moving := moving[slopes[moving] != before[moving]]) < size - work:
                before[moving], work = slopes[moving], work + len(moving) + _ROUND_COST * size
                self._visit(moving)
        return gap

    def _visit(self, rows: np.ndarray) -> float:
        block = self.problem.design.visit(len(rows)).block
        chunk = max(1, _CHUNK_VALUES * block.size // max(block.rows.stored, 1))
        shuffle(rows, int(self.rng.integers(2**62)))
        parts = (rows[start : start + chunk] for start in range(0, len(rows), chunk))
        return sum(ascend(*block[:4], self.problem.loss.part, part, self.state) for part in parts)

    def _plane(self) -> Plane:
        """The plane that the rows' slopes put under the loss. It needs their weights and offsets, but no columns."""
        design = self.problem.design
        block = design.visit(0).block
        weights = block.full_weights()
        tilt, conjugate = (weights @ self.duals)[:2] / design.weight
        lift = float((weights * block.offsets) @ self.duals[:, 0]) / design.weight if len(block.offsets) else 0.0
        slopes = -self.problem.penalty.gradient(self.theta)
        slopes[0, 0] = tilt * design.has_intercept
        return Plane(lift - conjugate, slopes)


def _epochs_to(allowance: float, seen: list[float]) -> float:
    window = len(seen) // 3
    rate = (seen[-1] / seen[-1 - window]) ** (1 / window) if min(seen) > 0 else 0.5
    return np.log(max(allowance, 1e-300) / max(seen[-1], 1e-300)) / np.log(rate) if rate < 1 else np.inf
