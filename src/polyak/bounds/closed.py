"""Closed forms for the steps C·k^−α. They are proved and cost nothing, but are looser than the recursions."""

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Floats


def phi(beta: float, n: Floats) -> Floats:
    """Return φ_β(n) = (n^β − 1)/β, which tends to ln n as β → 0."""
    return np.log(n) if beta == 0 else np.expm1(beta * np.log(n)) / beta


def times_exp(factor: float | Floats, exponent: Floats) -> Floats:
    """Return factor·exp(exponent), also where the exponential alone would overflow."""
    return np.exp(np.log(factor) + exponent)


def initial_error(c: Constants) -> float:
    """Return the paper's K = δ₀ + σ²/L²."""
    return c.delta0 + np.square(c.sigma / c.L)


def theorem1(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    growth = 4 * np.square(c.L * C) * _power_sum(2 * alpha, n)
    if alpha == 1:
        transient = times_exp(initial_error(c), growth - c.mu * C * np.log(n))
        return transient + 2 * np.square(c.sigma * C) * _damped_power_sum(c.mu * C / 2, n)
    transient = times_exp(initial_error(c), growth - c.mu * C * n ** (1 - alpha) / 2)
    return transient + 4 * C * np.square(c.sigma) / (c.mu * n**alpha)


def theorem2(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    if alpha == 1:
        return c.delta0 * n ** (-c.mu * C) + np.square(c.B * C) * _damped_power_sum(c.mu * C, n)
    farthest = c.delta0 + np.square(c.B * C) * _power_sum(2 * alpha, n)
    return times_exp(farthest, -c.mu * C * n ** (1 - alpha) / 2) + 2 * C * np.square(c.B) / (c.mu * n**alpha)


def theorem4(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    return _last_gap(c.delta0, _squared_gradient(c, C, alpha, n), C, alpha, n)


def theorem5(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    return _last_gap(c.delta0, np.square(c.B), C, alpha, n)


def theorem6(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    return _average_gap(c.delta0, _squared_gradient(c, C, alpha, n), C, alpha, n)


def theorem7(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    return _average_gap(c.delta0, np.square(c.B), C, alpha, n)


def theorem8(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    numerator = np.square(np.sqrt(c.stationary_noise) + np.sqrt(c.delta0 / (2 * C)))
    return np.where(C * c.L <= 1, numerator / ((2 - C * c.L) * n ** (1 - alpha)), np.inf)


CLOSED = {1: theorem1, 2: theorem2, 4: theorem4, 5: theorem5, 6: theorem6, 7: theorem7, 8: theorem8}


def _power_sum(p: float, n: Floats) -> Floats:
    """Bound Σₖ≤ₙ k^−p from above. The 1 is the first term, which the integral φ leaves out."""
    return 1 + phi(1 - p, n)


def _damped_power_sum(b: float, n: Floats) -> Floats:
    """Bound n^−b Σₖ≤ₙ k^(b − 2) from above, without ever forming n^b."""
    return n**-b + phi(1 - b, n) / n + n**-2.0


def _squared_gradient(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    """Bound E‖gₖ‖² over the whole run by smoothness. The result takes the place of B²."""
    return times_exp(2 * np.square(c.L) * initial_error(c), 2 * np.square(c.L * C) * _power_sum(2 * alpha, n))


def _last_gap(delta0: float, squared_gradient: float | Floats, C: float, alpha: float, n: Floats) -> Floats:
    noise = _power_sum(2 * alpha, n) / n ** (1 - alpha) + (1 + 4**alpha * (1 + np.log(n))) / (2 * n**alpha)
    return delta0 / (2 * C * n ** (1 - alpha)) + squared_gradient * C * noise


def _average_gap(delta0: float, squared_gradient: float | Floats, C: float, alpha: float, n: Floats) -> Floats:
    noise = _power_sum(2 * alpha, n) / (2 * n ** (1 - alpha)) + _power_sum(alpha, n) / (2 * n)
    return delta0 / (2 * C * n ** (1 - alpha)) + squared_gradient * C * noise
