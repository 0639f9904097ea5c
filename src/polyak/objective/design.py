"""The design matrix, wherever its rows are. It owns the centring of its columns, and counts how often it is read.

Every theta, step, gradient and Hessian that goes with a design is for the rows (1, x − centre). Centring keeps a column
such as a timestamp from cancelling against the intercept. `design.centring` converts to and from the user's columns.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from polyak.engine.classes import suits_table, sweep_classes
from polyak.engine.loss import CURVATURE, Loss
from polyak.engine.rows import Coded, Dense, Rows, Sparse, frozen
from polyak.engine.select import select_columns, transposed_gram
from polyak.engine.sweep import NO_CURVATURES, RowCurvatures, new_tile, sweep
from polyak.engine.threads import in_parallel
from polyak.features.dataset import Category, Crossing
from polyak.io.arrays import check_finite
from polyak.io.block import Block
from polyak.io.source import MemorySource, Source, add_up
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows, loss_terms

T = TypeVar("T")

_KEPT_ROWS, _KEPT_VALUES = 250_000, 4_000_000  # the most that a sample of rows out of memory may hold
_CENTRE_ROWS = 15  # a centre need only lie among its column's values
_FAR_FROM_ZERO = 30  # ranges, beyond which a sparse column loses enough digits to be worth centring


@dataclass
class Reads:
    """A count of passes. A design that stands in for part of another also adds its `share` to that one's count."""

    count: float = 0.0
    parent: "Reads | None" = None
    share: float = 0.0

    def add(self, passes: float) -> None:
        self.count += passes
        if self.parent:
            self.parent.add(passes * self.share)


class Targets(NamedTuple):
    """Sums over the rows that need no columns."""

    weight: float
    totals: np.ndarray  # Σ weight·y; for softmax, the weight of each class
    squares: float  # Σ weight·y²
    offsets: float  # Σ weight·offset
    exposure: float  # Σ weight·exp(offset)
    lightest: float  # the least weight


class Collector(Protocol):
    """A job that rides along with a pass, to learn about the curvature without another read."""

    def prepare(self, rows: DesignRows) -> RowCurvatures: ...

    def digest(self, rows: DesignRows, found: RowCurvatures) -> Any:
        """Return a result that adds across blocks."""


class Design:
    """`reduce`, `sweep`, `blocks` and `visit` count towards `reads`. `scan` and samples, of bounded size, do not."""

    crossings: Sequence[Crossing] = ()  # like `categories`, what is known of how the columns depend on each other
    vocabularies: Sequence[range] = ()  # runs of columns that share one unit
    nested: dict[tuple[int, bool], bool]  # whether the category at this column lies within clusters, wholly or mostly
    _targets: Targets | None
    _counts: np.ndarray | None
    _grams: dict[tuple[Centring, bool], np.ndarray]

    def __init__(
        self,
        source: Source,
        intercept: bool = True,
        categories: Sequence[Category] = (),
        outputs: int = 1,
        seed: int = 0,
        centring: Centring | None = None,
    ) -> None:
        self.has_intercept, self.categories, self.outputs, self.seed = intercept, categories, outputs, seed
        self.reads, self._origin = Reads(), source
        self._hold(source)
        self.centring = centring or Centring(frozen(self._typical_values() if intercept else np.zeros(self.width)))

    @property
    def in_memory(self) -> bool:
        return self.source.resident is not None

    @property
    def wide(self) -> Sequence[Category]:
        """The absorbed and shrunk categories, if theirs are the last columns, so that they can be eliminated."""
        wide = [category for category in self.categories if category.is_wide]
        return wide if wide and wide[-1].stop == self.width else ()

    @property
    def storage(self) -> Rows:
        """Some rows that show how all are stored."""
        return (self.source.resident or self.sample(_CENTRE_ROWS).block).rows

    @property
    def targets(self) -> Targets:
        if self._targets is None:
            self._targets = self.scan(partial(_sum_targets, self.outputs), _merge_targets)
        return self._targets

    @property
    def weight(self) -> float:
        return self.targets.weight

    @property
    def counts(self) -> np.ndarray:
        """How many rows store each column. Like the targets' sums, this counts as part of loading the rows."""
        if self._counts is None:
            self._counts = self.source.reduce(_count_stored)
        return self._counts

    def rows(self, block: Block) -> DesignRows:
        return DesignRows(block, self.centring)

    def sample(self, size: int) -> DesignRows:
        """About `size` rows. Rows out of memory are sampled once, and later requests draw on that sample."""
        return self.rows(self._sample(size))

    def reduce(self, task: Callable[[DesignRows], T], combine: Callable[[T, T], T] = add_up) -> T:
        """One pass, on all threads or workers, that combines task(rows) over the blocks. The task must pickle."""
        self.reads.add(1.0)
        return self.source.reduce(partial(_on_rows, task, self.centring), combine)

    def scan(self, task: Callable[[Block], T], combine: Callable[[T, T], T] = add_up) -> T:
        """Reduce a task that reads targets, weights and offsets only. That is no pass, and too quick for threads."""
        return task(self.source.resident) if self.source.resident else self.source.reduce(task, combine)

    def sweep(self, loss: Loss, theta: np.ndarray, gradient: bool, collector: Collector | None) -> Any:
        """One pass for the three sums of `engine.sweep`, the summed gradient, and what the collector found."""
        return self.reduce(partial(sweep_rows, loss, theta, gradient, collector))

    def gram(self, single: bool = False) -> np.ndarray:
        """The weighted mean of the rows' outer products, read-only. `single` allows float32 products.

        The rank, the solver and the error bars may all want it, so the one pass that it takes is not repeated.
        """
        if not self.has_gram(single):
            self._grams[self.centring, single] = frozen(self.reduce(partial(_gram, single)) / self.weight)
        return self._grams[self.centring, not self.has_gram()]

    def has_gram(self, single: bool = False) -> bool:
        return (self.centring, False) in self._grams or (self.centring, single) in self._grams

    def constant_hessian(self, loss: Loss, single: bool = False) -> np.ndarray:
        """The Hessian of a quadratic loss's mean, which is a multiple of the `gram`."""
        curvature = loss.max_curvature or loss_terms(loss, np.zeros(1), np.zeros((1, 1)))[CURVATURE, 0, 0]
        return curvature * self.gram(single)

    def blocks(self, rng: np.random.Generator | None = None) -> Iterator[Block]:
        """One pass, a block at a time, which is shuffled if there is a generator."""
        for block in self.source.blocks() if rng is None else self.source.shuffled(rng):
            self.reads.add(block.size / self.size)
            yield block

    def visit(self, count: int | None = None) -> DesignRows:
        """All the rows, which must be in memory, for work that reads `count` of them, or each one once."""
        assert self.source.resident is not None
        self.reads.add(1.0 if count is None else count / self.size)
        return self.rows(self.source.resident)

    def row_products(self, scale: np.ndarray) -> np.ndarray:
        """The inner products of all pairs of rows, without the intercept and with each column scaled."""
        tasks = transposed_gram(self.visit().block.rows, self.centring.centre, scale)
        return sum(in_parallel(lambda task: task(), tasks))  # type: ignore[return-value]

    def check_finite(self) -> None:
        """Raise InputError if the rows hold NaN or infinity. Call it when a sum comes out as one."""
        self._origin.reduce(check_finite)

    def on(self, block: Block) -> "Design":
        """Other rows in the same coordinates, such as a sample or a fold. Reading them is not reading these."""
        other = copy(self)
        other.reads = Reads()
        if block is not self.source.resident:  # or else it shares what is known of them
            other._hold(MemorySource(block))
        return other

    def map(self, change: Callable[[Block], Block], centred: bool = True) -> "Design":
        """The same rows, changed block by block. If the change makes new columns, those are not `centred`."""
        other = copy(self)
        other._hold(self.source.map(change))
        return other if centred else other._in_new_columns()

    def where(self, keep: Callable[[DesignRows], np.ndarray]) -> "Design":
        """A copy of the rows that `keep` marks. Reading them counts in proportion to their number."""
        other = copy(self)
        self.reads.add(1.0)
        other._hold(self.source.where(partial(_on_rows, keep, self.centring)))
        other.reads = Reads(parent=self.reads, share=other.size / self.size)
        return other

    def uncentred(self) -> "Design":
        """The same rows in the user's own coordinates."""
        other = copy(self)
        other.centring = Centring(frozen(np.zeros(self.width)))
        return other

    def restated(self, block: Block) -> "Design":
        """Rows in new columns that stand in for these, so that reading them counts in proportion to their size."""
        other = self.on(block)._in_new_columns()
        other.reads = Reads(parent=self.reads, share=other.stored / max(self.stored, 1))
        return other

    def select(self, columns: np.ndarray) -> "Design":
        """A copy of some columns."""
        block = self.visit().block
        other = self.restated(block._replace(rows=select_columns(block.rows, columns)))
        other.centring, other._targets = Centring(frozen(self.centring.centre[columns])), self.targets
        return other

    def first_columns(self, count: int) -> "Design":
        """The columns of the first few terms. Rows that are out of memory stay there."""
        other = self.map(partial(_first_columns, count))
        other.centring, other._targets = Centring(frozen(self.centring.centre[:count])), self._targets
        other.categories = [category for category in self.categories if category.stop <= count]
        other.vocabularies = [words for words in self.vocabularies if words.stop <= count]
        return other

    def _hold(self, source: Source) -> None:
        self.source, self.size, self.width, self.stored = source, source.size, source.width, source.stored
        self.nested, self._targets, self._counts, self._grams = {}, None, None, {}
        self._kept = source if source.resident else None

    def _in_new_columns(self) -> "Design":
        self.categories = self.crossings = ()
        return self.uncentred()

    def _sample(self, size: int) -> Block:
        if self._kept is None:
            affordable = _KEPT_VALUES * self.size // max(self.stored, self.size)
            self._kept = MemorySource(self.source.sample(min(affordable, _KEPT_ROWS), self.seed))
        return self._kept.sample(size, self.seed)

    def _typical_values(self) -> np.ndarray:
        """Medians of a few rows, for the columns that every row stores. They ignore outliers, unlike means."""
        centre, few = np.zeros(self.width), self._sample(_CENTRE_ROWS)
        if few.size and isinstance(few.rows, Sparse):
            stored = slice(few.rows.starts[0], few.rows.starts[-1])
            order = np.argsort(few.rows.columns[stored])
            columns, values = few.rows.columns[stored][order], few.rows.values[stored][order]
            # A column that all these rows store fills a run of that length.
            runs = np.flatnonzero(columns[few.size - 1 :] == columns[: max(0, len(columns) - few.size + 1)])
            seen = values[runs[:, None] + np.arange(few.size)].astype(float)
            far = (np.abs(seen[:, 0]) > _FAR_FROM_ZERO * np.ptp(seen, axis=1)) & (seen != 1).any(axis=1)
            if far.any():  # rare, so worth a look to check that no row leaves these out
                centre[columns[runs[far]]] = seen[far, 0]
                centre *= self.counts == self.size
        elif few.size:
            numbers = few.rows.numbers if isinstance(few.rows, Coded) else few.rows[0]
            centre[: numbers.shape[1]] = np.sort(numbers, axis=0)[few.size // 2]
        return np.where(np.isfinite(centre), centre, 0)


def _on_rows(task: Callable[[DesignRows], T], centring: Centring, block: Block) -> T:
    return task(DesignRows(block, centring))


def _gram(single: bool, rows: DesignRows) -> np.ndarray:
    return rows.gram(rows.weights, single)


def _count_stored(block: Block) -> np.ndarray:
    return DesignRows.uncentred(block).extents()[0]


def sweep_rows(
    loss: Loss, theta: np.ndarray, with_gradient: bool, collector: Collector | None, rows: DesignRows
) -> Any:
    """What `Design.sweep` sums, for one whole block."""
    plain = rows.centring.uncentred(theta)
    gradient, block = np.zeros(plain.shape if with_gradient else (0, 0)), rows.block
    found = collector.prepare(rows) if collector else NO_CURVATURES
    if suits_table(block.rows, len(plain)) and not (len(block.offsets) or len(found.sizes)):
        sums = sweep_classes(*block[:3], plain, gradient, found)
    else:
        sums = sweep(*block[:4], loss.part, frozen(plain), new_tile(len(plain), block.rows), gradient, found)
    with np.errstate(all="ignore"):  # a trial point may overflow; the caller then rejects it
        gradient = rows.centring.centred_gradient(gradient) if with_gradient else gradient
        return sums, gradient, collector.digest(rows, found) if collector else None


def _first_columns(count: int, block: Block) -> Block:
    if not isinstance(rows := block.rows, Coded):
        return block._replace(rows=select_columns(rows, np.arange(count)))
    codes = frozen(rows.codes[:, : np.count_nonzero(rows.codes[:1] < count)])
    return block._replace(rows=Coded(rows.numbers, codes, count) if codes.size else Dense(rows.numbers))


def _sum_targets(outputs: int, block: Block) -> Targets:
    weights, weight = block.weights if len(block.weights) else None, block.total_weight
    weighted = block.y if weights is None else weights * block.y
    totals = np.bincount(block.y.astype(int), weights, outputs) if outputs > 1 else weighted.sum(keepdims=True)
    with np.errstate(over="ignore"):  # only a log link uses the exposure
        both = np.array([block.offsets, np.exp(block.offsets)]) @ block.full_weights() if len(block.offsets) else None
        squares = float(weighted @ block.y)
    offsets, exposure = (0.0, weight) if both is None else both.tolist()
    return Targets(weight, totals, squares, offsets, exposure, 1.0 if weights is None else float(weights.min()))


def _merge_targets(a: Targets, b: Targets) -> Targets:
    return add_up(a, b)._replace(lightest=min(a.lightest, b.lightest))
