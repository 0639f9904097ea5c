"""What small absorbed groups do to the other coefficients, as each effect is fitted to its own rows' noise.

Least squares and Poisson fits pass none of that noise on. A logistic fit is inflated by a known share. A gamma or
Tweedie fit is inflated or deflated as far as its law of the variance is wrong, which so few rows cannot show.
"""

import numpy as np

from polyak.api.absorb.rank import AbsorbedLevels
from polyak.api.eliminating import Eliminated, standard_errors
from polyak.api.likelihood import variance_power
from polyak.api.request import kind_of
from polyak.api.task import Task
from polyak.engine.losses import Logistic
from polyak.errors import InputError
from polyak.inference.estimate import RIDGE_BIAS
from polyak.model.fitted import Fitted

# The share by which small groups inflate a logistic fit's coefficients is about their levels over the observations.
_GROSS_BIAS, _MANY_LEVELS = 1 / 8, 10  # which is refused at once, if there are more levels than this
_SLIGHT_BIAS = 0.02  # which costs a coefficient its interval at most
_POWER_DOUBT = 0.7  # a standard deviation of the true power, as a share of the way to 1 or 2, whichever is further
_MOST_LEVEL_NOISE = 1.0  # a variance of an effect, beyond which the bias hardly grows


def logistic_inflation(task: Task, levels: AbsorbedLevels) -> float:
    if not isinstance(task.problem.loss, Logistic):
        return 0.0
    inflation = (count := sum(levels.df.values())) / task.observations
    if inflation > _GROSS_BIAS and count > _MANY_LEVELS:
        raise _small_groups(task, inflation)
    return inflation


def inflated(task: Task, found: Eliminated, inflation: float) -> np.ndarray:
    """Mark the coefficients that the inflation moves too far for an interval, or refuse it if it is not slight."""
    free = found.free & ~found.separated
    moves = inflation * np.abs(found.solution.theta[0, : len(free)])
    biased = free & (moves > RIDGE_BIAS * standard_errors(task, found.system, free))
    if biased.any() and inflation > _SLIGHT_BIAS:
        raise _small_groups(task, inflation)
    return biased


def allow_for_wrong_power(model: Fitted, task: Task, found: Eliminated, levels: AbsorbedLevels) -> None:
    """Add to the default covariance the bias that a wrong power of the variance would cause.

    To first order, that is the coefficients times (power − 1), the error in the power, and the variance of an effect.
    """
    bars, sums = model.errors, model.likelihood
    if not (bars and sums and sums.pearson > 0 and kind_of(task.options) == "robust"):
        return
    count, system = sum(levels.df.values()) + 1, found.system
    curvature = system.diagonal[system.levels.largest].sum() * task.problem.design.weight
    noise = sums.pearson / max(task.observations - count, 1) * (count - levels.singletons) / curvature
    power = variance_power(model.loss)
    share = (power - 1) * _POWER_DOUBT * max(power - 1, 2 - power) * min(noise, _MOST_LEVEL_NOISE)
    bias = share * model.theta[0] * (bars.stderr[0] > 0) * bars.root.any(axis=1)
    if (np.abs(bias) > RIDGE_BIAS * bars.stderr[0]).any():
        bars.root, bars.stderr = np.column_stack([bars.root, bias]), np.hypot(bars.stderr, bias)
        model.notes.append(
            f"The absorbed groups are so small that, if the variance does not follow the {model.loss.name} law, the "
            f'coefficients may be off by {2 * share:.0%}. The error bars allow for it; loss="poisson" avoids it.'
        )


def _small_groups(task: Task, inflation: float) -> InputError:
    name = max(task.problem.design.wide, key=lambda category: category.absorbed * (category.stop - category.start)).name
    return InputError(
        f"absorbing groups of about {1 / inflation:.0f} rows would inflate a logistic fit's coefficients by about "
        f'{inflation:.0%}: shrink them with re({name}), or absorb them under loss="squared" or "poisson"'
    )
