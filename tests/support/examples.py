"""Small seeded problems in every storage and for every loss."""

import numpy as np
import scipy.sparse as sp

from polyak.engine.losses import LOSSES, Huber, Softmax
from polyak.engine.rows import Coded, frozen
from polyak.io.arrays import matrix_rows

# Found, not listed, so that a new loss meets every test that loops over these.
EVERY_LOSS = [{Huber: Huber(0.7), Softmax: Softmax(3)}.get(kind) or kind() for kind in LOSSES.values()]
SCALAR_LOSSES = [loss for loss in EVERY_LOSS if not isinstance(loss, Softmax)]
STORAGES = ["dense", "sparse", "coded"]


def name_of(loss):
    return loss.name


def table(n=203, seed=0):
    """Three numeric columns, then categories of 4 and 30 levels."""
    rng = np.random.default_rng(seed)
    numbers, codes = rng.normal(size=(n, 3)), np.column_stack([rng.integers(3, 7, n), rng.integers(7, 37, n)])
    X = np.column_stack([numbers, np.zeros((n, 34))])
    np.put_along_axis(X, codes, 1, axis=1)
    return X, Coded(frozen(numbers), frozen(codes, np.uint32), 37)


def rows_of(storage, n=203):
    X, coded = table(n)
    return X, coded if storage == "coded" else matrix_rows(sp.csr_array(X) if storage == "sparse" else X)


def target(loss, X, seed=0):
    rng = np.random.default_rng(seed)
    signal = X @ rng.normal(size=X.shape[1])
    signal = (signal - signal.mean()) / signal.std()
    if isinstance(loss, Softmax):
        return np.argmax(signal[:, None] * [0, 1, -1] + rng.gumbel(size=(len(signal), 3)), axis=1).astype(float)
    if loss.classifies:
        return 1.0 * (signal + rng.logistic(size=len(signal)) > 0)
    if loss.name == "binomial":
        return rng.binomial(5, 1 / (1 + np.exp(-signal))) / 5
    if loss.name == "gamma":
        return np.exp(signal / 2) * rng.gamma(3, size=len(signal))
    return 1.0 * rng.poisson(np.exp(signal / 2)) if loss.log_link else signal + rng.normal(size=len(signal))
