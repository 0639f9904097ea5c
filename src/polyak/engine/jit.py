"""How Python functions become machine code: three decorators and a disk cache that is safe to share.

A *part* is a NamedTuple whose methods Numba compiles: a kind of row storage, a loss, an update rule. A `generic`
function calls the method of its first argument, and a `kernel` is a loop written against generic functions. Numba
specialises each kernel for the parts it is given, so one loop serves every combination at hand-written speed.
"""

import hashlib
import pickle
import threading
from collections.abc import Callable, Hashable
from functools import cache, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.runtime import rtsys
from numba.extending import overload, register_jitable

F = TypeVar("F", bound=Callable[..., Any])

# These two fast-math flags let sums vectorise, yet leave NaN and infinity detectable. Kernels allocate nothing, so
# reference counting (_nrt) is off: left on, it puts atomic operations inside loops that pass parts around.
_OPTIONS: Any = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "_nrt": False}
INLINED: Any = {**_OPTIONS, "forceinline": True}


def inline(function: F) -> F:
    """Make a plain function callable from kernels."""
    return cast(F, register_jitable(**INLINED)(function))


def generic(default: F) -> F:
    """Dispatch on the first argument: its method of the same name if it has one, else the decorated body."""
    name = default.__name__

    def dispatch(part: Any, *args: Any) -> Any:
        return getattr(type(part), name, default)(part, *args)

    @overload(dispatch, strict=False, jit_options=INLINED)
    def _compile(part: Any, *args: Any) -> Any:
        return getattr(part.instance_class, name, default)

    return cast(F, update_wrapper(dispatch, default))


def kernel(function: F) -> F:
    """Compile a loop on first use, for each set of argument types. It releases the GIL and must not allocate."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    compiled: dict[Hashable, Callable[..., Any]] = {}
    lock = threading.Lock()

    def call(*args: Any) -> Any:
        key = _kinds(args)
        if key not in compiled:
            with lock:
                if key not in compiled:
                    compiled[key] = _specialise(cast(FunctionType, function), args)
        return compiled[key](*args)

    return cast(F, update_wrapper(call, function))


def _kinds(values: tuple[Any, ...]) -> Any:
    """A key that separates whatever Numba would compile separately, at a tenth of the cost of `numba.typeof`."""
    layout = 0x403  # the C-order, Fortran-order and writeable bits
    return tuple(
        (value.dtype, value.ndim, value.flags.num & layout)
        if isinstance(value, np.ndarray)
        else (type(value), _kinds(value))
        if isinstance(value, tuple)
        else value
        if callable(value)
        else type(value)
        for value in values
    )


def _specialise(function: FunctionType, args: tuple[Any, ...]) -> Callable[..., Any]:
    """Compile one signature under a name of its own.

    Numba's cache notices edits to the kernel's file only, and keeps all signatures in one unlocked index, which two
    processes can corrupt into running the wrong code. A name hashed from every part's source and the argument types
    cures both.
    """
    signature = tuple(numba.typeof(arg) for arg in args)
    digest = hashlib.sha256(_engine_source() + repr(signature).encode()).hexdigest()[:16]
    copy = FunctionType(function.__code__, function.__globals__, function.__name__)
    copy.__qualname__ = f"{function.__name__}_{digest}"

    def build(cached: bool) -> Any:
        return numba.njit(copy, nogil=True, cache=cached, **_OPTIONS)

    try:
        dispatcher = build(cached=_is_ours(args))
        _load_lightly(dispatcher)
        dispatcher.compile(signature)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no writable cache folder, or a damaged file
        dispatcher = build(cached=False)
    return cast(Callable[..., Any], dispatcher)


def _load_lightly(dispatcher: Any) -> None:
    """Let code load from the cache with only Numba's runtime set up.

    Numba would first import all that it knows how to compile, which is a fifth of the time of a small command. A
    compilation does that again for itself. If Numba's internals change, loading is merely slower.
    """
    stored = getattr(dispatcher, "_cache", None)
    if not (load := getattr(stored, "_load_overload", None)):
        return

    def load_overload(signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        return load(signature, context)

    stored.load_overload = load_overload  # type: ignore[union-attr]


def _is_ours(value: Any) -> bool:
    """Whether all code that this argument brings is in the hash. A user's loss or gradient is not."""
    if isinstance(value, tuple):
        own_class = type(value) is tuple or type(value).__module__.startswith("polyak.")
        return own_class and all(map(_is_ours, value))
    return not callable(value)


@cache
def _engine_source() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
