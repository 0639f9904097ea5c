"""The state of a stochastic method, advanced block by block."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyak.engine import rules
from polyak.engine.advance import Visits, advance, squared_lengths
from polyak.engine.iterates import SHARES, SUM, UU, WW, Eager, Lazy, U, W
from polyak.engine.jit import kernel
from polyak.engine.order import shuffle
from polyak.engine.rows import Dense, frozen
from polyak.io.block import ABSENT, Block
from polyak.io.source import MemorySource
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.textbook.settings import Method, Schedule
from polyak.solvers.textbook.single_rows import SingleRowState

_CHUNK_WORK = 20_000_000  # values touched between chances to hear Ctrl-C
_STEP_WORK = 20  # what a step costs besides its values
_CHUNK_STEPS = 32_768  # keeps the schedule in the processor's cache, unless the model is wider anyway
_SPARSITY = 8  # moving only a batch's own columns pays if they are at most one in this many


class Watcher(NamedTuple):
    """A run pauses to call `see` after each of these steps, which are in order."""

    stops: Any
    see: Callable[["Run"], None]


class Iterates:
    """This holds the current iterate and the running average, as the compiled loops hold them."""

    def __init__(self, method: Method, theta: np.ndarray) -> None:
        self.method, self.rule, self.steps = method, method.update_rule(), 0
        self.vectors, self.scalars = np.zeros((5, *theta.shape)), np.zeros(10)
        self.vectors[W] = theta
        self.vectors[U] = theta if isinstance(self.rule, rules.HeavyBall) else 0
        self.scalars[[WW, UU]] = 1
        self.radius = float(method.radius or np.inf)

    @property
    def last(self) -> np.ndarray:
        return self.vectors[W].copy()

    @property
    def result(self) -> np.ndarray:
        """This is the average if one has begun, else the last iterate."""
        return self.method.estimate(self.vectors[SUM], self.scalars[SHARES], self.vectors[W], self.steps)

    def eager(self, penalty: Penalty, free: np.ndarray, spreads: np.ndarray = ABSENT) -> Eager:
        lower, upper = (frozen(np.where(free, side, 0.0)) for side in (penalty.lower, penalty.upper))
        penalties = frozen(penalty.l2), frozen(penalty.l1), lower, upper
        return Eager(self.vectors, self.scalars, *penalties, spreads, np.zeros(len(spreads), bool), self.radius)


class Run(Iterates):
    """A run is a method at work on a problem's rows."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        step: float | Schedule,
        theta: np.ndarray,
        watchers: Sequence[Watcher] = (),
    ) -> None:
        super().__init__(method, theta)
        self.problem, self.step, self.watchers = problem, step, watchers
        self.rng = np.random.default_rng(problem.seed)
        self.table = np.zeros((problem.design.size if rules.remembers(self.rule) else 0, problem.outputs))
        self.tile = np.empty((5, problem.outputs, min(method.batch, problem.design.size)))
        self.iterate = self._layout()
        self._importance: tuple[Block, np.ndarray, np.ndarray] | None = None

    def draw(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Draw a pass's worth of rows from the block. Also return the weights that undo any unequal chances."""
        sampling = self.method.sampling
        if sampling == "replacement":
            return self.rng.integers(block.size, size=block.size), ABSENT
        order, boosts = np.arange(block.size), ABSENT
        if self.method.favours_rows:
            if self._importance is None or self._importance[0] is not block:
                measure = RowSmoothness.of(self.problem)
                smoothness = np.concatenate(MemorySource(block).reduce(lambda part: [measure(part)]))
                chances = importance(smoothness, smoothness.mean())
                self._importance = block, chances, frozen(1 / chances)
            _, chances, boosts = self._importance
            if self.method.draws_independently:
                # Sorted points are found faster, and shuffling them afterwards makes the draws independent again.
                reached = np.cumsum(chances)
                points = np.sort(self.rng.random(block.size)) * reached[-1]
                order = np.minimum(np.searchsorted(reached, points), block.size - 1)
            else:
                _stratify(chances, self.rng.random(), order)
        if sampling != "order":
            shuffle(order, int(self.rng.integers(2**62)))
        return order, boosts

    def advance(self, block: Block, order: np.ndarray, boosts: np.ndarray) -> bool:
        """Step through these rows. Return False if the iterate has stopped being finite."""
        problem, batch = self.problem, self.tile.shape[2]
        every_column = isinstance(self.iterate, Eager) and not len(self.iterate.spreads)
        work = _STEP_WORK + batch * block.rows.stored // block.size + every_column * problem.design.width
        chunk = max(1, min(_CHUNK_WORK // (problem.outputs * work), max(_CHUNK_STEPS, problem.design.width)))
        mean_weight = problem.design.weight / problem.design.size
        while len(order):
            ahead = (stop - self.steps for stops, _ in self.watchers for stop in stops[bisect(stops, self.steps) :][:1])
            length = batch * min([chunk, *ahead])
            part, order = order[:length], order[length:]
            schedule = self.method.schedule(self.step, self.steps, -(-len(part) // batch))
            visits = Visits(part, batch, mean_weight, boosts, self.table, float(problem.design.has_intercept))
            advance(*block[:4], problem.loss.part, self.rule, self.iterate, visits, schedule, self.tile)
            self.steps += schedule.shape[1]
            with np.errstate(all="ignore"):
                if not math.isfinite(np.vdot(self.vectors[W], self.vectors[W])):
                    return False
            for stops, see in self.watchers:
                if self.steps in stops:
                    see(self)
        return True

    def state(self) -> dict[str, Any]:
        """Return all that changes between passes."""
        arrays = {name: getattr(self, name) for name in ("vectors", "scalars", "table")}
        step = None if callable(self.step) else float(self.step)
        return arrays | {"steps": self.steps, "step": step, "rng": self.rng.bit_generator.state}

    def resume(self, state: dict[str, Any]) -> None:
        for name in ("vectors", "scalars", "table"):
            getattr(self, name)[:] = state[name]
        self.steps, self.step = int(state["steps"]), state["step"] or self.step
        self.rng.bit_generator.state, self.iterate = state["rng"], self._layout()

    def _layout(self) -> Any:
        """Choose the cheapest way to hold the iterate that takes the method's steps exactly, if the user set them."""
        design, method, penalty, free = self.problem.design, self.method, self.problem.penalty, self.problem.free
        l2, averaging = penalty.l2[1:], bool(method.average)
        is_ridge = penalty.smooth and len(l2) and free[:, 1:].all() and (free == free[0]).all()
        is_plain = isinstance(self.rule, rules.Plain) and method.batch == len(free) == 1 and method.radius is None
        if is_ridge and is_plain and isinstance(design.storage, Dense):
            return SingleRowState.of(self.vectors, self.scalars, l2, design.has_intercept)
        if is_ridge and l2.min() == l2.max() and hasattr(self.rule, "recipe"):
            return Lazy(self.vectors, self.scalars, float(l2[0]), self.radius, design.has_intercept, averaging)
        sparse = _SPARSITY * method.batch * design.stored < design.size * design.width and method.radius is None
        still = penalty.is_none and not rules.remembers(self.rule)  # untouched columns stay put anyway
        if not (sparse and method.moves_sparsely and (still or method.step == "auto")):
            return self.eager(penalty, free)
        touched = 1 - (1 - np.maximum(design.counts, 1) / design.size) ** method.batch
        return self.eager(penalty, free, frozen(np.r_[1.0, 1 / touched]))


class RowSmoothness(NamedTuple):
    """This gives the Lipschitz constant of each row's gradient for unit curvature: weight times squared length."""

    intercept: bool
    mean_weight: float
    mean_target: float | None  # under a log link, where the curvature is about the mean response, and so the target

    @classmethod
    def of(cls, problem: Problem) -> "RowSmoothness":
        design = problem.design
        mean_target = design.targets.totals[0] / design.weight if problem.loss.log_link else None
        return cls(design.has_intercept, design.weight / design.size, mean_target)

    def __call__(self, block: Block) -> np.ndarray:
        lengths = np.empty(block.size)
        squared_lengths(block.rows, lengths)
        lengths += self.intercept
        if len(block.weights):
            lengths *= block.weights / self.mean_weight
        return lengths if self.mean_target is None else lengths * (1 + block.y / self.mean_target) / 2


def importance(smoothness: np.ndarray, mean: float) -> np.ndarray:
    """Return chances of being drawn, with mean 1 over all rows: half in proportion to smoothness, half equal."""
    return 0.5 + smoothness * (0.5 / mean) if mean else np.ones(len(smoothness))


@kernel
def _stratify(chances: np.ndarray, phase: float, order: np.ndarray) -> None:
    """Lay the chances end to end, and find the row under each of evenly spaced points, with no branch to mispredict."""
    total = reached = 0.0
    for i in range(len(order)):
        total += chances[i]
        order[i] = 0
    for i in range(len(order)):  # a row that lies under no point is overwritten by the next
        first = reached * (len(order) / total) + phase
        if 0 <= first < len(order):
            order[int(first)] = i
        reached += chances[i]
    latest = 0
    for t in range(len(order)):
        order[t] = latest = order[t] if order[t] > latest else latest
