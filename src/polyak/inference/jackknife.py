"""The cluster jackknife (CR3), with Satterthwaite's degrees of freedom (Bell & McCaffrey 2002).

A cluster pulls the fit towards itself, so its gradient is too small. The jackknife takes instead the Newton step that
leaving the cluster out would cause. That needs the cluster's own Hessian, but only over the columns that it stores.

Let a cluster give the share B of the covariance of q whitened contrasts. Inverting the sandwich inflates their joint
test by Σ (tr B² + tr²B)/q over the clusters (as in Pustejovsky & Tipton's HTZ test). Each contrast's own df allow for 2
Σ tr B²/q of that. The rest is large if the same few clusters bear on all the contrasts, and nothing if each cluster
bears on one. It is at most a quadratic form, whose matrix we call the crowding.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.rows import frozen
from polyak.engine.select import select_columns
from polyak.inference.bread import Bread
from polyak.inference.leverage import KURTOSIS, LEAST_RESIDUAL, ORDINARY, Meat
from polyak.inference.sums import TINY, Scorer
from polyak.objective.centring import Centring
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows

_WORK, _WHOLE_HESSIANS = 1e9, 10  # the most Σ parameters³ over the clusters: about a second, or so many whole Hessians
NESTED = 0.999  # a cluster with this share of the curvature in some direction is alone in determining it
_STACK_VALUES = 1 << 16  # of Hessians worked on at once: enough to hide the cost of a call
_JITTER = 1e-12  # lets a cluster's singular Hessian be factorised


class Cluster(NamedTuple):
    label: int
    columns: np.ndarray  # those that its rows store
    gradient: np.ndarray  # for the intercept and those columns, one output after another


def jackknifed(
    meat: Meat,
    factor: float,
    hessians_of: Callable[[list[Cluster]], Any],
    bread: Bread,
    clusters: list[Cluster],
    leverages: np.ndarray,
) -> Meat:
    """Replace these clusters' terms, which are in the meat with this factor, for as many as are affordable."""
    matrix, scarcity, others = np.array(meat.matrix), np.array(meat.scarcity), leverages.copy()
    clusters = sorted(clusters, key=lambda cluster: -leverages[cluster.label])
    work = np.cumsum([float(len(cluster.gradient)) ** 3 for cluster in clusters])
    clusters = clusters[: np.count_nonzero(work <= max(_WORK, _WHOLE_HESSIANS * len(matrix) ** 3))]
    hessians = hessians_of(clusters) if clusters else ()
    moments, inverse = np.zeros((4, len(bread.variances))), bread.root @ bread.root.T
    crowding = np.zeros(matrix.shape)
    firsts = np.arange(0, len(matrix), len(bread.centring.centre) + 1)  # of each output
    for stack in _stacks(clusters):
        columns, gradients = clusters[stack[0]].columns, np.array([clusters[k].gradient for k in stack])
        places = (firsts[:, None] + np.append(0, columns + 1)).ravel()
        square, own = (places[:, None], places), np.array([hessians[k] for k in stack])
        diagonals = np.einsum("gii->gi", own)
        diagonals += _JITTER * diagonals + TINY
        # Each cluster's Hessian is axes·axesᵀ, and along each axis it has the share h of the whole Hessian.
        axes = np.linalg.cholesky(own)
        h, rotations = np.linalg.eigh(axes.mT @ inverse[square] @ axes)
        axes, residual = axes @ rotations, np.maximum(1 - h, LEAST_RESIDUAL)
        gains = (h < NESTED) / residual
        along = gains * ((gradients @ inverse[square])[:, None] @ axes)[:, 0]
        left_out = gradients + (axes @ along[..., None])[..., 0]
        matrix[square] += meat.most_df / (meat.most_df + 1) * left_out.T @ left_out - factor * gradients.T @ gradients
        scarcity[square] += ((axes * ((h > ORDINARY) * h / residual)[:, None]) @ axes.mT).sum(axis=0)
        odds = gains * h
        crowding[square] += ((axes * (odds.sum(axis=1, keepdims=True) - odds)[:, None]) @ axes.mT).sum(axis=0)
        shares = (axes.mT @ bread.response[places]) ** 2
        variances = (gains[:, None] @ shares)[:, 0]
        moments += np.sum([shares.sum(axis=1), variances, variances**2, variances**4], axis=1)
    others[[cluster.label for cluster in clusters]] = 0

    # Two clusters' steps are correlated through the coefficient, by the product of their variances. That leaves m − 1
    # df to the mean of m equal clusters. The other clusters share the rest of a variance by their leverages.
    rest, (total, squares, fourths) = np.maximum(1 - moments[0], 0), moments[1:]
    unevenness = others @ others / max(others.sum() ** 2, TINY)
    concentration = squares + (squares**2 - fourths) + KURTOSIS * rest**2 * unevenness
    df = np.clip((total + rest) ** 2 / np.maximum(concentration, TINY), 1, meat.most_df)
    return meat._replace(matrix=matrix, df=df, scarcity=scarcity, crowding=crowding)


def cluster_hessians(design: Design, scorer: Scorer, labels: np.ndarray, clusters: list[Cluster]) -> Any:
    """One pass, for each cluster's Hessian over its own columns."""
    return design.reduce(partial(_hessians, scorer, labels, clusters))


def _stacks(clusters: list[Cluster]) -> Iterator[list[int]]:
    """Yield the positions of clusters that store the same columns, and so can be worked on at once."""
    alike = defaultdict(list)
    for k, cluster in enumerate(clusters):
        alike[cluster.columns.tobytes()].append(k)
    for positions in alike.values():
        length = max(1, _STACK_VALUES // len(clusters[positions[0]].gradient) ** 2)
        yield from (positions[start : start + length] for start in range(0, len(positions), length))


def _hessians(scorer: Scorer, labels: np.ndarray, clusters: list[Cluster], rows: DesignRows) -> tuple[np.ndarray, ...]:
    wanted = [cluster.label for cluster in clusters]
    places = np.full(max(wanted) + 2, len(wanted), np.min_scalar_type(len(wanted)))  # small integers sort fastest
    places[wanted] = np.arange(len(wanted))
    groups = places.take(labels[rows.block.first :][: rows.size], mode="clip")  # the last place is for all the others
    cuts = np.append(0, np.bincount(groups, minlength=len(wanted))[: len(wanted)].cumsum())
    order, scorer = np.argsort(groups, kind="stable")[: cuts[-1]], scorer.for_curvature()
    # Rows are read several times faster in their own order, so that is best even if some of them are not wanted.
    scores = scorer.scores(rows).take(order) if 2 * len(order) > rows.size else scorer.scores(rows.take(order))
    rows = rows.take(order)

    def hessian(cluster: Cluster, ends: tuple[int, int]) -> np.ndarray:
        own, centre = rows.take(slice(*ends)), rows.centring.centre
        if own.size and len(cluster.columns) < len(centre):
            block = rows.block.take(own.picks)
            block = block._replace(rows=select_columns(block.rows, cluster.columns))
            own = DesignRows(block, Centring(frozen(centre[cluster.columns])))
        return scorer.hessian(own, scores.take(slice(*ends))) if own.size else np.zeros(())

    return tuple(map(hessian, clusters, pairwise(cuts)))
