"""scikit-learn estimators. They check and translate; `polyak.fit` and `polyak.Online` do the work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import LOSSES, Logistic, Softmax
from polyak.errors import InputError, require
from polyak.fitting.fit import fit
from polyak.methods.settings import Method
from polyak.model.model import Model, class_codes

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils.metaestimators import available_if  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]


@dataclass(kw_only=True, repr=False, eq=False)
class _Estimator(BaseEstimator):
    """The parameters are the options of `polyak.fit`, and `warm_start`."""

    loss: str | Loss | None = None
    l2: Any = None
    l1: Any = None
    exempt: Sequence[str | int] = ()
    lower: Any = None
    upper: Any = None
    intercept: bool = True
    kernel: Any = None
    inference: str | None = "auto"
    weight_kind: str = "sampling"
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    interactions: Sequence[tuple[str, str]] = ()
    hash_bits: int | None = None
    method: str | Method = "auto"
    tol: float | None = None
    passes: int | None = None
    warm_start: bool = False
    seed: int = 0
    threads: int | None = None
    progress: bool | None = False
    device: str = "cpu"

    @property
    def coef_(self) -> np.ndarray:
        """One value for each of `coef_names_`; for a classifier, a row of them for each output."""
        return self._shaped(self._linear.coef, 2)

    @property
    def intercept_(self) -> Any:
        return self._shaped(self._linear.intercept, 1)

    @property
    def coef_names_(self) -> list[str]:
        """The encoded columns. A category has one for each level, so a frame may have fewer columns than this."""
        return self._linear.names

    @property
    def stderr_(self) -> np.ndarray:
        """The standard errors of `coef_`. A fit that has none lacks this attribute, and says why."""
        return self._error_bars("stderr", 2)

    @property
    def intercept_stderr_(self) -> Any:
        return self._error_bars("intercept_stderr", 1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, **settled: Any) -> Model:
        options = self.get_params(deep=False) | settled
        start = getattr(self, "model_", None) if options.pop("warm_start") else None
        return fit(X, y, start=start, **options)

    def _checked(self, X: Any, y: Any = "no_validation", *, reset: bool = False) -> Any:
        """X with its shape and names checked. Its values are left unread: the first pass finds NaN at no cost."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        as_given = hasattr(X, "columns") or np.ma.is_masked(X)  # conversion would lose the text, or the mask
        return validate_data(
            self, X, reset=reset, skip_check_array=as_given, accept_sparse=True, ensure_all_finite=False
        )

    def _margins(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.margins(self._checked(X))

    @property
    def _linear(self) -> Model:
        check_is_fitted(self)
        if self.kernel is not None:
            raise AttributeError("a kernel model has no coefficient for each column")
        return self.model_

    def _error_bars(self, name: str, dimensions: int) -> Any:
        model = self._linear
        try:
            return self._shaped(getattr(model, name), dimensions)
        except InputError as error:
            raise AttributeError(str(error)) from None

    def _shaped(self, values: Any, dimensions: int) -> Any:
        return values


@dataclass(kw_only=True, repr=False, eq=False)
class Regressor(RegressorMixin, _Estimator):
    """A linear or kernel model of a numeric target, with the options of `polyak.fit`. `model_` is the fitted model."""

    loss: str | Loss | None = "squared"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, cluster: Any = None) -> Self:
        """`cluster` groups rows whose errors are related, for the error bars."""
        X, y = self._checked(X, y, reset=True), _target(y)
        self.model_ = self._fit(X, y, loss=self._settled_loss(), weights=_vector(sample_weight), cluster=cluster)
        return self

    def predict(self, X: Any) -> np.ndarray:
        margins = self._margins(X)
        return self.model_.loss.mean(margins)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = getattr(_kind(self.loss), "log_link", False)
        return tags

    def _settled_loss(self) -> str | Loss:
        if getattr(_kind(self.loss), "classifies", False):
            raise InputError(f"the loss {self.loss!r} is for classes: use Classifier")
        return "squared" if self.loss is None else self.loss


def _has_probabilities(estimator: "Classifier") -> bool:
    return estimator.loss is None or _kind(estimator.loss) in (Logistic, Softmax)


@dataclass(kw_only=True, repr=False, eq=False)
class Classifier(ClassifierMixin, _Estimator):
    """A linear or kernel classifier, with the options of `polyak.fit`. `model_` is the fitted model.

    By default the loss is logistic for two classes and softmax for more.
    """

    class_weight: Mapping[Any, float] | str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, cluster: Any = None) -> Self:
        """`cluster` groups rows whose errors are related, for the error bars."""
        X, y, weights = self._checked(X, y, reset=True), _target(y), _vector(sample_weight)
        unweighted = weights is None or weights.shape != y.shape or weights.all()
        classes = _classes(y if unweighted else y[weights != 0])
        model = self._fit(X, _codes(y, classes), weights=weights, cluster=cluster, **self._settled(classes))
        self.model_, self.classes_ = _labelled(model, classes), classes
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """For two classes, a score that is positive for `classes_[1]`; for more, a score for each class."""
        margins = self._margins(X)
        return margins[:, 1] - margins[:, 0] if margins.shape[1:] == (2,) else margins

    def predict(self, X: Any) -> np.ndarray:
        codes = class_codes(self._margins(X))
        return self.classes_[codes]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        margins = self._margins(X)
        return self.model_.loss.mean(margins if margins.ndim == 2 else np.column_stack([-margins, margins]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss is None or _kind(self.loss) is Softmax
        return tags

    def _settled(self, classes: np.ndarray) -> dict[str, Any]:
        """The loss and the class weights, for a target that is numbered by these classes."""
        if not getattr(_kind(self.loss), "classifies", True):
            raise InputError(f"the loss {self.loss!r} is for numbers: use Regressor")
        if len(classes) < 2:
            raise InputError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
        if len(classes) > 2 and _kind(self.loss) and not self.__sklearn_tags__().classifier_tags.multi_class:
            raise InputError(
                f"Only binary classification is supported with the loss {self.loss!r}, but y has {len(classes)} "
                "classes: use softmax, or wrap the estimator in OneVsRestClassifier"
            )
        weights = self.class_weight
        if isinstance(weights, Mapping):
            places = {label: k for k, label in enumerate(classes.tolist())}
            # A fold may lack a class. But a spare label beside an unweighted class is a misspelling.
            if (spare := [label for label in weights if label not in places]) and places.keys() - weights.keys():
                raise InputError(f"`class_weight` names {spare[0]!r}, but the classes are {classes.tolist()}")
            weights = {places[label]: weight for label, weight in weights.items() if label in places}
        default = "logistic" if len(classes) == 2 else "softmax"
        return {"loss": default if self.loss is None else self.loss, "class_weight": weights}

    def _shaped(self, values: Any, dimensions: int) -> np.ndarray:
        return np.array(values, ndmin=dimensions, copy=None)


def _kind(loss: Any) -> type[Loss] | None:
    """The class of a loss, or None for what the core will refuse or choose."""
    return LOSSES.get(loss) if isinstance(loss, str) else type(loss) if isinstance(loss, Loss) else None


def _vector(values: Any) -> np.ndarray | None:
    return None if values is None else np.asarray(values)


def _target(y: Any) -> np.ndarray:
    """Refuses gaps, for which the core would leave rows of a frame out."""
    y = column_or_1d(y, warn=True)
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise InputError("y must not hold NaN or infinity")
    return y


def _classes(y: np.ndarray) -> np.ndarray:
    """The sorted labels. Two numbers, the usual case, are found without sorting."""
    if not len(y):
        raise InputError("there are no rows, or all their weights are zero")
    if y.dtype.kind in "biuf":
        ends = np.unique([y.min(), y.max()])
        classes = ends if sum(np.count_nonzero(y == end) for end in ends) == len(y) else np.unique(y)
    else:
        try:
            classes = np.array(sorted(set(y.tolist())), y.dtype)
        except TypeError:
            raise InputError("Unknown label type: y has missing values, or mixes text with numbers") from None
    plain = np.array(classes.tolist())
    if plain.dtype.kind == "f" and (plain != np.rint(plain)).any():
        raise InputError("Unknown label type: y is continuous, or has missing values; for numbers use Regressor")
    return classes


def _codes(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The core would respell text labels that come with a frame, so it is given their numbers."""
    return (y == classes[1]).view(np.uint8) if len(classes) == 2 else np.searchsorted(classes, y)


def _labelled(model: Model, classes: np.ndarray) -> Model:
    model.classes = np.array(classes.tolist())
    return model
