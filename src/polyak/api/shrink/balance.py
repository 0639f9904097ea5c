"""The intercept that makes a gamma or Tweedie model with shrunk levels add up to its targets.

These losses weigh a row by a negative power of its mean. A level's own luck raises its mean, so its high rows count for
less than other levels' low ones, and the optimum's predictions fall short: by a fifth, where levels have a claim or
two. Weights from the model without its shrunk effects do not depend on that luck.
"""

from functools import partial

import numpy as np

from polyak.engine.loss import CURVATURE, Loss
from polyak.model.fitted import Fitted
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows, loss_terms


def balance(model: Fitted, design: Design) -> None:
    """Move the intercept, in one pass. Poisson's loss weighs all rows alike, and so needs no such move."""
    spans = [prior.span for prior in model.encoding.priors if prior.precision is None]
    if not (spans and model.has_intercept and model.loss.log_link) or model.loss.unit_dispersion:
        return
    thetas = np.vstack([model.theta, model.theta])
    for span in spans:
        thetas[1, span.start + 1 : span.stop + 1] = 0
    targets, means = design.reduce(partial(_weighted_sums, model.loss, thetas))
    thetas[0, 0] += np.log(targets / means)
    model.theta, model.passes = thetas[:1], model.passes + 1


def _weighted_sums(loss: Loss, thetas: np.ndarray, rows: DesignRows) -> np.ndarray:
    margins = DesignRows.uncentred(rows.block).margins(thetas)
    means, plain = np.exp(margins)
    weights = rows.weights * loss_terms(loss, plain, margins[1:])[CURVATURE, 0] / plain
    return np.array([weights @ rows.y, weights @ means])
