"""The one objective that every method minimises, and the pass that evaluates it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from polyak.engine.gram import add_extents, expand
from polyak.engine.loss import Loss, outputs
from polyak.engine.rows import Coded, Sparse, frozen
from polyak.engine.sweep import Survey, margins, new_tile, sweep
from polyak.features.dataset import Category, Crossing
from polyak.io.arrays import check_finite
from polyak.io.block import ABSENT, Block
from polyak.io.source import MemorySource, Source
from polyak.objective.penalty import Penalty

NO_SURVEY = Survey(ABSENT, ABSENT, np.empty((0, 0)), np.empty(0), 0.0)


class Surveyor(Protocol):
    """A job that rides along with a pass, to learn the curvature without another read."""

    def prepare(self, block: Block) -> Survey: ...

    def digest(self, block: Block, survey: Survey) -> Any:
        """A result that adds across blocks."""


class Point(NamedTuple):
    """The objective at theta. With a smoothed loss, `value` is the smoothed objective."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray  # of the loss and the ridge; zero for parameters that are held fixed
    mean_loss: float
    excess: float  # the exact objective, less `value`
    room: float  # how far the tangent plane could rise and still lie under the exact loss
    surveyed: Any = None


class Targets(NamedTuple):
    """Weighted sums of the targets, from which the intercept starts."""

    weight: float
    totals: np.ndarray  # of y; for softmax, of each class's indicator
    squares: float
    exposure: float  # Σ weight·exp(offset) under a log link, Σ weight·offset otherwise


@dataclass(frozen=True)
class Problem:
    """Minimise Σ vᵢ loss(yᵢ, xᵢ·w + b + offsetᵢ) / Σ vᵢ + penalty(w), over theta[output] = (b, w)."""

    source: Source
    loss: Loss
    penalty: Penalty
    free: np.ndarray  # shaped like theta; False holds a parameter at zero
    categories: Sequence[Category] = ()
    seed: int = 0
    known: dict[str, Any] = field(default_factory=dict, repr=False)  # facts of the data, shared by `replace`
    crossings: Sequence[Crossing] = ()

    @classmethod
    def of(cls, source: Source, loss: Loss, penalty: Penalty, intercept: bool = True, **rest: Any) -> "Problem":
        free = np.ones((outputs(loss.part), source.width + 1), bool)
        free[:, 0] = intercept
        return cls(source, loss, penalty, free, **rest)

    def on(self, block: Block) -> "Problem":
        """The same objective over other rows."""
        shared = {"shift": self.known["shift"]} if "shift" in self.known else {}
        return replace(
            self, source=MemorySource(block), known={**shared, "origin": self.known.get("origin", self.source)}
        )

    @property
    def outputs(self) -> int:
        return len(self.free)

    @property
    def has_intercept(self) -> bool:
        return bool(self.free[:, 0].any())

    @property
    def movable(self) -> np.ndarray:
        """The parameters that are free for some output."""
        return np.asarray(self.free.any(axis=0))

    @cached_property
    def all_free(self) -> bool:
        return bool(self.free.all())

    @property
    def symmetric(self) -> bool:
        """Whether adding one vector to every class's parameters leaves the loss the same and the optimum sums to 0."""
        return self.outputs > 1 and self.penalty.smooth and bool((self.free == self.free[0]).all())

    @property
    def targets(self) -> Targets:
        if "targets" not in self.known:
            task = partial(_sum_targets, self.outputs, self.loss.log_link)
            self.known["targets"] = task(self.source.resident) if self.source.resident else self.source.reduce(task)
        return self.known["targets"]

    @property
    def weight(self) -> float:
        return self.targets.weight

    @property
    def shift(self) -> np.ndarray:
        """A typical value for each column that every row stores, to centre it by; zero for the others."""
        if "shift" not in self.known:
            self.known["shift"] = frozen(_typical_values(self) if self.has_intercept else np.zeros(self.source.width))
        return self.known["shift"]

    def sample(self, size: int) -> Block:
        """About `size` rows. Data out of memory is sampled once, and later requests draw on that sample."""
        if self.source.resident:
            return self.source.sample(size, self.seed)
        if "sample" not in self.known:
            affordable = 4_000_000 * self.source.size // max(self.source.stored, self.source.size)
            self.known["sample"] = MemorySource(self.source.sample(min(affordable, 250_000), self.seed))
        return self.known["sample"].sample(size, self.seed)

    def start(self) -> np.ndarray:
        """The model with no columns, or near it."""
        weight, totals, _, exposure = self.targets
        theta = np.zeros(self.free.shape)
        if self.outputs > 1:
            logs = np.log(np.maximum(totals / weight, 1e-6))
            theta[:, 0] = logs - (logs.mean() if self.free[0, 0] else logs[0])
        elif self.loss.log_link:
            theta[0, 0] = self.loss.link(max(totals[0] / exposure, 1e-300))
        else:
            mean = totals[0] / weight
            theta[0, 0] = self.loss.link(min(max(mean, 1e-9), 1 - 1e-9) if self.loss.classifies else mean)
            theta[0, 0] -= exposure / weight
        theta[:, 0] *= self.free[:, 0]
        return self.penalty.clip(theta)

    def evaluate(self, theta: np.ndarray, surveyor: Surveyor | None = None, gradient: bool = True) -> Point:
        """One pass over the data."""
        sums, slopes, surveyed = self.source.reduce(partial(_sweep, self.loss, theta, surveyor, gradient))
        mean_loss, excess, room = (total / self.weight for total in sums)
        ridge = self.penalty.l2 * theta
        value = mean_loss + float(np.vdot(ridge, theta)) / 2 + self.penalty.l1_value(theta)
        if gradient:
            slopes *= 1 / self.weight
            slopes += ridge
            if not self.all_free:
                slopes *= self.free
        return Point(theta, value, slopes, mean_loss, excess, room, surveyed)

    def check_finite(self) -> None:
        """Raise InputError if the rows hold NaN or infinity. Call it when a sum comes out as one."""
        self.known.get("origin", self.source).reduce(check_finite)


def block_margins(block: Block, theta: np.ndarray) -> np.ndarray:
    """x·w + b + offset, as [row, output]."""
    out = np.empty((block.size, len(theta)))
    margins(block.rows, block.offsets, frozen(theta), new_tile(len(theta), block.rows), out)
    return out


def column_extents(block: Block, shift: np.ndarray | None = None) -> np.ndarray:
    """For each column: how many rows store it, and its largest distance from `shift` or from zero."""
    out = np.zeros((2, block.rows.shape[1]))
    add_extents(block.rows, block.size, frozen(np.zeros(out.shape[1])) if shift is None else shift, *out)
    return out


def _sweep(loss: Loss, theta: np.ndarray, surveyor: Surveyor | None, with_gradient: bool, block: Block) -> Any:
    gradient = np.zeros(theta.shape if with_gradient else (0, 0))
    survey = surveyor.prepare(block) if surveyor else NO_SURVEY
    sums = sweep(*block[:4], loss.part, frozen(theta), new_tile(len(theta), block.rows), gradient, survey)
    with np.errstate(all="ignore"):  # a trial point may overflow; the caller then rejects it
        return sums, gradient, surveyor.digest(block, survey) if surveyor else None


def _sum_targets(output_count: int, log_link: bool, block: Block) -> Targets:
    weights = block.weights if len(block.weights) else None
    weighted = block.y if weights is None else weights * block.y
    totals = (
        np.bincount(block.y.astype(int), weights, output_count) if output_count > 1 else weighted.sum(keepdims=True)
    )
    weight = block.total_weight
    if len(block.offsets):
        exposure = float(block.full_weights() @ (np.exp(block.offsets) if log_link else block.offsets))
    else:
        exposure = weight if log_link else 0.0
    return Targets(weight, totals, float(weighted @ block.y), exposure)


def _typical_values(problem: Problem) -> np.ndarray:
    """Medians of a few rows: unlike means, they ignore outliers and leave a rare dummy at exactly zero."""
    width, few = problem.source.width, problem.sample(15)
    if not few.size:
        return np.zeros(width)
    shift = np.zeros(width)
    if isinstance(few.rows, Coded):
        shift[: few.rows.numbers.shape[1]] = np.sort(few.rows.numbers, axis=0)[few.size // 2]
    elif isinstance(few.rows, Sparse):
        order = np.argsort(few.rows.columns[few.rows.starts[0] : few.rows.starts[-1]])
        columns, values = (array[few.rows.starts[0] :][order] for array in (few.rows.columns, few.rows.values))
        # A column that all these rows store fills a run of that length.
        runs = np.flatnonzero(columns[few.size - 1 :] == columns[: max(0, len(columns) - few.size + 1)])
        seen = values[runs[:, None] + np.arange(few.size)].astype(float)
        far = (np.abs(seen[:, 0]) > 30 * np.ptp(seen, axis=1)) & (seen != 1).any(axis=1)
        if far.any():  # rare, so worth a pass to check that no row leaves these out
            shift[columns[runs[far]]] = seen[far, 0]
            shift *= problem.source.reduce(column_extents)[0] == problem.source.size
    else:
        table = np.empty((few.size, width + 1))
        expand(few.rows, frozen(np.arange(few.size)), frozen(np.ones(few.size)), frozen(shift), table)
        shift = np.sort(table[:, 1:], axis=0)[few.size // 2]
    return np.where(np.isfinite(shift), shift, 0)
