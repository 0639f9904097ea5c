"""Bounds that a single run exceeds with at most a given chance, its risk. The proofs are in docs/proofs.md.

Each candidate is a number that is fixed before the run, so the least of them is a bound with the same risk.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Floats, nan_to_infinity
from polyak.bounds.course import Chain, Course, Running, Start, joined
from polyak.bounds.recursions import RECURSIONS
from polyak.bounds.steps import Strides

# Any order of moment and any margin give a true bound. Finer grids than these gain about 1%.
_ORDERS = (2, 2.5, 3, 4, 5, 6, 8, 12, 16, 24)
_MARGINS = np.geomspace(0.001, 1, 11)


def quantile(theorem: int, c: Constants, run: Course, risk: float) -> Floats:
    """Bound the theorem's own quantity in all but a share `risk` of runs, at each n of the course."""
    best = joined(RECURSIONS[theorem](c, run)) / risk  # Markov's inequality
    if theorem == 1 and c.knows("tau") and c.smooth_samples:
        best = np.fmin(best, np.sqrt(joined(_fourth_moments(c, run)) / risk))
    if c.random_start:  # the rest need a sure limit on its distance
        return best
    if theorem == 2:
        best = np.fmin(best, np.fmin(_walk(c, run, risk), np.square(c.B / c.mu)))
    if theorem == 5 and c.knows("L"):
        best = np.fmin(best, c.L / 2 * _walk(replace(c, mu=0.0), run, risk))
    if theorem in (5, 7):
        per_distance, per_noise = _coefficients(theorem, c, run)
        best = np.fmin(best, _chi_square_tail(c.delta0 * per_distance, c.B * c.B * per_noise, risk))
    if theorem == 6 and c.knows("B") and not c.knows("mu"):  # beside mu, B cannot hold everywhere
        best = np.fmin(best, _high_moments(c, run, risk))
    return best


def _chi_square_tail(bias: Floats, variance: Floats, risk: float) -> Floats:
    """Bound an error whose exponential moments are at most those of (√bias + √variance·Z)², for a normal Z."""
    spread = -math.log(risk) * variance
    return nan_to_infinity(bias + variance + 2 * np.sqrt(spread) * np.sqrt(variance + 2 * bias) + 2 * spread)


def _walk(c: Constants, run: Course, risk: float) -> Floats:
    """Bound ‖θ − θ*‖², whose root at worst shrinks by a factor 1 − γ·mu and then moves by ±γB at each step."""

    def follow(start: float, B: float) -> Floats:
        def advance(strides: Strides, u: Start) -> Floats:
            pull = np.minimum(c.mu * strides.last, 1)
            return run.maps.affine(strides, pull * (pull - 2), (B * strides.first) ** 2, u, math.inf)

        return joined(run.follow(advance, start))

    return _chi_square_tail(follow(c.delta0, 0.0), follow(0.0, c.B), risk)


def _coefficients(theorem: int, c: Constants, run: Course) -> Iterator[Floats]:
    """Without smoothness, Theorems 5 and 7 are linear in delta0 and B². Yield the coefficient of each."""
    for delta0, B in ((1.0, 0.0), (0.0, 1.0)):
        yield joined(RECURSIONS[theorem](replace(c, delta0=delta0, B=B, L=math.inf), run))


def _fourth_moments(c: Constants, run: Course) -> Iterator[Floats]:
    distances = Chain(c.delta0)

    def advance(strides: Strides, w: Start) -> Floats:
        u_before = distances.extend(strides, run.maps.distance(c, strides, distances.value))
        return run.maps.fourth_moment(c, strides, u_before, w)

    return run.follow(advance, c.w0)


def _high_moments(c: Constants, run: Course, risk: float) -> Floats:
    """Bound the average's gap by its p-th moment, in which the noise counts as sigma and B only limits a jump."""
    per_distance, per_noise = _coefficients(7, c, run)
    largest = Running(np.maximum)
    gamma = joined(largest.add(strides.first, strides.locate(run.n)) for strides in run.blocks())
    best = np.full_like(gamma, np.inf)
    for p in _ORDERS:
        for margin in _MARGINS:
            inflation = 1 + 2 * (p - 1) * (1 + margin) ** (2 * p - 2)
            room = 1 - gamma * c.L * inflation
            noise = np.where(room > 0, inflation * c.sigma * c.sigma / room, np.inf)
            norm = (c.delta0 + (2 * gamma * c.B / margin) ** 2) * per_distance + noise * per_noise
            best = np.fmin(best, norm / risk ** (1 / p))
    return best
