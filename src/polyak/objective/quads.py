"""Four neighbouring entries of a table's line as one value, for loops that visit the lines in no order.

They fill half of `Lanes`. A masked store of all eight would be slow to read back, as the next row often must.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from polyak.engine.lanes import LANES, LanesType, lowered
from polyak.engine.machine import CACHE_LINE

QUAD = 4
_QUAD, _WORD = ir.VectorType(ir.DoubleType(), QUAD), ir.IntType(32)


def in_quads(count: int) -> int:
    """Round a number of columns up to whole quads."""
    return -(-count // QUAD) * QUAD


def new_table(lines: int, columns: int) -> np.ndarray:
    """Return zeros that start on a cache line, so that no quad straddles two."""
    flat = np.zeros(lines * columns + CACHE_LINE // 8)
    return flat[-flat.ctypes.data % CACHE_LINE // 8 :][: lines * columns].reshape(lines, columns)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _QUAD.as_pointer())


def _resized(builder: Any, value: Any, count: int) -> Any:
    choice = [k % QUAD for k in range(count)]
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(_WORD, count), choice))


def _load(_: Any, table: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _resized(builder, builder.load(_address(context, builder, signature, args), align=8), LANES)

    return LanesType()(table, types.int64), emit


def _store(_: Any, table: Any, start: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(_resized(builder, args[2], QUAD), _address(context, builder, signature, args), align=8)

    return types.void(table, types.int64, value), emit


@lowered(_load)
def load_quad(table: np.ndarray, start: int) -> Any:
    """Read from a flat position in a C-ordered table of float64."""
    return np.pad(table.ravel()[start : start + QUAD], (0, LANES - QUAD))


@lowered(_store)
def store_quad(table: np.ndarray, start: int, value: Any) -> None:
    table.ravel()[start : start + QUAD] = value[:QUAD]
