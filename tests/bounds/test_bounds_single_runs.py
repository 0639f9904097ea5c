"""Bounds with a confidence, against simulated runs and laws that are known exactly; and the bound for least squares."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.single_runs import CASES, cells

from polyak.bounds import Assumptions, bound, curve, plan, steps

LIPSCHITZ, BALL = Assumptions(delta0=1, B=2), Assumptions(delta0=1, mu=1, B=2, projected=True)
SMOOTH = Assumptions(delta0=1, B=2, L=1, sigma=0.1)
STRONG = Assumptions(delta0=1, mu=0.5, L=1, sigma=1, tau=1.2)
KINDS = [
    (LIPSCHITZ, "gap_avg"),
    (LIPSCHITZ, "gap_last"),
    (BALL, "dist2_last"),
    (SMOOTH, "gap_avg"),
    (STRONG, "dist2_last"),
]


@pytest.mark.parametrize("name", CASES)
def test_no_bound_is_exceeded_more_often_than_it_allows(name):
    found = list(cells(CASES[name], [(0.1, 0), (1, 0.7)], [1, 10, 100], runs=2000))
    assert found and all(cell.exceeded <= 1 - cell.confidence for cell in found)


@pytest.mark.parametrize("confidence", [0.9, 0.99, 1 - 1e-9])
def test_a_fair_walk_comes_near_the_bound_but_stays_under_it(confidence):
    """With gradients of ±1 and almost no curvature, the distance is that of a binomial walk."""
    known, n = Assumptions(delta0=0, mu=1e-12, B=1, projected=True), 10_000
    exact = (2 * stats.binom.isf((1 - confidence) / 2, n, 0.5) - n) ** 2
    assert exact < bound(known, (1, 0), n, confidence=confidence).value < 3.3 * exact


def test_the_fourth_moment_beats_markov_and_covers_a_normal_error():
    known = Assumptions(delta0=0, mu=1, L=1, sigma=1, tau=3**0.25)
    mean, single = (bound(known, (0.01, 0), 5000, confidence=level).value for level in (None, 0.999))
    assert mean * stats.chi2.ppf(0.999, 1) < single < 200 * mean


@pytest.mark.parametrize(("known", "quantity"), KINDS[:3])
def test_with_bounded_gradients_99_percent_costs_under_20_times_the_mean(known, quantity):
    rng, n = np.random.default_rng(0), [1, 2, 10, 1000]
    for _ in range(40):
        law, case = (10 ** rng.uniform(-3, 2), rng.uniform()), replace(known, delta0=rng.choice([0, 0.01, 1, 4]))
        single, mean = (curve(case, law, n, quantity=quantity, confidence=level).values for level in (0.99, None))
        assert np.all((mean <= single * (1 + 1e-12)) & (single < 20 * mean))


def test_noise_far_below_its_limit_still_counts_for_little():
    single, mean = (plan(SMOOTH, n=1e5, quantity="gap_avg", confidence=level).bound for level in (0.99, None))
    assert (single.theorem, mean.theorem) == (6, 6) and single.value < 12 * mean.value


def test_a_random_start_gets_only_moments():
    random = replace(LIPSCHITZ, w0=50)
    assert bound(random, (0.1, 0.5), 100, confidence=0.99).value == pytest.approx(
        100 * bound(random, (0.1, 0.5), 100).value
    )


@pytest.mark.parametrize(("known", "quantity"), KINDS)
def test_blocks_strides_and_plans_agree(known, quantity, monkeypatch):
    setting = {"quantity": quantity, "confidence": 0.99, "average_from": 40 * quantity.endswith("avg")}
    best = plan(known, n=5000, **setting)
    whole = bound(known, best.steps, 5000, **setting)
    assert whole.value * (1 - 1e-9) <= best.bound.value <= 1.05 * whole.value
    assert whole.value <= 1.02 * min(bound(known, (best.C * k, best.alpha), 5000, **setting).value for k in (0.7, 1.4))
    assert plan(known, target=best.bound.value, **setting).n == pytest.approx(5000, rel=0.05)
    assert "with probability at least 0.99" in str(best) and "E" not in str(best)
    monkeypatch.setattr(steps, "BLOCK", 64)
    assert bound(known, best.steps, 5000, **setting).value == pytest.approx(whole.value)


def exact_least_squares(X, y, gamma, n):
    """Return E f(θ̄ₙ) − f(θ*) from zero, by the second moments of (θ − θ*, the sum of those, 1), and the constants."""
    d, best, H = X.shape[1], np.linalg.lstsq(X, y)[0], X.T @ X / len(X)
    noise, moves = (X @ best - y)[:, None] * X, np.tile(np.eye(2 * d + 1), (len(X), 1, 1))
    moves[:, :d, :d] -= gamma * X[:, :, None] * X[:, None]
    moves[:, :d, -1], moves[:, d:-1, :d] = -gamma * noise, np.eye(d)
    state = np.r_[-best, np.zeros(d), 1]
    moments = np.outer(state, state)
    for _ in range(n):
        moments = (moves @ moments @ moves.mT).mean(axis=0)
    residual = np.linalg.eigvals(np.linalg.solve(H, noise.T @ noise / len(X))).real.max() ** 0.5
    return np.vdot(H, moments[d:-1, d:-1]) / (2 * n**2), Assumptions(
        delta0=best @ best, L=1, M=0, residual=residual, dimension=d
    )


@pytest.mark.parametrize("seed", range(12))
def test_least_squares_needs_no_strong_convexity(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(12, 3)) * 10 ** rng.uniform(-4 * (seed % 2), 0, 3)
    X /= np.linalg.norm(X, axis=1).max()
    gamma, n = rng.choice([0.05, 0.25, 0.99]), rng.choice([1, 30, 400])
    exact, known = exact_least_squares(X, X @ rng.normal(size=3) + rng.normal(size=12) * X[:, 0], gamma, n)
    recursion, closed = (bound(known, (gamma, 0), n, theorem=8, form=form).value for form in ("recursion", "closed"))
    published = (known.residual * 3**0.5 / (1 - gamma**0.5) + (known.delta0 / gamma) ** 0.5) ** 2 / (2 * n)
    assert exact <= recursion <= closed * (1 + 1e-12) <= published
    assert bound(known, (gamma, 0), 1000 * n, theorem=8).value == pytest.approx(closed / 1000, rel=1e-3)


def test_a_bound_worse_than_the_start_says_so_and_what_to_change():
    hopeless = bound(Assumptions(delta0=1, mu=1e-6, L=1, sigma=1), (3, 0.1), 1000)
    assert "worse than not moving at all" in str(hopeless) and "precondition" in str(hopeless)
    assert bound(STRONG, (1, 0.5), 1000).warnings == ()
    assert bound(replace(STRONG, gap0=1e-3), (1, 0.5), 1000, quantity="gap_last").warnings


def test_a_random_start_is_not_taken_for_a_fixed_one_when_delta0_is_loose():
    """One start in a hundred is at a squared distance of 10, and the others at 0. A tiny step leaves it there."""
    known = Assumptions(delta0=1, w0=1, mu=0.1, B=1, projected=True)
    assert bound(known, (1e-3, 0), 1, confidence=0.999).value >= 10
