"""Intervals for the predicted mean: found for the margin, whose error is near normal, and put through the link."""

from functools import partial
from typing import Any

import numpy as np

from polyak.engine.gram import multiplies_densely
from polyak.engine.losses import Logistic
from polyak.engine.rows import frozen
from polyak.errors import check_level
from polyak.inference.bread import project
from polyak.inference.error_bars import squared_lengths
from polyak.inference.lengths import PairedLengths
from polyak.io.block import Block
from polyak.model.fitted import Fitted
from polyak.objective.rows import DesignRows, has_any

_PIECE_VALUES = 1 << 20  # rows × outputs × parameters worked on at once


class Bands:
    """Each row is a contrast of its own, with its own df. It gets NaN if the data does not support it."""

    def __init__(self, model: Fitted, level: float) -> None:
        check_level(level)
        self.model, self.level = model, level
        self.bars = model.require_errors("an interval for the predicted mean", covariance=True)
        self._paired: dict[int, PairedLengths] = {}  # for each root of the error bars, by its identity

    def around(self, block: Block, margins: np.ndarray) -> np.ndarray:
        """Return the intervals for a block and its margins, as `batches` gives them."""
        outputs, rows = len(self.model.theta), block.rows
        by_pairs = outputs == 1 and not multiplies_densely(rows) and PairedLengths.suits(rows)
        width = rows.stored // max(block.size, 1) + self.bars.null.shape[1] if by_pairs else self.model.theta.size
        length = max(1, _PIECE_VALUES // (outputs * (1 + width)))
        pieces = ((block.between(a, a + length), margins[a : a + length]) for a in range(0, max(block.size, 1), length))
        bounds = np.concatenate([self._piece(*piece, by_pairs) for piece in pieces])
        bounds[block.cropped] = np.nan
        return bounds

    def _piece(self, block: Block, z: np.ndarray, by_pairs: bool) -> np.ndarray:
        loss, bars = self.model.loss, self.bars
        centres, slopes = z[None], np.ones((1, block.size, 1))
        if z.ndim > 1:  # the log odds of each class against the rest, and their slopes in the margins
            own = np.eye(z.shape[1], dtype=bool)[:, None]
            rest = np.where(own, -np.inf, z)
            centres, slopes = z.T - np.logaddexp.reduce(rest, axis=2), own - loss.mean(rest)
        squares = partial(self._squares_by_pairs, block) if by_pairs else None
        stderr, df = bars.of_contrasts(partial(_product, block, slopes), partial(_magnitude, block, slopes), squares)
        reach = stderr * bars.critical(self.level, df)
        reach[:, self.model.encoding.lacks_level(block.rows) | has_any(self.model.gap_columns, block)] = np.nan
        bounds = np.stack([centres - reach, centres + reach], axis=-1)
        with np.errstate(over="ignore"):  # an interval with 1 df can reach infinity
            return Logistic().mean(bounds.swapaxes(0, 1)) if z.ndim > 1 else loss.mean(bounds[0])

    def _squares_by_pairs(self, block: Block, root: np.ndarray) -> np.ndarray:
        """The rows whose pairs cancel are multiplied by the root after all, which keeps twice the digits."""
        if id(root) not in self._paired:
            self._paired[id(root)] = PairedLengths(root)
        squares = self._paired[id(root)].of(block.rows)
        cancelled = np.flatnonzero(np.isnan(squares))
        for picks in np.array_split(cancelled, 1 + len(cancelled) * len(root) // _PIECE_VALUES):
            squares[picks] = squared_lengths(partial(project, DesignRows.uncentred(block).take(picks)), root)
        return squares[None]


def _product(block: Block, slopes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Multiply the contrasts slopes[k, row] ⊗ (1, x) by a matrix, as [k, row, column]."""
    parts = [project(DesignRows.uncentred(block), part) for part in np.split(matrix, len(slopes))]
    return parts[0][None] if len(parts) == 1 else (slopes.swapaxes(0, 1) @ np.stack(parts, axis=1)).swapaxes(0, 1)


def _magnitude(block: Block, slopes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    rows: Any = block.rows  # every storage has its values first
    return _product(block._replace(rows=type(rows)(frozen(np.abs(rows[0])), *rows[1:])), np.abs(slopes), matrix)
