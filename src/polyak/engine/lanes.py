"""Eight float64 lanes as one value, for the loops over dense rows.

The compiler vectorises a long loop well by itself, but a row of thirty columns spends most of its time in the scalar
remainder. Here the remainder is one masked step. LLVM maps the lanes to whatever registers the processor has.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, overload, register_model, type_callable

from polyak.engine.jit import INLINED

LANES = 8
_DOUBLES, _WORD = ir.VectorType(ir.DoubleType(), LANES), ir.IntType(32)
FAST = ("reassoc", "contract")


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _DOUBLES)


def lowered(emit: Any) -> Any:
    """Pair a plain function, used when the compiler is off, with the intrinsic that replaces it."""

    def pair(plain: Any) -> Any:
        compiled = intrinsic(emit)
        overload(plain, strict=False, jit_options=INLINED)(lambda *args: lambda *args: compiled(*args))
        return plain

    return pair


def repeated(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    zeros = ir.Constant(ir.VectorType(_WORD, lanes), None)
    return builder.shuffle_vector(builder.insert_element(empty, value, _WORD(0)), empty, zeros)


def _access(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """The vector type stored in args[0], its address at position args[1], and a mask of the first args[2] lanes."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    stored = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES)
    address = builder.bitcast(builder.gep(data, [args[1]]), stored.as_pointer())
    positions = ir.Constant(ir.VectorType(_WORD, LANES), list(range(LANES)))
    return stored, address, builder.icmp_signed("<", positions, repeated(builder, builder.trunc(args[2], _WORD)))


def _call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _load(_: Any, array: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored, address, mask = _access(context, builder, signature, args)
        name = f"llvm.masked.load.v{LANES}f{array.dtype.bitwidth}.p0"
        zeros, size = ir.Constant(stored, None), context.make_array(array)(context, builder, args[0]).nitems
        # A masked load is slow on some processors, and only needed where a plain one would run past the array.
        inside = builder.icmp_signed("<=", builder.add(args[1], size.type(LANES)), size)
        inside = builder.or_(inside, builder.icmp_signed("==", args[2], size.type(LANES)))
        slot = cgutils.alloca_once(builder, stored)
        with builder.if_else(inside, likely=True) as (plain, masked):
            with plain:
                builder.store(builder.select(mask, builder.load(address, align=4), zeros), slot)
            with masked:
                builder.store(_call(builder, name, stored, address, _WORD(4), mask, zeros), slot)
        value = builder.load(slot)
        return value if stored == _DOUBLES else builder.fpext(value, _DOUBLES)

    return LanesType()(array, types.int64, types.int64), emit


def _store(_: Any, array: Any, start: Any, count: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored, address, mask = _access(context, builder, signature, args)
        narrowed = args[3] if stored == _DOUBLES else builder.fptrunc(args[3], stored)
        name = f"llvm.masked.store.v{LANES}f{array.dtype.bitwidth}.p0"
        _call(builder, name, ir.VoidType(), narrowed, address, _WORD(4), mask)

    return types.void(array, types.int64, types.int64, value), emit


def _spread(_: Any, value: Any) -> Any:
    return LanesType()(types.float64), lambda context, builder, signature, args: repeated(builder, args[0])


def _total(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, count = args[0], LANES
        while count > 1:
            count //= 2
            low, high = (ir.Constant(ir.VectorType(_WORD, count), list(range(k, k + count))) for k in (0, count))
            lanes = builder.fadd(builder.shuffle_vector(lanes, lanes, low), builder.shuffle_vector(lanes, lanes, high))
        return builder.extract_element(lanes, _WORD(0))

    return types.float64(value), emit


def _four_totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def added(x: Any, y: Any, *choices: list[int]) -> Any:
            masks = (ir.Constant(ir.VectorType(_WORD, len(choice)), choice) for choice in choices)
            return builder.fadd(*(builder.shuffle_vector(x, y, mask) for mask in masks))

        halves = [added(lanes, lanes, [0, 1, 2, 3], [4, 5, 6, 7]) for lanes in args]
        pairs = [added(*halves[k : k + 2], [0, 4, 2, 6], [1, 5, 3, 7]) for k in (0, 2)]
        return added(*pairs, [0, 1, 4, 5] * 2, [2, 3, 6, 7] * 2)

    return LanesType()(a, b, c, d), emit


@lowered(_load)
def load(array: np.ndarray, start: int, count: int) -> Any:
    """The first `count` lanes from a flat position in a C-ordered array, and zeros in the rest."""
    return np.pad(array.ravel()[start : start + count].astype(np.float64), (0, LANES - count))


@lowered(_store)
def store(array: np.ndarray, start: int, count: int, value: Any) -> None:
    array.ravel()[start : start + count] = value[:count]


@lowered(_spread)
def spread(value: float) -> Any:
    return np.full(LANES, value)


@lowered(_total)
def total(value: Any) -> float:
    return value.sum()


@lowered(_four_totals)
def four_totals(a: Any, b: Any, c: Any, d: Any) -> Any:
    """The totals of four values, in the first four lanes."""
    return np.tile([a.sum(), b.sum(), c.sum(), d.sum()], 2)


def _define(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def _types(_: Any) -> Any:
        return lambda a, b: a if isinstance(a, LanesType) and a == b else None

    @lower_builtin(operation, LanesType, LanesType)
    def _emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=FAST)


for _operation in ((operator.add, "fadd"), (operator.iadd, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _define(*_operation)
