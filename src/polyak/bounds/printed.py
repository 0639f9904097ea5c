"""The formulas as the paper prints them, rebuilt from an imperfect copy. For comparison only.

Those of Theorems 1, 2, 5 and 7 fall below the true error on some problems, and we have no proof of the other two.
Theorem 3's rests on a constant that the paper does not give.
"""

from functools import partial

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Floats
from polyak.bounds.closed import initial_error, phi, times_exp
from polyak.errors import InputError


def theorem1(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    if alpha == 1:
        transient = times_exp(initial_error(c), 2 * np.square(c.L * C) - c.mu * C * np.log(n))
        return transient + 2 * np.square(c.sigma * C) * phi(1 - c.mu * C / 2, n) / n
    exponent = 4 * np.square(c.L * C) * phi(1 - 2 * alpha, n) - c.mu * C * n ** (1 - alpha) / 4
    return times_exp(2 * initial_error(c), exponent) + 4 * C * np.square(c.sigma) / (c.mu * n**alpha)


def theorem2(c: Constants, C: float, alpha: float, n: Floats, fix_C: bool = False) -> Floats:
    if alpha == 1:
        return c.delta0 * n ** (-c.mu * C) + 2 * np.square(c.B * C) * phi(1 - c.mu * C, n) / n
    transient = times_exp(_farthest(c, C, alpha, n), -c.mu * C * n ** (1 - alpha) / 2)
    return transient + 2 * np.square(c.B) * (C if fix_C else C * C) / (c.mu * n**alpha)


def theorem4(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    _require(alpha >= 1 / 2, "Theorem 4 needs alpha of at least 1/2")
    growth = times_exp(initial_error(c), 4 * np.square(c.L * C) * phi(1 - 2 * alpha, n))
    return growth * (1 + 4 * np.power(c.L * C, 1.5)) / (C * _progress(alpha, n))


def theorem5(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    _require(alpha > 1 / 3, "Theorem 5 needs alpha above 1/3")
    _require(c.knows("L"), "Theorem 5 needs L (smoothness)")
    if alpha >= 1 / 2:
        return _farthest(c, C, alpha, n) * (1 + 4 * np.sqrt(c.L * C)) / (C * _progress(alpha, n))
    size = 2 / C * np.sqrt(c.delta0 + np.square(c.B * C)) * (1 + 4 * np.sqrt(c.L) * c.B * np.power(C, 1.5))
    return size / (np.sqrt(1 - 2 * alpha) * phi((3 * alpha - 1) / 2, n))


def theorem6(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    _require(alpha >= 1 / 2, "Theorem 6 needs alpha of at least 1/2")
    growth = times_exp(initial_error(c), 2 * np.square(c.L * C) * phi(1 - 2 * alpha, n))
    transient = growth * (1 + np.power(2 * c.L * C, 1 + 1 / alpha)) / (C * n ** (1 - alpha))
    return transient + np.square(c.sigma) * C * phi(1 - alpha, n) / (2 * n)


def theorem7(c: Constants, C: float, alpha: float, n: Floats, fix_C: bool = False) -> Floats:
    noise = np.square(c.B) * (C if fix_C else 1) * phi(1 - alpha, n) / (2 * n)
    return _farthest(c, C, alpha, n) / (2 * C * n ** (1 - alpha)) + noise


PRINTED = {1: theorem1, 2: theorem2, 4: theorem4, 5: theorem5, 6: theorem6, 7: theorem7}
# Two formulas carry a wrong power of C. These repair that alone, which is not enough to make them true.
PRINTED_C_FIXED = {2: partial(theorem2, fix_C=True), 7: partial(theorem7, fix_C=True)}


def _farthest(c: Constants, C: float, alpha: float, n: Floats) -> Floats:
    return c.delta0 + np.square(c.B * C) * phi(1 - 2 * alpha, n)


def _progress(alpha: float, n: Floats) -> Floats:
    return np.minimum(phi(1 - alpha, n), phi(alpha / 2, n))


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise InputError(f"the printed form of {reason}; the recursion and the closed form do not")
