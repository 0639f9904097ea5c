"""Sums over the rows of a wide design, once its levels have been partialled out of the narrow columns.

A narrow coefficient's error is that of a regression on those residual columns alone (Frisch, Waugh and Lovell). So each
row is made short and dense, and no matrix is ever over the levels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.lanes import spread
from polyak.engine.rows import Dense, frozen
from polyak.inference.bread import Bread
from polyak.inference.jackknife import Cluster
from polyak.inference.leverage import LEAST_RESIDUAL, ORDINARY, is_tilted
from polyak.inference.sums import Scatter, Scorer, Scores, Skew
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.quads import QUAD, in_quads, load_quad, store_quad
from polyak.objective.rows import DesignRows
from polyak.objective.wide import WideLayout, WideRows


class Noise(NamedTuple):
    """Sums like those of `Sums`."""

    squares: float = 0.0
    curvature: float = 0.0
    pearson: float = 0.0
    information: float = 0.0
    scatter: Scatter = Scatter()
    expected: float = 0.0
    grams: np.ndarray | float = 0.0  # for `Meat.tilt`: the rows' Hessian, and the meat that the model expects


class RowSums(NamedTuple):
    meat: np.ndarray
    scarcity: np.ndarray
    moments: np.ndarray  # Σ q and Σ q²/(1 − h) as in `leverage.py`, as [whether weights are precisions, 2, parameter]


@dataclass(frozen=True)
class Partialled:
    """Its methods are tasks for a pass. The scorer's theta is for the narrow columns."""

    layout: WideLayout
    scorer: Scorer
    table: np.ndarray  # [level, column]: the projection, and in the spare column the level's effect
    bread: Bread

    def noise(self, block: Block) -> Noise:
        noise = Noise()
        for rows, columns, scores in self._pieces(block):
            noise = add_up(noise, self._noise(rows.block, columns, scores))
        return noise

    def skew(self, block: Block) -> tuple[Skew, Scatter]:
        """Its sizes are of the columns as they were, before the levels were partialled out."""
        sums = Skew(), Scatter()
        for rows, _, scores in self._pieces(block):
            columns = rows.dense(self.scorer.theta)[0][:, : self.layout.narrow]
            own = self.scorer.skew(rows.block, scores, columns.__rmatmul__), self.scorer.scatter(rows.block, scores)
            sums = add_up(sums, own)
        return sums

    def scores(self, block: Block) -> Scores:
        pieces = (scores for _, _, scores in self._pieces(block))
        return Scores(*(np.concatenate(parts, axis=-1) for parts in zip(*pieces, strict=True)))

    def row_sums(self, inverses: np.ndarray, others: float, corrected: bool, block: Block) -> tuple[Noise, RowSums]:
        """A row's leverage comes from its level of the largest category, the other levels, and the narrow columns.

        `inverses` are those of that category's curvatures, and `others` is the share that each row leaves to the rest.
        """
        size, largest = self.layout.narrow, self.layout.by_size[0]
        noise, (meat, scarcity), moments = Noise(), np.zeros((2, size, size)), np.zeros((2, 2, size))
        for rows, columns, scores in self._pieces(block):
            _, squares, curvatures, importance, copies, *_ = scores
            noise = add_up(noise, self._noise(rows.block, columns, scores))
            stiffness, columns = importance * curvatures, np.ascontiguousarray(columns.T[:size])
            room = 1 - stiffness * inverses.take(rows.levels(largest))
            room = np.maximum(room * (1 - others), LEAST_RESIDUAL)
            leverages = np.minimum(
                stiffness * np.square(self.bread.root.T @ columns).sum(axis=0) / room, 1 - LEAST_RESIDUAL
            )
            residuals = room * (1 - leverages)
            meat += (columns * (copies * importance**2 * squares / (residuals if corrected else 1))) @ columns.T
            high = columns[:, leverages > ORDINARY]
            scarcity += (high * (copies * stiffness * leverages / (1 - leverages))[leverages > ORDINARY]) @ high.T
            shares = np.square(self.bread.response.T @ columns)
            squared_shares = np.square(shares)
            for k, variances in enumerate(
                [stiffness * importance, stiffness][: 1 + self.scorer.may_have_precisions(block)]
            ):
                moments[k] += shares @ (copies * variances), squared_shares @ (copies * variances**2 / residuals)
        return noise, RowSums(meat, scarcity, moments)

    def add_by_cluster(self, labels: np.ndarray, first: int, table: np.ndarray, block: Block) -> None:
        """Add each row's gradient, and then its leverage, to its cluster's line. Line 0 is for cluster `first`."""
        size, root = self.layout.narrow, np.zeros((self.layout.columns, in_quads(self.bread.rank)))
        root[:size, : self.bread.rank] = self.bread.root
        for rows, columns, (slopes, _, curvatures, importance, copies, *_) in self._pieces(block):
            own, weights = frozen(labels[rows.block.first :][: len(slopes)]), copies * importance
            whitened = columns @ root
            _add_by_cluster(columns, whitened, weights * slopes, weights * curvatures, own, first, size, table)

    def hessians(self, labels: np.ndarray, clusters: list[Cluster], block: Block) -> np.ndarray:
        """Return the narrow Hessian of each of these clusters."""
        wanted = [cluster.label for cluster in clusters]
        places, out = np.full(max(wanted) + 2, -1), np.zeros((len(wanted), self.layout.narrow, self.layout.narrow))
        places[wanted] = np.arange(len(wanted))
        for rows, columns, (_, _, curvatures, importance, copies, *_) in self._pieces(block):
            own = places.take(labels[rows.block.first :][: len(copies)], mode="clip")
            _add_outer_products(columns, copies * importance * curvatures, own, out)
        return out

    def _pieces(self, block: Block) -> Iterator[tuple[WideRows, np.ndarray, Scores]]:
        """Yield some rows, their residual columns laid out like the table, and their scores."""
        size, bare = self.layout.narrow, replace(self.scorer, theta=np.zeros((1, 1)))
        for rows in self.layout.pieces(block):
            columns, margins = rows.dense(self.scorer.theta)
            rows.gather(self.table, columns, factor=-1.0)
            margins -= columns[:, size]
            only_margins = rows.block._replace(rows=Dense(np.empty((len(columns), 0))), offsets=margins[0])
            yield rows, columns, bare.scores(DesignRows.uncentred(only_margins))

    def _noise(self, block: Block, columns: np.ndarray, scores: Scores) -> Noise:
        weights = scores.copies * scores.importance
        squares = (weights * scores.importance) @ scores.squares
        noise = Noise(
            squares, weights @ scores.curvatures, *self.scorer.pearson(scores), self.scorer.scatter(block, scores)
        )
        if not is_tilted(self.scorer, block):
            return noise
        own, narrow = weights * scores.curvatures, columns[:, : self.layout.narrow]
        grams = np.array([(narrow.T * factors) @ narrow for factors in (own, own * scores.importance)])
        return noise._replace(expected=own @ scores.importance, grams=grams)


@kernel
def _add_by_cluster(
    columns: np.ndarray,
    whitened: np.ndarray,
    slopes: np.ndarray,
    curvatures: np.ndarray,
    labels: np.ndarray,
    first: int,
    spare: int,
    table: np.ndarray,
) -> None:
    """The table's spare column gets the leverages. The rows' spare column and their curvatures are overwritten."""
    width, lengths = columns.shape[1], curvatures
    for i in range(len(labels)):
        length, c = 0.0, 0
        while c < whitened.shape[1]:
            for k in range(QUAD):
                length += whitened[i, uint64(c + k)] ** 2
            c += QUAD
        lengths[i] *= length
        columns[i, uint64(spare)] = 0.0
    for c in range(0, width, QUAD):
        for i in range(len(labels)):
            if first <= labels[i] < first + len(table):
                at = (labels[i] - first) * width + c
                store_quad(table, at, load_quad(table, at) + spread(slopes[i]) * load_quad(columns, i * width + c))
    for i in range(len(labels)):
        if first <= labels[i] < first + len(table):
            table[uint64(labels[i] - first), uint64(spare)] += lengths[i]


@kernel
def _add_outer_products(columns: np.ndarray, weights: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(places)):
        for j in range(out.shape[1] if places[i] >= 0 else 0):
            factor, line = weights[i] * columns[i, j], out[places[i], j]
            for k in range(len(line)):
                line[k] += factor * columns[i, k]
