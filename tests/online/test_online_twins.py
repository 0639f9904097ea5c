"""The compiled loops of the stream solver against slow NumPy twins."""

import numpy as np
import pytest
from scipy.optimize import brentq

from polyak.engine.losses import Poisson, Quantile, Softmax, Squared
from polyak.engine.rows import Dense, frozen
from polyak.solvers.stream import tiles
from polyak.solvers.stream.filter import Fading, GrowingPrior, filter_rows, mean_margins

NO_OUTLIERS = np.empty((0, 2))


@pytest.mark.parametrize(("rate", "reach"), [(0.0, np.inf), (0.1, np.inf), (0.0, 0.2)])
def test_tile_steps(rate, reach):
    rng, rows, size, length = np.random.default_rng(0), 23, 4, 5
    X, centre, notes = rng.normal(size=(rows, size - 1)), rng.normal(size=size - 1), rng.uniform(0.5, 2, (3, rows))
    coupling, ridge, lasso = np.linalg.inv(0.5 + 0.5 * np.eye(size)), np.r_[0, 0.1, 0.1, 0.1], np.r_[0, 0.02, -0.02, 0]
    vectors, totals, forecasts = np.zeros((tiles.STEP + 1, 1, size)), np.zeros(2), np.zeros((rows - 2, 1))
    vectors[[tiles.DIAGONAL, tiles.MOVES]], vectors[tiles.RIDGE], vectors[tiles.LASSO] = 1, ridge, lasso
    held, written, prior = np.zeros_like(X), np.zeros_like(notes), np.full(size, 0.3)
    tiles.hold_rows(Dense(frozen(X)), *map(frozen, notes), 0, held, written)
    arguments = vectors, coupling.reshape(1, size, 1, size).copy(), np.ones((length, size)), np.empty((6, 1, length))
    places = 0, rows, length, 2
    partial = tiles.step_tiles(
        Squared().part, held, written, centre, places, rate, reach, prior, *arguments, totals, forecasts,
        np.empty((2, 0)), False, 0, np.empty(0, np.intp),
    )  # fmt: skip

    (y, weights, offsets), centred = notes, np.column_stack([np.ones(rows), X - centre])
    theta, diagonal, loss, margins = np.zeros(size), np.ones(size), 0.0, []
    for start in range(0, rows, length):
        U, v, settled = centred[start : start + length], weights[start : start + length], theta
        residuals = U @ theta + (offsets - y)[start : start + length]
        gradient = (v * residuals) @ U + v.sum() * (ridge * theta + lasso)
        diagonal = prior + np.exp(-rate * len(v)) * (diagonal - prior) + v @ U**2 + v.sum() * ridge
        step = -coupling @ (gradient / diagonal**0.5) / diagonal**0.5
        share = (gradient @ step) / (gradient @ step - v @ (U @ step) ** 2)
        theta = theta + step * min(share, reach / np.abs(U @ step).max())
        loss += v @ residuals**2 / 2
        margins += [*residuals + y[start : start + length]]
    assert vectors[tiles.THETA, 0] == pytest.approx(theta)
    assert vectors[tiles.SETTLED, 0] == pytest.approx(settled)
    assert totals + partial[:2] == pytest.approx([weights.sum(), loss])
    assert forecasts[:, 0] == pytest.approx(margins[2:])


@pytest.mark.parametrize(
    ("growing", "rate", "l1", "is_steep"),
    [(False, 0.0, 0.0, False), (True, 0.0, 0.0, False), (True, 0.1, 0.05, False), (True, 0.0, 0.0, True)],
)
def test_the_filter(growing, rate, l1, is_steep):
    rng = np.random.default_rng(0)
    X, centre, (y, weights, offsets) = rng.normal(size=(30, 4)), rng.normal(size=4), rng.uniform(0.5, 2, (3, 30))
    X[25, 1], X[28, 1], y[25], y[28] = 40, 400, 20, 200
    outliers, farthest = np.tile([0.0, -np.inf], (2, 4, 1))
    precision, lasso = np.r_[1.0, np.full(4, 0.0 if growing else 2.0)], frozen(np.full(4, l1)) if l1 else None
    beliefs, sums, totals, forecasts = np.zeros((1, 5, 2)), np.zeros(4), np.zeros(2), np.zeros((30, 1))
    beliefs[0, :, 1] = np.divide(1, precision, out=np.zeros(5), where=precision > 0)
    prior, rows = GrowingPrior(np.zeros((4 * growing, 2)), 1.5, 0.0, np.ones((1, 5), bool), is_steep), Dense(frozen(X))
    notes = lasso, None, outliers, sums, np.empty((7, 1, 1)), totals, forecasts
    state = beliefs, prior, Fading(rate, 0, np.zeros(4), 0.0), *notes
    filter_rows(rows, *map(frozen, (y, weights, offsets)), Squared().part, centre, *state)

    def taken_by_lasso():
        thresholds = np.r_[0, l1 * mass / np.maximum(precision[1:], 1e-300)]
        return np.clip(mean, -thresholds, thresholds)

    mean, extents, middle, residuals, verdicts = np.zeros(5), np.zeros(4), np.zeros(4), [], set()
    for n, (x, target, weight) in enumerate(zip(X - centre, y - offsets, weights, strict=True), 1):
        mass = weights[:n].mean() * (-np.expm1(-rate * n) / rate if rate else n)
        precision = precision + np.expm1(-rate) * (precision - np.r_[1, 2 * extents] / 1.5)
        u = np.r_[1, x]
        residuals.append(u @ (mean - taken_by_lasso()) - target)
        far = growing & (x**2 > 4 * extents)
        if far.any() and n > 1 and not is_steep:
            without = residuals[-1] - (x * far) @ (mean - taken_by_lasso())[1:]
            verdicts.add(counts := residuals[-1] ** 2 > 0.9 * without**2)
            far &= counts
        rises = far * (x**2 - extents) * min(4 / n, 1)
        added, extents = np.r_[0, 2 / 1.5 * rises], extents + rises
        mean, precision = mean * precision / (precision + added), precision + added
        taken = taken_by_lasso()
        residual, gain = u @ (mean - taken) - target, 1 / (1 / weight + u**2 @ (1 / precision))
        mean = mean - (residual + u * taken) * gain * u / precision
        middle += (1 / n if is_steep or n == 1 else gain / precision[0]) * (x + centre - middle)
        precision = precision / (1 - gain * u**2 / precision)
        precision[1:] += is_steep * (x**2 > 4 * extents) * weight * x**2
        for j in np.flatnonzero(is_steep & (x**2 > 4 * extents)):
            if np.isinf(farthest[j, 1]) or abs(x[j]) > abs(farthest[j, 0] - centre[j]):
                farthest[j] = x[j] + centre[j], min(x @ mean[1:] - x[j] * mean[1 + j] + offsets[n - 1], 0)
    assert len(verdicts) == 2 * (growing and not is_steep)
    assert outliers == pytest.approx(farthest)
    assert pytest.approx(np.array([mean, 1 / precision])) == beliefs[0].T
    assert np.r_[totals, sums] == pytest.approx([weights.sum(), weights @ np.square(residuals) / 2, *30 * middle])
    assert forecasts[:, 0] == pytest.approx(y + residuals)
    mean_margins(rows, centre, beliefs, lasso, float(mass), out := np.empty((30, 1)))
    assert out[:, 0] == pytest.approx(np.column_stack([np.ones(30), X - centre]) @ (mean - taken_by_lasso()))


@pytest.mark.parametrize("level", [0.05, 0.5, 0.99])
def test_the_filter_for_a_quantile(level):
    rng, none, width = np.random.default_rng(0), np.empty(0), 0.3
    X, y, weights = rng.normal(size=(40, 2)), np.r_[0, rng.normal(size=39)], rng.uniform(0.5, 2, 40)
    means, variances = np.zeros(3), np.ones(3)
    beliefs = np.stack([means, variances], axis=-1)[None]
    prior = GrowingPrior(np.full((2, 2), 100.0), 1.0, 0.0, np.ones((1, 3), bool), False, width, level)
    notes = None, None, NO_OUTLIERS, none, np.empty((7, 1, 1)), np.zeros(2), np.empty((0, 0))
    state = beliefs, prior, Fading(0.0, 0, np.zeros(2), 0.0), *notes
    filter_rows(Dense(frozen(X)), *map(frozen, (y, weights, np.empty(0))), Quantile(level).part, none, *state)

    for u, target, weight in zip(np.c_[np.ones(40), X], y, weights, strict=True):
        residual, reach = target - u @ means, weight * variances @ u**2
        pull = (level - (residual < 0)) * min(1, 2 * abs(residual) / reach)
        curvature = abs(pull) / 2 / max(abs(residual) - reach / 2, width)
        means = means + weight * pull * variances * u
        variances = variances * (1 - weight * curvature / (1 + reach * curvature) * variances * u**2)
    assert pytest.approx(np.stack([means, variances], axis=-1)) == beliefs[0]


@pytest.mark.parametrize(("variance", "seen"), [(1e-2, 1000), (1e-7, 1000), (1e-2, 100)])
def test_the_filter_takes_back_a_mean_beyond_every_target(variance, seen):
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(40, 4)), 1.0 * rng.poisson(20, 40), rng.uniform(0.5, 2, 40)
    X[[20, 30]], y[30] = [4, 3, 2, -1], 500
    means, variances, peak = np.array([3, 0.5, 0.4, -0.1, -0.2]), np.full(5, variance), np.array([0.0, seen])
    beliefs, none = np.stack([means, variances], axis=-1)[None], np.empty(0)
    outliers = np.array([[30.0, -2.0], [40.0, -np.inf], [30.0, 0.0], [-9.0, 0.0]])
    prior, fading = GrowingPrior(np.empty((0, 2)), 1.0, 0.0, np.ones((1, 5), bool)), Fading(0.0, 0, np.zeros(4), 0.0)
    state = beliefs, prior, fading, None, peak, outliers, none, np.empty((7, 1, 1)), np.zeros(2), np.empty((0, 0))
    filter_rows(Dense(frozen(X)), *map(frozen, (y, weights, np.empty(0))), Poisson().part, np.zeros(4), *state)

    def implicit_move(z, target, reach):
        return brentq(lambda move: move - reach * (np.exp(z - move) - target), -20, 20)

    for n, (u, target, weight) in enumerate(zip(np.c_[np.ones(40), X], y, weights, strict=True), 1):
        z, reach = u @ means, weight * variances @ u**2
        seen = 1 + seen * (0.9 if target > y[: n - 1].max(initial=0) else 1)
        excess = z - (ceiling := np.log(y[:n].max() * max(256 / seen, 1)))
        if excess > 0:
            effects = np.r_[0, np.maximum(u * means, 0)[1:]]
            way = means * effects / (effects @ effects)
            move = min(excess, implicit_move(z, target, 30 * weight / (way**2 @ (1 / variances))))
            means = means * np.maximum(1 - move * way / means, 0)
        mean = np.exp(z := u @ means)
        if reach * (mean + abs(mean - target)) < 0.5:
            move = reach * (mean - target) / (1 + reach * mean)
        else:
            mean = np.exp(z - (move := implicit_move(z, target, reach)))
        means = means - move / reach * weight * variances * u
        if n % 32 == 1:
            places, rests = outliers.T
            means[1:] = np.minimum(places * means[1:], ceiling + 1 - means[0] - rests) / places
        variances = variances * (1 - weight * mean / (1 + reach * mean) * variances * u**2)
    assert pytest.approx(np.stack([means, variances], axis=-1), rel=1e-5) == beliefs[0]
    assert peak.tolist() == [500, seen]


@pytest.mark.parametrize("variance", [0.1, 100.0])
def test_the_filter_for_several_classes(variance):
    rng = np.random.default_rng(0)
    X, y, none = rng.normal(size=(12, 2)), rng.integers(3, size=12), frozen(np.empty(0))
    means, variances, extents = np.zeros((3, 3)), np.full((3, 3), variance), np.full(2, 0.01)
    beliefs = np.stack([means, variances], axis=-1)
    prior = GrowingPrior(np.c_[extents, [50, 50]], 1.0, 0.0, variances > 0)
    notes = None, None, NO_OUTLIERS, np.empty(0), np.empty((7, 3, 1)), np.zeros(2)
    state = beliefs, prior, Fading(0.0, 0, np.zeros(2), 0.0), *notes
    filter_rows(Dense(frozen(X)), frozen(1.0 * y), none, none, Softmax(3).part, np.empty(0), *state, np.empty((0, 0)))

    for n, (u, label) in enumerate(zip(np.c_[np.ones(12), X], y, strict=True), 51):
        chances, far = Softmax(3).mean(means @ u), u[1:] ** 2 > 4 * extents
        loss, rise = -np.log(chances[label]), (np.eye(3)[label] - chances) @ means[:, 1:] @ (far * u[1:])
        rises = far * (loss > 0.9 * (loss + rise)) * (u[1:] ** 2 - extents) * 4 / n
        shrink, extents = 1 / (1 + np.r_[0, 2**0.5 * rises] * variances), extents + rises
        means, variances = shrink * means, shrink * variances
        chances, spreads = Softmax(3).mean(means @ u), variances @ u**2
        damping = 1 + spreads * chances * (1 - chances)
        pulls = (chances - np.eye(3)[label]) / damping
        pulls *= min(1, (10 - np.log(chances[label]) / 2) / np.abs(spreads * pulls).max())
        means -= pulls[:, None] * variances * u
        variances *= 1 - (chances * (1 - chances) / damping)[:, None] * variances * u**2
    assert pytest.approx(np.stack([means, variances], axis=-1)) == beliefs
