"""The sandwich for rows whose errors are related within groups: gradients are summed by group, then squared.

Among many clusters, only those of high leverage repay the jackknife, and the others get the usual factor of CR1.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.inference.bread import Bread, root_along, square_root
from polyak.inference.jackknife import Cluster, cluster_hessians, jackknifed
from polyak.inference.leverage import LEAST_RESIDUAL, STANDS_OUT, Leverage, Meat, sketched
from polyak.inference.sums import TINY, Scorer, Sums, pieces
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows

_TABLE_VALUES = 4_000_000  # clusters × parameters held at once; more clusters take turns
_FEW = 150  # clusters that are all jackknifed; among more, CR1's intervals are within 2% for an ordinary one
_HIGH = 0.01, 0.15  # the range of the leverage, well above the mean, from which a cluster is not ordinary
_LEAST_SHARE = 0.25  # of the mean of the one-way variances, that a two-way one keeps if the clusters are many
ONE_CLUSTER = "all the rows are in one cluster"
KIND_NAMES = {"robust": "CR3", "cr1": "CR1", "hc0": "CR0"}


def turns(clusters: int, parameters: int) -> list[slice]:
    """Divide the clusters among as many passes as their gradients need to fit in memory."""
    length = max(1, _TABLE_VALUES // parameters)
    return [slice(first, min(first + length, clusters)) for first in range(0, clusters, length)]


def cluster_meat(design: Design, scorer: Scorer, bread: Bread, sums: Sums, labels: np.ndarray, kind: str) -> Meat | str:
    """Return the meat of this kind, or the reason why there is none. The labels count from 0."""
    sizes = np.bincount(labels)
    if (count := int(np.count_nonzero(sizes))) < 2:
        return ONE_CLUSTER
    screen = bread if kind == "robust" and count > _FEW else None
    high = high_leverage(bread.df / scorer.outputs, count)
    matrix, spread, leverages = np.zeros(sums.hessian.shape), np.zeros(design.width), np.zeros(len(sizes))
    influential, rowwise, totals = [], Leverage(scorer, bread, sums, kind), np.zeros(len(sizes))
    for turn in turns(len(sizes), len(matrix)):
        table, (stored, used), leverages[turn], floor = design.reduce(partial(_tabulate, rowwise, screen, labels, turn))
        matrix += table.reshape(len(table), -1).T @ table.reshape(len(table), -1)
        spread, totals[turn] = spread + used.sum(axis=0), table[:, 0, 0]
        parameters = np.column_stack([np.ones(len(stored), bool), stored])
        for g in np.flatnonzero((leverages[turn] > high) & (kind == "robust")):
            influential.append(Cluster(turn.start + g, stored[g].nonzero()[0], table[g][:, parameters[g]].ravel()))

    # A column that occurs in one cluster is an effect nested in it, whose noise no residual shows.
    nested = np.tile(np.r_[False, (spread == 1) & (design.centring.centre == 0)], scorer.outputs)
    alone = root_along(sums.hessian, nested)
    fitted = max(bread.df - np.count_nonzero(nested), 1) if kind == "robust" else bread.df
    factor = 1.0 if kind == "hc0" else count / (count - 1) * (sums.observations - 1) / (sums.observations - fitted)
    # A coefficient has only those clusters to go on in which its column occurs.
    df = np.tile(np.maximum(with_references(design, np.r_[count, spread]) - 1, 1), scorer.outputs)
    description = f"cluster-robust ({KIND_NAMES[kind]}, {count:,} clusters)"
    meat = Meat("cluster", description, factor * matrix, count - 1, df, alone @ alone.T / LEAST_RESIDUAL)
    meat = meat._replace(floor=floor[0], tilt=floor[1], totals=totals[sizes > 0])
    hessians = partial(cluster_hessians, design, scorer, labels)
    return jackknifed(meat, factor, hessians, bread, influential, leverages) if kind == "robust" else meat


def high_leverage(df: float, clusters: int) -> float:
    """Return the leverage above which a cluster is jackknifed."""
    return 0.0 if clusters <= _FEW else float(np.clip(STANDS_OUT * df / clusters, *_HIGH))


def two_way(meat_of: Callable[[np.ndarray, str], Meat | str], labels: np.ndarray, kind: str) -> Meat | str:
    """Return the meat for one column of labels, or for two: the sum of theirs, less that of their cells.

    That is the rule of Cameron, Gelbach and Miller (2011). A difference of few clusters' sums can be far too small, or
    negative, so no direction is then let below the mean of its one-way variances.
    """
    if labels.ndim == 1:
        return meat_of(labels, kind)
    cells = np.unique(labels[:, 0].astype(np.int64) * (int(labels[:, 1].max()) + 1) + labels[:, 1], return_inverse=True)
    first, second = (meat_of(np.ascontiguousarray(own), kind) for own in labels.T)
    if isinstance(first, str) or isinstance(second, str):
        return ONE_CLUSTER
    both = meat_of(cells[1].astype(labels.dtype), "cr1" if kind == "robust" else kind)
    assert not isinstance(both, str)
    most_df, root = min(first.most_df, second.most_df), square_root(np.asarray(first.matrix + second.matrix) / 2)
    sizes = np.maximum(np.linalg.norm(root, axis=1), TINY)  # so that no column's unit decides the rank
    whitening = np.linalg.pinv(root / sizes[:, None]) / sizes
    shares, axes = np.linalg.eigh(whitening @ both.matrix @ whitening.T)
    root = root @ axes * np.sqrt(np.maximum(2 - shares, 1.0 if most_df < _FEW and kind == "robust" else _LEAST_SHARE))
    counts = " and ".join(f"{meat.most_df + 1:,.0f}" for meat in (first, second))
    description, df = f"two-way cluster-robust ({KIND_NAMES[kind]}, {counts} clusters)", np.minimum(first.df, second.df)
    first = first._replace(scarcity=first.scarcity + second.scarcity, crowding=first.crowding + second.crowding)
    return first._replace(description=description, matrix=root @ root.T, most_df=most_df, df=df, totals=None)


def with_references(design: Design, support: np.ndarray) -> np.ndarray:
    """Lower, in place, the support of the intercept and of each level to that of the level they are measured from."""
    for category in design.categories:
        if category.reference is not None:
            for affected in (slice(0, 1), slice(category.start + 1, category.stop + 1)):
                support[affected] = np.minimum(support[affected], support[category.reference + 1])
    return support


def _tabulate(
    rowwise: Leverage, screen: Bread | None, labels: np.ndarray, turn: slice, rows: DesignRows
) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[np.ndarray | float, ...]]:
    """For each cluster of a turn: its gradient, which columns it stores and uses, and its leverage or else its size.

    Last come the floor for groups with few events and the tilt, over the rows of all turns.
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
    return table, marks, leverages, (rowwise.floor(rows), rowwise.tilt(rows))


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
