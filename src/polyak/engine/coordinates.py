"""Coordinate descent on a quadratic with l1 terms and bounds: the inner solver of the proximal Newton method."""

import numpy as np

from polyak.engine.jit import inline, kernel


@inline
def shrink(value: float, threshold: float, lower: float, upper: float) -> float:
    """The proximal map of threshold·|·| on [lower, upper]."""
    value = value - threshold if value > threshold else (value + threshold if value < -threshold else 0 * value)
    return lower if value < lower else (upper if value > upper else value)


@kernel
def cycle(
    matrix: np.ndarray,
    l1: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    point: np.ndarray,
    gradient: np.ndarray,
    sweeps: int,
    enough: float,
) -> float:
    """Minimise over each coordinate in turn, keeping `point` and the quadratic's `gradient` there up to date.

    Stops early once a sweep gains no more than `enough`, and returns the last sweep's gain.
    """
    gain = 0.0
    for _ in range(sweeps):
        gain = 0.0
        for j in range(len(point)):
            row = matrix[j]
            new = shrink(point[j] - gradient[j] / row[j], l1[j] / row[j], lower[j], upper[j])
            move = new - point[j]
            if move != 0:
                point[j] = new
                gain += row[j] * move * move / 2
                for other in range(len(point)):
                    gradient[other] += move * row[other]
        if gain <= enough:
            break
    return gain
