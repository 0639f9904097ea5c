"""`s()` and `re()` in a formula."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from polyak.errors import InputError
from polyak.features.columns import Schema, Values
from polyak.features.formula.categories import Groups
from polyak.features.formula.variables import TermFunction, Variable
from polyak.features.smooth import splines
from polyak.features.smooth.quantiles import Histogram
from polyak.features.smooth.terms import Axis, Smooth, Spline

_CURVE_KNOTS = 20  # the prior decides how smooth a curve is, so these need only be more than enough
_FEWEST_COMPLETE = 100  # rows, or half of all, that a curve is laid out for
_AXIS_KNOTS = 5, 12  # the limits along an axis of a surface, which otherwise has the fourth root of the rows


class _Histograms:
    """Those of each number in the complete rows, which usually give the coefficients, and in the others."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.of = list(names), defaultdict[tuple[str, bool], Histogram](Histogram)

    def add(self, series: Values, schema: Schema, weights: np.ndarray, complete: np.ndarray | None) -> None:
        parts: dict[bool, Any] = {True: slice(None)} if complete is None else {True: complete, False: ~complete}
        for name in self.names:
            for kind, rows in parts.items() if name in series and schema[name].kind != "category" else ():
                self.of[name, kind].add(series[name].to_numpy()[rows], weights[rows] if len(weights) else weights)

    def merge(self, other: "_Histograms") -> None:
        for key, histogram in other.of.items():
            self.of[key].merge(histogram)

    def fitted_and_all(self, name: str) -> tuple[Histogram, Histogram]:
        complete, whole = self.of[name, True], Histogram()
        for own in (complete, self.of[name, False]):
            whole.merge(own)
        is_enough = complete.rows >= min(_FEWEST_COMPLETE, whole.rows / 2) and len(complete.values) > 1
        return complete if is_enough else whole, whole


class SmoothCall(TermFunction):
    """s(x) is a curve, s(x, by=g) a curve for each level, and s(x, z) a surface. `k` is the number of knots."""

    has_prior = True

    def __init__(
        self,
        x: Variable,
        z: Variable | None = None,
        *,
        by: Variable | None = None,
        k: Annotated[int, Meta(ge=2, le=200)] = 0,
    ) -> None:
        if z and by:
            raise InputError("`by` goes with a curve in one number, not with a pair")
        if (other := z or by) and other.name == x.name:
            raise InputError("its two columns must differ")
        self.x, self.z, self.by, self.k = x, z, by, k
        self.replaces = None if z else x.label

    def tally(self) -> _Histograms:
        return _Histograms(variable.name for variable in self.arguments)

    def terms(self, mains: Mapping[str, Any], tally: _Histograms, notes: list[str]) -> list[Any]:
        groups = tuple(mains[variable.name] for variable in self.arguments if mains[variable.name].factor)
        numbers = {x: tally.fitted_and_all(x.name) for x in self.arguments if not mains[x.name].factor}
        if self.z:
            axes = (self._axis(x, *own, self.k or _surface_knots(own[1]), 1) for x, own in numbers.items())
            return [Smooth(self.label, groups, tuple(axes))]
        if self.x not in numbers:
            raise InputError(f"{self.label} needs a number, and {self.x.label} is a category: see re({self.x.label})")
        if self.by in numbers:
            raise InputError(f"in {self.label}, `by` must be a category: write by=C({self.by.label})")
        axis = self._axis(self.x, *numbers[self.x], self.k or _CURVE_KNOTS, 2)
        # The curves have a mean of zero, so their heights are the category's own effects.
        return [*groups, Spline(self.label, groups, (axis,))]

    def _axis(self, variable: Variable, fitted: Histogram, whole: Histogram, count: int, degree: int) -> Axis:
        if len(knots := whole.quantiles(count)) < 2:
            raise InputError(f"{self.label} needs a number that varies, and {variable.label} does not")
        if degree > 1:  # a surface's cells would multiply
            knots = _spanning(fitted.quantiles(count), knots)
        first, values = splines.basis(variable.name, knots.tolist(), degree).values({variable.name: fitted.values})
        places = (first + np.arange(degree + 1)[:, None]).ravel()
        sums = np.bincount(places, (values * fitted.weights).ravel(), len(knots) + degree - 1)
        return Axis(variable.name, knots.tolist(), (sums / sums.sum()).tolist())


class ShrunkCall(Groups):
    """re(g) shrinks each level of a category towards their common mean, and re(g:h) each cell that occurs."""

    has_prior, form, flag = True, "re({})", "shrunk"


def _spanning(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """Extend the complete rows' knots by those of all the rows, for the second fit. A lone one moves an end."""
    below, above = outer[outer < inner[0]], outer[outer > inner[-1]]
    return np.r_[below, inner[int(len(below) == 1) : len(inner) - int(len(above) == 1)], above]


def _surface_knots(histogram: Histogram) -> int:
    return int(np.clip(round(histogram.rows**0.25), *_AXIS_KNOTS))
