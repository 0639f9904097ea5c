"""From encoded rows to the dense points that a kernel compares: shift, scale, and perhaps project."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from polyak.engine.rows import Coded, Dense, Rows
from polyak.engine.threads import in_parallel
from polyak.io.arrays import check_finite
from polyak.io.block import Block

_CHUNK_VALUES = 1 << 19
# In mean absolute deviations from the median: a distance that a normal column does not reach, and where to bend.
_OUTLYING, _KNEE = 8, 1
_BULK, _CAP = 0.9, 10  # in that mean, no distance counts for more than so many times this quantile of them
# A few values are wild if a column's variance falls by this factor once they are held to so many times that quantile.
_INFLATED, _TAME = 2, 3


@dataclass(frozen=True, eq=False)
class Coordinates:
    """A row x becomes the point ((x − shift)/lengths)·axes. The lengths include the bandwidth.

    A column with a knee c > 0 has c·asinh((x − shift)/c) in place of x − shift, which is logarithmic in the tails.
    """

    shift: np.ndarray
    lengths: np.ndarray
    axes: np.ndarray | None = None  # orthonormal columns
    knees: np.ndarray | None = None

    @property
    def width(self) -> int:
        return len(self.shift) if self.axes is None else self.axes.shape[1]

    def stretched(self, factors: float | np.ndarray) -> "Coordinates":
        return replace(self, lengths=self.lengths * factors)

    def points(self, block: Block) -> np.ndarray:
        out = np.empty((block.size, self.width))
        step = max(64, _CHUNK_VALUES // max(self.width, block.rows.stored // max(block.size, 1), 1))
        onto = None if self.axes is None else self.axes / self.lengths[:, None]
        origin = self.shift if onto is None else self.shift @ onto

        def fill(start: int) -> None:
            part = block.between(start, min(start + step, block.size))
            with np.errstate(all="ignore"):
                x, points = self._drawn_in(as_matrix(part.rows)), out[start : start + step]
                if onto is None:
                    np.subtract(_dense(x), origin, out=points)
                    points /= self.lengths
                else:
                    np.subtract(x @ onto, origin, out=points)
            if not np.abs(points).max(initial=0) < 1e15:  # so that squared lengths fit in float32
                check_finite(part)
                np.clip(np.nan_to_num(points), -1e15, 1e15, out=points)

        list(in_parallel(fill, range(0, block.size, step)))
        return out

    def with_tails_drawn_in(self, sample: Block, variances: np.ndarray, only_wild: bool) -> "Coordinates":
        """Return standard coordinates in which the columns that have wild or outlying values have a knee.

        An outlier would otherwise set its column's length, and a polynomial trend would run wild on the way to it.
        `variances` are those of all the rows, and so betray a wild value that the sample lacks.
        """
        x = as_matrix(sample.rows)
        columns = np.flatnonzero((x != 0).mean(axis=0) > (1 - _BULK) * only_wild)  # the rest need not be filled in
        x = _dense(x[:, columns]).astype(np.float64, copy=False)
        middle = np.median(x, axis=0)
        distances = np.sort(np.abs(x - middle), axis=0)
        bulk, farthest = np.quantile(distances, _BULK, axis=0), distances[-1]
        typical = np.minimum(distances, np.where(bulk > 0, _CAP * bulk, np.inf)).mean(axis=0)
        # Rows at the median are left out of this quantile, or a pixel that is seldom lit would look wild when it is.
        ranks = (len(x) - 1 - (1 - _BULK) * np.count_nonzero(distances, axis=0)).astype(int)
        reach = _TAME * distances[ranks, np.arange(len(columns))]
        tamed = np.sqrt(np.mean(np.minimum(distances, reach) ** 2, axis=0))
        wild = (bulk > 0) & (variances[columns] > _INFLATED * tamed**2)
        is_flag = ~(distances * (farthest - distances)).any(axis=0)
        outlying = (farthest > _OUTLYING * typical) & ~is_flag & (not only_wild)
        if not (bent := wild | outlying).any():
            return self
        shift, lengths, knees = self.shift.copy(), self.lengths.copy(), np.zeros(self.width)
        shift[columns[bent]], lengths[columns[wild]], knees[columns[wild]] = middle[bent], tamed[wild], reach[wild]
        own = columns[outlying]
        knees[own] = _KNEE * typical[outlying]
        lengths[own] = _bend(x[:, outlying] - shift[own], knees[own]).std(axis=0)
        return Coordinates(shift, lengths, None, knees)

    def projected(self, sample: Block, count: int, rng: np.random.Generator) -> tuple["Coordinates", float]:
        """These coordinates on the sample's leading principal components, and the share of its variance they keep."""
        x, centre = self._scaled(sample)
        axes = rng.standard_normal((len(centre), min(count + 16, len(centre), sample.size)))
        for _ in range(3):  # subspace iteration, which never fills in a sparse matrix
            scores = x @ axes - centre @ axes
            axes = scipy.linalg.qr(x.T @ scores - np.outer(centre, scores.sum(axis=0)), mode="economic")[0]
        scores = x @ axes - centre @ axes
        variances, rotation = (part[..., ::-1][..., :count] for part in np.linalg.eigh(scores.T @ scores))
        total = (x * x).sum() - 2 * (x @ centre).sum() + sample.size * centre @ centre
        return replace(self, axes=axes @ rotation), float(variances.sum() / total) if total > 0 else 1.0

    def embedded(self, few: Block) -> np.ndarray:
        """Points with the same distances as these rows would have, in no more dimensions than there are rows."""
        x, centre = self._scaled(few)
        gram, along = x @ x.T, x @ centre
        gram = _dense(gram) - along - along[:, None] + centre @ centre
        variances, directions = np.linalg.eigh(gram)
        return directions * np.sqrt(np.maximum(variances, 0))

    def _scaled(self, block: Block) -> tuple[Any, np.ndarray]:
        """A matrix, and the row to subtract from it, which for a sparse matrix must be left to the caller."""
        x = self._drawn_in(as_matrix(block.rows))
        if isinstance(x, np.ndarray):
            return (x - self.shift) / self.lengths, np.zeros(len(self.shift))
        return x @ scipy.sparse.diags_array(1 / self.lengths), self.shift / self.lengths

    def _drawn_in(self, x: Any) -> Any:
        """The matrix, dense or sparse as it was, with the columns that have a knee bent about their shift."""
        if self.knees is None:
            return x
        bent = np.flatnonzero(self.knees)
        values = self.shift[bent] + _bend(_dense(x[:, bent]) - self.shift[bent], self.knees[bent])
        if isinstance(x, np.ndarray):
            x = x.astype(np.float64)
            x[:, bent] = values
            return x
        places = scipy.sparse.eye_array(len(self.knees), format="csr")[bent]
        return x @ scipy.sparse.diags_array(1.0 * (self.knees == 0)) + scipy.sparse.csr_array(values) @ places


def _bend(distances: np.ndarray, knees: np.ndarray) -> np.ndarray:
    return knees * np.arcsinh(distances / knees)


def _dense(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.toarray()


def split(block: Block, width: int) -> Iterator[Block]:
    """Views of the block, each small enough to hold `width` numbers for each of its rows."""
    step = max(64, 4 * _CHUNK_VALUES // max(width, 16))
    return (block.between(start, min(start + step, block.size)) for start in range(0, block.size, step))


def as_matrix(rows: Rows) -> Any:
    """A NumPy or SciPy matrix of the rows."""
    if isinstance(rows, Dense):
        return rows.matrix
    if isinstance(rows, Coded):
        size, numeric = rows.numbers.shape
        values = np.column_stack([rows.numbers, np.ones(rows.codes.shape)]).ravel()
        columns = np.column_stack([np.tile(np.arange(numeric), (size, 1)), rows.codes]).ravel()
        starts = np.arange(size + 1) * (numeric + rows.codes.shape[1])
    else:
        span = slice(rows.starts[0], rows.starts[-1])  # SciPy may sort the values in place, hence their copy
        values, columns, starts = rows.values[span].copy(), rows.columns[span], rows.starts - rows.starts[0]
    return scipy.sparse.csr_array((values, columns.astype(np.int64), starts.astype(np.int64)), rows.shape)
