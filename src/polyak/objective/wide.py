"""A design in two parts: its narrow columns, and the wide categories that follow them.

A wide category has too many levels for a matrix over them. What is known of the levels is kept in tables, as
[level, column], and the rows gather from these and scatter to them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.lanes import spread
from polyak.engine.machine import prefetch
from polyak.engine.rows import Coded, Dense, Rows, Sparse, entry, frozen, span
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.design import Design
from polyak.objective.quads import QUAD, in_quads, load_quad, store_quad
from polyak.objective.rows import DesignRows

AHEAD = 16  # rows between asking for a level's line of a table and using it
_PIECE_VALUES, _LEAST_PIECE = 1 << 17, 1024  # the rows of a piece stay in the cache, even once made dense


@dataclass(frozen=True)
class WideLayout:
    """Says where the wide categories lie. Their levels are numbered together from 0, in the order of their columns."""

    centring: Centring  # of the narrow columns
    spans: tuple[slice, ...]  # the levels of each category

    @classmethod
    def of(cls, design: Design) -> "WideLayout":
        first = design.wide[0].start
        spans = (slice(category.start - first, category.stop - first) for category in design.wide)
        return cls(Centring(frozen(design.centring.centre[:first].copy())), tuple(spans))

    @property
    def first(self) -> int:
        """This is the column of level 0."""
        return len(self.centring.centre)

    @property
    def narrow(self) -> int:
        """So many parameters, the intercept among them, come before the levels."""
        return self.first + 1

    @property
    def columns(self) -> int:
        """A table has a column for each narrow parameter and one to spare, in whole quads."""
        return in_quads(self.narrow + 1)

    @property
    def levels(self) -> int:
        return self.spans[-1].stop

    @property
    def by_size(self) -> list[int]:
        """The categories are listed from the largest down."""
        return sorted(range(len(self.spans)), key=lambda k: self.spans[k].start - self.spans[k].stop)

    def codes(self, rows: Rows) -> np.ndarray:
        """Return a view as [row, slot], whose last slots hold the column of each wide category."""
        if isinstance(rows, Coded):
            return rows.codes
        assert isinstance(rows, Sparse)  # in which each term of a fit fills the same slots of every row
        return rows.columns[rows.starts[0] : rows.starts[-1]].reshape(rows.shape[0], -1)

    def slot(self, codes: np.ndarray, category: int) -> int:
        return int(codes.shape[1]) - len(self.spans) + category

    def rows(self, block: Block) -> "WideRows":
        return WideRows(block, self.codes(block.rows), self)

    def pieces(self, block: Block) -> Iterator["WideRows"]:
        length = max(_LEAST_PIECE, _PIECE_VALUES // self.columns)
        return (self.rows(block.between(start, start + length)) for start in range(0, block.size, length))


@dataclass(frozen=True)
class WideRows:
    """Some rows at hand, with their narrow columns apart from their levels."""

    block: Block
    codes: np.ndarray
    layout: WideLayout

    @cached_property
    def narrow(self) -> DesignRows:
        rows, codes, first = self.block.rows, self.codes, self.layout.first
        kept = self.layout.slot(codes, 0)
        if isinstance(rows, Coded):
            rows = Coded(rows.numbers, frozen(codes[:, :kept]), first) if kept else Dense(rows.numbers)
        elif isinstance(rows, Sparse):
            values = rows.values[rows.starts[0] : rows.starts[-1]].reshape(codes.shape)[:, :kept]
            starts = frozen(kept * np.arange(len(codes) + 1), np.uint64)
            rows = Sparse(frozen(values.ravel()), frozen(codes[:, :kept].ravel()), starts, first)
        return DesignRows(self.block._replace(rows=rows), self.layout.centring)

    def levels(self, category: int) -> np.ndarray:
        """Give each row's level of one category, counting from 0 within it."""
        first = self.layout.first + self.layout.spans[category].start
        return self.codes[:, self.layout.slot(self.codes, category)].view(np.int32) - np.int32(first)

    def dense(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the centred narrow rows, in a table's columns, and their margins for the narrow theta as [1, row]."""
        tile, margins = np.empty((self.block.size, self.layout.columns)), np.empty((1, self.block.size))
        rows = self.narrow.block.rows
        _expand(rows, self.block.offsets, self.layout.centring.centre, frozen(theta[0]), tile, margins[0])
        return tile, margins

    def gather(self, table: np.ndarray, out: np.ndarray, factor: float = 1.0) -> None:
        """Add to each row of `out` this multiple of its levels' lines. Both have one column, or whole quads."""
        loop = _gather_quads if table.ndim > 1 else _gather
        loop(self.codes, self._slots, self.layout.first, frozen(table), factor, out)

    def scatter(self, values: np.ndarray, table: np.ndarray) -> None:
        """Add each row of `values` to its levels' lines of a table. Both have one column, or whole quads."""
        loop = _scatter_quads if table.ndim > 1 else _scatter
        loop(self.codes, self._slots, self.layout.first, frozen(values), table)

    @property
    def _slots(self) -> tuple[int, ...]:
        """As a tuple, their number is known when a loop over them is compiled."""
        return tuple(range(self.layout.slot(self.codes, 0), self.codes.shape[1]))


@inline
def _line(codes: np.ndarray, i: int, slot: int, first: int, table: np.ndarray) -> int:
    """Return the line of row i's level in a table, and ask for that of a later row."""
    later = codes[uint64(min(i + AHEAD, len(codes) - 1)), uint64(slot)]
    prefetch(table, (np.int64(later) - first) * table.strides[0])
    return int(np.int64(codes[uint64(i), uint64(slot)]) - first)


@kernel
def _expand(
    rows: Rows, offsets: np.ndarray, centre: np.ndarray, theta: np.ndarray, tile: np.ndarray, margins: np.ndarray
) -> None:
    for at in range(0, tile.size, QUAD):
        store_quad(tile, at, spread(0.0))
    for i in range(len(tile)):
        tile[uint64(i), 0], margin = 1.0, theta[0] + (offsets[i] if len(offsets) else 0.0)
        k, stop = span(rows, i)
        while k < stop:  # the compiler would prepare a `for` loop for long rows, which costs short ones double
            j, x = entry(rows, i, k)
            tile[uint64(i), j + uint64(1)] = x - centre[j]
            margin += (x - centre[j]) * theta[j + uint64(1)]
            k += uint64(1)
        margins[uint64(i)] = margin


@kernel
def _gather(codes: np.ndarray, slots: Any, first: int, table: np.ndarray, factor: float, out: np.ndarray) -> None:
    for i in range(len(codes)):
        total = 0.0
        for slot in slots:
            total += table[uint64(_line(codes, i, slot, first, table))]
        out[uint64(i)] += factor * total


@kernel
def _scatter(codes: np.ndarray, slots: Any, first: int, values: np.ndarray, table: np.ndarray) -> None:
    for i in range(len(codes)):
        for slot in slots:
            table[uint64(_line(codes, i, slot, first, table))] += values[uint64(i)]


@kernel
def _gather_quads(codes: np.ndarray, slots: Any, first: int, table: np.ndarray, factor: float, out: np.ndarray) -> None:
    width = table.shape[1]
    for c in range(0, width, QUAD):
        for i in range(len(codes)):
            total = load_quad(out, i * width + c)
            for slot in slots:
                total += spread(factor) * load_quad(table, _line(codes, i, slot, first, table) * width + c)
            store_quad(out, i * width + c, total)


@kernel
def _scatter_quads(codes: np.ndarray, slots: Any, first: int, values: np.ndarray, table: np.ndarray) -> None:
    width = table.shape[1]
    for c in range(0, width, QUAD):
        for i in range(len(codes)):
            added = load_quad(values, i * width + c)
            for slot in slots:
                at = _line(codes, i, slot, first, table) * width + c
                store_quad(table, at, load_quad(table, at) + added)
