"""The Hessian's entries between the levels of different categories. They are never stored: each row is one link."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import iadd
from typing import Any

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.machine import prefetch
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.design import Design
from polyak.objective.wide import AHEAD, WideLayout

LANES = 4  # columns of a table that are carried at once, so every table has a multiple of this many
_PAIRS_A_LEVEL, _FEW_PAIRS = 16, 1_000_000  # which keep the memory for distinct pairs linear in the levels

Weigh = Callable[[Block], np.ndarray]  # gives the rows' weighted curvatures, or nothing if all are 1
Place = tuple[int, int]  # a category's slot among a row's codes, and the code that has line 0 of its table


@dataclass(frozen=True)
class Links:
    """Products between tables of the largest category's levels and of the rest's. Each is one pass over the codes."""

    design: Design
    layout: WideLayout
    weigh: Weigh

    def to_largest(self, rest: np.ndarray) -> np.ndarray:
        """Sum, for each level of the largest category, its rows' weighted sums of these lines."""
        span = self.layout.spans[self.layout.by_size[0]]
        return self._summed((span.stop - span.start, rest.shape[1]), _to_largest, frozen(rest))

    def to_rest(self, largest: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """Sum, for each other level, its rows' weighted sums of their lines in `rest` less that in `largest`."""
        return self._summed(rest.shape, _to_rest, frozen(largest), frozen(rest))

    def pairs(self, category: int) -> Any:
        """Return the summed links from the largest category to another as a sparse matrix, or None if too many."""
        spans = [self.layout.spans[k] for k in (self.layout.by_size[0], category)]
        shape = tuple(span.stop - span.start for span in spans)
        self.design.reads.add(1.0)
        task = partial(_pairs, self.layout, self.weigh, category, shape)
        return self.design.source.reduce(task, partial(_add_pairs, _PAIRS_A_LEVEL * sum(shape) + _FEW_PAIRS))

    def _summed(self, shape: tuple[int, ...], loop: Callable[..., None], *tables: np.ndarray) -> np.ndarray:
        self.design.reads.add(1.0)
        add = partial(_carry, self.layout, self.weigh, loop, tables)
        return self.design.source.accumulate(partial(np.zeros, shape), add, iadd)


def rest_spans(layout: WideLayout) -> dict[int, slice]:
    """Say where each category but the largest lies in a table of the rest."""
    largest = layout.by_size[0]
    gone = layout.spans[largest].stop - layout.spans[largest].start
    moved = ((k, span, gone * (k > largest)) for k, span in enumerate(layout.spans) if k != largest)
    return {k: slice(span.start - shift, span.stop - shift) for k, span, shift in moved}


def _carry(
    layout: WideLayout,
    weigh: Weigh,
    loop: Callable[..., None],
    tables: tuple[np.ndarray, ...],
    out: np.ndarray,
    block: Block,
) -> None:
    codes = layout.codes(block.rows)

    def place(category: int, line: int) -> Place:
        return layout.slot(codes, category), layout.first + layout.spans[category].start - line

    others = tuple(place(k, span.start) for k, span in rest_spans(layout).items())
    loop(codes, frozen(weigh(block)), place(layout.by_size[0], 0), others, *tables, out)


def _pairs(layout: WideLayout, weigh: Weigh, category: int, shape: tuple[int, int], block: Block) -> Any:
    from scipy.sparse import csr_array

    rows, weights = layout.rows(block), weigh(block)
    ends = rows.levels(layout.by_size[0]), rows.levels(category)
    return csr_array((weights if len(weights) else np.ones(block.size), ends), shape)


def _add_pairs(most: int, a: Any, b: Any) -> Any:
    return None if a is None or b is None or (both := a + b).nnz > most else both


@inline
def _line(codes: np.ndarray, i: int, place: Place) -> Any:
    return uint64(codes[uint64(i), uint64(place[0])] - place[1])


@inline
def _ask_ahead(codes: np.ndarray, i: int, place: Place, table: np.ndarray) -> None:
    prefetch(table, np.int64(_line(codes, min(i + AHEAD, len(codes) - 1), place)) * table.strides[0])


@inline
def _lanes(table: np.ndarray, line: Any, c: Any) -> tuple[float, float, float, float]:
    return table[line, c], table[line, c + uint64(1)], table[line, c + uint64(2)], table[line, c + uint64(3)]


@inline
def _lane_sums(codes: np.ndarray, i: int, places: Any, table: np.ndarray, c: Any) -> tuple[float, float, float, float]:
    s0 = s1 = s2 = s3 = 0.0
    for place in places:
        v0, v1, v2, v3 = _lanes(table, _line(codes, i, place), c)
        s0, s1, s2, s3 = s0 + v0, s1 + v1, s2 + v2, s3 + v3
    return s0, s1, s2, s3


@inline
def _add_lanes(table: np.ndarray, line: Any, c: Any, weight: float, values: Any) -> None:
    for lane in range(LANES):
        table[line, c + uint64(lane)] += weight * values[lane]


@kernel
def _to_largest(
    codes: np.ndarray, weights: np.ndarray, own: Place, others: Any, rest: np.ndarray, out: np.ndarray
) -> None:
    for c in range(0, out.shape[1], LANES):
        for i in range(len(codes)):
            _ask_ahead(codes, i, own, out)
            sums = _lane_sums(codes, i, others, rest, uint64(c))
            _add_lanes(out, _line(codes, i, own), uint64(c), weights[i] if len(weights) else 1.0, sums)


@kernel
def _to_rest(
    codes: np.ndarray,
    weights: np.ndarray,
    own: Place,
    others: Any,
    largest: np.ndarray,
    rest: np.ndarray,
    out: np.ndarray,
) -> None:
    for c in range(0, out.shape[1], LANES):
        for i in range(len(codes)):
            _ask_ahead(codes, i, own, largest)
            s0, s1, s2, s3 = _lane_sums(codes, i, others, rest, uint64(c))
            v0, v1, v2, v3 = _lanes(largest, _line(codes, i, own), uint64(c))
            sums, weight = (s0 - v0, s1 - v1, s2 - v2, s3 - v3), weights[i] if len(weights) else 1.0
            for place in others:
                _add_lanes(out, _line(codes, i, place), uint64(c), weight, sums)
