"""The unit in which the stream solver's prior takes each column's effect to be moderate.

It is the column's mean square where that is off its centre, which is 1 for a flag however rare. A tail may raise that
only so far, as a prior that made the effect of a far value moderate would leave the other rows none. A column that the
others nearly determine, such as an end time beside its start, acts through its residual on them, and needs a large
coefficient to do so. Its unit then comes from that residual. If the residual is only the rounding of float32, nothing
acts through it, and the column is held near zero, as a fit would hold it.
"""

import numpy as np
from scipy.linalg import lapack

from polyak.objective.design import Design
from polyak.objective.digits import rounding_steps, stored_values
from polyak.solvers.pilot import entry_squares

_ROOM = 10  # how many times the square of its residual a column's unit may be, so that ordinary columns keep theirs
_ORDINARY_ROWS, _TAIL_SHARE = 300, 0.25  # a column's ordinary values end where this share of its entries is farther out
_TAIL_ROOM = 3  # how many times the last of them a unit may be
_NORMAL_KURTOSIS = 3
_EXACT = 1e-14  # the share of a column's mean square that rounding leaves in a Gram matrix of an exact dependency
_ROWS_A_COLUMN = 4  # with fewer, columns determine one another by chance
_MOST_COLUMNS, _SAMPLE_ROWS = 256, 1024  # these bound the cost
_JITTER = 1e-10  # above the rounding in a Gram matrix with a unit diagonal, so that it can always be factorised
_SLIGHT = 1e-3  # the most of a column's spread that is put down to rounding
_LEAST_ROUNDING = 0.01  # of what the digits allow: a dependency with less is exact, perhaps only in these rows


def plain_units(design: Design) -> np.ndarray:
    """Return each column's squared unit, whatever the other columns are."""
    sizes = np.sort(np.abs(design.sample(_ORDINARY_ROWS).dense()[:, 1:]), axis=0)
    beyond = np.ceil(np.count_nonzero(sizes, axis=0) * _TAIL_SHARE).astype(int)
    ordinary = sizes[-np.maximum(beyond, 1), np.arange(design.width)]
    with np.errstate(over="ignore"):
        return np.minimum(entry_squares(design), np.where(ordinary > 0, (_TAIL_ROOM * ordinary) ** 2, np.inf))


def column_units(design: Design) -> tuple[np.ndarray, list[int] | None]:
    """Return each column's squared unit, and the columns that are mere rounding, or None if the rows cannot tell."""
    units = plain_units(design)
    if design.width > _MOST_COLUMNS or design.size < _ROWS_A_COLUMN * (design.width + 1):
        return units, None if design.width <= _MOST_COLUMNS else []
    gram = (table := design.sample(_SAMPLE_ROWS).dense()).T @ table
    rounded = _rounded(design, table, gram)
    gram[rounded] = gram[:, rounded] = 0
    columns, vectors, _ = _nearly_determined(gram)
    squares = (table @ vectors) ** 2
    sizes = np.vecdot(squares.T, squares.T) / squares.sum(axis=0)  # this too is 1 for a flag however rare
    units[columns] = np.fmin(units[columns], _ROOM * sizes)
    return units, (rounded - 1).tolist()


def inherited_units(hessian: np.ndarray) -> np.ndarray:
    """Return those that a Hessian shows, taking the residuals to be normal. The others are 0, and wait for rows."""
    columns, _, squares = _nearly_determined(hessian)
    units = np.zeros(len(hessian) - 1)
    units[columns] = _ROOM * _NORMAL_KURTOSIS * squares / hessian[0, 0]
    return units


def _nearly_determined(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return such columns, the coefficients that give their residuals, and the residuals' sums of squares."""
    sizes = np.sqrt(gram.diagonal())
    scale = np.divide(1, sizes, out=np.zeros(len(gram)), where=sizes > 0)
    root, order, rank, _ = lapack.dpstrf(np.nan_to_num(gram * scale * scale[:, None]), _EXACT, lower=True)
    live, inverse = order[:rank] - 1, np.zeros(gram.shape)
    if rank:
        half = np.tril(lapack.dtrtri(root[:rank, :rank], lower=True)[0])
        inverse[np.ix_(live, live)] = half.T @ half
    columns = np.flatnonzero(inverse.diagonal()[1:] > _ROOM * _NORMAL_KURTOSIS)
    squares = gram.diagonal()[columns + 1] / inverse.diagonal()[columns + 1]
    return columns, inverse[:, columns + 1] * scale[:, None] * scale[columns + 1] * squares, squares


def _rounded(design: Design, table: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """List the table's columns whose residual on the earlier ones is within the last digits of its terms.

    A stream takes its first row off a table's values. That keeps their last digits, though they no longer fit float32.
    """
    sizes = np.sqrt(gram.diagonal())
    scale = np.divide(1, sizes, out=np.zeros(len(gram)), where=sizes > 0)
    scaled = np.nan_to_num(gram * scale * scale[:, None])
    np.fill_diagonal(scaled, 1 + _JITTER)
    root, failed = lapack.dpotrf(scaled, lower=True)
    columns = np.flatnonzero((root.diagonal() < _SLIGHT) & (not failed))
    if not len(columns):
        return columns
    vectors = (lapack.dtrtri(root, lower=True)[0] * scale)[columns]
    found, most = (table @ vectors.T).std(axis=0), np.abs(vectors) @ rounding_steps(stored_values(design))
    return columns[(_LEAST_ROUNDING * most < found) & (found < most)]
