"""SGD in plain NumPy, many runs side by side, on problems chosen to strain the bounds for a single run."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, huber

from polyak import bounds
from polyak.errors import InputError

CONFIDENCES = (0.5, 0.9, 0.99, 0.999)


class Case(NamedTuple):
    """Iterates are held as θ − θ*, with a row for each run."""

    known: bounds.Assumptions
    gradient: Callable
    gap: Callable
    start: np.ndarray
    radius: float = np.inf


class Cell(NamedTuple):
    theorem: int
    confidence: float
    exceeded: float  # the share of runs above the bound
    tightness: float  # the runs' quantile over the bound
    ratio: float  # the bound over the same theorem's bound on the mean
    ratio_to_best: float  # the least bound over the least bound on the mean, from any theorems


def signs(rng, mean):
    return np.where(2 * rng.random(mean.shape) < 1 + mean, 1.0, -1.0)


def jumps(rng, shape, chance):
    """Return ±1 with this chance, and otherwise 0."""
    draws = rng.random(shape)
    return (draws < chance / 2) * 1.0 - (draws > 1 - chance / 2)


def scalar(gradient, gap, start, radius=np.inf, **constants):
    known = bounds.Assumptions(delta0=start**2, projected=radius < np.inf, **constants)
    return Case(known, gradient, lambda eta: gap(eta[:, 0]), np.array([start]), radius)


def kink(slope, start):
    """Every gradient is as long as B allows, which makes the run a nearly fair random walk."""
    return scalar(lambda eta, rng: signs(rng, slope * np.sign(eta)), lambda eta: slope * np.abs(eta), start, B=1)


def clipped(chance):
    def gradient(eta, rng):
        return np.clip(eta, -0.2, 0.2) + jumps(rng, eta.shape, chance)

    return scalar(gradient, lambda eta: huber(0.2, eta), 1.0, L=1, sigma=chance**0.5, B=1.2)


def bowl(noise, **constants):
    return scalar(lambda eta, rng: eta + noise(rng, eta.shape), lambda eta: eta**2 / 2, 1.0, mu=1, L=1, **constants)


def regression(loss):
    """Rows of unequal length, with noise that grows with them."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2)) * rng.lognormal(0, 0.5, (40, 1))
    X /= np.linalg.norm(X, axis=1).max()
    y = (
        X @ [2, -1] + X[:, 0] * rng.normal(size=40)
        if loss == "squared"
        else 1.0 * (rng.random(40) < expit(3 * X[:, 0]))
    )
    mean, cumulant = (np.positive, lambda z: z**2 / 2) if loss == "squared" else (expit, lambda z: np.logaddexp(0, z))

    def objective(theta):
        return np.mean(cumulant(theta @ X.T) - y * (theta @ X.T), axis=-1)

    def gradient(eta, rng):
        rows = rng.integers(40, size=len(eta))
        return (mean(np.vecdot(X[rows], eta + best)) - y[rows])[:, None] * X[rows]

    best = minimize(objective, np.zeros(2), jac=lambda theta: (mean(X @ theta) - y) @ X / 40, tol=1e-13).x
    noise = np.abs(mean(X @ best) - y) * np.linalg.norm(X, axis=1)
    shape = {"L": 1, "M": 0, "mu": np.linalg.eigvalsh(X.T @ X / 40)[0]} if loss == "squared" else {"L": 0.25, "B": 1}
    known = bounds.Assumptions(
        delta0=best @ best, sigma=np.mean(noise**2) ** 0.5, tau=np.mean(noise**4) ** 0.25, **shape
    )
    return Case(known, gradient, lambda eta: objective(eta + best) - objective(best), -best)


CASES = {
    "shallow kink": kink(0.05, 0.0),
    "steep kink": kink(0.5, 3.0),
    "Huber, coin noise": clipped(1.0),
    "Huber, rare jumps": clipped(0.02),
    "logistic regression": regression("logistic"),
    "ball, longest gradients": scalar(lambda eta, rng: signs(rng, eta), lambda eta: eta**2 / 2, 1.0, 1.0, mu=1, B=1),
    "ball, rare jumps": bowl(
        lambda rng, shape: jumps(rng, shape, 0.02), radius=1.0, sigma=0.02**0.5, tau=0.02**0.25, B=2
    ),
    "bowl, normal noise": bowl(lambda rng, shape: rng.normal(size=shape), sigma=1, tau=3**0.25, M=0),
    "bowl, Student noise": bowl(lambda rng, shape: rng.standard_t(3, shape), sigma=3**0.5, M=0),
    "least squares": regression("squared"),
}


def simulate(case, steps, n, runs, seed):
    """Return every quantity as [checkpoint, run]."""
    rng, eta = np.random.default_rng(seed), np.tile(case.start, (runs, 1))
    total, seen = np.zeros_like(eta), []
    for k in range(1, n[-1] + 1):
        total += eta
        eta = np.clip(eta - steps(k) * case.gradient(eta, rng), -case.radius, case.radius)
        if k in n:
            seen.append([error(at) for error in (lambda x: np.vecdot(x, x), case.gap) for at in (eta, total / k)])
    return dict(zip(["dist2_last", "dist2_avg", "gap_last", "gap_avg"], np.swapaxes(seen, 0, 1), strict=True))


def cells(case, laws, n, runs, seed=0):
    """Yield a cell for each law of steps, theorem that applies, confidence and n."""
    for steps in (bounds.PowerLaw(*law) for law in laws):
        errors = simulate(case, steps, n, runs, seed)
        for theorem, confidence in product(bounds.THEOREMS, CONFIDENCES):
            with suppress(InputError):  # the theorem does not apply
                single, mean = (
                    bounds.curve(case.known, steps, n, theorem=theorem, confidence=level)
                    for level in (confidence, None)
                )
                least = [
                    bounds.curve(case.known, steps, n, quantity=mean.quantity, confidence=level).values
                    for level in (confidence, None)
                ]
                observed = errors[mean.quantity]
                exceeded = np.mean(observed > single.values[:, None] * (1 + 1e-9), axis=1)
                with np.errstate(invalid="ignore"):
                    shares = np.quantile(observed, confidence, axis=1) / single.values, single.values / mean.values
                    yield from (
                        Cell(theorem, confidence, *row)
                        for row in zip(exceeded, *shares, least[0] / least[1], strict=True)
                    )
