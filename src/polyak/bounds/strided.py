"""The maps of `stepwise`, taken across many steps at once and for many schedules side by side.

Each one-step map is concave in its argument, so it lies below its tangent at the stride's start. With the worst
step size of the stride in each coefficient, that gives one affine map x ↦ (1 + rate)·x + term above every step of
the stride, and an affine map can be repeated in closed form. The result is never below the stepwise one, and equals
it on strides of length one. This is plain NumPy, so that a plan waits neither for Numba's import nor its compiler.
"""

from collections.abc import Callable

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Floats, nan_to_infinity
from polyak.bounds.steps import Strides

TINY = 1e-150  # a tangent to √x may touch anywhere but at 0


def distance(c: Constants, strides: Strides, u: float | Floats) -> Floats:
    first, last, length = strides.first.T, strides.last.T, strides.length
    noise, stretch = first * c.sigma, _excess_stretch(first, c.L)
    cross = 2 * noise * first * np.sqrt(c.L - c.mu) * np.sqrt(c.L + c.mu)
    # Both rates are convex in the step size, so their worst case is at one end of the stride.
    rate = np.maximum(*((gamma * c.L) ** 2 - 2 * gamma * c.mu for gamma in (first, last)))
    smooth_rate = np.maximum(*(-2 * gamma * c.mu * (1 - gamma * c.L) for gamma in (first, last)))
    smooth_rate[first * c.L > 1] = np.nan

    def advance(i: int, u: Floats) -> Floats:
        root = np.sqrt(u)
        touch = np.maximum(root, TINY)
        best = _repeat(u, rate[i] + cross[i] / (2 * touch), noise[i] ** 2 + cross[i] * touch / 2, length[i])
        if c.smooth_samples:
            best = np.fmin(best, _repeat(u, smooth_rate[i], 2 * noise[i] ** 2, length[i]))
            best = np.fmin(best, _repeat(root, stretch[i], noise[i], length[i]) ** 2)
        return best

    return _scan(advance, u, strides)


def affine(strides: Strides, rate: Floats, term: Floats, u: float | Floats, cap: float) -> Floats:
    return _scan(lambda i, u: np.fmin(cap, _repeat(u, rate[..., i], term[..., i], strides.length[i])), u, strides)


def fourth_moment(c: Constants, strides: Strides, u_before: Floats, w: float | Floats) -> Floats:
    first, last, length = strides.first.T, strides.last.T, strides.length
    noise, stretch = first * c.tau, _excess_stretch(first, c.L)
    pull = np.minimum(*(2 * gamma * (1 - gamma * c.L) for gamma in (first, last)))
    rate = np.where(first * c.L <= 1, -2 * pull * c.mu * (1 - pull * c.L), np.nan)
    inflow, kick = 8 * (first * c.sigma) ** 2 * u_before.T, 2 * noise**2

    def advance(i: int, w: Floats) -> Floats:
        # (√y + kick)² ≤ (1 + kick/touch)·y + kick·(touch + kick), where y = (1 + rate)·w + inflow.
        touch = np.maximum(np.sqrt((1 + rate[i]) * w + inflow[i]), TINY)
        lift = kick[i] / touch
        term = (1 + lift) * inflow[i] + kick[i] * (touch + kick[i])
        contracted = _repeat(w, rate[i] + lift * (1 + rate[i]), term, length[i])
        stretched = _repeat(np.sqrt(np.sqrt(w)), stretch[i], noise[i], length[i]) ** 2
        return np.fmin(contracted, stretched**2)

    return _scan(advance, w, strides)


def convex_distance(c: Constants, strides: Strides, u: float | Floats) -> tuple[Floats, Floats]:
    first, length = strides.first.T, strides.length
    reach, stretch = first * c.L, _excess_stretch(first, c.L)
    worst_x = np.where(reach < 1, reach * c.sigma / (1 - reach), np.inf)
    noise = np.empty_like(first)

    def advance(i: int, u: Floats) -> Floats:
        # The noise grows with both the step size and u, so take the first step size and the last u.
        root = np.sqrt(u)
        if length[i] > 1:
            root = _repeat(root, stretch[i], first[i] * c.sigma, length[i] - 1)
        x = np.fmin(c.L * root, worst_x[i])
        noise[i] = np.square(c.sigma) + x * (2 * c.sigma + x * (1 - 1 / reach[i]))
        return np.fmin(u + length[i] * first[i] ** 2 * noise[i], ((1 + stretch[i]) * root + first[i] * c.sigma) ** 2)

    return _scan(advance, u, strides), nan_to_infinity(noise.T)


def gap(c: Constants, strides: Strides, u_before: Floats, u: Floats, v: float | Floats) -> Floats:
    ceiling, turning_point = c.L * u.T / 2, u_before.T / (2 * strides.last.T)
    weight = c.L * strides.first.T**2 / 2
    # The squared gradient is (floor + slope·√v)².
    floor, slope = (c.B, 0.0) if c.knows("B") else (c.sigma, np.sqrt(2 * c.L))

    def advance(i: int, v: Floats) -> Floats:
        z = np.fmin(v, turning_point[i])
        descent = np.where(z > 0, z / turning_point[i], 1.0)
        touch = np.maximum(np.sqrt(v), TINY)
        rate = weight[i] * slope * (slope + floor / touch) - descent
        term = weight[i] * floor * (floor + slope * touch) + descent * z / 2
        return np.fmin(ceiling[i], _repeat(v, rate, term, strides.length[i]))

    return _scan(advance, v, strides)


def _excess_stretch(gamma: Floats, L: float) -> Floats:
    return np.maximum(gamma * L - 2, 0)


def _repeat(x: Floats, rate: Floats, term: Floats, times: float) -> Floats:
    """Apply x ↦ (1 + rate)₊·x + term so many times. A NaN rate marks a map that does not apply."""
    rate = np.maximum(rate, -1)
    if times == 1:
        return (1 + rate) * x + term
    growth = times * np.log1p(rate)
    return np.exp(growth) * x + term * np.where(rate == 0, times, np.expm1(growth) / rate)


def _scan(advance: Callable[[int, Floats], Floats], start: float | Floats, strides: Strides) -> Floats:
    values = np.empty(strides.last.T.shape)
    x = np.broadcast_to(start, values.shape[1:])
    for i in range(len(values)):
        x = values[i] = np.fmin(advance(i, x), np.inf)  # fmin turns NaN into infinity
    return values.T
