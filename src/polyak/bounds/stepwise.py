"""The one-step maps of the recursions, as compiled loops over a block of single steps.

Throughout, u bounds E‖θ − θ*‖², w bounds E‖θ − θ*‖⁴ and v bounds the gap E f(θ) − f(θ*). Every map increases with
its argument, so feeding it a bound gives a bound.
"""

import math

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Floats
from polyak.bounds.steps import Strides
from polyak.engine.jit import inline, kernel


def distance(c: Constants, strides: Strides, u: float | Floats) -> Floats:
    out = np.empty_like(strides.last)
    _distance(strides.last, float(u), c.mu, c.L, c.sigma, bool(c.smooth_samples), out)
    return out


def affine(strides: Strides, rate: Floats, term: Floats, u: float | Floats, cap: float) -> Floats:
    out = np.empty_like(strides.last)
    _capped_affine(np.maximum(1 + rate, 0), term, float(u), float(cap), out)
    return out


def fourth_moment(c: Constants, strides: Strides, u_before: Floats, w: float | Floats) -> Floats:
    out = np.empty_like(strides.last)
    _fourth_moment(strides.last, u_before, float(w), c.mu, c.L, c.sigma, c.tau, out)
    return out


def convex_distance(c: Constants, strides: Strides, u: float | Floats) -> tuple[Floats, Floats]:
    out, noise = np.empty_like(strides.last), np.empty_like(strides.last)
    _convex_distance(strides.last, float(u), c.L, c.sigma, out, noise)
    return out, noise


def gap(c: Constants, strides: Strides, u_before: Floats, u: Floats, v: float | Floats) -> Floats:
    out = np.empty_like(strides.last)
    _gap(strides.last, u_before, u, float(v), c.L, c.sigma, c.B, out)
    return out


@inline
def _lesser(bound: float, candidate: float) -> float:
    """Take the minimum, but pass over a NaN candidate, which is what overflow makes of 0·∞."""
    return candidate if candidate < bound else bound


@inline
def _stretch(gamma: float, L: float) -> float:
    """Return the Lipschitz constant of θ ↦ θ − γ·fₖ'(θ) for a convex, L-smooth fₖ."""
    return max(1.0, gamma * L - 1.0)


@kernel
def _distance(steps: Floats, u: float, mu: float, L: float, sigma: float, smooth_samples: bool, out: Floats) -> None:
    spread = math.sqrt(L - mu) * math.sqrt(L + mu)  # how far a gradient strays from its mean, per unit of distance
    for k in range(steps.size):
        gamma, root = steps[k], math.sqrt(u)
        # Squared mean plus variance: as a sum of squares, this cannot cancel to below zero.
        best = _lesser(math.inf, ((1.0 - gamma * mu) * root) ** 2 + (gamma * (spread * root + sigma)) ** 2)
        if smooth_samples:
            if gamma * L <= 1.0:
                best = _lesser(best, (1.0 - 2.0 * gamma * mu * (1.0 - gamma * L)) * u + 2.0 * (gamma * sigma) ** 2)
            best = _lesser(best, (_stretch(gamma, L) * root + gamma * sigma) ** 2)
        u = out[k] = best


@kernel
def _capped_affine(factors: Floats, terms: Floats, u: float, cap: float, out: Floats) -> None:
    for k in range(factors.size):
        u = out[k] = _lesser(cap, factors[k] * u + terms[k])


@kernel
def _fourth_moment(
    steps: Floats, u_before: Floats, w: float, mu: float, L: float, sigma: float, tau: float, out: Floats
) -> None:
    for k in range(steps.size):
        gamma = steps[k]
        best = _lesser(math.inf, (_stretch(gamma, L) * math.sqrt(math.sqrt(w)) + gamma * tau) ** 4)
        if gamma * L <= 1.0:
            pull = 2.0 * gamma * (1.0 - gamma * L)
            contracted = (1.0 - 2.0 * pull * mu * (1.0 - pull * L)) * w + 8.0 * (gamma * sigma) ** 2 * u_before[k]
            best = _lesser(best, (math.sqrt(contracted) + 2.0 * (gamma * tau) ** 2) ** 2)
        w = out[k] = best


@kernel
def _convex_distance(steps: Floats, u: float, L: float, sigma: float, out: Floats, noise: Floats) -> None:
    for k in range(steps.size):
        gamma, root = steps[k], math.sqrt(u)
        reach = gamma * L
        # x is the worst case for the root mean square of fₖ'(θ) − fₖ'(θ*).
        x = _lesser(L * root, reach * sigma / (1.0 - reach)) if reach < 1.0 else L * root
        noise[k] = _lesser(math.inf, sigma**2 + x * (2.0 * sigma + x * (1.0 - 1.0 / reach)))
        best = _lesser(math.inf, u + gamma * (gamma * noise[k]))
        u = out[k] = _lesser(best, (_stretch(gamma, L) * root + gamma * sigma) ** 2)


@kernel
def _gap(steps: Floats, u_before: Floats, u: Floats, v: float, L: float, sigma: float, B: float, out: Floats) -> None:
    for k in range(steps.size):
        gamma = steps[k]
        gradient = B if math.isfinite(B) else sigma + math.sqrt(2.0 * L * v)
        z = _lesser(v, u_before[k] / (2.0 * gamma))  # beyond this, z − γz²/u would fall as z grows
        descended = z * (1.0 - gamma * (z / u_before[k])) if 0.0 < z < math.inf else z
        v = out[k] = _lesser(L * u[k] / 2.0, descended + L * (gamma * gradient) ** 2 / 2.0)
