"""Put off the parts of NumPy that SciPy imports, as it copies NumPy's names, and that no command uses."""

from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from types import ModuleType

_UNUSED = {"numpy.f2py", "numpy.testing"}


class Deferred:
    """A finder under which each of those modules is run only once one of its names is asked for."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _UNUSED or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        spec.loader = LazyLoader(spec.loader)
        return spec
