"""Intervals for the predicted mean: found for the margin, whose error is near normal, and put through the link."""

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.losses import Logistic
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.errors import check_level
from polyak.io.block import Block
from polyak.model.fitted import Fitted

_PIECE = 1 << 20  # rows × outputs² worked on at once


class Bands:
    """A row gets the fewest degrees of freedom of the coefficients that it uses, and NaN if one has no error bar."""

    def __init__(self, model: Fitted, level: float) -> None:
        check_level(level)
        bars = model.require_errors("an interval for the predicted mean", covariance=True)
        count, size = model.theta.shape
        self.loss, self.shift = model.loss, frozen(bars.shift)
        self.blocks = frozen(bars.matrix.reshape(count, size, count, size).swapaxes(1, 2))
        critical = np.where(bars.causes > 0, np.inf, bars.critical(level, bars.freedom))
        critical[:, np.r_[model.aliased, model.references] + 1] = 0  # fixed at zero
        self.critical = frozen(critical.max(axis=0))

    def around(self, block: Block, margins: np.ndarray) -> np.ndarray:
        """For the rows of a block that `batches` gave."""
        length = max(1, _PIECE // len(self.blocks) ** 2)
        starts = range(0, max(block.size, 1), length)
        return np.concatenate([self._piece(block.between(a, a + length), margins[a : a + length]) for a in starts])

    def _piece(self, block: Block, z: np.ndarray) -> np.ndarray:
        count = len(self.blocks)
        covariances, critical = np.empty((block.size, count, count)), np.empty(block.size)
        _quadratic_forms(block.rows, self.shift, self.blocks, self.critical, covariances, critical)
        critical[critical == np.inf] = np.nan
        if count == 1:
            return self.loss.mean(_bounds(z, covariances[:, 0, 0], critical))
        bounds = np.empty((block.size, count, 2))
        for k in range(count):  # the log odds of each class against the rest
            rest = np.where(np.arange(count) == k, -np.inf, z)
            slopes = (np.arange(count) == k) - self.loss.mean(rest)
            variances = np.einsum("ia,iab,ib->i", slopes, covariances, slopes)
            bounds[:, k] = _bounds(z[:, k] - np.logaddexp.reduce(rest, axis=1), variances, critical)
        return Logistic().mean(bounds)


def _bounds(centres: np.ndarray, variances: np.ndarray, critical: np.ndarray) -> np.ndarray:
    reach = critical * np.sqrt(np.maximum(variances, 0))
    return np.column_stack([centres - reach, centres + reach])


@kernel
def _quadratic_forms(
    rows: Rows, shift: np.ndarray, blocks: np.ndarray, critical: np.ndarray, out: np.ndarray, widest: np.ndarray
) -> None:
    """out[i, a, b] = uᵀ·blocks[a, b]·u for u = (1, x − shift); widest[i] is the most of `critical` where x is not 0."""
    for i in range(len(out)):
        start, stop = span(rows, i)
        widest[i] = critical[0]
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            if x != 0:
                widest[i] = max(widest[i], critical[j + uint64(1)])
        for a in range(len(blocks)):
            for b in range(len(blocks)):
                matrix = blocks[a, b]
                total = matrix[0, 0]
                for k in range(start, stop):
                    j, x = entry(rows, i, k)
                    line = matrix[j + uint64(1)]
                    inner = line[0] + matrix[0, j + uint64(1)]
                    for position in range(start, stop):
                        other, value = entry(rows, i, position)
                        inner += line[other + uint64(1)] * (value - shift[other])
                    total += inner * (x - shift[j])
                out[i, a, b] = total
