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
def look_ahead(rows: Rows, order: np.ndarray, t: int, y: np.ndarray, state: np.ndarray) -> int:
    """order[t], after asking for a later row with its target and its entry in `state`."""
    if t + 2 * _AHEAD < len(order):
        soon = order[t + _AHEAD]
        locate(rows, order[t + 2 * _AHEAD])
        fetch(rows, soon)
        prefetch(y, soon * 8)
        if len(state):
            prefetch(state, soon * state.strides[0])
    return order[t]
