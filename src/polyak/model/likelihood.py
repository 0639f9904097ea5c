"""A model's deviance, log-likelihood and AIC, with the conventions of R's `glm`."""

import math

import numpy as np

from polyak.engine.loss import Loss
from polyak.errors import InputError
from polyak.model.fitted import Fitted, Likelihood


def has_deviance(loss: Loss) -> bool:
    return loss.unit_dispersion or loss.log_link or loss.quadratic


def recorded(model: Fitted, purpose: str, measured: bool = True) -> Likelihood:
    """Return the fit's sums, or say why `purpose` cannot be served. `measured` also requires an exact deviance."""
    model.refuse_kernel(purpose)
    if not has_deviance(model.loss):
        raise InputError(f"{purpose} needs a likelihood, which the {model.loss.name} loss is not; use `score`")
    if model.likelihood is None:
        raise InputError(
            f"{purpose} needs sums that this model lacks, as does any from a stream, a path or polyak 0.1: "
            "fit it again with `polyak.fit`, or use `score`"
        )
    if measured and (not model.gap < np.inf or "progressive_loss" in model.details):
        raise InputError(f"{purpose} needs the loss at the final coefficients, for which no pass was left; use `score`")
    return model.likelihood


def log_likelihood(model: Fitted, purpose: str = "`loglik`") -> float:
    """A dispersion is set to the mean deviance, which for least squares is its maximum-likelihood estimate."""
    sums, name = recorded(model, purpose), model.loss.name
    if name in ("logistic", "binomial", "softmax", "poisson"):
        return sums.saturated - sums.deviance / 2
    if name not in ("squared", "gamma"):
        raise InputError(
            f"{purpose} needs a density in closed form, and none is known for the {name} loss; use `deviance`"
        )
    if not sums.deviance:
        return math.inf
    if name == "squared":
        return sums.saturated - sums.observations / 2 * (math.log(math.tau * sums.deviance / sums.observations) + 1)
    weight = model.details.get("total_weight", model.rows)
    shape = weight / sums.deviance
    return sums.saturated + weight * (shape * math.log(shape) - shape - math.lgamma(shape) - 0.5)


def akaike(model: Fitted) -> float:
    """As in R, and unlike in statsmodels, a dispersion counts as a parameter."""
    return 2 * (parameters(model, "`aic`") + (not model.loss.unit_dispersion)) - 2 * log_likelihood(model, "`aic`")


def parameters(model: Fitted, purpose: str) -> float:
    """Count the degrees of freedom that the coefficients use."""
    recorded(model, purpose)
    outputs = max(len(model.theta) - 1, 1)
    if math.isnan(total := model.has_intercept * outputs + model.column_df.sum()):
        raise InputError(f"{purpose} needs a count of parameters, which a ridge blurs; fit with l2=0, or use `score`")
    return float(total)
