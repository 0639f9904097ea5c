"""`polyak.estimators.Regressor`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from polyak.engine.loss import Loss
from polyak.errors import InputError
from polyak.estimators.base import Estimator, as_groups, as_target, as_vector, can_stream, loss_class


@dataclass(kw_only=True, repr=False, eq=False)
class Regressor(RegressorMixin, Estimator):
    """A linear or kernel model of a numeric target, with the options of `polyak.fit`. `model_` is the fitted model."""

    loss: str | Loss | None = "squared"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, cluster: Any = None) -> Self:
        """`cluster` groups rows whose errors are related, for the error bars."""
        X, y, weights = self._checked(X, y, reset=True), as_target(y), as_vector(sample_weight)
        self.model_ = self._fit(X, y, loss=self._settled_loss(), weights=weights, cluster=as_groups(cluster))
        return self

    @available_if(can_stream)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from one more batch of a stream."""
        X, y = self._checked(X, y, reset=not hasattr(self, "model_"), least=0), as_target(y)
        if model := self._update(X, y, as_vector(sample_weight), loss=self._settled_loss()):
            self.model_ = model
        return self

    def predict(self, X: Any) -> np.ndarray:
        margins = self._margins(X)
        return self.model_.loss.mean(margins)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = getattr(loss_class(self.loss), "log_link", False)
        return tags

    def _settled_loss(self) -> str | Loss:
        if getattr(loss_class(self.loss), "classifies", False):
            raise InputError(f"the loss {self.loss!r} is for classes: use Classifier")
        return "squared" if self.loss is None else self.loss
