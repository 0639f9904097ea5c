"""All that polyak takes from Numba's private API. Whatever a release of Numba lacks is left out, at a cost in speed."""

import pickle
import zlib
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numba


def _private(path: str, owner: Any = numba) -> Any:
    """Return the attribute at this dotted path, or raise AttributeError."""
    return attrgetter(path)(owner)


def without_reference_counts() -> dict[str, bool]:
    """Return the option that keeps atomic operations out of loops that pass parts around and allocate nothing."""
    with suppress(AttributeError):
        _private("core.cpu.CPUTargetOptions._nrt")
        return {"_nrt": False}
    return {}


def improve_cache(dispatcher: Any) -> None:
    """Give the dispatcher's cached code a checksum, and load it with only Numba's runtime set up.

    Damaged machine code would crash the process, whereas a failed checksum raises. Before a load, Numba would import
    all that it knows how to compile, which is a fifth of the time of a small command.
    """
    try:
        cache, coder = _private("_cache", dispatcher), _private("_cache._impl", dispatcher)
        load, reduce, rebuild = cache._load_overload, coder.reduce, coder.rebuild
        initialize, dumps = _private("core.runtime.rtsys.initialize"), _private("core.serialize.dumps")
    except AttributeError:
        return

    def load_overload(signature: Any, context: Any) -> Any:
        initialize(context)
        return load(signature, context)

    cache.load_overload = load_overload
    coder.reduce = lambda result: zlib.compress(dumps(reduce(result)), level=0)  # this level only adds the checksum
    coder.rebuild = lambda context, stored: rebuild(context, pickle.loads(zlib.decompress(stored)))
