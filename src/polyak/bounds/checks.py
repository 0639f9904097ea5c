"""Checks on the numbers that go into a bound, and on those that come out."""

import math
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polyak.errors import InputError

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

LARGEST_COUNT = 10**15  # below 2⁵³, so that a float holds every count exactly


def non_negative(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number that is not negative, got {value!r}")
    return float(value)


def positive(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above 0, got {value!r}")
    return float(value)


def risk_of(confidence: object) -> float | None:
    """Return the chance with which a run may exceed its bound, or None for a bound on the mean."""
    if confidence is None:
        return None
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise InputError(f"confidence must lie between 0 and 1, such as 0.99, got {confidence!r}")
    return 1 - float(confidence)


def counts(name: str, values: ArrayLike, least: int = 1) -> Counts:
    """Check for whole numbers, which may be written as floats such as 1e9."""
    array = np.asarray(values)
    rule = f"{name} must be a whole number from {least} to {LARGEST_COUNT:.0e}"
    if array.dtype.kind not in "iuf" or array.size == 0:
        raise InputError(f"{rule}, got {values!r}")
    valid = (array >= least) & (array <= LARGEST_COUNT) & (array == np.floor(array))
    if not valid.all():
        raise InputError(f"{rule}, got {array[~valid][0]:g}")
    return array.astype(np.int64)


def count(name: str, value: ArrayLike, least: int = 1) -> int:
    if np.ndim(value) != 0:
        raise InputError(f"{name} must be a single number")
    return int(counts(name, value, least))


def nan_to_infinity(values: Floats) -> Floats:
    """Overflow can leave 0·∞ or ∞ − ∞ behind. Infinity is a true bound in either case."""
    return np.where(np.isnan(values), np.inf, values)
