"""What a loss is. It knows a target y and a margin z = x·w + b, and nothing of storage or solvers."""

import dataclasses
from collections import namedtuple
from functools import cached_property
from itertools import count
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from polyak.engine.jit import generic

Terms = tuple[float, float, float]
Corner = tuple[Any, Any, Any, float]

_COMPILED_METHODS = (
    "value",
    "slope",
    "curvature",
    "terms",
    "excess",
    "safe_curvature",
    "proximal",
    "corner",
    "outputs",
    "tile_terms",
)
_user_classes = count()


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Loss:
    """Base class of all losses. A loss must be convex in z and never negative.

    To add one, subclass this and write `value`, `slope` and `curvature` (the first two derivatives in z) as
    functions of two floats, or `terms`, which returns all three. They are compiled, so they may use `math`, NumPy's
    scalar functions and the loss's own annotated fields, but not each other. They must be finite for finite input.
    """

    name: ClassVar[str]
    classifies: ClassVar[bool] = False  # y arrives as 0, 1, … for the sorted classes
    max_curvature: ClassVar[float | None] = None
    quadratic: ClassVar[bool] = False  # the curvature never changes
    kinked: ClassVar[bool] = False  # the slope jumps; solvers that need curvature use `smoothed`
    can_separate: ClassVar[bool] = False  # a row's loss may approach its least value only as |z| → ∞
    unit_dispersion: ClassVar[bool] = False  # a log-likelihood with no scale to estimate
    log_link: ClassVar[bool] = False  # exposure multiplies the mean
    Part: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        ours = cls.__module__.startswith("polyak.")
        if "name" not in vars(cls):
            cls.name = cls.__name__
        # Numba tells NamedTuples apart by name alone, and a notebook may define one name many times.
        label = f"{cls.__name__}Part{'' if ours else next(_user_classes)}"
        make: Any = namedtuple
        cls.Part = make(label, [field.name for field in dataclasses.fields(cls)], module=cls.__module__)
        cls.Part.__qualname__ = f"{cls.__qualname__}.Part"
        for method in _COMPILED_METHODS:
            if hasattr(cls, method):
                setattr(cls.Part, method, getattr(cls, method))

    @cached_property
    def part(self) -> Any:
        """The form that kernels take. A field that is still None becomes NaN."""
        return self.Part(*np.array([getattr(self, name) for name in self.Part._fields], np.float64).tolist())

    def mean(self, z: np.ndarray) -> np.ndarray:
        """The prediction for these margins."""
        return np.exp(z) if self.log_link else z

    def link(self, mean: float) -> float:
        """The margin that predicts this mean: the first guess for the intercept."""
        return float(np.log(mean)) if self.log_link else mean

    def dispersion(self, mean_loss: float) -> float:
        """A rough ratio of the slopes' variance to their curvature, which sets the size of standard errors."""
        return min(2 * mean_loss, 1.0) if self.unit_dispersion else 2 * mean_loss

    def check(self, lowest: float, highest: float) -> None:
        """Raise InputError if targets in this range make no sense for the loss."""

    def smoothed(self, width: float) -> "Loss":
        """A lower bound with the kink rounded over this width of margins."""
        return self

    def corner(self, y: Any) -> Corner | None:
        """(kink, low, high, width), if the loss is the largest s·(z − kink) − width·s²/2 over s in [low, high]."""
        return None


@generic
def value(loss: Any, y: float, z: float) -> float:
    return terms(loss, y, z)[0]


@generic
def slope(loss: Any, y: float, z: float) -> float:
    return terms(loss, y, z)[1]


@generic
def curvature(loss: Any, y: float, z: float) -> float:
    return terms(loss, y, z)[2]


@generic
def terms(loss: Any, y: float, z: float) -> Terms:
    """The loss and its first two derivatives in z. The compiler drops whichever a caller leaves unused."""
    return value(loss, y, z), slope(loss, y, z), curvature(loss, y, z)


@generic
def corner(loss: Any, y: float) -> Corner:
    raise NotImplementedError


@generic
def excess(loss: Any, y: float, z: float) -> tuple[float, float]:
    """For a smoothed loss: how far the exact loss lies above it, and how far its tangent can be raised."""
    return 0.0, 0.0


@generic
def safe_curvature(loss: Any, y: float, z: float, height: float, slope: float) -> float:
    """A curvature under which Newton's step stays short where the loss itself is nearly straight.

    By default, that of the parabola with this height and slope whose least value is zero.
    """
    return slope * slope / (2 * height + 1e-300) if height > 0 else 0.0


@generic
def proximal(loss: Any, y: float, centre: float, reach: float, guess: float) -> tuple[float, float]:
    """Solve z = centre − reach·slope(z): the implicit SGD step and the dual coordinate step are both this.

    Returns the slope there and its conjugate, slope·z − loss. This is Newton's method, kept inside a bracket.
    """
    z, low, high, last_move = guess, -np.inf, np.inf, np.inf
    height = first = 0.0
    for _ in range(200):
        height, first, second = terms(loss, y, z)
        miss = z - centre + reach * first
        low, high = (max(low, z - miss), z) if miss > 0 else (z, min(high, z - miss))
        move = -miss / (1 + reach * second)
        if abs(move) <= 1e-4 * abs(z - centre) + 1e-12 * abs(z) or low >= high:
            # One more step, taken on the quadratic model, squares the remaining error for free.
            return first + second * move, first * z - height + second * move * (z + move / 2)
        if not low <= z + move <= high or abs(move) > last_move / 2:
            move = (low + high) / 2 - z
        limit = 4 * last_move if last_move < np.inf else 4.0  # a long jump up an exponential would overflow
        move = max(-limit, min(move, limit))
        z += move
        last_move = abs(move)
    height, first, second = terms(loss, y, z)
    return first, first * z - height


@generic
def outputs(loss: Any) -> int:
    """Margins per row. It is a constant for all but softmax, so their loops over outputs compile away."""
    return 1


@generic
def tile_terms(loss: Any, y: np.ndarray, count: int, tile: np.ndarray) -> None:
    """From margins in tile[MARGIN, output, row], fill in the other layers; values go to output 0."""
    z, heights, slopes, curvatures = tile[MARGIN, 0], tile[VALUE, 0], tile[SLOPE, 0], tile[CURVATURE, 0]
    for t in range(count):
        heights[t], slopes[t], curvatures[t] = terms(loss, y[t], z[t])


@generic
def tile_slopes(loss: Any, y: np.ndarray, count: int, tile: np.ndarray) -> None:
    """`tile_terms` for callers that need the slopes alone."""
    if outputs(loss) > 1:
        tile_terms(loss, y, count, tile)
    else:
        for t in range(count):
            tile[SLOPE, 0, t] = slope(loss, y[t], tile[MARGIN, 0, t])


MARGIN, VALUE, SLOPE, CURVATURE = range(4)
