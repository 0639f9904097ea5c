"""`polyak.estimators.Classifier`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from polyak.engine.losses import Logistic, Softmax
from polyak.errors import InputError
from polyak.estimators.base import Estimator, as_groups, as_target, as_vector, can_stream, loss_class
from polyak.features.kernels.expansion import Expansion
from polyak.io.arrays import row_vector
from polyak.model.model import Model
from polyak.model.prediction import class_codes, to_means


def _has_probabilities(estimator: "Classifier") -> bool:
    return estimator.loss is None or loss_class(estimator.loss) in (Logistic, Softmax)


@dataclass(kw_only=True, repr=False, eq=False)
class Classifier(ClassifierMixin, Estimator):
    """A linear or kernel classifier, with the options of `polyak.fit`. `model_` is the fitted model.

    By default the loss is logistic for two classes and softmax for more.
    """

    class_weight: Mapping[Any, float] | str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, cluster: Any = None) -> Self:
        """`cluster` groups rows whose errors are related, for the error bars."""
        X, y, weights = self._checked(X, y, reset=True), as_target(y), as_vector(sample_weight)
        unweighted = weights is None or weights.shape != y.shape or weights.all()
        classes = _classes(y if unweighted else y[weights != 0])
        roles = {"weights": weights, "cluster": as_groups(cluster)}
        model = self._fit(X, _codes(y, classes), classes, **roles, **self._settled(classes))
        self.model_, self.classes_ = _labelled(model, classes), classes
        return self

    @available_if(can_stream)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch of a stream. The first call needs `classes`, every label that it may have."""
        X = self._checked(X, y, reset=not hasattr(self, "model_"), least=0)
        y, weights = as_target(y), as_vector(sample_weight)
        if classes is None and not hasattr(self, "classes_"):
            raise InputError("the first call to partial_fit needs `classes`")
        classes = self.classes_ if classes is None else _classes(as_target(classes))
        if hasattr(self, "model_") and not np.array_equal(classes, self.classes_):
            raise InputError(f"`classes` was {self.classes_.tolist()} when learning began")
        if unknown := set(y.tolist()) - set(classes.tolist()):
            raise InputError(f"y has the label {unknown.pop()!r}, but the classes are {classes.tolist()}")
        codes, settled = _codes(y, classes), self._settled(classes)
        if by_class := settled.pop("class_weight"):
            factors = np.array([by_class.get(k, 1.0) for k in range(len(classes))])[codes]
            weights = factors if weights is None else factors * row_vector(weights, "sample_weight", len(y))
        if model := self._update(X, codes, weights, classes=list(range(len(classes))), **settled):
            self.model_ = _labelled(model, classes)
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Return a score for each class, or for two classes one that is positive for `classes_[1]`.

        A row's scores sum to zero. Calibration reads each class's alone, and the model may hold the first at zero.
        """
        if (margins := self._margins(X)).ndim == 1:
            return margins
        return margins[:, 1] - margins[:, 0] if margins.shape[1] == 2 else margins - margins.mean(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        codes = class_codes(self._margins(X))
        return self.classes_[codes]

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> np.ndarray:
        margins = self._margins(X)
        return to_means(self.model_.loss, margins if margins.ndim == 2 else np.column_stack([-margins, margins]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.loss is None or loss_class(self.loss) is Softmax
        return tags

    def _settled(self, classes: np.ndarray) -> dict[str, Any]:
        """Return the loss and the class weights, for a target that is numbered by these classes."""
        if not getattr(loss_class(self.loss), "classifies", True):
            raise InputError(f"the loss {self.loss!r} is for numbers: use Regressor")
        if len(classes) < 2:
            raise InputError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
        if len(classes) > 2 and loss_class(self.loss) and not self.__sklearn_tags__().classifier_tags.multi_class:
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


def _classes(y: np.ndarray) -> np.ndarray:
    """Return the sorted labels. Two numbers, the usual case, are found without sorting."""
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
    """Give a model that was fitted on the classes' numbers their labels, and have it read a target as such."""
    model.classes = np.array(classes.tolist())
    model.encoding = _reading_labels(model.encoding, model.classes)
    return model


def _reading_labels(encoding: Any, classes: np.ndarray) -> Any:
    if isinstance(encoding, Expansion):
        inner = _reading_labels(encoding.inner, classes)
        return encoding if inner is encoding.inner else replace(cast(Any, encoding), inner=inner)
    if not encoding.has_units:  # a matrix records no kind of target
        return encoding
    return encoding.with_text_target(classes.tolist()) if classes.dtype.kind == "U" else replace(encoding, target=None)
