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
_AXIS_KNOTS = 5, 12  # the limits along an axis of a surface, which otherwise has the fourth root of the rows


class _Histograms:
    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.of = list(names), defaultdict[str, Histogram](Histogram)

    def add(self, series: Values, schema: Schema, weights: np.ndarray) -> None:
        for name in self.names:
            if name in series and schema[name].kind != "category":
                self.of[name].add(series[name].to_numpy(), weights)

    def merge(self, other: "_Histograms") -> None:
        for name, histogram in other.of.items():
            self.of[name].merge(histogram)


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
        numbers = {variable: tally.of[variable.name] for variable in self.arguments if not mains[variable.name].factor}
        if self.z:
            axes = (self._axis(x, own, self.k or _surface_knots(own), 1) for x, own in numbers.items())
            return [Smooth(self.label, groups, tuple(axes))]
        if self.x not in numbers:
            raise InputError(f"{self.label} needs a number, and {self.x.label} is a category: see re({self.x.label})")
        if self.by in numbers:
            raise InputError(f"in {self.label}, `by` must be a category: write by=C({self.by.label})")
        axis = self._axis(self.x, numbers[self.x], self.k or _CURVE_KNOTS, 2)
        # The curves have a mean of zero, so their heights are the category's own effects.
        return [*groups, Spline(self.label, groups, (axis,))]

    def _axis(self, variable: Variable, histogram: Histogram, count: int, degree: int) -> Axis:
        if len(knots := histogram.quantiles(count)) < 2:
            raise InputError(f"{self.label} needs a number that varies, and {variable.label} does not")
        first, values = splines.basis(variable.name, knots.tolist(), degree).values({variable.name: histogram.values})
        sums = np.bincount((first + np.arange(degree + 1)[:, None]).ravel(), (values * histogram.weights).ravel())
        return Axis(variable.name, knots.tolist(), (sums / sums.sum()).tolist())


class ShrunkCall(Groups):
    """re(g) shrinks each level of a category towards their common mean, and re(g:h) each cell that occurs."""

    has_prior, form, flag = True, "re({})", "shrunk"


def _surface_knots(histogram: Histogram) -> int:
    return int(np.clip(round(histogram.rows**0.25), *_AXIS_KNOTS))
