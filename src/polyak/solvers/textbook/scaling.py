"""Random scaling (Lee, Liao, Seo & Shin 2022): intervals from the path of a running average, in O(d) memory.

Over one pass, the partial sums of the iterates tend to a Brownian motion. Their excursions from a straight line
measure its scale, and the ratio of the average's error to that measure has a law that is free of the problem.
"""

from functools import cache

import numpy as np

from polyak.engine import rules
from polyak.solvers.textbook.settings import Method

_BRIDGE = 1 / 6  # the mean of ∫B² for a Brownian bridge B
_FEWEST_STEPS = 200  # several for each look at the average
_LONGEST_LAG = 0.5  # as a share of the run; a coordinate that remembers longer is still drifting
_WIDENING = 8  # for each unit of lag, as found by simulating a quadratic
_WIDEST_RATIO = 40.0  # the chance of an error beyond this is below the spacing of floats near 1
_NODES = 48  # of the quadrature, whose integrand is smooth


class _Welford:
    """This keeps a weighted mean and the sum of squares about it, by Welford's method."""

    def __init__(self) -> None:
        self.weight = 0.0
        self.mean = self.squares = np.zeros(())

    def add(self, value: np.ndarray, weight: float) -> None:
        share, change = weight / (self.weight + weight), value - self.mean
        self.mean = self.mean + share * change
        self.squares = self.squares + self.weight * share * change**2
        self.weight += weight


class Excursions:
    """This measures the spread of the running average about its last value, from the average at evenly spaced steps."""

    def __init__(self, method: Method, steps: int, looks: int) -> None:
        self.first = method.first_averaged - method.include_newest  # the steps that add nothing to the average
        self.stops = np.unique(self.first + np.arange(1, looks + 1) * (steps - self.first) // max(looks, 1))
        self.averages, self.stretches = _Welford(), _Welford()  # a stretch is the mean iterate between two looks
        self.looks = self.count = 0
        self.average = self.stretch = self.jumps = np.zeros(())

    def add(self, step: int, average: np.ndarray) -> None:
        count = step - self.first
        stretch = average + (average - self.average) * (self.count / (count - self.count))
        self.averages.add(average, float(count) ** 2)
        self.stretches.add(stretch, 1.0)
        self.jumps = self.jumps + (stretch - self.stretch) ** 2 * bool(self.looks)
        self.looks, self.count, self.average, self.stretch = self.looks + 1, count, average, stretch

    def stderr(self) -> np.ndarray:
        """Return NaN for a coordinate that still drifts. The error stays random in any run: see `critical_value`.

        The limit assumes that iterates forget their past in no time. Where that takes a tenth of the run, the plain
        95% interval covers 88%. So the lag is measured, as a share of the run, from the correlation of neighbouring
        stretches, and the error is widened by a factor that tends to 1.
        """
        averages = self.averages
        about_last = averages.squares + averages.weight * (averages.mean - self.average) ** 2
        lag = np.maximum(2 * self.stretches.squares / np.maximum(self.jumps, 1e-300) - 1, 0) / self.looks
        plain = np.sqrt(about_last / (self.looks * _BRIDGE)) / self.count
        return np.where(lag < _LONGEST_LAG, plain * (1 + _WIDENING * lag), np.nan)


def why_unscalable(method: Method, steps: int) -> str | None:
    """Say why random scaling does not hold for this many steps of the method, given fresh noise at each."""
    rule = method.update_rule()
    if rules.remembers(rule) or isinstance(rule, rules.SummedGradients):
        return f"{method.name} reuses earlier gradients"
    if not method.average or method.average_power:
        return "it needs the plain mean of the iterates: average=True and average_power=0"
    decay = method.decay + 0.5 * isinstance(rule, rules.RootSumSquares)
    if not (callable(method.step) or 0.5 <= decay < 1):
        return "it needs steps that shrink like t^−decay, with decay at least 0.5 and below 1"
    if steps - method.average_from < _FEWEST_STEPS:
        return f"it needs at least {_FEWEST_STEPS} averaged steps"
    return None


def tail_chance(ratios: np.ndarray) -> np.ndarray:
    """An error passes so many `stderr` with chance (2/π) ∫₀^{π/2} √(u/sinh u) dφ, where u = √6·ratio/sin φ."""
    sizes, total = np.clip(np.abs(ratios) / np.sqrt(_BRIDGE), 1e-100, 1e100), np.zeros(np.shape(ratios))
    for sine, weight in zip(*_quadrature(), strict=True):
        u = sizes / sine
        total += weight * np.exp(-u / 2) * np.sqrt(-2 * u / np.expm1(-2 * u))
    return np.minimum(total, 1)


@cache
def critical_value(level: float) -> float:
    """Return the half-width of an interval, in units of `stderr`. At 95% it is 6.747/√6."""
    low, high = 0.0, _WIDEST_RATIO
    for _ in range(7):  # each round gains six bits
        grid = np.linspace(low, high, 65)
        place = int(np.clip(np.searchsorted(-tail_chance(grid), level - 1), 1, 64))
        low, high = grid[place - 1], grid[place]
    return float(high)


@cache
def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return np.sin((nodes + 1) * np.pi / 4), weights / 2
