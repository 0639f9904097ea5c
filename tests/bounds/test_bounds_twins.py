"""The compiled, blocked recursions against plain Python that keeps every term; the strided form against both."""

import tracemalloc
from math import sqrt

import numpy as np
import pytest

from polyak.bounds import THEOREMS, Assumptions, bound, curve, steps
from polyak.bounds.forms import side_by_side


def strongly_convex(a, gammas):
    mu, L, sigma, tau = a.mu, a.L, a.sigma, a.tau
    u, w = [a.delta0], [a.w0]
    for g in gammas:
        stretch, c = max(1, g * L - 1), 2 * g * (1 - g * L)
        cross = 2 * g**2 * sigma * sqrt((L**2 - mu**2) * u[-1])
        us = [(1 - 2 * mu * g + L**2 * g**2) * u[-1] + cross + (g * sigma) ** 2]
        us.append((stretch * sqrt(u[-1]) + g * sigma) ** 2)
        ws = [(stretch * w[-1] ** 0.25 + g * tau) ** 4]
        if g * L <= 1:
            us.append((1 - 2 * mu * g * (1 - g * L)) * u[-1] + 2 * (g * sigma) ** 2)
            inner = (1 - 2 * c * mu * (1 - c * L)) * w[-1] + 8 * (g * sigma) ** 2 * u[-1]
            ws.append((sqrt(inner) + 2 * (g * tau) ** 2) ** 2)
        u.append(min(us))
        w.append(min(ws))
    return np.array(u), np.array(w)


def convex(a, gammas, bounded):
    L, sigma = a.L, a.sigma
    u, v, V, G = [a.delta0], [L * a.delta0 / 2], [], []
    for g in gammas:
        before = u[-1]
        G.append(a.B if bounded else sigma + sqrt(2 * L * v[-1]))
        if bounded:
            V.append(a.B**2)
            u.append(before + (g * a.B) ** 2)
        else:
            x = min(L * sqrt(before), g * L * sigma / (1 - g * L)) if g * L < 1 else L * sqrt(before)
            V.append((x + sigma) ** 2 - x**2 / (g * L))
            u.append(min(before + g**2 * V[-1], (max(1, g * L - 1) * sqrt(before) + g * sigma) ** 2))
        z = min(v[-1], before / (2 * g))
        v.append(min(L * u[-1] / 2, z - g * z**2 / before + L * (g * G[-1]) ** 2 / 2))
    G.append(a.B if bounded else sigma + sqrt(2 * L * v[-1]))
    return map(np.array, (u, v, V, G))


def least_squares(a, gammas, s):
    if gammas.max() * a.L > 1:
        return np.inf
    bias, variance, capped = [a.delta0], [0.0], [0.0]
    for k, g in enumerate(gammas[:-1]):
        keep, peak = 1 - g * a.mu * (2 - g * a.L), gammas[: k + 2].max()
        bias.append(keep * bias[-1])
        variance.append(keep * variance[-1] + (g * a.sigma) ** 2)
        capped.append(min(variance[-1], min(a.residual**2 * a.dimension, a.sigma**2 / a.mu) * peak / (2 - peak * a.L)))
    n, g = len(gammas) - s, gammas[s:].min()
    from_start = min(sum(bias[s:]) / (g * n**2), bias[s] / (2 * n * g * (2 - g * a.L)))
    return (sqrt(from_start) + sqrt(sum(capped[s:]) / (g * n**2))) ** 2


def slow_bound(theorem, a, gammas, s):
    n, g = len(gammas) - s, gammas[s:]
    if theorem == 1:
        return strongly_convex(a, gammas)[0][-1]
    if theorem == 2:
        u = a.delta0
        for gamma in gammas:
            u = min(max(1 - 2 * a.mu * gamma, 0) * u + (a.B * gamma) ** 2, (a.B / a.mu) ** 2)
        return u
    if theorem == 8:
        return least_squares(a, gammas, s)
    if theorem == 3:
        u, w = (x[s:] for x in strongly_convex(a, gammas))
        root = np.sqrt(u)
        R = root[0] / g[0] + root[n] / g[-1] + root[1:n] @ np.abs(np.diff(1 / g))
        R += sqrt((a.L**2 - a.mu**2) * u[:n].sum()) + np.minimum(a.M * np.sqrt(w) / 2, (a.L - a.mu) * root)[:n].sum()
        return min(sqrt(a.trace / n) + R / (a.mu * n), root[:n].mean()) ** 2
    u, v, V, G = (x[s:] for x in convex(a, gammas, bounded=theorem in (5, 7)))
    if theorem in (4, 5):
        remaining = np.array([g[k:].sum() + g[-1] for k in range(n + 1)])
        return min(v[n], (a.delta0 / remaining[0] + np.sum((g * G[:n]) ** 2 / remaining[1:]) + g[-1] * G[n] ** 2) / 2)
    regret = (u[0] / g[0] + u[1:n] @ np.maximum(np.diff(1 / g), 0) + g @ V) / (2 * n)
    return min(regret, v[:n].mean()) if theorem == 6 else regret


def random_assumptions(rng, theorem=None):
    values = dict(zip(["delta0", "sigma", "B", "M", "tau", "w0"], 10 ** rng.uniform(-1, 1, 6), strict=True))
    if theorem == 8:
        values |= {"M": 0, "residual": values["tau"], "dimension": 2, "L": 0.3}
    return Assumptions(
        mu=values.get("L", 1) * 10 ** rng.uniform(-2, 0), trace=values["sigma"] ** 2, **{"L": 1} | values
    )


def delay_for(theorem, rng):
    return int(rng.integers(20)) if THEOREMS[theorem].quantity.endswith("avg") else 0


@pytest.mark.parametrize("theorem", THEOREMS)
def test_recursion_matches_its_slow_twin_across_blocks(theorem, monkeypatch):
    monkeypatch.setattr(steps, "BLOCK", 16)
    rng = np.random.default_rng(theorem)
    for jitter in np.tile([0, 0.05, 1], 4):
        known, delay = random_assumptions(rng, theorem), delay_for(theorem, rng)
        gammas = 10 ** rng.uniform(-1, 0.7) * np.arange(1, 301) ** -0.6 * np.exp(jitter * rng.normal(size=300))
        n = [300, delay + 1, 32, 33, 32, 150]
        result = curve(known, gammas, n, theorem=theorem, average_from=delay)
        np.testing.assert_allclose(result.values, [slow_bound(theorem, known, gammas[:k], delay) for k in n], rtol=1e-9)


@pytest.mark.parametrize("theorem", THEOREMS)
def test_strides_never_undercut_the_recursion(theorem):
    rng = np.random.default_rng(theorem)
    for strides in np.tile([3, 10, 60], 5):
        known, delay = random_assumptions(rng, theorem), delay_for(theorem, rng)
        C, alpha = 10 ** rng.uniform(-3, 1, 8), rng.choice([0, 0.3, 0.5, 0.8, 1], 8)
        n = np.array([25, 400, 3000])
        exact = [curve(known, law, n, theorem=theorem, average_from=delay).values for law in zip(C, alpha, strict=True)]
        strided = side_by_side(theorem, known.constants(), C, alpha, n, delay, strides)
        assert np.all(strided >= np.array(exact) * (1 - 1e-9))


@pytest.mark.parametrize("theorem", THEOREMS)
@pytest.mark.parametrize(("n", "slack"), [(300, 1e-9), (300_000, 0.03)])
def test_strides_stay_close_to_the_recursion(theorem, n, slack):
    known = random_assumptions(np.random.default_rng(theorem), theorem)
    exact, strided = (bound(known, (3, 0.7), n, theorem=theorem, form=form).value for form in ("recursion", "strided"))
    assert strided == pytest.approx(exact, rel=slack)


@pytest.mark.parametrize("theorem", [1, 3, 4, 6])
def test_memory_does_not_grow_with_n(theorem):
    known = random_assumptions(np.random.default_rng(0))

    def peak(n):
        tracemalloc.start()
        try:
            bound(known, (1, 0.6), n, theorem=theorem)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    bound(known, (1, 0.6), 1, theorem=theorem)  # compile outside the measurement
    assert peak(40 * steps.BLOCK) < 1.2 * peak(4 * steps.BLOCK)
