"""What the two estimators share: their parameters, their checks and their fitted attributes."""

from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from polyak.api.combinations import Face
from polyak.api.fit import fit
from polyak.api.online import Online
from polyak.api.options import OPTIONS, Parameters, changed, parsed, refusal
from polyak.api.spelling import refuse_unknown
from polyak.engine.loss import Loss
from polyak.engine.losses import LOSSES
from polyak.engine.threads import use_threads
from polyak.errors import InputError
from polyak.estimators.coefficients import Coefficients
from polyak.features.dataset import Roles
from polyak.model.model import Model


def can_stream(estimator: Any) -> bool:
    """`partial_fit` exists only if every parameter can take effect on rows that are seen once."""
    if reason := refusal(changed(estimator._options()), Face.PARTIAL_FIT):
        raise AttributeError(reason)
    return True


@dataclass(kw_only=True, repr=False, eq=False)
class Estimator(Parameters, Coefficients, BaseEstimator):
    """The parameters are the options of `polyak.fit`, and `warm_start`."""

    progress: bool | None = False
    warm_start: bool = False

    def __new__(cls, *_: Any, **given: Any) -> Self:
        refuse_unknown(given, cls._get_param_names() if given else ())  # Python's own error would suggest nothing
        return super().__new__(cls)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name in OPTIONS}

    def _fit(self, X: Any, y: np.ndarray, classes: np.ndarray | None = None, **settled: Any) -> Model:
        start = self._numbered(classes) if self.warm_start and hasattr(self, "model_") else None
        target, right_side = self._sides()
        model = fit(X, y, start=start, **self._options() | right_side | settled)
        model.roles["target"] = target
        if hasattr(self, "learner_"):
            del self.learner_
        return model

    def _numbered(self, classes: np.ndarray | None) -> Model:
        """The model with each label replaced by its place among these classes, as the core is given them."""
        if classes is None or self.model_.classes is None:
            return self.model_
        places = {label: k for k, label in enumerate(classes.tolist())}
        earlier = enumerate(self.model_.classes.tolist(), len(places))  # a class that has gone gets a spare number
        return replace(self.model_, classes=np.array([places.get(label, spare) for spare, label in earlier]))

    def _sides(self) -> tuple[str | None, dict[str, Any]]:
        """The left side of a formula only gives y a name. Return that, and the options that state the right side."""
        if not isinstance(self.formula, str) or (response := parsed(self.formula).response) is None:
            return None, {}
        from polyak.features.formula.syntax import at_bar, sides
        from polyak.features.formula.variables import quoted

        if response.columns != (response.name,):
            raise InputError(
                f"an estimator is scored against y as it is given, so its formula cannot have {response.label} on "
                "the left: transform y first, use TransformedTargetRegressor, or call `polyak.fit`"
            )
        removed = f" - {quoted(response.name)}" if response.name in self._inputs else ""
        terms, absorbed = at_bar(sides(self.formula)[1])
        return response.name, {"formula": terms + removed + ("" if absorbed is None else f" | {absorbed}")}

    def _update(self, X: Any, y: np.ndarray, weights: np.ndarray | None, **settled: Any) -> Model | None:
        """Return the model after these rows, or None if none of them counted."""
        settings = {name: value for name, value in self._options().items() if Face.STREAM in OPTIONS[name].faces}
        settings |= settled
        if hasattr(self, "learner_") and repr(settings) != getattr(self, "_stream_settings", None):
            raise InputError("the parameters have changed since the stream began: clone the estimator and start again")
        learner = getattr(self, "learner_", None) or self._new_learner(settings)
        before = learner.rows
        with use_threads(self.threads) if self.threads else nullcontext():
            learner.update(X, y, weights=weights)
        if learner.rows == before:
            return None
        self.learner_, self._stream_settings = learner, repr(settings)
        return learner.model

    def _checked(self, X: Any, y: Any = "no_validation", *, reset: bool = False, least: int = 1) -> Any:
        """Check the shape and names of X. Its values are left unread: the first pass finds NaN at no cost."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        is_sound = type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind == "f" and X.size > 0
        as_given = is_sound or hasattr(X, "columns") or np.ma.is_masked(X)  # conversion would lose the text or the mask
        checks = {"accept_sparse": True, "ensure_all_finite": False, "ensure_min_samples": least}
        X = validate_data(self, X, reset=reset, skip_check_array=as_given, **checks)
        if reset:
            self._inputs = list(map(str, getattr(self, "feature_names_in_", getattr(X, "columns", ()))))
        return X

    def _new_learner(self, settings: dict[str, Any]) -> Online:
        """After `fit`, the stream goes on from that model, whose columns are settled and whose classes are numbered."""
        if not hasattr(self, "model_"):
            return Online(**settings)
        start = self._numbered(self.model_.classes)
        return Online(start=start, **{name: value for name, value in settings.items() if not hasattr(Roles(), name)})

    def _margins(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._checked(X)
        if self._inputs and not hasattr(X, "columns"):  # a matrix has the columns of the fit's frame, in their order
            X = dict(zip(self._inputs, (X.toarray() if hasattr(X, "toarray") else X).T, strict=True))
        return self.model_.margins(X)


def loss_class(loss: Any) -> type[Loss] | None:
    """Return the class of a loss, or None for what the core will refuse or choose."""
    return LOSSES.get(loss) if isinstance(loss, str) else type(loss) if isinstance(loss, Loss) else None


def as_vector(values: Any) -> np.ndarray | None:
    return None if values is None else np.asarray(values)


def as_groups(cluster: Any) -> Any:
    """Match groups to rows by position, as scikit-learn does, whatever their index. A name stays a name."""
    if isinstance(cluster, list | tuple) and len(cluster) == 2:
        return list(map(as_groups, cluster))
    return cluster if isinstance(cluster, str) else as_vector(cluster)


def as_target(y: Any) -> np.ndarray:
    """Refuse gaps, for which the core would leave rows of a frame out."""
    if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuf"):  # the check is a tenth of a small fit
        y = column_or_1d(y, warn=True)
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise InputError("y must not hold NaN or infinity")
    return y
