"""Stochastic dual coordinate ascent (Shalev-Shwartz & Zhang 2013).

Each row keeps a slope sᵢ, and w = −Σ vᵢ sᵢ xᵢ / (V·l2). A visit moves sᵢ to the best value given all the others.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.loss import proximal, value
from polyak.engine.order import look_ahead
from polyak.engine.rows import Rows, add, dot, entry, span


class DualState(NamedTuple):
    theta: np.ndarray  # (b, w)
    duals: np.ndarray  # for each row: its slope, that slope's conjugate, and Σⱼ stepsⱼ xⱼ² (NaN until first seen)
    steps: np.ndarray  # 1/(V·l2) for each column, or a single number for all
    intercept_step: float  # the intercept moves as if it had a ridge around where the epoch began


@kernel
def ascend(
    rows: Rows, y: np.ndarray, weights: np.ndarray, offsets: np.ndarray, loss: Any, order: np.ndarray, state: DualState
) -> float:
    """Visit these rows. Returns the sum of their shares of the duality gap, each as it was just before its visit."""
    w, intercept, steps, gap = state.theta[1:], state.theta[0], state.steps, 0.0
    for t in range(len(order)):
        i = look_ahead(rows, order, t, y, state.duals)
        own, weight = state.duals[i], weights[i] if len(weights) else 1.0
        z = dot(rows, i, w) + intercept + (offsets[i] if len(offsets) else 0.0)
        start, stop = span(rows, i)
        if own[2] != own[2]:
            size = 0.0
            for k in range(start, stop):
                j, x = entry(rows, i, k)
                size += x * x * (steps[j] if len(steps) > 1 else steps[0])
            own[2] = size
        old, reach = own[0], weight * (own[2] + state.intercept_step)
        gap += weight * (value(loss, y[i], z) + own[1] - old * z)
        own[0], own[1] = proximal(loss, y[i], z + reach * old, reach, z)
        move = weight * (old - own[0])
        if move == 0:
            continue
        intercept += move * state.intercept_step
        if len(steps) == 1:
            add(rows, i, move * steps[0], w)
        else:
            for k in range(start, stop):
                j, x = entry(rows, i, k)
                w[j] += move * x * steps[j]
    state.theta[0] = intercept
    return gap
