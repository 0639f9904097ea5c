"""Arithmetic on tables of levels, whose columns make whole quads. NumPy is slow to broadcast over so few columns."""

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.lanes import spread
from polyak.engine.rows import frozen
from polyak.io.block import ABSENT
from polyak.objective.quads import QUAD, load_quad, store_quad


def padded(table: np.ndarray) -> np.ndarray:
    """Add columns of zeros, up to a whole number of quads."""
    spare = -table.shape[1] % QUAD
    return np.ascontiguousarray(np.pad(table, [(0, 0), (0, spare)]) if spare else table)


def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the inner product of each column with its like."""
    _inner(frozen(a), frozen(b), out := np.empty(a.shape[1]))
    return out


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Divide, with 0 for a column that has nothing left to solve."""
    return np.divide(above, below, out=np.zeros(len(above)), where=below > 0)


def add_scaled(table: np.ndarray, by_column: np.ndarray, out: np.ndarray, by_line: np.ndarray = ABSENT) -> None:
    _add_scaled(frozen(table), frozen(by_column), frozen(by_line), out)


@kernel
def scale(table: np.ndarray, by_line: np.ndarray) -> None:
    for c in range(0, table.shape[1], QUAD):
        for line in range(len(table)):
            at = line * table.shape[1] + c
            store_quad(table, at, spread(by_line[line]) * load_quad(table, at))


@kernel
def _inner(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for c in range(0, len(out), QUAD):
        total = spread(0.0)
        for at in range(c, a.size, len(out)):
            total += load_quad(a, at) * load_quad(b, at)
        store_quad(out, c, total)


@kernel
def _add_scaled(table: np.ndarray, by_column: np.ndarray, by_line: np.ndarray, out: np.ndarray) -> None:
    for c in range(0, out.shape[1], QUAD):
        for line in range(len(out)):
            at, factors = line * out.shape[1] + c, spread(by_line[line] if len(by_line) else 1.0)
            store_quad(out, at, load_quad(out, at) + factors * load_quad(by_column, c) * load_quad(table, at))
