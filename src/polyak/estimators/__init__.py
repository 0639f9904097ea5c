"""scikit-learn estimators. They check and translate; `polyak.fit` and `polyak.Online` do the work."""

from polyak.errors import require

require("sklearn", "sklearn")

from polyak.estimators.classifier import Classifier  # noqa: E402
from polyak.estimators.regressor import Regressor  # noqa: E402

__all__ = ["Classifier", "Regressor"]
