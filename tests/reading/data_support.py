"""Loaded data in a form that tests can compare."""

from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse as sp

from polyak.engine.rows import Coded, Dense
from polyak.features.dataset import Roles
from polyak.features.load import encode, load
from polyak.io.block import Block

SHARED = Path(__file__).parents[3] / "shared" / "data"


def read(data, target="y", **options):
    return load(data, Roles(target, **options))


def whole(dataset):
    return Block.join(list(dataset.source.blocks()))


def sparse(rows):
    if isinstance(rows, Dense):
        return sp.csr_array(rows.matrix)
    if isinstance(rows, Coded):
        size, count = rows.numbers.shape
        columns = np.hstack([np.tile(np.arange(count), (size, 1)), rows.codes])
        values = np.hstack([rows.numbers, np.ones(rows.codes.shape)])
        matrix = sp.csr_array((values.ravel(), columns.ravel(), np.arange(size + 1) * columns.shape[1]), rows.shape)
    else:
        matrix = sp.csr_array((rows.values.copy(), rows.columns.astype(int), rows.starts.astype(int)), rows.shape)
    matrix.check_format(full_check=True)
    return matrix


def columns(dataset):
    """Each encoded column, by name."""
    return dict(zip(dataset.encoding.names(), sparse(whole(dataset).rows).toarray().T.tolist(), strict=True))


def encoded(encoding, data, /, **roles):
    return sp.vstack([sparse(block.rows) for block, _ in encode(encoding, data, Roles(**roles))]).toarray()


def assert_same(actual, expected):
    assert actual.encoding.names() == expected.encoding.names()
    np.testing.assert_array_equal(actual.labels, expected.labels)
    ours, theirs = whole(actual), whole(expected)
    assert (sparse(ours.rows) != sparse(theirs.rows)).nnz == 0
    for a, b in zip(ours[1:4], theirs[1:4], strict=True):
        np.testing.assert_array_equal(a, b)


def table(size=300, seed=0):
    """Every kind of column, with gaps."""
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "price": np.round(rng.normal(size=size) * 3000, 2),
            "count": rng.integers(0, 5000, size),
            "city": rng.choice(["Paris", "New York", "Zürich", None], size).tolist(),
            "day": np.datetime64("2024-01-01") + rng.integers(0, 300, size),
            "member": rng.random(size) < 0.5,
            "share": pl.Series(np.where(rng.random(size) < 0.2, np.nan, rng.random(size).round(3)), nan_to_null=True),
            "y": rng.choice(["no", "yes"], size),
        }
    )
