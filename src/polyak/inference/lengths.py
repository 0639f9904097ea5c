"""The squared length of each row's product with a root, such as its variance, at the least cost for its storage."""

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.rows import Rows, entry, frozen, span

_CANCELLED = 1e-5  # a sum that is this small beside its terms has lost too many digits
_SHORT_ROW = 8  # values, whose pairs cost little more than they do themselves, even if no pair ever recurs


class PairedLengths:
    """Gives ‖(1, x)·root‖² as a sum over pairs of a row's values, so a row costs its length squared.

    Each pair needs an entry of root·rootᵀ. It is worked out when first met, as most pairs of levels never are.
    """

    def __init__(self, root: np.ndarray) -> None:
        self.root, self.sizes = frozen(root), np.sqrt(np.vecdot(root, root))
        self.products, self.known = np.zeros((len(root), len(root))), np.zeros((len(root), len(root)), bool)

    @staticmethod
    def suits(rows: Rows) -> bool:
        """Whether the rows are short, or so many that their pairs must recur."""
        size, width = rows.shape
        return rows.stored <= _SHORT_ROW * size or _SHORT_ROW * rows.stored >= width**2

    def of(self, rows: Rows) -> np.ndarray:
        """Return NaN for a row whose terms cancel, as they do where columns are nearly dependent."""
        lengths = np.empty(rows.shape[0])
        _sum_pairs(rows, self.root, self.sizes, self.products, self.known, lengths)
        return lengths


@kernel
def _sum_pairs(
    rows: Rows, root: np.ndarray, sizes: np.ndarray, products: np.ndarray, known: np.ndarray, out: np.ndarray
) -> None:
    intercept, one = uint64(0), uint64(1)
    for i in range(len(out)):
        total, bound = sizes[0] ** 2, sizes[0]
        start, stop = span(rows, i)
        for a in range(start, stop):
            j, x = entry(rows, i, a)
            earlier = _product(root, products, known, intercept, j + one)
            for b in range(start, a):
                other, value = entry(rows, i, b)
                earlier += value * _product(root, products, known, other + one, j + one)
            total += 2 * x * earlier + (x * sizes[j + one]) ** 2
            bound += abs(x) * sizes[j + one]
        out[i] = total if total >= _CANCELLED * bound**2 else np.nan


@inline
def _product(root: np.ndarray, products: np.ndarray, known: np.ndarray, j: uint64, k: uint64) -> float:
    if not known[j, k]:
        total = 0.0
        for c in range(root.shape[1]):
            total += root[j, c] * root[k, c]
        products[j, k], known[j, k] = total, True
    return products[j, k]
