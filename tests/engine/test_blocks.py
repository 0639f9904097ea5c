"""The products that are worked out in register blocks, against NumPy's."""

import numpy as np
import pytest

from polyak.engine.gram import gram, squared_lengths
from polyak.engine.rows import Dense, frozen

WIDTHS = [0, 1, 7, 8, 15, 16, 31, 33, 130, 520]  # on either side of a block's edge, and past the point of using BLAS


def example(width):
    rng = np.random.default_rng(width)
    X, shift = 1e6 + rng.normal(size=(300, width)), frozen(np.full(width, 1e6))
    picks = rng.integers(len(X), size=rng.integers(700, 1200))
    return Dense(frozen(X)), picks, shift, np.c_[np.ones(len(picks)), X[picks] - shift]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("single", "error"), [(False, 1e-11), (True, 2e-3)])
def test_the_gram_matrix_is_numpys(width, single, error):
    rows, picks, shift, U = example(width)
    weights = np.random.default_rng(0).random(len(picks))
    np.testing.assert_allclose(gram(rows, picks, weights, shift, single), U.T * weights @ U, atol=error, rtol=0)
    assert not gram(rows, picks[:0], weights[:0], shift, single).any()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("directions", [1, 16, 17])
def test_the_squared_lengths_are_numpys(width, directions):
    rows, picks, shift, U = example(width)
    thin = np.random.default_rng(0).normal(size=(width + 1, directions))
    np.testing.assert_allclose(squared_lengths(rows, picks, shift, thin), ((U @ thin) ** 2).sum(axis=1), atol=1e-10)
