"""Choose a kernel's length scales and noise by stochastic gradient descent on a criterion of `criteria.py`.

Each step sees a fresh block of rows, so the cost does not grow with the data. A block is the neighbourhood of one
row, and a few rows from anywhere. The neighbours are as close together as the fit will find them, which lets the
lengths shrink as the data grows.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from polyak.api.kernel.criteria import LEAVE_ONE_OUT, LIKELIHOOD, Criterion, judge
from polyak.api.solving import pulled_in
from polyak.engine.loss import CURVATURE, SLOPE
from polyak.engine.losses import Huber
from polyak.features.kernels.functions import Laplacian, Radial
from polyak.io.block import Block
from polyak.objective.problem import Problem
from polyak.objective.rows import loss_terms
from polyak.solvers.kernel.batch import block_terms

BLOCK = 384
_SCATTERED = 48  # rows of a block that are drawn from anywhere
_POOLED = 6  # earlier blocks whose variance counts; older ones were for other lengths
_RATE = 0.3  # the first steps' size, in logarithms of a length
_LEAST_NOISE, _MOST_NOISE = 1e-7, 1e3
_LEAST_LABEL_NOISE = 0.02  # with less, classes that can be separated take longer to fit and are predicted no better
_LEAST_COUNT_NOISE = 1e-4  # with less, zeros that can be separated run off until the solver overflows
_LENGTH_RANGE = 5.0  # in logarithms, either way from the radius of the points
_FIRST_NOISE, _NOISE_SPREAD = 0.1, 1.5  # and the prior deviation of its logarithm, lest a few rows be taken for exact
_FAINT = 0.8  # of the labels' variance; if more is left unexplained, most of their detail is noise
_STEPS_FOR_ONE, _STEPS_FOR_EACH = 24, 100  # to learn one bandwidth, and a length for each column
_MOMENTUM, _MEMORY = 0.7, 0.9  # Adam's decays, which are short because the run is
_SLOWING = 0.7  # the share of the rate that is gone by the last step


class Lengths(NamedTuple):
    bandwidth: float
    columns: np.ndarray  # each column's length, as a multiple of the bandwidth
    noise: float  # the noise's variance over the signal's, as it would be if equal weights told as much
    deviation: float  # of a typical row's noise, in the units of the working response
    score: float  # the criterion, which is better when lower
    sets_ridge: bool = True  # whether the noise is known well enough to give the ridge


def criterion_for(problem: Problem) -> Criterion:
    return LEAVE_ONE_OUT if problem.loss.classifies else LIKELIHOOD


def learn_lengths(
    kernel: Radial,
    problem: Problem,
    pool: Block,
    points: np.ndarray,
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> Lengths:
    """Learn from the pool's rows, placed at `points`. Columns of one group share a length; with no groups, all do."""
    (size, width), criterion = points.shape, criterion_for(problem)
    targets, weights = _working_response(problem, pool)
    radius = float(np.sqrt(points.var(axis=0).sum())) or 1.0
    if not targets.any():
        return Lengths(radius, np.ones(width), 1.0, 0.0, 0.0)
    members = np.zeros((width, 0)) if groups is None else np.eye(groups.max() + 1)[groups]
    # A row's noise is in proportion to weight^−trust. Weights that are inverse variances earn a trust of 1, and survey
    # weights none. The likelihood needs the truth, while the other criterion judges the weighted fit as it will be.
    least_trust, log_weights = 0.0 if criterion is LIKELIHOOD else 1.0, np.log(weights)
    log_weights -= (1 - least_trust) * log_weights.mean()
    logs = np.r_[np.log(_FIRST_NOISE), (1 + least_trust) / 2, np.zeros(1 + members.shape[1])]  # then the bandwidth
    loss = problem.loss
    least_noise = _LEAST_LABEL_NOISE if loss.classifies else _LEAST_COUNT_NOISE if loss.can_separate else _LEAST_NOISE
    lower = np.r_[np.log(least_noise), least_trust, np.full(len(logs) - 2, -_LENGTH_RANGE)]  # and each group's length
    upper = np.r_[np.log(_MOST_NOISE), 1, np.full(len(logs) - 2, _LENGTH_RANGE)]
    steps = _STEPS_FOR_ONE if groups is None else _STEPS_FOR_EACH
    drift, power, mean, value = np.zeros(len(logs)), np.zeros(len(logs)), np.zeros(len(logs)), 0.0
    variances, unexplained = deque[float](maxlen=_POOLED if size > BLOCK else 0), 0.0
    null = 0.0  # the same blocks' variance about the mean target
    # Blocks form around rows far from the mean target, or those of a rare class would hardly ever be seen.
    squares, interest = points * points, np.linalg.norm(targets, axis=1)
    anchors = points[rng.choice(size, steps, p=interest / interest.sum())]
    for step in range(steps):
        lengths = radius * np.exp(logs[2] + members @ logs[3:])
        rows = _draw(points, squares, anchors[step], lengths**-2, rng) if size > BLOCK else slice(None)
        # A smooth kernel can settle for calling fine detail noise. A rough one sees the detail from any start.
        shape = Laplacian() if groups is not None and step < steps // 2 else kernel
        gradient = np.r_[
            min(logs[0] - np.log(_FIRST_NOISE), 0) / _NOISE_SPREAD**2, 0, 0, logs[3:] / criterion.spread**2
        ]
        gradient /= min(size, 10 * BLOCK)
        noise = np.exp(logs[0] - logs[1] * log_weights[rows])
        judged = judge(criterion, shape, points[rows] / lengths, targets[rows], weights[rows], noise, variances)
        if judged is None:
            gradient[0] = -1
        elif np.ptp(targets[rows], axis=0).any():  # or else the block has nothing to teach
            score, by_noise, by_length = judged
            gradient += np.r_[by_noise.sum(), -by_noise @ log_weights[rows], by_length.sum(), by_length @ members]
            variances.append(score.variance)
            share = (step >= steps - steps // 3) / (steps // 3)
            value += share * score.value
            null += share * np.mean(weights[rows] * interest[rows] ** 2)
            unexplained += share * score.variance * np.exp(logs[0])
        # Adam's steps, as the gradients' sizes differ widely; then the mean of the last third of the iterates.
        drift, power = drift + (1 - _MOMENTUM) * (gradient - drift), power + (1 - _MEMORY) * (gradient**2 - power)
        direction = drift / (1 - _MOMENTUM ** (step + 1)) / (np.sqrt(power / (1 - _MEMORY ** (step + 1))) + 1e-12)
        logs -= _RATE * (1 - _SLOWING * step / steps) * direction * np.r_[2, np.ones(len(logs) - 1)]
        logs = np.clip(logs, lower, upper)
        if step >= steps - steps // 3:
            mean += logs / (steps // 3)
    weighted_noise = float(np.mean(weights**2 * np.exp(mean[0] - mean[1] * log_weights)))
    bandwidth, columns = radius * float(np.exp(mean[2])), np.exp(members @ mean[3:])
    # Short lengths leave each row alone, and then noise and signal look alike. Least squares predicts the mean either
    # way, but a loss that can separate would fit every row and leave the intercept far out.
    faint = loss.classifies and math.exp(2 * value) > _FAINT * null
    sets_ridge = not (faint or _mostly_zeros(problem, pool))
    return Lengths(bandwidth, columns, weighted_noise, math.sqrt(unexplained), value, sets_ridge)


def typical_curvature(problem: Problem, deviation: float) -> float:
    """Return the factor that turns a ridge for the working response into one for the loss itself."""
    if isinstance(problem.loss, Huber):  # the chance that noise of this deviation is within delta
        return math.erf(problem.loss.delta / deviation / math.sqrt(2)) if deviation else 1.0
    block = problem.design.sample(10 * BLOCK).block
    by_output = np.average(_null_terms(problem, block)[CURVATURE], axis=1, weights=block.full_weights())
    return float(by_output @ by_output / by_output.sum()) if by_output.any() else 1.0  # rare classes count for little


def _working_response(problem: Problem, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Targets [row, output] and weights of mean 1 for the least squares problem that approximates the loss."""
    weights, offsets = block.full_weights(), block.offsets if len(block.offsets) else 0.0
    if isinstance(problem.loss, Huber):  # delta suits the residuals of the fit, and would leave only signs of these
        targets = pulled_in(block.y - offsets, weights, problem.loss.delta)[:, None]
    elif problem.loss.log_link and block.y.any():  # about one mean for all, only the largest targets would show
        means = _likely_means(block.y, np.exp(problem.start()[0, 0] + offsets))
        if not _mostly_zeros(problem, block):  # or the few events would count as exact, and the zeros hardly at all
            weights = weights * loss_terms(problem.loss, means, np.log(means)[None])[CURVATURE, 0]
        targets = (np.log(means) - offsets + block.y / means)[:, None]
    else:
        targets = -_null_terms(problem, block)[SLOPE].T
    return targets - np.average(targets, axis=0, weights=weights), weights / weights.mean()


def _mostly_zeros(problem: Problem, block: Block) -> bool:
    return problem.loss.log_link and 2 * int(np.count_nonzero(block.y)) < block.size


def _likely_means(y: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Draw each target towards its `null` mean, by one small target if zeros are rare and by many if they abound."""
    zeros = np.mean(y == 0)
    pull = np.quantile(y[y > 0], zeros / 2) / (1 - zeros)
    return null * (y + pull) / (null + pull)


def _null_terms(problem: Problem, block: Block) -> np.ndarray:
    return block_terms(problem.loss, block, np.tile(problem.start()[:, 0], (block.size, 1)))


def _draw(
    points: np.ndarray, squares: np.ndarray, anchor: np.ndarray, metric: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    distances = squares @ metric - points @ (2 * anchor * metric)
    distances[rng.choice(len(points), _SCATTERED, replace=False)] = -np.inf
    return np.argpartition(distances, BLOCK)[:BLOCK]
