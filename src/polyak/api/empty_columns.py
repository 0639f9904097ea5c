"""Leave a sparse matrix's empty columns out of a fit, unless an option gives them a coefficient other than zero."""

from dataclasses import replace
from numbers import Real

import numpy as np

from polyak.api.options import Options
from polyak.features.dataset import Dataset, Encoding
from polyak.features.narrowing import NarrowedEncoding, narrowed
from polyak.model.fitted import Fitted


def without_empty_columns(dataset: Dataset, options: Options) -> tuple[Dataset, Options]:
    """Return the dataset, perhaps narrowed, and the options with any `start` in the same columns."""
    start = options.start
    if isinstance(start, Fitted) and isinstance(earlier := start.encoding, NarrowedEncoding):
        if earlier.whole.width == dataset.encoding.width and _leaves_zeros(options):
            dataset = narrowed(dataset, earlier.columns)
        return dataset, replace(options, start=widened(start, dataset.encoding))
    # A start that covers every column has been paid for already. A shorter one is the `theta` of a narrowed fit.
    is_whole = isinstance(start, Fitted) or (start is not None and np.size(start) >= dataset.encoding.width)
    return dataset if is_whole or not _leaves_zeros(options) else narrowed(dataset, np.zeros(0, np.int64)), options


def widened(model: Fitted, to: Encoding | None = None) -> Fitted:
    """Return what a start needs of a narrowed model, in a narrowed encoding that has its columns or else in all."""
    if not isinstance(own := model.encoding, NarrowedEncoding):
        return model
    encoding, places = (
        (to, np.searchsorted(to.columns, own.columns)) if isinstance(to, NarrowedEncoding) else (own.whole, own.columns)
    )

    def moved(values: np.ndarray, intercepts: int = 0) -> np.ndarray:
        out = np.zeros((*values.shape[:-1], intercepts + encoding.width))
        out[..., np.r_[:intercepts, intercepts + places]] = values
        return out

    curvature = model.curvature
    if curvature is not None and curvature.shape != model.theta.shape:  # too wide a model has only the diagonal
        curvature = curvature.diagonal().reshape(model.theta.shape)
    return replace(
        model,
        encoding=encoding,
        errors=None,
        theta=moved(model.theta, 1),
        l2=moved(model.l2) if isinstance(model.l2, np.ndarray) else model.l2,
        curvature=None if curvature is None else moved(curvature, 1),
        centre=None if model.centre is None else moved(model.centre),
    )


def _leaves_zeros(options: Options) -> bool:
    lower, upper = (0.0 if bound is None else bound for bound in (options.lower, options.upper))
    allows_zero = isinstance(lower, Real) and isinstance(upper, Real) and lower <= 0 <= upper  # type: ignore[operator]
    return allows_zero and options.kernel is None
