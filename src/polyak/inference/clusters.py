"""The sandwich for rows whose errors are related within groups: gradients are summed by group, then squared.

A cluster pulls the fit towards itself, so its gradient is too small. The jackknife (CR3) takes instead the Newton step
that leaving the cluster out would cause, with Satterthwaite's df (Bell & McCaffrey 2002). That needs the cluster's own
Hessian. Among many clusters only those of high leverage repay one, and the others get the usual factor of CR1.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.engine.select import select_columns
from polyak.inference.bread import Bread
from polyak.inference.leverage import KURTOSIS, LEAST_RESIDUAL, ORDINARY, Meat, sketched
from polyak.inference.sums import TINY, Scorer, Sums, pieces
from polyak.objective.centring import Centring
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows

_TABLE_VALUES = 4_000_000  # clusters × parameters held at once; more clusters take turns
_FEW = 150  # clusters that are all jackknifed; among more, CR1's intervals are within 2% for an ordinary one
_HIGH = 0.01, 0.15  # the range of the leverage, at three times the mean, from which a cluster is not ordinary
_EIGEN_WORK, _EIGEN_MATRICES = 1e9, 10  # Σ parameters³ over the jackknifed: about a second, or so many whole Hessians
_NESTED = 0.999  # a cluster with this share of the curvature in some direction is alone in determining it
_JITTER = 1e-12  # lets a cluster's singular Hessian be factorised


class Cluster(NamedTuple):
    label: int
    leverage: float
    columns: np.ndarray  # those that its rows store
    gradient: np.ndarray  # for the intercept and those columns, as [output, parameter]


def cluster_meat(design: Design, scorer: Scorer, bread: Bread, sums: Sums, labels: np.ndarray, kind: str) -> Meat | str:
    """Return CR3 for the kind "robust", CR1 for "cr1" and CR0 for "hc0", or the reason why there is none."""
    if not 0 <= labels.min() <= labels.max() < len(labels):
        labels = np.unique(labels, return_inverse=True)[1]
    sizes = np.bincount(labels)
    if (count := int(np.count_nonzero(sizes))) < 2:
        return "all the rows are in one cluster"
    screen = bread if kind == "robust" and count > _FEW else None
    high = 0.0 if count <= _FEW else np.clip(3 * bread.rank / scorer.outputs / count, *_HIGH)
    matrix, spread, leverages = np.zeros(sums.hessian.shape), np.zeros(design.width), np.zeros(len(sizes))
    candidates, turn = [], max(1, _TABLE_VALUES // len(matrix))
    for first in range(0, len(sizes), turn):
        own = slice(first, min(first + turn, len(sizes)))
        table, (stored, used), leverages[own] = design.reduce(partial(_tabulate, scorer, screen, labels, own))
        matrix += table.reshape(len(table), -1).T @ table.reshape(len(table), -1)
        spread += used.sum(axis=0)
        for g in np.flatnonzero((leverages[own] > high) & (kind == "robust")):
            gradient = table[g][:, np.append(True, stored[g])]
            candidates.append(Cluster(first + g, leverages[first + g], np.flatnonzero(stored[g]), gradient))

    # A column that occurs in one cluster is an effect nested in it, whose noise no residual shows.
    nested = np.tile(np.r_[False, (spread == 1) & (design.centring.centre == 0)], scorer.outputs)
    alone = sums.hessian[:, nested] / np.sqrt(np.maximum(sums.hessian.diagonal()[nested], TINY))
    scarcity = alone @ alone.T / LEAST_RESIDUAL
    fitted = max(bread.rank - np.count_nonzero(nested), 1) if kind == "robust" else bread.rank
    factor = 1.0 if kind == "hc0" else count / (count - 1) * (sums.observations - 1) / (sums.observations - fitted)
    name = {"robust": "CR3", "cr1": "CR1", "hc0": "CR0"}[kind]
    meat = Meat("cluster", f"cluster-robust ({name}, {count:,} clusters)", factor * matrix, count - 1)
    if kind != "robust":  # a coefficient has only those clusters to go on in which its column occurs
        df = np.maximum(with_references(design, np.r_[count, spread]) - 1, 1)
        return meat._replace(df=np.tile(df, scorer.outputs), scarcity=scarcity)

    candidates.sort(key=lambda cluster: -cluster.leverage)
    work = np.cumsum([float(cluster.gradient.size) ** 3 for cluster in candidates])
    chosen = candidates[: np.count_nonzero(work <= max(_EIGEN_WORK, _EIGEN_MATRICES * len(matrix) ** 3))]
    hessians = design.reduce(partial(_hessians, scorer, labels, chosen)) if chosen else ()
    moments, inverse = np.zeros((4, len(bread.variances))), bread.root @ bread.root.T
    for cluster, hessian in zip(chosen, hessians, strict=True):
        places = ((design.width + 1) * np.arange(scorer.outputs)[:, None] + np.append(0, cluster.columns + 1)).ravel()
        square, plain = (places[:, None], places), cluster.gradient.ravel()
        # The cluster's Hessian is axes·axesᵀ, and along each axis it has the share h of the whole Hessian.
        hessian.flat[:: len(hessian) + 1] += _JITTER * hessian.diagonal() + TINY
        axes = np.linalg.cholesky(hessian)
        h, rotation = np.linalg.eigh(axes.T @ inverse[square] @ axes)
        axes, residual = axes @ rotation, np.maximum(1 - h, LEAST_RESIDUAL)
        gains = (h < _NESTED) / residual
        left_out = plain + axes @ (gains * (plain @ inverse[square] @ axes))
        meat.matrix[square] += (count - 1) / count * left_out * left_out[:, None] - factor * plain * plain[:, None]
        scarcity[square] += (axes * ((h > ORDINARY) * h / residual)) @ axes.T
        shares = (axes.T @ bread.response[places]) ** 2
        variance = gains @ shares
        moments += shares.sum(axis=0), variance, variance**2, variance**4
        leverages[cluster.label] = 0
    return meat._replace(df=np.clip(_satterthwaite(moments, leverages), 1, count - 1), scarcity=scarcity)


def with_references(design: Design, support: np.ndarray) -> np.ndarray:
    """Lower, in place, the support of the intercept and of each level to that of the level they are measured from."""
    for category in design.categories:
        if category.reference is not None:
            for affected in (slice(0, 1), slice(category.start + 1, category.stop + 1)):
                support[affected] = np.minimum(support[affected], support[category.reference + 1])
    return support


def _satterthwaite(moments: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return each coefficient's df. The clusters that were not jackknifed share the rest by their leverages.

    Two clusters' steps are correlated through the coefficient itself, by the product of their variances. That is what
    leaves m − 1 df to the mean of m equal clusters.
    """
    share, total, squares, fourths = moments
    rest = np.maximum(1 - share, 0)
    unevenness = others @ others / max(others.sum() ** 2, TINY)
    concentration = squares + (squares**2 - fourths) + KURTOSIS * rest**2 * unevenness
    return (total + rest) ** 2 / np.maximum(concentration, TINY)


def _tabulate(
    scorer: Scorer, screen: Bread | None, labels: np.ndarray, turn: slice, rows: DesignRows
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cluster of a turn: its gradient, which columns it stores and uses, and its leverage or else its size."""
    groups, count = labels[rows.block.first :][: rows.size] - turn.start, turn.stop - turn.start
    width = len(rows.centring.centre)
    table, marks = np.zeros((count, scorer.outputs, width + 1)), np.zeros((2, count, width), bool)
    leverages = np.zeros(count)
    wanted = (groups >= 0) & (groups < count)
    for piece in pieces(rows if wanted.all() else rows.take(wanted)):
        scores, own = (
            scorer.scores(piece),
            frozen(groups[piece.block.first - rows.block.first :][piece.picks], np.int64),
        )
        factors = frozen(scores.copies * scores.importance * scores.slopes * scores.directions)
        _add_by_group(piece.block.rows, piece.picks, factors, own, rows.centring.centre, table, marks)
        np.add.at(leverages, own, scores.copies * (sketched(scorer, screen, piece) if screen else 1))
    return table, marks, leverages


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
        for output in range(len(factors)):
            total, factor = table[groups[t], output], factors[output, t]
            total[0] += factor
            for k in range(start, stop):
                j, x = entry(rows, picks[t], k)
                total[j + uint64(1)] += factor * (x - centre[j])
                stored[j], used[j] = True, used[j] | (x != 0)


def _hessians(
    scorer: Scorer, labels: np.ndarray, clusters: list[Cluster], rows: DesignRows
) -> tuple[np.ndarray | float, ...]:
    """Return each cluster's Hessian over its own columns, or 0 if it has no rows here."""
    places = np.full(max(cluster.label for cluster in clusters) + 2, len(clusters), np.min_scalar_type(len(clusters)))
    places[[cluster.label for cluster in clusters]] = np.arange(len(clusters))
    groups = places.take(labels[rows.block.first :][: rows.size], mode="clip")  # the last place is for all the others
    cuts = np.append(0, np.bincount(groups, minlength=len(clusters)).cumsum())[: len(clusters) + 1]
    rows = rows.take(np.argsort(groups, kind="stable")[: cuts[-1]])
    scores = scorer.for_curvature().scores(rows)

    def hessian(columns: np.ndarray, span: slice) -> np.ndarray:
        own = rows.take(span)
        if len(columns) < len(rows.centring.centre):
            block = rows.block.take(own.picks)
            centring = Centring(frozen(rows.centring.centre[columns]))
            own = DesignRows(block._replace(rows=select_columns(block.rows, columns)), centring)
        return scorer.hessian(own, scores.take(span))

    return tuple(
        hessian(c.columns, slice(a, b)) if a < b else 0.0 for c, a, b in zip(clusters, cuts[:-1], cuts[1:], strict=True)
    )
