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


def only_for_inlining() -> dict[str, Any]:
    """Return the options under which a function is translated, but gets machine code only as part of its callers.

    Numba would optimise and assemble each function, and then again inside each caller at every level above it. That
    is over half of the time that a loop takes to compile.
    """
    try:
        compiler, library = _private("core.compiler.Compiler"), _private("core.codegen.JITCodeLibrary")
        for method in ("_optimize_functions", "_optimize_final_module", "_get_module_for_linking"):
            _private(method, library)
    except AttributeError:
        return {}

    class InlinedLibrary(library):  # type: ignore[misc, valid-type]
        def _optimize_functions(self, module: Any) -> None:
            module.data_layout = self._final_module.data_layout

        def _optimize_final_module(self) -> None:
            self._finalized = True
            self._get_module_for_linking()  # callers get the copy that this keeps
            for function in self._final_module.functions:
                if not function.is_declaration:
                    function.linkage = "available_externally"

    class InlinedCompiler(compiler):  # type: ignore[misc, valid-type]
        def compile_extra(self, function: Any) -> Any:
            self.state.library = InlinedLibrary(self.state.targetctx.codegen(), function.__qualname__)
            return super().compile_extra(function)

    return {"pipeline_class": InlinedCompiler}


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
