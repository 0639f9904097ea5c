"""The sandwich for rows whose errors are related within groups: gradients are summed by group, then squared.

Among many clusters, only those of high leverage repay the jackknife, and the others get the usual factor of CR1.
"""

from functools import partial

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.inference.bread import Bread
from polyak.inference.jackknife import Cluster, jackknifed
from polyak.inference.leverage import LEAST_RESIDUAL, STANDS_OUT, Leverage, Meat, sketched
from polyak.inference.sums import TINY, Scorer, Sums, pieces
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows

_TABLE_VALUES = 4_000_000  # clusters × parameters held at once; more clusters take turns
_FEW = 150  # clusters that are all jackknifed; among more, CR1's intervals are within 2% for an ordinary one
_HIGH = 0.01, 0.15  # the range of the leverage, well above the mean, from which a cluster is not ordinary
_NAMES = {"robust": "CR3", "cr1": "CR1", "hc0": "CR0"}


def turns(clusters: int, parameters: int) -> list[slice]:
    """Divide the clusters among as many passes as their gradients need to fit in memory."""
    length = max(1, _TABLE_VALUES // parameters)
    return [slice(first, min(first + length, clusters)) for first in range(0, clusters, length)]


def cluster_meat(design: Design, scorer: Scorer, bread: Bread, sums: Sums, labels: np.ndarray, kind: str) -> Meat | str:
    """Return the meat of this kind, or the reason why there is none. The labels count from 0."""
    sizes = np.bincount(labels)
    if (count := int(np.count_nonzero(sizes))) < 2:
        return "all the rows are in one cluster"
    screen = bread if kind == "robust" and count > _FEW else None
    high = 0.0 if count <= _FEW else np.clip(STANDS_OUT * bread.df / scorer.outputs / count, *_HIGH)
    matrix, spread, leverages = np.zeros(sums.hessian.shape), np.zeros(design.width), np.zeros(len(sizes))
    influential, rowwise = [], Leverage(scorer, bread, sums, kind)
    for turn in turns(len(sizes), len(matrix)):
        table, (stored, used), leverages[turn], floor = design.reduce(partial(_tabulate, rowwise, screen, labels, turn))
        matrix += table.reshape(len(table), -1).T @ table.reshape(len(table), -1)
        spread += used.sum(axis=0)
        parameters = np.column_stack([np.ones(len(stored), bool), stored])
        for g in np.flatnonzero((leverages[turn] > high) & (kind == "robust")):
            influential.append(Cluster(turn.start + g, stored[g].nonzero()[0], table[g][:, parameters[g]].ravel()))

    # A column that occurs in one cluster is an effect nested in it, whose noise no residual shows.
    nested = np.tile(np.r_[False, (spread == 1) & (design.centring.centre == 0)], scorer.outputs)
    alone = sums.hessian[:, nested] / np.sqrt(np.maximum(sums.hessian.diagonal()[nested], TINY))
    fitted = max(bread.df - np.count_nonzero(nested), 1) if kind == "robust" else bread.df
    factor = 1.0 if kind == "hc0" else count / (count - 1) * (sums.observations - 1) / (sums.observations - fitted)
    # A coefficient has only those clusters to go on in which its column occurs.
    df = np.tile(np.maximum(with_references(design, np.r_[count, spread]) - 1, 1), scorer.outputs)
    description = f"cluster-robust ({_NAMES[kind]}, {count:,} clusters)"
    meat = Meat("cluster", description, factor * matrix, count - 1, df, alone @ alone.T / LEAST_RESIDUAL, floor)
    return jackknifed(meat, factor, design, scorer, bread, labels, influential, leverages) if kind == "robust" else meat


def with_references(design: Design, support: np.ndarray) -> np.ndarray:
    """Lower, in place, the support of the intercept and of each level to that of the level they are measured from."""
    for category in design.categories:
        if category.reference is not None:
            for affected in (slice(0, 1), slice(category.start + 1, category.stop + 1)):
                support[affected] = np.minimum(support[affected], support[category.reference + 1])
    return support


def _tabulate(
    rowwise: Leverage, screen: Bread | None, labels: np.ndarray, turn: slice, rows: DesignRows
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | float]:
    """For each cluster of a turn: its gradient, which columns it stores and uses, and its leverage or else its size.

    Last comes the floor for groups with few events, over the rows of all turns.
    """
    scorer = rowwise.scorer
    groups, count = labels[rows.block.first :][: rows.size] - turn.start, turn.stop - turn.start
    width = len(rows.centring.centre)
    table, marks = np.zeros((count, scorer.outputs, width + 1)), np.zeros((2, count, width), bool)
    leverages = np.zeros(count)
    wanted = (groups >= 0) & (groups < count)
    for piece in pieces(rows if wanted.all() else rows.take(wanted)):
        scores, own = scorer.scores(piece), frozen(labels[piece.block.first + piece.picks] - turn.start, np.int64)
        factors = frozen(scores.copies * scores.importance * scores.slopes * scores.directions)
        _add_by_group(piece.block.rows, piece.picks, factors, own, rows.centring.centre, table, marks)
        np.add.at(leverages, own, scores.copies * (sketched(scorer, screen, piece) if screen else 1))
    return table, marks, leverages, rowwise.floor(rows)


@kernel
def _add_by_group(
    rows: Rows,
    picks: np.ndarray,
    factors: np.ndarray,
    groups: np.ndarray,
    centre: np.ndarray,
    table: np.ndarray,
    marks: np.ndarray,
) -> None:
    for t in range(len(picks)):
        start, stop = span(rows, picks[t])
        stored, used = marks[0, groups[t]], marks[1, groups[t]]
        for k in range(start, stop):  # apart from the sums, so that both loops vectorise
            j, x = entry(rows, picks[t], k)
            stored[j], used[j] = True, used[j] | (x != 0)
        for output in range(len(factors)):
            total, factor = table[groups[t], output], factors[output, t]
            total[0] += factor
            for k in range(start, stop):
                j, x = entry(rows, picks[t], k)
                total[j + uint64(1)] += factor * (x - centre[j])
