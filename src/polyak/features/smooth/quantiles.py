"""A summary of a column's distribution, of bounded size, that does not depend on the order of its rows."""

import numpy as np

_CELLS = 8192  # which place a quantile to within about half a percent of its value, or of the column's range
_CAPPINGS = 5  # rounds of capping the heaviest values, each of which makes the next cap lower


class Histogram:
    """The distinct values with their weights. When they are too many, those that share their leading bits are merged.

    A float's bits are a grid that is fine wherever the values are few, so neither outliers nor a distant origin matter.
    """

    def __init__(self) -> None:
        self.values, self.weights = np.empty(0), np.empty(0)  # the least value in each cell, and the cell's weight
        self.rows = self.dropped_bits = 0

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Gaps are NaN, and empty weights stand for ones."""
        if len(weights):
            order = np.argsort(values)
            values, weights = values[order], weights[order]
        else:
            values = np.sort(values)
        count = int(np.searchsorted(values, np.nan))
        batch = Histogram()
        batch.rows, batch.dropped_bits = count, self.dropped_bits
        batch._hold(values[:count] + 0.0, weights[:count] if len(weights) else np.ones(count))  # −0 becomes 0
        self.merge(batch)

    def merge(self, other: "Histogram") -> None:
        values, weights = np.r_[self.values, other.values], np.r_[self.weights, other.weights]
        order, self.dropped_bits = np.argsort(values, kind="stable"), max(self.dropped_bits, other.dropped_bits)
        self._hold(values[order], weights[order])
        self.rows += other.rows

    def quantiles(self, count: int) -> np.ndarray:
        """Up to `count` distinct values from the least to the greatest, with about equal weight between them.

        A value that holds much of the weight, as zero often does, counts for no more than one step.
        """
        if len(self.values) <= count:
            return self.values
        weights = self.weights
        for _ in range(_CAPPINGS):
            weights = np.minimum(weights, weights.sum() / count)
        ranks = np.cumsum(weights) - weights / 2
        places = np.interp(np.linspace(ranks[0], ranks[-1], count), ranks, np.arange(len(ranks)))
        return self.values[np.unique(np.rint(places + 1e-6).astype(int))]  # rounding must not decide a tie

    def _hold(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Keep these sorted values, in the finest cells of which there are few enough."""
        if not len(values):
            return
        bits = values.view(np.uint64)
        changes = (bits[1:] ^ bits[:-1]) >> np.uint64(self.dropped_bits)
        starts = np.flatnonzero(changes)
        if len(starts) >= _CELLS:
            changes = changes[starts]
            more = int(np.partition(changes, -_CELLS)[-_CELLS]).bit_length()
            starts, self.dropped_bits = starts[changes >> np.uint64(more) > 0], self.dropped_bits + more
        starts = np.r_[0, starts + 1]
        self.values, self.weights = values[starts], np.add.reduceat(weights, starts)
