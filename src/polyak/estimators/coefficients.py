"""The fitted attributes that scikit-learn reads by position, and which therefore follow the input's columns."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from polyak.model.model import Model

_UNUSED = -1  # the position of an input column that has no coefficient


class Coefficients:
    """Every column of a frame has at least one entry, so a `coef_` as long as the frame is wide always lines up."""

    model_: Model
    _inputs: list[str]  # the names of a frame's columns; empty for a matrix

    @property
    def coef_(self) -> np.ndarray:
        """One value for each of `coef_names_`; for a classifier, a row of them for each output."""
        return self._in_order(self._linear.coef, 0.0)

    @property
    def stderr_(self) -> np.ndarray:
        """The standard errors of `coef_`: NaN where there is none, for the reason that `model_.summary()` gives."""
        return self._in_order(self._linear.stderr, np.nan)

    @property
    def coef_names_(self) -> list[str]:
        """The encoded columns, in the order of the input's. A category has one for each level, and crosses are last."""
        names = self._linear.names
        return [self._inputs[k] if j == _UNUSED else names[j] for k, j in self._entries()] if self._inputs else names

    @property
    def intercept_(self) -> Any:
        return self._shaped(self._linear.intercept, 1)

    @property
    def intercept_stderr_(self) -> Any:
        return self._shaped(self._linear.intercept_stderr, 1)

    @property
    def feature_importances_(self) -> np.ndarray:
        """One size for each input column: |coefficient| for a number, and the range of its levels' for a category."""
        if not self._inputs:
            return np.abs(np.atleast_2d(self._linear.coef)).sum(axis=0)
        coef, sources = self._linear.theta[:, 1:], self.model_.encoding.sources()  # with the absorbed levels
        own = (coef[:, [name in source for source in sources]] for name in self._inputs)
        return np.array([(part.max(axis=1, initial=0) - part.min(axis=1, initial=0)).sum() for part in own])

    @property
    def _linear(self) -> Model:
        check_is_fitted(self)
        if self.model_.has_kernel:
            raise AttributeError("a kernel model has no coefficient for each column")
        return self.model_

    def _sources(self) -> list[tuple[str, ...]]:
        sources = self.model_.encoding.sources()
        return [sources[j] for j in self.model_.shown]

    def _entries(self) -> list[tuple[int, int]]:
        """List (position among the inputs, position in the model's `coef`) in the order of `coef_`."""
        places: dict[tuple[str, ...], int] = {(name,): k for k, name in enumerate(self._inputs)}
        used = [(places.get(source, len(places)), j) for j, source in enumerate(self._sources())]
        return sorted(used + [(k, _UNUSED) for k in set(places.values()).difference(k for k, _ in used)])

    def _in_order(self, values: np.ndarray, if_unused: float) -> np.ndarray:
        if self._inputs:
            padded = np.insert(values, values.shape[-1], if_unused, axis=-1)
            values = padded[..., [j for _, j in self._entries()]]
        return self._shaped(values, 2)

    def _shaped(self, values: Any, dimensions: int) -> Any:
        return values
