"""Dual coordinate ascent, which needs few epochs where the rows overlap weakly, as text does."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polyak.engine.classes import class_lines, class_table
from polyak.engine.dual import CONJUGATE, SIZE, DualState, SoftmaxDualState, ascend
from polyak.engine.gram import multiplies_densely
from polyak.engine.order import shuffle
from polyak.engine.rows import frozen
from polyak.engine.threads import thread_count
from polyak.errors import InputError
from polyak.objective.certificate import Plane, can_certify, lower_bound
from polyak.objective.problem import Problem
from polyak.solvers import costs
from polyak.solvers.anchors import Anchors, can_anchor, ridge_variances, with_centred_values
from polyak.solvers.driver import Iterate, Solver, Stop, drive
from polyak.solvers.monitor import Monitor, Solution

_CHUNK_VALUES = 20_000_000  # between chances to hear Ctrl-C
_SAMPLE_ROWS = 100
# A visit moves an intercept by this share of a typical row's reach, plus this many of its own Newton steps.
_INTERCEPT_SHARE, _INTERCEPT_NEWTON_STEPS = 0.15, 10
_NEGLIGIBLE = 0.01  # the share of the last epoch's mean gap under which a row is not worth moving
_EPOCH_VISITS = 3  # for each row on average, at most, once those to the unsettled rows are counted
_AGE = 0.8  # epochs by which the gap seen during an epoch lags the one at its end
_FIRST_EPOCHS = 6  # before the rate of convergence can be judged
# The dual needs under half the passes of L-BFGS while reach times curvature is small. A classifier with sparse rows
# that are not many more than its columns fits most rows and loses their curvature, so for it any reach will do.
_PASSES_SAVED, _STIFFEST, _MOST_ROWS_A_COLUMN = 2.5, 1.1, 2
_VISIT, _PARAMETER = 30.0, 10.0  # nanoseconds: a row's extra cost in an epoch, and a parameter's in a step of L-BFGS
_CACHED_COLUMNS = 250_000  # beyond which one output's coefficients fall out of the processor's cache


def suits_dual(problem: Problem) -> bool:
    design = problem.design
    return bool(design.in_memory and design.width and (_is_plain(problem) or can_anchor(problem)))


def reach(problem: Problem) -> float:
    """How far a typical row moves its own margin for a unit change of its slope: mean Σⱼ xⱼ²/(n·l2ⱼ)."""
    few = problem.design.sample(_SAMPLE_ROWS)
    squares = few.moments(np.ones((1, few.size)))[0, 1, 1:]
    return float(squares @ ridge_variances(problem)) / max(few.size, 1) / problem.design.size


def outruns_lbfgs(problem: Problem) -> bool:
    """Whether epochs on one core should beat L-BFGS, which has all the cores for its passes but one for its vectors."""
    design, loss, a_pass = problem.design, problem.loss, costs.one_pass(problem)
    if loss.max_curvature is None or (problem.outputs == 1 and design.width > _CACHED_COLUMNS):
        return False
    if a_pass + _VISIT * design.size > _PASSES_SAVED * (a_pass / thread_count() + _PARAMETER * problem.free.size):
        return False
    fits_most_rows = loss.can_separate and design.size < _MOST_ROWS_A_COLUMN * design.width
    if fits_most_rows and not multiplies_densely(design.storage):
        return True
    return reach(problem) * loss.max_curvature < _STIFFEST


def dual_ascent(problem: Problem, monitor: Monitor, start: np.ndarray | None, patience: float) -> Solution | None:
    """Return None if it ends too far from the optimum to be worth going on from. A start is of no use to it."""
    if not (monitor.unlimited or _is_plain(problem)):  # anchors and centring take passes of their own
        return None
    centred, centring = with_centred_values(problem) if monitor.unlimited and can_anchor(problem) else (problem, None)
    aside = monitor if centred is problem else replace(monitor, keeper=None)  # a resumed run has the other coordinates
    solution = drive(_DualAscent(centred, aside, patience))
    solution.theta = np.ascontiguousarray(centring.uncentred(solution.theta) if centring else solution.theta)
    return solution if solution.gap < 1 or monitor.remaining < 1 else None


class _DualAscent(Solver):
    """It gives up as soon as it is clear that `patience` passes will not do."""

    name = "dual coordinate ascent"
    gives_up = Stop.SLOW

    def __init__(self, problem: Problem, monitor: Monitor, patience: float) -> None:
        super().__init__(problem, monitor)
        design = problem.design
        self.limit, self.rng = design.reads.count + patience, np.random.default_rng(problem.seed)
        # An intercept's Newton step for a unit of summed slope is at most the sum of these two, as it is shortest if
        # the coefficients stand still, and longest if they can undo it in every row at once.
        shortest, undone = 1 / _intercept_curvatures(problem), reach(problem) * design.size / design.weight
        self.intercept_reach = (shortest + undone) * design.has_intercept
        steps = (_INTERCEPT_NEWTON_STEPS * shortest + _INTERCEPT_SHARE * undone) * design.has_intercept
        self.anchors = Anchors(problem, float(steps.min()) or undone)
        column_steps = ridge_variances(problem) / design.weight
        column_steps[self.anchors.loose - 1] = self.anchors.steps
        self.state = _first_state(problem, column_steps, steps)
        self.theta, self.intercept_steps = self.state.table[:, : problem.outputs].T, steps

    def iterates(self) -> Iterator[Iterate]:
        problem, monitor, theta, design = self.problem, self.monitor, self.theta, self.problem.design
        seen, whole, last_plane = list[float](), list[float](), None
        certifies = can_certify(problem) and not monitor.goal.rough
        while True:
            seen.append(self._epoch(_NEGLIGIBLE * seen[-1] * design.weight / design.size if seen else 0.0))
            if not np.isfinite(seen[-1]):
                design.check_finite()
                raise InputError("the loss overflows: the target or the offset is too large for it")
            monitor.goal.set_floor(seen[0])
            height, tilts = self._sums()
            penalty = np.vecdot(self.state.table, self.state.table) @ problem.penalty.l2 / 2
            anchored, anchors_gain = self.anchors.terms(theta)
            dual = float(height + tilts @ theta[:, 0] + anchored - penalty)  # if what has no ridge is right
            unridged_gain = float(tilts**2 @ self.intercept_reach) * design.weight / 2 + anchors_gain / _INTERCEPT_SHARE
            rate = min(seen[-1] / max(seen[-2], 1e-300), 1.0) if len(seen) > 1 else 1.0
            forecast, allowance = seen[-1] * max(rate, 0.0) ** _AGE, monitor.goal.allowance(max(dual, 0.0))
            plane = self._plane(height, tilts) if certifies else None
            left = self.limit - design.reads.count
            # Loose columns that mimic each other settle slowly, however well the rows do.
            whole.append(seen[-1] + anchors_gain / _INTERCEPT_SHARE)
            hopeless = left <= 0 or (len(seen) > _FIRST_EPOCHS and _epochs_to(allowance, whole) > 2 * left)
            is_last = forecast + unridged_gain <= allowance or hopeless or monitor.remaining < 2
            if monitor.goal.rough or not (is_last and monitor.remaining >= 1):
                gap = forecast if monitor.goal.rough else seen[-1]
                yield Iterate(theta, dual + gap, gap + unridged_gain, allowance)
            else:
                objective = problem.evaluate(theta, gradient=False).value
                proved = objective - lower_bound(problem, plane, last_plane, objective) if plane else np.inf
                yield Iterate(
                    theta, objective, objective - dual + unridged_gain, monitor.goal.allowance(objective), proved
                )
            if hopeless:
                return
            last_plane = plane
            theta[:, 0] -= self.intercept_steps * tilts * design.weight  # centre their ridge on where they now are
            self.anchors.follow(theta)

    def _epoch(self, negligible: float) -> float:
        """Visit every row, and return the gap that they showed."""
        design, gap = self.problem.design, 0.0
        block, order = design.visit(0).block, np.arange(design.size)
        shuffle(order, int(self.rng.integers(2**62)))
        for rows in np.array_split(order, 1 + design.stored // _CHUNK_VALUES):
            most = len(rows) * (_EPOCH_VISITS if self.monitor.unlimited else 1)
            settings = rows, np.empty(len(rows)), negligible, most
            own, visits = ascend(*block[:4], self.problem.loss.part, self.state, *settings)
            design.visit(visits)
            gap += own / design.weight
        return gap

    def _sums(self) -> tuple[float, np.ndarray]:
        """Return the height of the plane that the rows' slopes put under the loss, and its slope on each intercept."""
        design, slopes = self.problem.design, self.state.slopes
        block = design.visit(0).block
        shares = block.full_weights() / design.weight
        lift = (shares * block.offsets) @ slopes[:, 0] if len(block.offsets) else 0.0
        tilts = (shares @ slopes)[: self.problem.outputs] * design.has_intercept
        return float(lift - shares @ self.state.records[:, CONJUGATE]), tilts

    def _plane(self, height: float, tilts: np.ndarray) -> Plane:
        slopes = -self.problem.penalty.gradient(self.theta)
        slopes[:, 0] = tilts
        return Plane(height, slopes)


def _is_plain(problem: Problem) -> bool:
    return bool(problem.penalty.is_ridge and problem.free[:, 1:].all() and not problem.design.centring.moves)


def _first_state(problem: Problem, steps: np.ndarray, intercept_steps: np.ndarray) -> DualState | SoftmaxDualState:
    """All slopes are zero, and so all coefficients."""
    design, outputs = problem.design, problem.outputs
    steps, records = frozen(steps[:1] if steps.min() == steps.max() else steps), np.zeros((design.size, 2))
    records[:, SIZE] = np.nan
    if outputs == 1:
        return DualState(problem.start().reshape(-1, 1), np.zeros((design.size, 1)), records, steps, intercept_steps)
    slopes, padded, scratch = (class_lines(count, outputs) for count in (design.size, 1, 5))
    table, padded[0, :outputs] = class_table(problem.start()[:, :1], design.width + 1), intercept_steps
    return SoftmaxDualState(table, slopes, records, steps, padded[0], scratch)


def _intercept_curvatures(problem: Problem) -> np.ndarray:
    """Estimate the summed loss's curvature along each intercept, which is small for a rare class."""
    targets = problem.design.targets
    if not problem.loss.classifies:
        return np.array([targets.weight * (problem.loss.max_curvature or 1.0)])
    return np.maximum(targets.totals * (1 - targets.totals / targets.weight), targets.lightest)


def _epochs_to(allowance: float, seen: list[float]) -> float:
    window = len(seen) // 3
    rate = (seen[-1] / seen[-1 - window]) ** (1 / window) if min(seen) > 0 else 0.5
    return np.log(max(allowance, 1e-300) / max(seen[-1], 1e-300)) / np.log(rate) if rate < 1 else np.inf
