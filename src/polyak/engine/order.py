"""Visiting rows in a random order without waiting for memory."""

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.machine import prefetch, uniform
from polyak.engine.rows import Rows, fetch, locate

_AHEAD = 6


@kernel
def shuffle(order: np.ndarray, key: int) -> None:
    """Fisher-Yates, in place. About three times as fast as NumPy's, which matters beside a cheap epoch."""
    for t in range(len(order) - 1, 0, -1):
        other = int(uniform(key + t) * (t + 1))
        order[t], order[other] = order[other], order[t]


@inline
def look_ahead(rows: Rows, order: np.ndarray, t: int, y: np.ndarray, weights: np.ndarray, offsets: np.ndarray) -> int:
    """Ask for a row that comes a little after order[t], with all that a block holds for it, and return that row."""
    last = len(order) - 1
    soon = order[min(t + _AHEAD, last)]
    locate(rows, order[min(t + 2 * _AHEAD, last)])
    fetch(rows, soon)
    fetch_entry(y, soon)
    fetch_entry(weights, soon)
    fetch_entry(offsets, soon)
    return soon


@inline
def fetch_entry(array: np.ndarray, i: int) -> None:
    """A single array that is left out would make every step wait for memory."""
    if len(array):
        prefetch(array, i * array.strides[0])
