"""The sandwich for rows whose errors are related within groups: gradients are summed by group, then squared."""

from functools import partial

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.inference.covariance import Evidence, Middle
from polyak.inference.sums import Scorer, pieces, with_references
from polyak.io.block import Block
from polyak.objective.problem import Problem

_TABLE_VALUES = 4_000_000  # clusters × parameters held at once; more clusters take turns, each row still read once


def cluster_middle(evidence: Evidence, problem: Problem, labels: np.ndarray, corrected: bool) -> Middle | str:
    """`corrected` applies the usual factor G/(G − 1) · (n − 1)/(n − p) for G clusters."""
    inverse, scorer, count = evidence.inverse, evidence.scorer, evidence.sums.count
    if not 0 <= labels.min() <= labels.max() < len(labels):
        labels = np.unique(labels, return_inverse=True)[1]
    sizes = np.bincount(labels)
    if (groups := int(np.count_nonzero(sizes))) < 2:
        return "all the rows are in one cluster"

    matrix, spread = np.zeros((inverse.rank, inverse.rank)), np.zeros(scorer.theta.shape[1])
    turn = max(1, _TABLE_VALUES // len(inverse.root))
    for first in range(0, len(sizes), turn):
        table = problem.design.source.reduce(partial(_gradients, scorer, labels, first, min(first + turn, len(sizes))))
        spread += table.any(axis=0).sum(axis=0)
        whitened = table.swapaxes(0, 1).reshape(-1, len(inverse.root)) @ inverse.root
        matrix += whitened.T @ whitened

    # A coefficient has only those clusters to go on in which its column occurs, and in which its reference does.
    spread[0] = groups
    spread = np.tile(with_references(problem, spread), scorer.outputs)
    if corrected:
        matrix *= groups / (groups - 1) * (count - 1) / (count - inverse.rank)
    description = f"cluster-robust ({'CR1' if corrected else 'CR0'}, {groups:,} clusters)"
    return Middle("cluster", description, matrix, np.maximum(spread - 1, 1), (spread < 2) & (inverse.diagonal > 0))


def _gradients(scorer: Scorer, labels: np.ndarray, first: int, stop: int, block: Block) -> np.ndarray:
    """The gradient of each cluster from `first` up to `stop`: [output, cluster, 1 + column]."""
    own = labels[block.first : block.first + block.size]
    table = np.zeros((scorer.outputs, stop - first, len(scorer.shift) + 1))
    for rows in pieces(block, scorer.shift, np.flatnonzero((own >= first) & (own < stop))):
        scores, places = scorer.scores(rows), frozen(own[rows.picks] - first, np.int64)
        for direction, out in zip(scores.directions, table, strict=True):
            factors = frozen(scores.copies * scores.importance * scores.slopes * direction)
            _add_by_group(block.rows, rows.picks, factors, places, scorer.shift, out)
    return table


@kernel
def _add_by_group(
    rows: Rows, picks: np.ndarray, factors: np.ndarray, groups: np.ndarray, shift: np.ndarray, out: np.ndarray
) -> None:
    for t in range(len(picks)):
        total = out[groups[t]]
        total[0] += factors[t]
        start, stop = span(rows, picks[t])
        for k in range(start, stop):
            j, x = entry(rows, picks[t], k)
            total[j + uint64(1)] += factors[t] * (x - shift[j])
