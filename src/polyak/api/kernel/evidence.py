"""Choose length scales by stochastic gradient descent on the marginal likelihood of a Gaussian process.

Each step sees a fresh block of rows, so the cost does not grow with the data. A block is the neighbourhood of one
row, and a few rows from anywhere. The neighbours are as close together as the fit will find them, which lets the
lengths shrink as the data grows.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polyak.engine.loss import CURVATURE, SLOPE
from polyak.features.kernels.functions import Laplacian, Radial
from polyak.io.block import Block
from polyak.objective.problem import Problem
from polyak.solvers.kernel.batch import block_terms

BLOCK = 384
_SCATTERED = 48  # rows of a block that are drawn from anywhere
_RATE = 0.3  # the first steps' size, in logarithms of a length
_SPREAD = 1.0  # prior standard deviation of the logarithm of a column's own length
_NOISE_RANGE = np.log([1e-7, 1e3])
_LENGTH_RANGE = 5.0


class Lengths(NamedTuple):
    bandwidth: float
    columns: np.ndarray  # each column's length, as a multiple of the bandwidth
    noise: float  # the noise's variance over the signal's, for a row of mean weight
    score: float  # minus the log marginal likelihood, for each row; lower is better


def working_response(problem: Problem, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Targets [row, output] and weights of mean 1 for the least squares problem that approximates the loss."""
    margins = np.tile(problem.start()[:, 0], (block.size, 1))
    terms = block_terms(problem.loss, block, margins)
    # Only under a log link does the curvature say how much a row tells, as with exposures.
    told = terms[CURVATURE, 0] if problem.loss.log_link and problem.loss.unit_dispersion else 1.0
    weights, targets = block.full_weights() * told, (-terms[SLOPE] / told).T
    return targets - np.average(targets, axis=0, weights=weights), weights / weights.mean()


def learn_lengths(
    kernel: Radial,
    points: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray | None,
    rng: np.random.Generator,
) -> Lengths:
    """Columns with the same number in `groups` share a length; with None, all do."""
    size, width = points.shape
    radius = float(np.sqrt(points.var(axis=0).sum())) or 1.0
    if not targets.any():
        return Lengths(radius, np.ones(width), 1.0, 0.0)
    members = np.zeros((width, 0)) if groups is None else np.eye(groups.max() + 1)[groups]
    logs = np.r_[np.log(0.1), np.zeros(1 + members.shape[1])]  # noise, bandwidth, then each group's length
    steps = 24 if groups is None else 100
    drift, power, mean, score = np.zeros(len(logs)), np.zeros(len(logs)), np.zeros(len(logs)), 0.0
    # Blocks form around rows far from the mean target, or those of a rare class would hardly ever be seen.
    squares, interest = points * points, np.linalg.norm(targets, axis=1)
    anchors = points[rng.choice(size, steps, p=interest / interest.sum())]
    for step in range(steps):
        lengths = radius * np.exp(logs[1] + members @ logs[2:])
        rows = _draw(points, squares, anchors[step], lengths**-2, rng) if size > BLOCK else slice(None)
        # A smooth kernel can settle for calling fine detail noise. A rough one sees the detail from any start.
        shape = Laplacian() if groups is not None and step < steps // 2 else kernel
        value, by_noise, by_length = _evidence(shape, points[rows] / lengths, targets[rows], weights[rows], logs[0])
        prior = logs[2:] / (_SPREAD**2 * min(size, 10 * BLOCK))
        gradient = np.r_[by_noise, by_length.sum(), by_length @ members + prior]
        # Adam's steps, as the gradients' sizes differ widely; then the mean of the last third of the iterates.
        drift, power = 0.7 * drift + 0.3 * gradient, 0.9 * power + 0.1 * gradient**2
        direction = drift / (1 - 0.7 ** (step + 1)) / (np.sqrt(power / (1 - 0.9 ** (step + 1))) + 1e-12)
        logs -= _RATE * (1 - 0.7 * step / steps) * direction * np.r_[2, np.ones(len(logs) - 1)]
        logs = np.r_[np.clip(logs[0], *_NOISE_RANGE), np.clip(logs[1:], -_LENGTH_RANGE, _LENGTH_RANGE)]
        if step >= steps - steps // 3:
            mean, score = mean + logs / (steps // 3), score + value / (steps // 3)
    return Lengths(radius * float(np.exp(mean[1])), np.exp(members @ mean[2:]), float(np.exp(mean[0])), score)


def _draw(
    points: np.ndarray, squares: np.ndarray, anchor: np.ndarray, metric: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    distances = squares @ metric - points @ (2 * anchor * metric)
    distances[rng.choice(len(points), _SCATTERED, replace=False)] = -np.inf
    return np.argpartition(distances, BLOCK)[:BLOCK]


def _evidence(
    kernel: Radial, points: np.ndarray, targets: np.ndarray, weights: np.ndarray, log_noise: float
) -> tuple[float, float, np.ndarray]:
    """The score at the best signal variance, and its derivatives in the logarithms of the noise and of each length."""
    size, noise = len(points), np.exp(log_noise) / weights
    closeness = np.minimum(kernel.left(points) @ kernel.right(points).T, -1e-12)
    np.fill_diagonal(closeness, -1e-30)
    covariance = kernel.profile(np, closeness)
    rising = (kernel.profile(np, closeness * (1 + 1e-5)) - covariance) / (1e-5 * closeness)
    covariance.flat[:: size + 1] += noise
    factor, failed = lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)
    if failed or (targets == targets[0]).all():  # rounding outweighs the noise, or the block has nothing to teach
        return 0.0, -float(failed > 0), np.zeros(points.shape[1])
    log_determinant = 2 * np.log(factor.diagonal()).sum()
    inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse = inverse + inverse.T
    inverse.flat[:: size + 1] /= 2
    solved = inverse @ targets
    signal = np.vdot(solved, targets) / size
    pull = (inverse - solved @ (solved.T / signal)) / (2 * size)
    by_noise = float(pull.diagonal() @ noise)
    pull *= rising
    by_length = 2 * (pull.sum(axis=1) @ points**2 - (points * (pull @ points)).sum(axis=0))
    return float(np.log(signal) + log_determinant / size) / 2, by_noise, by_length
