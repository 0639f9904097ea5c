"""Damaged files, awkward tables, many fits at once, and an installation that cannot be written to."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import fuzz, hostile_tables

import polyak


@pytest.mark.parametrize("kind", ["csv", "svm", "polyak", "formula"])
def test_a_damaged_file_is_read_or_refused(kind, tmp_path):
    assert {fuzz.attempt(kind, seed, tmp_path) for seed in range(80)} == {True, False}


@pytest.mark.parametrize("seed", range(20))
def test_an_awkward_table_gives_the_answer_of_statsmodels(seed, tmp_path):
    assert hostile_tables.verdict(seed, tmp_path) == "converged"


def test_fits_in_several_threads_equal_those_made_alone():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 12))
    targets = [X[:, k] + rng.logistic(size=len(X)) > 0 for k in range(8)]

    def fit(y):
        model = polyak.fit(X, y)
        return model.theta, model.stderr, model.predict(X)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(fit, targets)), list(map(fit, targets)))


def test_loops_compile_with_nowhere_to_cache_them():
    # Numba probes each folder by making a temporary file there. Modes would not stop a superuser.
    script = """
import tempfile
def refuse(*_, **__): raise PermissionError(13, "read-only")
tempfile.TemporaryFile = refuse
import numpy as np
from polyak.engine.order import shuffle
order = np.arange(9)
shuffle(order, 1)
assert sorted(order) == list(range(9)) != list(order)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ, check=True)
