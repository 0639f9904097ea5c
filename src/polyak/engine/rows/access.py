"""What loops may ask of any rows. Most have a plain form in terms of `span` and `entry`, which a storage may better."""

from typing import Any

import numpy as np

from polyak.engine.jit import generic, inline
from polyak.engine.machine import CACHE_LINE, prefetch


def frozen(array: Any, dtype: Any = None) -> np.ndarray:
    """A C-ordered, read-only view, so that writable and read-only input share one compiled kernel."""
    view = np.ascontiguousarray(array, dtype).view()
    view.setflags(write=False)
    return view


@generic
def span(rows: Any, i: Any) -> tuple[Any, Any]:
    """The range of positions that `entry` accepts for row i."""
    raise NotImplementedError


@generic
def entry(rows: Any, i: Any, k: Any) -> tuple[Any, Any]:
    """The column and value at position k of row i."""
    raise NotImplementedError


@generic
def fetch(rows: Any, i: Any) -> None:
    """Start loading row i. Shuffled access is bound by memory latency unless rows are asked for early."""


@generic
def locate(rows: Any, i: Any) -> None:
    """Start loading whatever `fetch` must read to find row i."""


@generic
def dot(rows: Any, i: Any, w: np.ndarray) -> float:
    """xᵢ·w."""
    summed = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        summed += x * w[j]
    return summed


@generic
def add(rows: Any, i: Any, factor: float, out: np.ndarray) -> None:
    """out += factor·xᵢ."""
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        out[j] += factor * x


@generic
def add_twice(rows: Any, i: Any, a: float, first: np.ndarray, b: float, second: np.ndarray) -> None:
    """first += a·xᵢ and second += b·xᵢ, in one walk along the row."""
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        first[j] += a * x
        second[j] += b * x


@generic
def write_centred(rows: Any, i: Any, factor: float, shift: np.ndarray, out: np.ndarray) -> None:
    """Write factor·(xᵢ − shift) at the start of `out`, with zeros for the columns that the row leaves out."""
    for j in range(len(shift)):
        out[j] = 0
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        out[j] = factor * (x - shift[j])


@generic
def squared_length(rows: Any, i: Any) -> float:
    summed = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        summed += entry(rows, i, k)[1] ** 2
    return summed


@inline
def distance(rows: Any, i: Any, shift: np.ndarray, precision: np.ndarray) -> float:
    summed = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        summed += precision[j] * (x - shift[j]) * (x - shift[j])
    return summed


@generic
def distances(rows: Any, first: int, count: int, shift: np.ndarray, precision: np.ndarray, out: np.ndarray) -> None:
    """Σⱼ precisionⱼ(xⱼ − shiftⱼ)² over the stored values, for `count` consecutive rows."""
    for t in range(count):
        out[t] = distance(rows, first + t, shift, precision)


@generic
def products(rows: Any, first: int, count: int, w: np.ndarray, out: np.ndarray) -> None:
    """`dot` for `count` consecutive rows."""
    for t in range(count):
        out[t] = dot(rows, first + t, w)


@generic
def accumulate(rows: Any, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
    """`add` for `count` consecutive rows."""
    for t in range(count):
        add(rows, first + t, factors[t], out)


@inline
def all_products(rows: Any, first: int, count: int, theta: np.ndarray, outputs: int, out: np.ndarray) -> None:
    """`products` for each output of theta[output, 1 + column], without its intercept."""
    for k in range(outputs):
        products(rows, first, count, theta[k, 1:], out[k])


@inline
def accumulate_all(rows: Any, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
    """`accumulate` for each output of out[output, 1 + column]."""
    for k in range(len(out)):
        accumulate(rows, first, count, factors[k], out[k, 1:])


@inline
def fetch_bytes(array: np.ndarray, start: Any, size: Any) -> None:
    # The hardware follows a long row by itself once it has seen the start.
    for byte in range(start, start + min(size, 32 * CACHE_LINE) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(array, byte)
