"""Penalties that differ only in strength, their held-out loss, and the search for the least."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.api.folds import Folds, folds_of
from polyak.api.penalties import Columns, why_ridge
from polyak.api.sample import Spread
from polyak.api.task import Task, with_penalty
from polyak.engine.losses import Huber
from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import in_parallel, use_threads
from polyak.errors import InputError
from polyak.objective.design import Design
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.rows import curvature_at_mean
from polyak.solvers import costs
from polyak.solvers.active_set import has_few_dense_rows
from polyak.solvers.compress import compressed
from polyak.solvers.monitor import Monitor
from polyak.solvers.outliers import has_linear_tails
from polyak.solvers.plan import solve
from polyak.solvers.row_space import in_row_space, shrinks_in_row_space
from polyak.solvers.sequence import solve_sequence

_ENOUGH_HELD_OUT = 4500  # distinct rows, beyond which another fold would hardly move the choice
_SCOUTS, _ENOUGH_TO_SCOUT = 2, 1500  # folds, and the rows that they must hold to come within a step of the best
_THIN, _FEW_ROWS = 10, 2000  # with more rows a column than this, or fewer in all, the held-out loss is flatter
_LEAST_TOL = 1e-6  # of a fold's fit, however flat
_NULL_TOL, _HAIR = 1e-9, 1e-6  # of the fit with no penalised column; and how far the strongest l1 clears its gradient
_SEPARATED = 1e-12  # a loss that only margins on their way to infinity reach
_SPARSE = 16  # columns for each in use, from which a gather is quicker than a read of them all
_OUTSIZED = 100  # times the usual column's scale, which is all that a wide lasso's path spans
_UNLIKE = 2  # the factor, either way, by which a measurement's spread may differ from the usual one's in the same unit
_MEASURED = 0.75  # the share of rows that differ from any one in a measurement, as they do not in a word or a genotype
_GLANCED_VALUES = 1_000_000  # from which that scale and that share are taken
_FAR_BEHIND = 4  # further steps, as good as its last, within which a family must be able to catch its rival
_NEARLY_NULL, _BEYOND_HUMP = -4, -10  # a lasso whose best power is above the first is tried down to the second, …
_HIGHEST_HUMP = 1.35  # … unless its loss rises to this many times the least
_LOOK_BACK = 4.0  # the loss is still falling if it was clearly worse under a penalty this many times as strong
_LAST_WEAKENING = 1e-10  # of a grid's weakest strength, at which even the loss of an exact fit is all rounding
_OBJECTIVE_IN_LOSSES = 10  # held-out losses, the most that a fold's objective counts as in its tolerance
_CURVED_DELTAS = 1000  # targets that spread further lie along Huber's tails, where a ridge would barely let a fit start
_WEAKEST_START = -3  # the least power at which a family joins its rival, as a weaker ridge is slow from a cold start


class _Grid(NamedTuple):
    step: float
    weakest: int  # the least and greatest powers of the step to try, unless the loss is still falling at the first
    strongest: int
    margin: float  # a difference in held-out log-likelihood that counts; a lasso's wobbles as columns enter
    tol: float  # of a fold's fit


_GRIDS = {"l2": _Grid(4.0, -7, 8, 0.1, 1e-3), "l1": _Grid(2**0.5, -27, 0, 2.0, 1e-4)}


@dataclass(frozen=True)
class Family:
    """The problem's own penalty, with its l1 or l2 replaced by a strength times `shape`."""

    kind: str
    shape: np.ndarray  # the intercept's 0 comes first
    floor: float | np.ndarray = 0.0  # is added at every strength

    @classmethod
    def of(cls, kind: str, mask: float | np.ndarray, units: np.ndarray) -> "Family":
        """Scale each column's penalty by its unit, which is a variance."""
        return cls(kind, np.r_[0, mask * (np.sqrt(units) if kind == "l1" else units)])

    def at(self, problem: Problem, strength: float) -> Problem:
        return with_penalty(problem, replace(problem.penalty, **{self.kind: strength * self.shape + self.floor}))

    def strongest(self, problem: Problem) -> float:
        """Return the l1 that just zeroes every coefficient, or the l2 that lets the objective fall by a hundredth.

        A column that only presses against its bound has no say.
        """
        held, null = self.shape > 0, self.at(problem, 1.0)
        if not held.any():
            raise InputError("every column is exempt, so there is no penalty to vary")
        null, theta = replace(null, free=null.free & ~held), null.penalty.clip(np.zeros(null.free.shape))
        if held[1:].all() and problem.design.in_memory and not (null.penalty.blocks or theta.any()):  # read no column
            theta[:, :1] = solve(_without_columns(null), Monitor().aside(_NULL_TOL)).theta
        else:
            theta = solve(null, Monitor().aside(_NULL_TOL)).theta
        point = problem.evaluate(theta)
        if problem.loss.classifies and problem.loss.can_separate and point.value < _SEPARATED and not held[1:].all():
            raise InputError("the exempt columns separate the classes, so no penalty on the others gives a finite fit")
        pull = np.abs(replace(problem.penalty, l1=np.zeros(len(held))).steepest(theta, point.gradient)[:, held])
        if self.kind == "l1":
            return float((pull / self.shape[held]).max()) * (1 + _HAIR) or 1.0
        return 50 * float((pull**2 / self.shape[held]).sum()) / max(point.value, 1e-300) or 1.0


class CrossValidation:
    """The held-out loss of a family at any strength. Each fold's fit starts from its last."""

    def __init__(self, problem: Problem, folds: Folds, family: Family, tol: float, enough: float = np.inf) -> None:
        sample, is_plain = folds.sample, family.kind == "l2" and not np.any(family.floor)
        if is_plain and folds.are_of_sample and shrinks_in_row_space(ridged := family.at(sample, 1.0)):
            sample = in_row_space(ridged)[0]  # one product of the rows then serves every fold and strength
            family = Family("l2", sample.penalty.l2)
        splits = folds.splits(sample, enough)
        self.weights = np.array([held.design.weight for _, held in splits])
        self.sizes = [held.design.size for _, held in splits]
        self.held_out = [compressed(held) or held for _, held in splits]
        self._fits, self._strengths, self._side_by_side = [], [0.0] * len(splits), False
        self._monitors = [Monitor().aside(tol) for _ in splits]
        for fold, (rows, _) in enumerate(splits):
            # A ridge stands for a prior, which counts for more among fewer rows. A lasso's threshold follows the noise.
            scale = (problem.design.weight / rows.design.weight) ** (1 if family.kind == "l2" else 0.5)
            training = compressed(family.at(rows, 1.0)) or rows
            self._fits.append(solve_sequence(self._posed(fold, family, training, scale), self._monitors[fold]))
            # A thread for each fold also covers the solvers' serial parts, but cheap steps would only wait for the GIL.
            is_cheap = costs.is_cheap(training) or (family.kind == "l1" and has_few_dense_rows(training))
            self._side_by_side = fold > 0 and not is_cheap

    def curves(self, strengths: Iterable[float], which: slice = slice(None)) -> np.ndarray:
        """Return the mean losses as [fold, strength]. A fold takes all its strengths while its rows are in cache."""
        curve, folds = partial(self._curve, strengths), range(len(self.held_out))[which]
        return np.array(list(in_parallel(curve, folds) if self._side_by_side else map(curve, folds)))

    def _curve(self, strengths: Iterable[float], fold: int) -> list[float]:
        with use_threads(1) if self._side_by_side else nullcontext():
            return [self._loss_at(strength, fold) for strength in strengths]

    def _loss_at(self, strength: float, fold: int) -> float:
        """The penalty on one large coefficient can dwarf the losses to be compared, so they bound the tolerance."""
        self._strengths[fold], goal = strength, self._monitors[fold].goal
        while True:
            solution = next(self._fits[fold])
            loss, counted = _mean_loss(self.held_out[fold], solution.theta), min(solution.objective, goal.ceiling)
            goal.ceiling = _OBJECTIVE_IN_LOSSES * loss or np.inf  # a hinge's loss can be zero, which sets no scale
            if not (solution.converged and counted > _OBJECTIVE_IN_LOSSES * goal.ceiling):
                return loss

    def _posed(self, fold: int, family: Family, training: Problem, scale: float) -> Iterator[Problem]:
        while True:
            yield family.at(training, self._strengths[fold] * scale)


def _without_columns(problem: Problem) -> Problem:
    block = problem.design.visit(0).block
    bare = problem.design.restated(block._replace(rows=Dense(frozen(np.empty((block.size, 0))))))
    return replace(problem, design=bare, penalty=Penalty.of(0), free=problem.free[:, :1])


def _mean_loss(held: Problem, theta: np.ndarray) -> float:
    """Of wide dense rows, read only the columns that a lasso uses."""
    if has_few_dense_rows(held) and _SPARSE * np.count_nonzero(theta) < theta.size:
        used = np.flatnonzero(theta[:, 1:].any(axis=0))
        held, theta = held.in_columns(held.design.select(used), Penalty.of(len(used))), theta[:, np.r_[0, used + 1]]
    return held.evaluate(theta, gradient=False).mean_loss


def choose_penalty(task: Task, kind: str, monitor: Monitor) -> Penalty:
    """Return the task's penalty with the l1 or l2 that has the least held-out loss."""
    problem, mask = task.problem, Columns(task.dataset.encoding).penalised(task.options.exempt)
    folds = folds_of(task, monitor.remaining)
    standard, as_given = folds.spread.units(problem.design), np.ones(problem.design.width)
    if has_mixed_units(task):
        scalings = [standard]
    elif kind == "l2":
        scalings = [as_given, standard]
    else:
        scalings = [standard if has_unlike_columns(problem.design, folds.spread, mask) else as_given]
    strength, family = search(problem, folds, *(Family.of(kind, mask, units) for units in scalings))
    return family.at(problem, strength).penalty


def has_mixed_units(task: Task) -> bool:
    """Tables and narrow matrices mix units. The columns of a wide matrix, such as words or pixels, often share one."""
    return task.dataset.encoding.has_units or why_ridge(task) is None


def has_unlike_columns(design: Design, spread: Spread, mask: float | np.ndarray) -> bool:
    """Whether the spreads of a wide matrix's penalised columns show that they share no unit after all.

    Measurements in one unit spread alike. Words and pixels do not, as a rare one's variance is no unit. Among those,
    it takes a column that would use up the range of strengths by itself, beside how far the usual one's values differ
    when they do.
    """
    spreads = np.sqrt(spread.variances * mask)
    spreads = spreads[spreads > 0]
    if not len(spreads) or np.abs(np.log(spreads / np.median(spreads))).max() <= np.log(_UNLIKE):
        return False
    count = max(_GLANCED_VALUES // design.width, 2)
    rows = design.sample(count).take(slice(count)).dense()[:, 1:]
    steps = np.abs(rows[1:] - rows[:1])
    differing = np.count_nonzero(steps, axis=0)
    if np.median(differing) > _MEASURED * len(steps):
        return True
    usual = steps.sum(axis=0)[differing > 0] / differing[differing > 0]
    return bool(len(usual) and spreads.max() > _OUTSIZED * max(np.median(usual), np.median(spreads)))


class Choice(NamedTuple):
    strength: float
    family: Family


def search(problem: Problem, folds: Folds, first: Family, *others: Family) -> Choice:
    """Return the strength and the family with the least held-out loss.

    Where two folds hold enough rows, they find the family and the neighbourhood, and all of them then settle on the
    strength.
    """
    leader = _FamilySearch(problem, folds, first)
    if not leader.validation.held_out:  # a row or two, which cannot be split
        return Choice(leader.origin, first)
    sizes = leader.validation.sizes
    scouts = _SCOUTS if first.kind == "l2" and sum(sizes[:_SCOUTS]) >= _ENOUGH_TO_SCOUT else len(sizes)
    leader.explore(0, scouts)
    for family in others:
        rival = _FamilySearch(problem, folds, family)
        rival.explore(max(leader.best, _WEAKEST_START), scouts, leader.least)
        leader = rival if rival.least < leader.least else leader
    if scouts < len(sizes):
        leader.explore(leader.best, len(sizes))
    return Choice(leader.vertex(), leader.family)


class _FamilySearch:
    """A search along one family. Its strengths are powers of a step, each about as shrinking in any family."""

    def __init__(self, problem: Problem, folds: Folds, family: Family) -> None:
        design, grid, draws = folds.sample.design, _GRIDS[family.kind], folds.draws.sum()
        self.family, self._grid, self._loss = family, grid, problem.loss
        self.origin = family.strongest(folds.sample) if family.kind == "l1" else _one_rows_worth(folds, family)
        closeness = min(_THIN * np.count_nonzero(family.shape) / draws, 1) * min(design.size / _FEW_ROWS, 1) ** 2
        tol = max(grid.tol * closeness, _LEAST_TOL)
        self._margin = grid.margin * problem.design.weight / folds.observations
        self.validation = CrossValidation(problem, folds, family, tol, _ENOUGH_HELD_OUT)
        self._by_fold: dict[int, list[float]] = {}
        self._losses: dict[int, float] = {}  # by power, on the folds of the latest exploration
        self.best, self.least = 0, np.inf

    def explore(self, start: int, count: int, rival: float = np.inf) -> None:
        """Find the best power on the first `count` folds, or give up once it cannot beat the `rival` loss.

        It steps outwards until the loss is clearly worse at both ends, so a flat stretch cannot stall it.
        """
        grid, weights, losses = self._grid, self.validation.weights[:count], self._losses
        untried, weakest = [start], grid.weakest
        losses.clear()
        while untried:
            power = untried[0]
            losses[power] = float(np.average(self._fold_losses(power, count), weights=weights))
            self.best = min(losses, key=losses.__getitem__)
            left, self.least, right = self._bracket()
            margin = self._margin * self._loss.dispersion(self.least) / weights.sum()
            if self.family.kind == "l2" and power < 0 and abs(losses[power] - losses.get(power + 1, np.inf)) < margin:
                weakest = power  # the ridge has ceased to matter
            if self.least - _FAR_BEHIND * (np.fmax(left, right) - self.least) > rival:
                return
            beyond = {min(losses) - 1: min(losses), max(losses) + 1: max(losses)}
            ends = (k for k, end in beyond.items() if losses[end] <= self.least + margin)
            lowest = min(losses) - 1 if self._falls(margin) else min(weakest, self.best)
            untried = [k for k in ends if lowest <= k <= grid.strongest]
            if not untried and self.family.kind == "l1" and self._may_be_on_a_hump():
                untried = [min(losses) - 1]

    def _falls(self, margin: float) -> bool:
        """Whether to go on past the grid, all of which one strong column can use up.

        The loss of classes that are separable would fall for ever, and their margins have no scale to be large in.
        """
        grid, last = self._grid, min(self._losses)
        if self._loss.classifies or last > grid.weakest or grid.step ** (last - grid.weakest) < _LAST_WEAKENING:
            return False
        before = last + round(np.log(_LOOK_BACK) / np.log(grid.step))
        return self._losses.get(before, np.inf) > self._losses[last] + margin

    def _may_be_on_a_hump(self) -> bool:
        """Many small effects, such as those of rare levels, can do harm while only a few are in, and help together."""
        last = min(self._losses)
        return self.best > _NEARLY_NULL and last > _BEYOND_HUMP and self._losses[last] < _HIGHEST_HUMP * self.least

    def vertex(self) -> float:
        """Return the strength at the bottom of a parabola, rounded so that the fits' errors seldom move it."""
        left, least, right = self._bracket()
        bend = left - 2 * least + right
        return self.origin * self._grid.step ** (self.best + (round(2 * (left - right) / bend) / 4 if bend > 0 else 0))

    def _bracket(self) -> list[float]:
        return [self._losses.get(self.best + side, np.nan) for side in (-1, 0, 1)]

    def _fold_losses(self, power: int, count: int) -> list[float]:
        known = self._by_fold.setdefault(power, [])
        if len(known) < count:
            known.extend(self.validation.curves([self.origin * self._grid.step**power], slice(len(known), count))[:, 0])
        return known[:count]


def _one_rows_worth(folds: Folds, family: Family) -> float:
    """Return the ridge that curves as much as one typical row does along itself, in any units of columns or target."""
    loss, shape, rows = folds.sample.loss, family.shape[1:], folds.sample.design.visit()
    length = np.divide(folds.spread.variances, shape, out=np.zeros(len(shape)), where=shape > 0).sum() or 1.0
    curvature = loss.max_curvature or 1.0
    if loss.log_link:
        curvature = curvature_at_mean(loss, np.average(rows.y, weights=rows.weights))
    elif has_linear_tails(loss):
        quartiles = np.quantile(rows.y, [0.25, 0.75], weights=rows.weights, method="inverted_cdf")
        spread = np.ptp(quartiles) or np.ptp(rows.y) or 1.0
        curvature = min(curvature, _CURVED_DELTAS * loss.delta / spread) if isinstance(loss, Huber) else 1 / spread
    return float(length * curvature / folds.observations)
