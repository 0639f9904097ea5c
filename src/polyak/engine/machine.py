"""What Numba does not offer: a prefetch hint, and an exponential and logarithm that vectorise.

Calls into the C library stop a loop from vectorising, and cost more than the rest of a narrow row's work.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from polyak.engine.jit import INLINED, inline

CACHE_LINE = 64
_LN2 = math.log(2)


def prefetch(array: np.ndarray, byte: Any) -> None:
    """Start loading the cache line at this byte offset into the array. Any offset is safe."""


@intrinsic
def _prefetch(_: Any, array: Any, byte: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [args[1]])
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        builder.call(hint, [address, word(0), word(3), word(1)])  # a read, to keep in every level, of data

    return types.void(array, types.int64), emit


@overload(prefetch, strict=False, jit_options=INLINED)
def _compile_prefetch(array: Any, byte: Any) -> Any:
    return lambda array, byte: _prefetch(array, np.int64(byte))  # type: ignore[call-arg]


@inline
def exp(x: float) -> float:
    """eˣ to about 1e-14, with x clipped to ±700 so that the result is finite and positive."""
    x = -700.0 if x < -700.0 else (700.0 if x > 700.0 else x)
    k = np.floor(x / _LN2 + 0.5)
    r = x - k * _LN2
    r2 = r * r
    r4 = r2 * r2
    # The Taylor series, grouped so that its terms do not wait for each other.
    low = (1 + r) + r2 * (1 / 2 + r * (1 / 6))
    middle = (1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040))
    high = (1 / 40320 + r * (1 / 362880)) + r2 * (1 / 3628800 + r * (1 / 39916800)) + r4 * (1 / 479001600)
    two_to_k = np.int64((np.int64(np.int32(k)) + 1023) << 52).view(np.float64)
    return (low + r4 * (middle + r4 * high)) * two_to_k


@inline
def log(x: float) -> float:
    """ln x for positive x."""
    bits = np.float64(x).view(np.int64)
    k = (bits - 0x3FE6A09E667F3BCD) >> 52  # the exponent that leaves a mantissa in [√½, √2)
    mantissa = np.int64(bits - (k << 52)).view(np.float64)
    return np.int32(k) * _LN2 + _twice_artanh((mantissa - 1) / (mantissa + 1))


@inline
def log1p_unit(x: float) -> float:
    """ln(1 + x) for x in [0, 1], accurate for tiny x too."""
    halve = x > math.sqrt(2) - 1
    return (_LN2 if halve else 0.0) + _twice_artanh((x - 1 if halve else x) / (x + (3.0 if halve else 2.0)))


@inline
def _twice_artanh(s: float) -> float:
    """ln((1 + s)/(1 − s)) for |s| ≤ 0.172."""
    q = s * s
    q2 = q * q
    q4 = q2 * q2
    low = (1 + q * (1 / 3)) + q2 * (1 / 5 + q * (1 / 7))
    middle = (1 / 9 + q * (1 / 11)) + q2 * (1 / 13 + q * (1 / 15))
    return 2 * s * (low + q4 * (middle + q4 * (1 / 17 + q * (1 / 19))))


@inline
def uniform(key: Any) -> float:
    """A number in [0, 1) that looks random but depends on the integer key alone, so threads need share no state."""
    bits = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return float(np.int64(bits >> np.uint64(11))) * 2.0**-53
