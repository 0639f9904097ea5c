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
from polyak.engine.machine import prefetch
from polyak.engine.rows import Coded, Dense, Rows, Sparse, entry, frozen, span
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.design import Design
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
        length = max(_LEAST_PIECE, _PIECE_VALUES // (self.narrow + 1))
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

    def margins(self, theta: np.ndarray, effects: np.ndarray | None) -> np.ndarray:
        """`theta` is for the narrow columns, and `effects` for the levels unless all are zero. Returns [1, row]."""
        margins = self.narrow.margins(theta)
        if effects is not None:
            self.gather(effects[:, None], margins.reshape(-1, 1))
        return margins

    def gather(self, table: np.ndarray, out: np.ndarray, factor: float = 1.0, column: int = 0) -> None:
        """Add to each row of `out` this multiple of its levels' lines of a table, from this column on."""
        _gather(self.codes, self._slots, self.layout.first, frozen(table), column, factor, out)

    def scatter(self, values: np.ndarray, table: np.ndarray) -> None:
        """Add each row of `values` to its levels' lines of a table."""
        _scatter(self.codes, self._slots, self.layout.first, frozen(values), table)

    def add_moments(self, curvatures: np.ndarray, slopes: np.ndarray, table: np.ndarray, gradient: np.ndarray) -> None:
        """Add curvature·u and then the slope to the lines of each row's levels, and slope·u to the gradient."""
        rows, centre = self.narrow.block.rows, self.layout.centring.centre
        _add_moments(rows, centre, self.codes, self._slots, frozen(curvatures), frozen(slopes), table, gradient)

    @property
    def _slots(self) -> tuple[int, ...]:
        """As a tuple, their number is known when a loop over them is compiled."""
        return tuple(range(self.layout.slot(self.codes, 0), self.codes.shape[1]))


@inline
def _line(codes: np.ndarray, i: int, slot: int, first: int, table: np.ndarray) -> Any:
    """Return the place of row i's level in a table, and ask for that of a later row."""
    later = codes[uint64(min(i + AHEAD, len(codes) - 1)), uint64(slot)]
    prefetch(table, (np.int64(later) - first) * table.strides[0])
    return uint64(codes[uint64(i), uint64(slot)] - first)


@kernel
def _gather(
    codes: np.ndarray, slots: Any, first: int, table: np.ndarray, column: int, factor: float, out: np.ndarray
) -> None:
    for c in range(out.shape[1]):  # the first column brings the lines into the cache, and the others find them there
        for i in range(len(codes)):
            total = 0.0
            for slot in slots:
                total += table[_line(codes, i, slot, first, table), uint64(column + c)]
            out[uint64(i), uint64(c)] += factor * total


@kernel
def _scatter(codes: np.ndarray, slots: Any, first: int, values: np.ndarray, table: np.ndarray) -> None:
    for c in range(values.shape[1]):
        for i in range(len(codes)):
            for slot in slots:
                table[_line(codes, i, slot, first, table), uint64(c)] += values[uint64(i), uint64(c)]


@kernel
def _add_moments(
    rows: Rows,
    centre: np.ndarray,
    codes: np.ndarray,
    slots: Any,
    curvatures: np.ndarray,
    slopes: np.ndarray,
    table: np.ndarray,
    gradient: np.ndarray,
) -> None:
    first, one = len(centre), uint64(1)
    for i in range(len(codes)):
        curvature, slope = curvatures[i], slopes[i]
        gradient[0] += slope
        for slot in slots:
            level = _line(codes, i, slot, first, table)
            table[level, 0] += curvature
            table[level, uint64(first + 1)] += slope
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            x -= centre[j]
            gradient[j + one] += slope * x
            for slot in slots:
                table[uint64(codes[uint64(i), uint64(slot)] - first), j + one] += curvature * x
