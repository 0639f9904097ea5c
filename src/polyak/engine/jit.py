"""How Python functions become machine code: three decorators and a disk cache that is safe to share.

A *part* is a NamedTuple whose methods Numba compiles: a kind of row storage, a loss, an update rule. A `generic`
function calls the method of its first argument, and a `kernel` is a loop written against generic functions. Numba
specialises each kernel for the parts it is given, so one loop serves every combination at hand-written speed.
"""

import gc
import hashlib
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, update_wrapper
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding as llvm
from numba.extending import overload, register_jitable

from polyak.engine.numba_internals import improve_cache, only_for_inlining, without_reference_counts

F = TypeVar("F", bound=Callable[..., Any])

# These two fast-math flags let sums vectorise, yet leave NaN and infinity detectable.
_OPTIONS: Any = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}
_OPTIONS |= without_reference_counts()
INLINED: Any = {**_OPTIONS, "forceinline": True, **only_for_inlining()}

_LAYOUT = 0x403  # the bits of an array's flags for C order, Fortran order and being writeable
_NOT_COMPILED = ("__init__.py", "threads.py")  # the engine's files whose edits change no machine code
_CODE_SETTINGS = ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK")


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

    def loop_for(args: tuple[Any, ...]) -> Callable[..., Any]:
        if (loop := compiled.get(key := _kinds(args))) is None:
            with lock, _without_collection():
                loop = compiled[key] = compiled.get(key) or _specialise(cast(FunctionType, function), args)
        return loop

    def call(*args: Any) -> Any:
        return (compiled.get(_kinds(args)) or loop_for(args))(*args)

    call.loop_for = loop_for  # type: ignore[attr-defined]
    return cast(F, update_wrapper(call, function))


def specialised(loop: F, args: tuple[Any, ...]) -> F:
    """Return a kernel's code for arguments of just these types, which is a few microseconds quicker to call."""
    return cast(F, loop.loop_for(args)) if hasattr(loop, "loop_for") else loop


@contextmanager
def _without_collection() -> Iterator[None]:
    """The compiler makes many lasting objects, and Python would spend a tenth of its time looking them over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _kinds(values: tuple[Any, ...]) -> Any:
    """Return a key that separates whatever Numba would compile separately, at a tenth of `numba.typeof`'s cost."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, np.ndarray):
            key += value.dtype, value.ndim, value.flags.num & _LAYOUT
        elif isinstance(value, tuple):
            key += type(value), _kinds(value)
        else:
            key.append(value if callable(value) else type(value))
    return tuple(key)


def _specialise(function: FunctionType, args: tuple[Any, ...]) -> Callable[..., Any]:
    """Compile one signature under a name of its own.

    Numba's cache notices edits to the kernel's file only. It also keeps all signatures and processors in one unlocked
    index, which two processes can corrupt into running the wrong code. A name hashed from every part's source, the
    argument types and the processor cures both.
    """
    signature, origins = tuple(numba.typeof(arg) for arg in args), set(_origins(args))
    copy = FunctionType(function.__code__, function.__globals__, function.__name__)

    def build(cached: bool) -> Any:
        return numba.njit(copy, nogil=True, cache=cached, **_OPTIONS)

    if None not in origins:
        sources = [path.read_bytes() for path in sorted(filter(None, origins))]
        digest = hashlib.sha256(b"".join([_common_key(), repr(signature).encode(), *sources])).hexdigest()[:16]
        copy.__qualname__ = f"{function.__name__}_{digest}"
        with suppress(RuntimeError, OSError):  # no folder can be written, or the disk is full
            return _through_cache(build(cached=True), signature, digest)
    return cast(Callable[..., Any], build(cached=False))


def _through_cache(dispatcher: Any, signature: tuple[Any, ...], digest: str) -> Callable[..., Any]:
    """Load the code, or compile and store it. Files that cannot be loaded are replaced."""
    improve_cache(dispatcher)
    try:
        dispatcher.compile(signature)
    except Exception:  # unpickling a damaged file can raise anything, and a fault in the kernel will come again
        for file in Path(dispatcher.stats.cache_path).glob(f"*_{digest}-*.nb[ic]"):
            file.unlink(missing_ok=True)
        dispatcher.compile(signature)
    return cast(Callable[..., Any], dispatcher)


def _origins(value: Any) -> Iterator[Path | None]:
    """Yield the file of each part in this argument, and None for a user's loss or gradient, which is never cached."""
    if isinstance(value, tuple):
        if type(value) is not tuple:
            yield Path(inspect.getfile(type(value))) if type(value).__module__.startswith("polyak.") else None
        for member in value:
            yield from _origins(member)
    elif callable(value):
        yield None


@cache
def _common_key() -> bytes:
    """Hash what the code of every kernel depends on: the engine's sources, the processor and Numba's settings."""
    sources = sorted(path for path in Path(__file__).parent.rglob("*.py") if path.name not in _NOT_COMPILED)
    target = [llvm.get_process_triple(), llvm.get_host_cpu_name(), numba.__version__]
    with suppress(RuntimeError):  # LLVM cannot list the features of every processor
        target.append(llvm.get_host_cpu_features().flatten())
    target += [getattr(numba.config, name, None) for name in _CODE_SETTINGS]
    return hashlib.sha256(b"".join([repr(target).encode(), *map(Path.read_bytes, sources)])).digest()
