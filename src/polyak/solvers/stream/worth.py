"""What one row is worth to the diagonal form: the curvature that stands for its evidence, in the target's unit.

A prior is worth about one row. The worth is 1 unless the loss is a quantile's or has a log link.
"""

import math

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import Quantile
from polyak.objective.rows import curvature_at_mean

_LEAST_SPREAD = 0.1  # added to a target's squared coefficient of variation, lest large counts swamp any prior
_LOG_RAREST = 30.0  # the log of the most rows that there may be for each event


def worth_of_noise(loss: Loss, noise: float) -> float:
    """Return a row's worth where residuals have this size. Huber's delta takes up their unit by itself."""
    return 1 / noise if isinstance(loss, Quantile) else 1.0


def worth_of_targets(loss: Loss, y: np.ndarray) -> float:
    """Return the dispersion of counts or amounts about their mean. Zeros alone are taken to lack events of size 1."""
    if not (loss.log_link and y.any()):
        return 1.0
    mean = float(y.mean())
    return _dispersion(curvature_at_mean(loss, mean), float((y / mean).var()))


def worth_of_fit(loss: Loss, curvature: float, deviance: float) -> float:
    """Return a row's worth from the mean curvature and deviance of a model's rows, where those are known.

    With λ events in a row, the deviance over the curvature is about 2 ln(1 + 1/2λ), whatever the size of an event.
    """
    if not deviance > 0:
        return 1.0
    if not (loss.log_link and curvature > 0):
        return worth_of_noise(loss, deviance)
    return _dispersion(curvature, 2 * math.expm1(min(deviance / curvature / 2, _LOG_RAREST)))


def _dispersion(curvature: float, relative_variance: float) -> float:
    """Return the factor by which counts or amounts overstate what they show, beside a prior in the log."""
    return curvature * (relative_variance + _LEAST_SPREAD)
