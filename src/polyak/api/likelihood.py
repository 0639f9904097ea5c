"""Record the sums from which a model's likelihood, null deviance and comparisons follow.

Most come from the sums of the targets that every fit has already. The rest read the targets, weights and offsets, but
not the columns. Only the dispersion of the gamma and Tweedie losses takes a pass.
"""

import math
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from polyak.api.task import Task
from polyak.engine.jit import kernel
from polyak.engine.loss import VALUE, Loss
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.model.fitted import Fitted, Likelihood
from polyak.model.likelihood import has_deviance
from polyak.objective.problem import Problem
from polyak.objective.rows import block_margins, loss_terms
from polyak.solvers.monitor import Solution

_PIECE = 16_384  # rows whose temporaries stay in a core's cache
_SETTLED = 1e-9  # the share of the null loss that a Newton step may still gain, as that gain is then known well enough
_MOST_STEPS, _LONGEST_STEP = 60, 2.0  # of the null model's intercept; a longer step could overshoot an exponential
_KEPT_DIGITS = 1e-5  # a sum of squares about the mean that is a smaller share of that about zero has lost too many
_SMALL_COUNTS = 128  # counts whose saturated likelihood is looked up, as the log-gamma function is slow


def record_likelihood(model: Fitted, task: Task, problem: Problem, solution: Solution) -> None:
    """With separation, `solution` comes before the prior, so its deviance is the least that any coefficients give."""
    if not has_deviance(problem.loss):
        return
    options, design, targets = task.options, task.problem.design, task.problem.design.targets
    counted = options.weight_kind == "frequency"
    has_exposures = task.has_exposures
    has_copies = options.weights is None or counted or model.loss.name == "binomial"
    is_modelled = has_exposures or options.inference == "classical" or (has_copies and task.counts_events)
    model.likelihood = Likelihood(
        deviance=2 * max(float(solution.objective - problem.penalty.value(solution.theta)), 0.0) * targets.weight,
        null_deviance=2 * _null_loss(task.problem),
        saturated=_saturated(task, has_exposures),
        observations=targets.weight if counted else float(design.size),
        pearson=_pearson(model, task),
        fingerprint=[targets.weight, targets.squares, *targets.totals.tolist()],
        offsets=targets.exposure if problem.loss.log_link else targets.offsets,
        clustered=options.cluster is not None,
        reweighted=task.class_weights is not None or not is_modelled,
    )


def _null_loss(problem: Problem) -> float:
    """The summed loss with only the offsets and, if the fit has one, an intercept."""
    design, loss, targets = problem.design, problem.loss, problem.design.targets
    fitted, has_offsets = design.has_intercept, targets.offsets != 0 or targets.exposure != targets.weight
    if loss.classifies and not has_offsets:
        totals = targets.totals if problem.outputs > 1 else np.append(targets.weight - targets.totals, targets.totals)
        return float(-totals @ np.log(totals / targets.weight) if fitted else targets.weight * np.log(len(totals)))
    about_mean = targets.squares - fitted * float(targets.totals[0]) ** 2 / targets.weight
    if loss.name == "squared" and not has_offsets and about_mean > _KEPT_DIGITS * targets.squares:
        return about_mean / 2
    intercept, longest = float(problem.start()[0, 0]), math.inf if loss.quadratic else _LONGEST_STEP
    for _ in range(_MOST_STEPS):
        value, slope, curvature = design.scan(partial(_in_pieces, partial(_null_terms, loss, intercept)))
        if fitted and loss.name in ("poisson", "gamma", "tweedie"):
            # Along the intercept the rows act as a single one with this weight, whose loss is all that can be gained.
            weight = curvature + (variance_power(loss) - 1) * slope
            return float(
                value - weight * loss_terms(loss, np.array([1 - slope / weight]), np.zeros((1, 1)))[VALUE, 0, 0]
            )
        step = -slope / curvature if fitted and curvature > 0 else 0.0
        if (gain := -slope * step / 2) <= _SETTLED * value:
            return float(value - gain)
        intercept += min(max(step, -longest), longest)
    return math.nan


def _null_terms(loss: Loss, intercept: float, block: Block) -> np.ndarray:
    margins = block.offsets + intercept if len(block.offsets) else np.full(block.size, intercept)
    return loss_terms(loss, block.y, margins[None])[VALUE:, 0] @ block.full_weights()


def _saturated(task: Task, has_exposures: bool) -> float:
    """The part of the log-likelihood that involves neither the fitted means nor the dispersion."""
    name, scan, weights = task.problem.loss.name, task.problem.design.scan, task.options.weights
    if name == "squared" and weights is not None and task.options.weight_kind != "frequency":
        return scan(lambda block: float(np.log(block.weights).sum()) / 2)
    if name == "gamma":
        return scan(partial(_in_pieces, lambda block: -float(np.log(block.y) @ block.full_weights())))
    if has_exposures:
        return scan(
            lambda block: _poisson_peaks(frozen(np.rint(block.y * block.weights)), block.weights[:0], _small_peaks())
        )
    if name == "poisson":
        return scan(lambda block: _poisson_peaks(block.y, block.weights, _small_peaks()))
    return scan(lambda block: _binomial_peaks(block.y, block.weights)) if name == "binomial" else 0.0


@cache
def _small_peaks() -> np.ndarray:
    return np.array([k * math.log(k or 1) - k - math.lgamma(k + 1) for k in range(_SMALL_COUNTS)])


@kernel
def _poisson_peaks(y: np.ndarray, weights: np.ndarray, known: np.ndarray) -> float:
    """Sum the log probabilities of the counts, each at a mean equal to itself. `known` has those of small counts."""
    total = 0.0
    for i in range(len(y)):
        count = int(min(y[i], len(known) - 1))
        peak = known[count] if count == y[i] else y[i] * math.log(y[i]) - y[i] - math.lgamma(y[i] + 1)
        total += peak * (weights[i] if len(weights) else 1.0)
    return total


@kernel
def _binomial_peaks(y: np.ndarray, weights: np.ndarray) -> float:
    """Sum the log probabilities of the successes, each at a chance equal to its own proportion."""
    total = 0.0
    for i in range(len(y)):
        if 0 < y[i] < 1:
            trials = weights[i] if len(weights) else 1.0
            wins, losses = trials * y[i], trials * (1 - y[i])
            total += math.lgamma(trials + 1) - math.lgamma(wins + 1) - math.lgamma(losses + 1)
            total += wins * math.log(y[i]) + losses * math.log(1 - y[i])
    return total


def _pearson(model: Fitted, task: Task) -> float:
    """Σ weight·(y − mean)²/variance, where an F test will need it and the deviance is no substitute."""
    loss = model.loss
    if loss.name not in ("gamma", "tweedie") or task.options.passes is not None or np.any(model.l2 + model.l1):
        return math.nan
    model.passes += 1
    squares = partial(_pearson_squares, model.theta, variance_power(loss))
    return float(task.problem.design.source.reduce(partial(_in_pieces, squares)))


def variance_power(loss: Loss) -> float:
    """The variance of a Poisson, gamma or Tweedie target is the mean to this power."""
    return float(getattr(loss, "power", 1.0 if loss.unit_dispersion else 2.0))


def _pearson_squares(theta: np.ndarray, power: float, block: Block) -> float:
    z = block_margins(block, theta)[:, 0]
    with np.errstate(all="ignore"):
        residuals = (block.y - np.exp(z)) * np.exp(-power / 2 * z)
        return float(residuals @ (residuals * block.weights if len(block.weights) else residuals))


def _in_pieces(task: Any, block: Block) -> Any:
    return reduce(add_up, (task(block.between(a, a + _PIECE)) for a in range(0, max(block.size, 1), _PIECE)))
