"""How well kernel ridge regression with given lengths and noise explains one block of rows, and the gradient of that.

Each criterion is half the logarithm of a variance, plus any other term. The variance is pooled with those of the blocks
before. Left to itself, a block that is nearly exact would count for more than all the hard ones together.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polyak.features.kernels.functions import Radial


class Score(NamedTuple):
    value: float  # lower is better
    variance: float  # the block's own
    pull: np.ndarray  # the value's derivative in the covariance matrix


class Criterion(NamedTuple):
    name: str
    spread: float  # prior standard deviation of the logarithm of a column's own length
    score: Callable[[np.ndarray, float, np.ndarray, np.ndarray, Sequence[float]], Score]


def _likelihood(
    inverse: np.ndarray, log_determinant: float, targets: np.ndarray, weights: np.ndarray, earlier: Sequence[float]
) -> Score:
    solved, size = inverse @ targets, len(targets)
    signal = float(np.vdot(solved, targets)) / size
    pooled = np.mean([*earlier, signal])
    pull = (inverse - solved @ (solved.T / pooled)) / (2 * size)
    return Score(float(np.log(pooled) + log_determinant / size) / 2, signal, pull)


def _leave_one_out(
    inverse: np.ndarray, log_determinant: float, targets: np.ndarray, weights: np.ndarray, earlier: Sequence[float]
) -> Score:
    solved, precisions, shares = inverse @ targets, inverse.diagonal(), weights / len(targets)
    residuals = solved / precisions[:, None]
    errors = shares * np.vecdot(residuals, residuals)
    pooled = np.mean([*earlier, errors.sum()])
    # A change in the covariance moves both the precisions and the solution.
    scaled = inverse * np.sqrt(errors / precisions)
    crossed = inverse @ (residuals * (shares / precisions)[:, None]) @ solved.T
    pull = (scaled @ scaled.T - (crossed + crossed.T) / 2) / pooled
    return Score(float(np.log(pooled)) / 2, float(errors.sum()), pull)


LIKELIHOOD = Criterion("marginal likelihood", 1.0, _likelihood)
# Labels are free of noise and jump at a boundary, which no Gaussian process does, so its likelihood would mislead.
# This criterion trusts no model. It is the noisier for that, and needs the tighter prior.
LEAVE_ONE_OUT = Criterion("leave-one-out error", 0.3, _leave_one_out)


def judge(
    criterion: Criterion,
    kernel: Radial,
    points: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    noise: np.ndarray,
    earlier: Sequence[float] = (),
) -> tuple[Score, np.ndarray, np.ndarray] | None:
    """Return the score and its derivatives in the logarithms of each row's noise and of each length.

    There is none if rounding outweighs the noise.
    """
    closeness = np.minimum(kernel.left(points) @ kernel.right(points).T, -1e-12)
    np.fill_diagonal(closeness, -1e-30)
    covariance = kernel.profile(np, closeness)
    rising = (kernel.profile(np, closeness * (1 + 1e-5)) - covariance) / (1e-5 * closeness)
    covariance.flat[:: len(points) + 1] += noise
    factor, failed = lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)
    if failed:
        return None
    log_determinant = 2 * np.log(factor.diagonal()).sum()
    inverse = lapack.dpotri(factor, lower=True, overwrite_c=True)[0]
    inverse = inverse + inverse.T
    inverse.flat[:: len(points) + 1] /= 2
    score = criterion.score(inverse, log_determinant, targets, weights, earlier)
    pull = score.pull * rising
    by_length = 2 * (pull.sum(axis=1) @ points**2 - (points * (pull @ points)).sum(axis=0))
    return score, score.pull.diagonal() * noise, by_length
