"""The compiled loops of `Online` against slow NumPy twins."""

import numpy as np
import pytest

from polyak.engine.losses import Squared
from polyak.engine.rows import Dense, frozen
from polyak.io.block import ABSENT
from polyak.solvers.stream import tiles, wide


def test_tile_steps():
    rng, rows, size, length, l2 = np.random.default_rng(0), 23, 4, 5, 0.1
    held = np.column_stack([np.ones(rows), rng.normal(size=(rows, size - 1))])
    y, weights, offsets, _ = notes = rng.uniform(0.5, 2, (4, rows))
    coupling, ridge = np.linalg.inv(0.5 + 0.5 * np.eye(size)), np.r_[0, np.full(size - 1, l2)]
    vectors, totals = np.zeros((len(tiles.VECTORS), 1, size)), np.zeros(2)
    vectors[[tiles.DIAGONAL, tiles.FREE]] = 1
    arguments = vectors, coupling.reshape(1, size, 1, size).copy(), np.empty((6, 1, length)), totals
    partial = tiles.step_tiles(Squared().part, held, notes, 0, rows, length, l2, *arguments)

    theta, diagonal, loss = np.zeros(size), np.ones(size), 0.0
    for start in range(0, rows, length):
        U, v, settled = held[start : start + length], weights[start : start + length], theta
        residuals = U @ theta + (offsets - y)[start : start + length]
        gradient = (v * residuals) @ U + v.sum() * ridge * theta
        diagonal = diagonal + v @ U**2 + v.sum() * ridge
        step = -coupling @ (gradient / diagonal**0.5) / diagonal**0.5
        theta = theta + step * (gradient @ step) / (gradient @ step - v @ (U @ step) ** 2)
        loss += v @ residuals**2 / 2
    assert vectors[tiles.THETA, 0] == pytest.approx(theta)
    assert vectors[tiles.SETTLED, 0] == pytest.approx(settled)
    assert totals + partial == pytest.approx([weights.sum(), loss])


def test_the_filter_with_growing_priors():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 4)), rng.normal(size=30)
    beliefs, totals = np.zeros((1, 5, 2)), np.zeros(2)
    beliefs[0, 0, 1] = 1
    block = Dense(frozen(X)), frozen(y), ABSENT, ABSENT
    state = beliefs, np.empty((5, 1, 1)), np.ones((1, 5), bool), np.zeros(4), np.zeros(4)
    wide._learn_rows(*block, Squared().part, np.arange(30), np.zeros(0), *state, 1.5, 0.0, totals)

    mean, precision, extents, loss = np.zeros(5), np.r_[1.0, np.zeros(4)], np.zeros(4), 0.0
    for x, target in zip(X, y, strict=True):
        added, extents = np.r_[0, 2 / 1.5 * np.maximum(x**2 - extents, 0)], np.maximum(extents, x**2)
        mean, precision = mean * precision / (precision + added), precision + added
        u = np.r_[1, x]
        residual, gain = u @ mean - target, 1 / (1 + u**2 @ (1 / precision))
        mean, precision = mean - residual * gain * u / precision, precision / (1 - gain * u**2 / precision)
        loss += residual**2 / 2
    assert pytest.approx(np.array([mean, 1 / precision])) == beliefs[0].T
    assert totals == pytest.approx([30, loss])
    wide._margins(block[0], beliefs, out := np.empty((30, 1)))
    assert out[:, 0] == pytest.approx(mean[0] + X @ mean[1:])
