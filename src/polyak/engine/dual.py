"""Stochastic dual coordinate ascent (Shalev-Shwartz & Zhang 2013).

Each row keeps a slope sᵢ for each output, and w = −Σ vᵢ sᵢ xᵢ / (V·l2). A visit moves sᵢ to the best value given all
the others. A row's share of the duality gap is vᵢ·(loss(z) + conjugate(sᵢ) − sᵢ·z), which a visit brings to zero.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from polyak.engine.classes import add_to_line, class_margins, softmax
from polyak.engine.jit import generic, inline, kernel
from polyak.engine.loss import proximal, value
from polyak.engine.machine import log
from polyak.engine.order import fetch_entry, look_ahead
from polyak.engine.rows import Rows, add, dot, entry, span, squared_length

CONJUGATE, SIZE = range(2)  # of a row's records: the conjugate of its slopes, and Σⱼ stepsⱼ xⱼ² (NaN until first used)

_MOST_FOCUSED = 0.4  # the share of the rows beyond which the gap is too evenly spread for a second look to pay
_LINEAR_CHANGE = 0.25  # a change in a log-probability that is small enough to be taken to first order
_MOST_NEWTON_STEPS = 50  # for one row, where one or two are usual


class DualState(NamedTuple):
    """The state for a loss with one output."""

    table: np.ndarray  # the parameters, as [1 + column, output]
    slopes: np.ndarray  # [row, output]
    records: np.ndarray  # [row, CONJUGATE or SIZE]
    steps: np.ndarray  # 1/(V·l2) for each column, or a single number for all
    intercept_steps: np.ndarray  # an intercept moves as if it had a ridge around where the epoch began

    def visit(self, rows: Rows, i: int, loss: Any, y: float, weight: float, offset: float, negligible: float) -> float:
        w, own, old = self.table[1:].reshape(-1), self.records[i], self.slopes[i, 0]
        z = dot(rows, i, w) + self.table[0, 0] + offset
        gap = weight * (value(loss, y, z) + own[CONJUGATE] - old * z)
        if gap < negligible:
            return gap
        reach = weight * (_size(rows, i, self.steps, own) + self.intercept_steps[0])
        self.slopes[i, 0], own[CONJUGATE] = proximal(loss, y, z + reach * old, reach, z)
        move = weight * (old - self.slopes[i, 0])
        self.table[0, 0] += move * self.intercept_steps[0]
        if len(self.steps) == 1:
            add(rows, i, move * self.steps[0], w)
        else:
            start, stop = span(rows, i)
            for k in range(start, stop):
                j, x = entry(rows, i, k)
                w[j] += move * x * self.steps[j]
        return gap


class SoftmaxDualState(NamedTuple):
    """The same for softmax. The outputs are padded by `class_table` with classes that have no chance."""

    table: np.ndarray
    slopes: np.ndarray
    records: np.ndarray
    steps: np.ndarray
    intercept_steps: np.ndarray
    scratch: np.ndarray  # five lines

    def visit(self, rows: Rows, i: int, loss: Any, y: float, weight: float, offset: float, negligible: float) -> float:
        own, slopes, label = self.records[i], self.slopes[i], int(y)
        z, chances, reaches, centre = self.scratch[0], self.scratch[1], self.scratch[2], self.scratch[3]
        class_margins(rows, i, self.table, z)
        log_sum = softmax(z, chances)
        gap = log_sum - z[label] + own[CONJUGATE]
        for c in range(len(z)):
            gap -= slopes[c] * z[c]
        if weight * gap < negligible:
            return weight * gap
        size, moves = _size(rows, i, self.steps, own), self.scratch[4]
        for c in range(len(z)):
            reaches[c] = weight * (size + self.intercept_steps[c])
            centre[c] = z[c] + reaches[c] * (slopes[c] + (c == label))
        own[CONJUGATE] = _softmax_proximal(centre, reaches, z, log_sum, chances, moves)
        for c in range(len(z)):
            slope = chances[c] - (c == label)
            moves[c], slopes[c] = weight * (slopes[c] - slope), slope
            self.table[0, c] += moves[c] * self.intercept_steps[c]
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            add_to_line(self.table, j + uint64(1), x * self.steps[j if len(self.steps) > 1 else uint64(0)], moves)
        return weight * gap


@generic
def visit(state: Any, rows: Rows, i: int, loss: Any, y: float, weight: float, offset: float, negligible: float) -> Any:
    """Return row i's share of the gap, and remove it unless it is negligible."""
    raise NotImplementedError


@kernel
def ascend(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    state: Any,
    order: np.ndarray,
    gaps: np.ndarray,
    negligible: float,
    most_visits: int,
) -> tuple[float, int]:
    """Visit the rows in `order`, and go on with those whose gap stays above the first round's mean.

    A weak ridge leaves a few rows that are alike but for their targets, and that need many visits to settle between
    them. They keep their order, as a row that came twice running would look settled. Returns the summed gap of the
    first round and the number of visits. `order` and `gaps` are overwritten.
    """
    size = count = len(order)
    visits, first_gap = 0, 0.0
    while True:
        for t in range(count):
            i, soon = order[t], look_ahead(rows, order[:count], t, y, weights, offsets)
            fetch_entry(state.records, soon)
            fetch_entry(state.slopes, soon)
            weight, offset = weights[i] if len(weights) else 1.0, offsets[i] if len(offsets) else 0.0
            gaps[t] = visit(state, rows, i, loss, y[i], weight, offset, negligible)
            first_gap += 0.0 if visits else gaps[t]
        visits, kept = visits + count, 0
        for t in range(count):
            order[kept] = order[t]
            kept += gaps[t] * size > first_gap
        if not 0 < kept <= min(_MOST_FOCUSED * size, most_visits - visits):
            return first_gap, visits
        count = kept


@inline
def _size(rows: Rows, i: int, steps: np.ndarray, records: np.ndarray) -> float:
    if records[SIZE] != records[SIZE]:
        size = 0.0
        start, stop = span(rows, i)
        if len(steps) == 1:
            size = steps[0] * squared_length(rows, i)
        else:
            for k in range(start, stop):
                j, x = entry(rows, i, k)
                size += x * x * steps[j]
        records[SIZE] = size
    return records[SIZE]


@inline
def _softmax_proximal(
    centre: np.ndarray, reaches: np.ndarray, z: np.ndarray, log_sum: float, chances: np.ndarray, changes: np.ndarray
) -> float:
    """Solve z = centre − reaches·softmax(z) by Newton's method, from a z whose `softmax` is given.

    Leaves the solution's probabilities p in `chances`, and returns Σ p ln p.
    """
    for _ in range(_MOST_NEWTON_STEPS):
        pull = give = far = 0.0
        for c in range(len(z)):
            changes[c] = centre[c] - z[c] - reaches[c] * chances[c]
            share = chances[c] / (1 + reaches[c] * chances[c])
            pull, give = pull + share * changes[c], give + share
        common = pull / give  # which keeps the sum of the probabilities at 1
        for c in range(len(z)):
            changes[c] = (changes[c] - common) / (1 + reaches[c] * chances[c])
            far += abs(changes[c]) > _LINEAR_CHANGE
        if far == 0:
            break
        for c in range(len(z)):  # a rise is linear in the probability and a fall in its log, so neither overshoots
            z[c] += log(1 + changes[c]) if changes[c] > 0 else changes[c]
            changes[c] = 0.0
        log_sum = softmax(z, chances)
    conjugate = 0.0
    for c in range(len(z)):
        change = changes[c]
        # The series of (1 + c)·ln(1 + c), with its last term rounded up so that the dual stays a lower bound.
        entropy = change * (1 + change * (1 / 2 - change * (1 / 6 - change / 10)))
        conjugate += chances[c] * ((1 + change) * (z[c] - log_sum) + entropy)
        chances[c] *= 1 + change
    return conjugate
