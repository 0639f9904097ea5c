"""The Hessian's entries between the levels of different categories. They are never stored: each row is one link."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import iadd
from typing import Any

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.lanes import spread
from polyak.engine.machine import prefetch
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.design import Design
from polyak.objective.quads import QUAD, load_quad, new_table, store_quad
from polyak.objective.wide import AHEAD, WideLayout

_PAIRS_A_LEVEL, _FEW_PAIRS = 16, 1_000_000  # which keep the memory for distinct pairs linear in the levels

Weigh = Callable[[Block], np.ndarray]  # gives the rows' weighted curvatures, or nothing if all are 1
Place = tuple[int, int]  # a category's slot among a row's codes, and the code that has line 0 of its table


@dataclass(frozen=True)
class Links:
    """Products between tables of the largest category's levels and of the rest's. Each is one pass over the codes.

    A table's columns must make whole quads.
    """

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
        return self.design.source.accumulate(partial(new_table, *shape), add, iadd)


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
def _start(codes: np.ndarray, i: int, place: Place, table: np.ndarray) -> int:
    """Return the flat position of row i's line of a table."""
    return (np.int64(codes[uint64(i), uint64(place[0])]) - place[1]) * table.shape[1]


@inline
def _ask_ahead(codes: np.ndarray, i: int, place: Place, table: np.ndarray, c: int) -> None:
    prefetch(table, (_start(codes, min(i + AHEAD, len(codes) - 1), place, table) + c) * table.itemsize)


@inline
def _sum(codes: np.ndarray, i: int, places: Any, table: np.ndarray, c: int) -> Any:
    total = spread(-0.0)  # which, unlike 0, the compiler may drop from a sum
    for place in places:
        total += load_quad(table, _start(codes, i, place, table) + c)
    return total


@kernel
def _to_largest(
    codes: np.ndarray, weights: np.ndarray, own: Place, others: Any, rest: np.ndarray, out: np.ndarray
) -> None:
    for c in range(0, out.shape[1], QUAD):
        for i in range(len(codes)):
            _ask_ahead(codes, i, own, out, c)
            at, weight = _start(codes, i, own, out) + c, spread(weights[uint64(i)] if len(weights) else 1.0)
            store_quad(out, at, load_quad(out, at) + weight * _sum(codes, i, others, rest, c))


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
    for c in range(0, out.shape[1], QUAD):
        for i in range(len(codes)):
            _ask_ahead(codes, i, own, largest, c)
            left = _sum(codes, i, others, rest, c) - load_quad(largest, _start(codes, i, own, largest) + c)
            weight = spread(weights[uint64(i)] if len(weights) else 1.0)
            for place in others:
                at = _start(codes, i, place, out) + c
                store_quad(out, at, load_quad(out, at) + weight * left)
