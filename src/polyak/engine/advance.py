"""The one loop behind every stochastic method."""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.iterates import Step, begin_step, end_step, flush, kick, margin
from polyak.engine.jit import kernel
from polyak.engine.loss import MARGIN, SLOPE, outputs, proximal, tile_slopes
from polyak.engine.order import fetch_entry, look_ahead
from polyak.engine.rows import Rows, squared_length
from polyak.engine.rules import looks_ahead, remembers


class Visits(NamedTuple):
    order: np.ndarray  # rows, in consecutive mini-batches
    batch: int
    mean_weight: float
    boosts: np.ndarray  # for each row, 1/(n × its chance of being drawn); empty if rows are equally likely
    table: np.ndarray  # [row, output]: the slope at the last visit, for rules that remember
    intercept: float  # 1 if there is one


@kernel
def advance(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    rule: Any,
    iterate: Any,
    visits: Visits,
    schedule: np.ndarray,
    tile: np.ndarray,
) -> None:
    """Take one step for each column of `schedule`, whose rows are the fields of `Step`. `tile` has a spare layer."""
    order, targets = visits.order, tile[-1, 0]
    for s in range(schedule.shape[1]):
        step = Step(schedule[0, s], schedule[1, s], schedule[2, s])
        first = s * visits.batch
        count = min(visits.batch, len(order) - first)
        for t in range(count):
            i, soon = order[first + t], look_ahead(rows, order, first + t, y, weights, offsets)
            fetch_entry(visits.table, soon)
            fetch_entry(visits.boosts, soon)
            targets[t] = y[i]
            for k in range(outputs(loss)):
                tile[MARGIN, k, t] = margin(iterate, rule, rows, i, k) + (offsets[i] if len(offsets) else 0.0)
        if not looks_ahead(rule):
            tile_slopes(loss, targets, count, tile)

        begin_step(iterate, rule, step)
        for t in range(count):
            i = order[first + t]
            weight = weights[i] / visits.mean_weight if len(weights) else 1.0
            boost = visits.boosts[i] if len(visits.boosts) else 1.0
            for k in range(outputs(loss)):
                z = tile[MARGIN, k, t]
                if looks_ahead(rule):
                    reach = step.size * weight * boost * (visits.intercept + squared_length(rows, i))
                    tile[SLOPE, k, t] = proximal(loss, y[i], z, reach, z)[0]
                slope = weight * tile[SLOPE, k, t] + 0 * z  # a margin that is not finite must spoil the iterate
                if remembers(rule):
                    slope, visits.table[i, k] = slope - visits.table[i, k], slope
                g = slope * (boost / count)
                kick(iterate, rule, step, rows, i, k, g, slope / len(y) if remembers(rule) else g)
        end_step(iterate, rule, step, rows, order[first : first + count], outputs(loss))
    flush(iterate, rule)


@kernel
def squared_lengths(rows: Rows, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = squared_length(rows, i)
