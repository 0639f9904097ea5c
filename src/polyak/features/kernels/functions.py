"""The kernels, as users configure them.

Each works on points that are already scaled and divided by the bandwidth. `between` is written against the array API,
with `xp` the array library's namespace, so that it runs wherever the points are.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from polyak.errors import InputError

SCALINGS = ("auto", "standard", "none")
_NEGLIGIBLE = -60.0  # a floor on exponents: smaller values would be subnormal in float32, and so slow to multiply


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Settings that all kernels share.

    scaling: "standard" divides each numeric column by its standard deviation and "none" leaves it as given. "auto"
        learns a length for each column along with the bandwidth; if there is no bandwidth to learn, it means
        "standard" for a table and "none" for a matrix.
    centres: "all" lets every row be a centre, and a number draws that many Nyström centres from the rows.
    features: use this many random Fourier features in place of centres.
    components: project the rows on this many principal components first. None never does; "auto" does if the data
        is both long and wide.
    memory: the bytes that the fit may hold, besides the data.
    """

    scaling: str = "auto"
    centres: int | str = "auto"
    features: int | None = None
    components: int | str | None = "auto"
    memory: float = 1e9

    name: ClassVar[str]

    def __post_init__(self) -> None:
        self._require("scaling", self.scaling in SCALINGS, f"one of {', '.join(SCALINGS)}")
        for name, words in (("centres", ("auto", "all")), ("features", (None,)), ("components", ("auto", None))):
            value = getattr(self, name)
            self._require(name, _is_count(value) or value in words, " or ".join(["a count", *map(repr, words)]))
        self._require("memory", _is_positive(self.memory), "a positive number of bytes")
        bandwidth = getattr(self, "bandwidth", "auto")
        self._require("bandwidth", _is_positive(bandwidth) or bandwidth == "auto", 'a positive number or "auto"')
        if self.features and self.centres != "auto":
            raise InputError("give the kernel `centres` or `features`, not both")
        if self.features and not isinstance(self, Radial):
            raise InputError(f"the {self.name} kernel has no random `features`; use rbf, laplacian or matern")

    def left(self, points: np.ndarray) -> np.ndarray:
        """Points in the form that `between` takes first."""
        return points

    def right(self, points: np.ndarray) -> np.ndarray:
        """Points in the form that `between` takes second."""
        return points

    def between(self, xp: Any, left: Any, right: Any) -> Any:
        """The matrix of k(aᵢ, bⱼ)."""
        raise NotImplementedError

    def matrix(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.between(np, self.left(a), self.right(b))

    def diagonal(self, points: np.ndarray) -> np.ndarray:
        parts = (points[start : start + 64] for start in range(0, len(points), 64))
        return np.concatenate([self.matrix(part, part).diagonal().copy() for part in parts])

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"the kernel's `{name}` must be {expected}, not {getattr(self, name)!r}")


@dataclass(frozen=True)
class Radial(Kernel):
    """A function of r = ‖x − x'‖/bandwidth that is 1 at r = 0."""

    bandwidth: float | str = "auto"

    # Two extra columns make one matrix product give −r²/2, with no further sweep over the result.
    def left(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([points, np.vecdot(points, points) / -2, np.ones(len(points), points.dtype)])

    def right(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([points, np.ones(len(points), points.dtype), np.vecdot(points, points) / -2])

    def between(self, xp: Any, left: Any, right: Any) -> Any:
        return self.profile(xp, left @ right.T)

    def diagonal(self, points: np.ndarray) -> np.ndarray:
        return np.ones(len(points))

    def profile(self, xp: Any, closeness: Any) -> Any:
        """The kernel as a function of −r²/2."""
        raise NotImplementedError

    def frequencies(self, rng: np.random.Generator, count: int, width: int) -> np.ndarray:
        """Draws from the kernel's Fourier transform."""
        return rng.standard_normal((count, width))


@dataclass(frozen=True)
class RBF(Radial):
    """exp(−r²/2), with r = ‖x − x'‖/bandwidth. scikit-learn's gamma is 1/(2·bandwidth²)."""

    name = "rbf"

    def profile(self, xp: Any, closeness: Any) -> Any:
        return xp.exp(xp.clip(closeness, _NEGLIGIBLE, 0.0))


@dataclass(frozen=True)
class Matern(Radial):
    """The Matérn kernel of smoothness 0.5, 1.5 or 2.5, whose functions have 0, 1 or 2 derivatives."""

    smoothness: float = 1.5
    name = "matern"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("smoothness", self.smoothness in (0.5, 1.5, 2.5), "0.5, 1.5 or 2.5")

    def profile(self, xp: Any, closeness: Any) -> Any:
        return _matern(xp, closeness, self.smoothness)

    def frequencies(self, rng: np.random.Generator, count: int, width: int) -> np.ndarray:
        return _student(rng, super().frequencies(rng, count, width), 2 * self.smoothness)


@dataclass(frozen=True)
class Laplacian(Radial):
    """exp(−r), with r = ‖x − x'‖/bandwidth the Euclidean distance. It is the roughest Matérn kernel."""

    name = "laplacian"

    def profile(self, xp: Any, closeness: Any) -> Any:
        return _matern(xp, closeness, 0.5)

    def frequencies(self, rng: np.random.Generator, count: int, width: int) -> np.ndarray:
        return _student(rng, super().frequencies(rng, count, width), 1)


@dataclass(frozen=True)
class Polynomial(Kernel):
    """(constant + x·x'/bandwidth²)^degree. The automatic bandwidth is the root mean square length of a row."""

    degree: int = 3
    constant: float = 1.0
    _: KW_ONLY
    bandwidth: float | str = "auto"
    name = "polynomial"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("degree", _is_count(self.degree) and self.degree <= 10, "a whole number from 1 to 10")
        self._require("constant", self.constant == 0 or _is_positive(self.constant), "a number that is not negative")

    def between(self, xp: Any, left: Any, right: Any) -> Any:
        base = left @ right.T + float(self.constant)
        return math.prod([base] * (self.degree - 1), start=base)  # several times faster than a power


@dataclass(frozen=True)
class Linear(Kernel):
    """x·x', which gives the linear model again."""

    name = "linear"

    def between(self, xp: Any, left: Any, right: Any) -> Any:
        return left @ right.T


@dataclass(frozen=True)
class Custom(Kernel):
    """Your own kernel: `function(a, b)` returns the matrix of k(aᵢ, bⱼ), which must be positive semi-definite."""

    function: Callable[[Any, Any], Any]
    name = "custom"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("function", callable(self.function), "a function of two matrices")

    def between(self, xp: Any, left: Any, right: Any) -> Any:
        values, expected = xp.asarray(self.function(left, right), dtype=left.dtype), (left.shape[0], right.shape[0])
        if tuple(values.shape) != expected:
            raise InputError(f"the kernel function must return a matrix of shape {expected}, not {values.shape}")
        return values


KERNELS: dict[str, type[Kernel]] = {kind.name: kind for kind in (RBF, Laplacian, Matern, Polynomial, Linear)}


def as_kernel(given: Any) -> Kernel:
    """The kernel that the `kernel` option stands for."""
    if isinstance(given, Kernel):
        return given
    if isinstance(given, str) and given in KERNELS:
        return KERNELS[given]()
    if callable(given) and not isinstance(given, type):
        return Custom(given)
    raise InputError(f"`kernel` must be one of {', '.join(KERNELS)}, a kernel object or a function, not {given!r}")


def _matern(xp: Any, closeness: Any, smoothness: float) -> Any:
    t = xp.sqrt(xp.clip(closeness * (-4.0 * smoothness), 0.0, _NEGLIGIBLE**2))
    decay = xp.exp(-t)
    if smoothness == 0.5:
        return decay
    return decay * (1 + (t if smoothness == 1.5 else t + t * t / 3))


def _student(rng: np.random.Generator, normal: np.ndarray, freedom: float) -> np.ndarray:
    return normal * np.sqrt(freedom / rng.chisquare(freedom, (len(normal), 1)))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf
