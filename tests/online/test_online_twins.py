"""The compiled loops of the stream solver against slow NumPy twins."""

import numpy as np
import pytest

from polyak.engine.losses import Squared
from polyak.engine.rows import Dense, frozen
from polyak.solvers.stream import tiles
from polyak.solvers.stream.filter import GrowingPrior, filter_rows, mean_margins


def test_tile_steps():
    rng, rows, size, length = np.random.default_rng(0), 23, 4, 5
    X, centre, notes = rng.normal(size=(rows, size - 1)), rng.normal(size=size - 1), rng.uniform(0.5, 2, (3, rows))
    coupling, ridge, lasso = np.linalg.inv(0.5 + 0.5 * np.eye(size)), np.r_[0, 0.1, 0.1, 0.1], np.r_[0, 0.02, -0.02, 0]
    vectors, totals = np.zeros((tiles.STEP + 1, 1, size)), np.zeros(2)
    vectors[[tiles.DIAGONAL, tiles.MOVES]], vectors[tiles.RIDGE], vectors[tiles.LASSO] = 1, ridge, lasso
    arguments = vectors, coupling.reshape(1, size, 1, size).copy(), np.ones((length, size)), np.empty((6, 1, length))
    partial = tiles.step_tiles(Squared().part, X, notes, centre, (0, rows, length), *arguments, totals)

    (y, weights, offsets), centred = notes, np.column_stack([np.ones(rows), X - centre])
    theta, diagonal, loss = np.zeros(size), np.ones(size), 0.0
    for start in range(0, rows, length):
        U, v, settled = centred[start : start + length], weights[start : start + length], theta
        residuals = U @ theta + (offsets - y)[start : start + length]
        gradient = (v * residuals) @ U + v.sum() * (ridge * theta + lasso)
        diagonal = diagonal + v @ U**2 + v.sum() * ridge
        step = -coupling @ (gradient / diagonal**0.5) / diagonal**0.5
        theta = theta + step * (gradient @ step) / (gradient @ step - v @ (U @ step) ** 2)
        loss += v @ residuals**2 / 2
    assert vectors[tiles.THETA, 0] == pytest.approx(theta)
    assert vectors[tiles.SETTLED, 0] == pytest.approx(settled)
    assert totals + partial == pytest.approx([weights.sum(), loss])


@pytest.mark.parametrize("growing", [False, True])
def test_the_filter(growing):
    rng = np.random.default_rng(0)
    X, centre, (y, weights, offsets) = rng.normal(size=(30, 4)), rng.normal(size=4), rng.uniform(0.5, 2, (3, 30))
    precision = np.r_[1.0, np.full(4, 0.0 if growing else 2.0)]
    beliefs, sums, totals = np.zeros((1, 5, 2)), np.zeros(4), np.zeros(2)
    beliefs[0, :, 1] = np.divide(1, precision, out=np.zeros(5), where=precision > 0)
    prior, rows = GrowingPrior(np.zeros(4 * growing), 1.5, 0.0, np.ones((1, 5), bool)), Dense(frozen(X))
    vectors = map(frozen, (y, weights, offsets))
    filter_rows(rows, *vectors, Squared().part, centre, beliefs, prior, sums, np.empty((5, 1, 1)), totals)

    mean, extents, loss = np.zeros(5), np.zeros(4), 0.0
    for x, target, weight in zip(X - centre, y - offsets, weights, strict=True):
        added, extents = growing * np.r_[0, 2 / 1.5 * np.maximum(x**2 - extents, 0)], np.maximum(extents, x**2)
        mean, precision = mean * precision / (precision + added), precision + added
        u = np.r_[1, x]
        residual, gain = u @ mean - target, 1 / (1 / weight + u**2 @ (1 / precision))
        mean, precision = mean - residual * gain * u / precision, precision / (1 - gain * u**2 / precision)
        loss += weight * residual**2 / 2
    assert pytest.approx(np.array([mean, 1 / precision])) == beliefs[0].T
    assert np.r_[totals, sums] == pytest.approx([weights.sum(), loss, *X.sum(axis=0)])
    mean_margins(rows, beliefs, out := np.empty((30, 1)))
    assert out[:, 0] == pytest.approx(mean[0] + X @ mean[1:])
