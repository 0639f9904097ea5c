"""The unit in which the stream solver's prior takes each column's effect to be moderate.

It is the column's mean square where that is off its centre, which is 1 for a flag however rare. But a column that the
others nearly determine, such as an end time beside its start, acts through its residual on them, and needs a large
coefficient to do so. Its unit then comes from that residual.
"""

import numpy as np
from scipy.linalg import lapack

from polyak.objective.design import Design
from polyak.solvers.pilot import entry_squares

_ROOM = 10  # how many times the square of its residual a column's unit may be, so that ordinary columns keep theirs
_NORMAL_KURTOSIS = 3
_EXACT = 1e-14  # the share of a column's mean square that rounding leaves in a Gram matrix of an exact dependency
_ROWS_A_COLUMN = 4  # with fewer, columns determine one another by chance
_MOST_COLUMNS, _SAMPLE_ROWS = 256, 1024  # these bound the cost


def column_units(design: Design) -> np.ndarray:
    """Return each column's squared unit, from the rows."""
    units = entry_squares(design)
    if design.width > _MOST_COLUMNS or design.size < _ROWS_A_COLUMN * (design.width + 1):
        return units
    table = design.sample(_SAMPLE_ROWS).dense()
    columns, vectors, _ = _nearly_determined(table.T @ table)
    squares = (table @ vectors) ** 2
    sizes = np.vecdot(squares.T, squares.T) / squares.sum(axis=0)  # this too is 1 for a flag however rare
    units[columns] = np.fmin(units[columns], _ROOM * sizes)
    return units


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
