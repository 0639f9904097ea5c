"""A block of a matrix product whose sums stay in the processor's registers.

BLAS copies its operands into a layout of its own, and reaches half its speed on narrow ones. This works on a tile where
it lies, and inside a kernel, so the next tile can be on its way from memory meanwhile.
"""

from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from polyak.engine.jit import inline
from polyak.engine.lanes import FAST, lowered, repeated
from polyak.engine.machine import CACHE_LINE

BLOCK_ROWS = 8  # as many sums as it takes to keep two multipliers busy


def _vector_bytes() -> int:
    settings: Any = numba.config
    with suppress(RuntimeError):  # LLVM cannot list the features of every processor
        if llvm.get_host_cpu_features().get("avx512f") and settings.CPU_NAME is None and settings.ENABLE_AVX:
            return 64
    return 32


VECTOR_BYTES = _vector_bytes()  # in a row of a block


def padded(count: int, itemsize: int) -> int:
    """Round a number of columns up to whole blocks."""
    unit = max(BLOCK_ROWS, VECTOR_BYTES // itemsize)
    return -(-count // unit) * unit


@inline
def line_start(flat: np.ndarray) -> int:
    """The first position in an array that starts a cache line."""
    return int(-np.int64(flat.ctypes.data) % CACHE_LINE // flat.itemsize)


def _add_block(_: Any, left: Any, down: Any, along: Any, right: Any, pitch: Any, depth: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left_data, right_data, out_data = (
            context.make_array(signature.args[k])(context, builder, args[k]).data for k in (0, 3, 6)
        )
        down, along, pitch, depth = (args[k] for k in (1, 2, 4, 5))
        lanes = VECTOR_BYTES * 8 // right.dtype.bitwidth
        vector, doubles = (ir.VectorType(kind, lanes) for kind in (context.get_data_type(right.dtype), ir.DoubleType()))

        def row(data: Any, index: Any, kind: Any) -> Any:
            return builder.bitcast(builder.gep(data, [builder.mul(index, pitch)]), kind.as_pointer())

        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(BLOCK_ROWS)]
        with cgutils.for_range(builder, depth) as loop:
            values = builder.load(row(right_data, loop.index, vector), align=4)
            factors = builder.gep(left_data, [builder.mul(loop.index, along)])
            for r, total in enumerate(sums):
                factor = builder.load(builder.gep(factors, [builder.mul(down, down.type(r))]))
                product = builder.fmul(repeated(builder, factor, lanes), values, flags=FAST)
                builder.store(builder.fadd(builder.load(total), product, flags=FAST), total)
        for r, total in enumerate(sums):
            address, value = row(out_data, pitch.type(r), doubles), builder.load(total)
            value = value if vector == doubles else builder.fpext(value, doubles)
            builder.store(builder.fadd(builder.load(address, align=8), value), address, align=8)

    return types.void(left, types.int64, types.int64, right, types.int64, types.int64, out), emit


@lowered(_add_block)
def add_block(
    left: np.ndarray, down: int, along: int, right: np.ndarray, pitch: int, depth: int, out: np.ndarray
) -> None:
    """out[r, c] += Σₜ left[r, t]·right[t, c], for `BLOCK_ROWS` rows, one vector of columns and `depth` terms.

    The arrays are flat. `left` has the strides `down` and `along`, and the others have rows `pitch` apart. `out` is
    float64, so float32 operands lose digits only within one call.
    """
    rows, terms, columns = np.arange(BLOCK_ROWS)[:, None], np.arange(depth), np.arange(VECTOR_BYTES // right.itemsize)
    out[rows * pitch + columns] += left[rows * down + terms * along] @ right[terms[:, None] * pitch + columns]
