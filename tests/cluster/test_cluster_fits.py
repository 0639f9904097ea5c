"""Fits on worker processes, against the same fits in this one."""

import logging
import os
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster
from sklearn.datasets import dump_svmlight_file
from threadpoolctl import threadpool_info

import polyak
from polyak.engine.jit import kernel
from polyak.engine.rows import Dense, Sparse
from polyak.engine.threads import thread_count
from polyak.features.cluster.load import load_on_cluster
from polyak.features.dataset import Roles
from polyak.features.load import load
from polyak.io.arrays import _first_not_finite
from polyak.io.block import Block
from polyak.io.cluster.rounds import FAN_IN

pytestmark = pytest.mark.filterwarnings("ignore:Sending large graph")


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ.OPENBLAS_NUM_THREADS": 2}),  # so that the cap is ours
        LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=logging.CRITICAL, **local) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def rounds(after=lambda count: None):
    """The traffic of each round."""
    seen, log, handler = [], logging.getLogger("polyak.cluster"), logging.Handler()
    handler.emit = lambda record: (seen.append(record.args), after(len(seen)))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        yield seen
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def sorted_by_label(size, width=8):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(size, width)) @ rng.normal(size=(width, width)) + 3
    y = ((X - 3) @ rng.normal(size=width) / width + rng.logistic(size=size) > 1).astype(int)
    order = np.argsort(y, kind="stable")
    return X[order], y[order]


def uneven(size):
    return 0, 1, size // 10, 0, size - size // 10 - size // 3 - 1, size // 3


def table(size=3000):
    """Sorted by label, with a level and a column's values that only the last rows have."""
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"age": rng.normal(40, 9, size), "town": rng.choice(["b", "c", "d", None], size)})
    frame["paid"] = np.where(frame.age / 9 + (frame.town == "c") + rng.logistic(size=size) > 5, "yes", "no")
    frame["weight"], frame["firm"] = rng.integers(0, 4, size), rng.choice([f"f{k}" for k in range(60)], size)
    frame = frame.sort_values("paid", ignore_index=True, kind="stable")
    late = (frame.index > size // 5) & (rng.random(size) < 0.2)
    frame.loc[late, "town"] = "a"
    frame["debt"] = np.where((frame.index > size // 5) & (rng.random(size) < 0.8), rng.normal(size=size), np.nan)
    frame.loc[5::100, "paid"] = None
    return frame


def pieces(frame):
    cuts = np.cumsum([0, *uneven(len(frame))])
    return [frame.iloc[start:stop] for start, stop in pairwise(cuts)]


def dask_frame(frame):
    return dd.from_delayed([dask.delayed(piece) for piece in pieces(frame)], meta=frame.iloc[:0], verify_meta=False)


def assert_same_model(far, near):
    assert far.converged
    assert (far.names, far.rows, far.dropped, far.notes) == (near.names, near.rows, near.dropped, near.notes)
    assert far.classes.tolist() == near.classes.tolist()
    assert far.objective == pytest.approx(near.objective, rel=1e-6)
    if np.any(near.l2):
        np.testing.assert_allclose(far.theta, near.theta, atol=5e-3)
    else:
        assert (np.abs(far.coef - near.coef) <= 0.05 * near.stderr).all()
        np.testing.assert_allclose(far.stderr, near.stderr, rtol=1e-3)


def assert_same_rows(far, near):
    """Datasets, compared value by value."""
    blocks = far.source.reduce(lambda block: [block])
    assert [block.first for block in blocks] == np.cumsum([0] + [block.size for block in blocks[:-1]]).tolist()
    got, wanted = Block.join(blocks), near.source.resident
    if isinstance(wanted.rows, Sparse):
        wanted = wanted._replace(rows=Sparse.join([wanted.rows]))
    for a, b in zip([*got.rows, *got[1:4]], [*wanted.rows, *wanted[1:4]], strict=True):
        np.testing.assert_array_equal(a, b)
    assert (far.source.size, far.source.width) == (near.source.size, near.source.width)
    assert (far.encoding.to_state(), far.dropped, far.notes) == (near.encoding.to_state(), near.dropped, near.notes)
    np.testing.assert_array_equal(far.labels, near.labels)
    np.testing.assert_array_equal(far.clusters, near.clusters)


def test_workers_may_compile_at_the_same_moment(client, tmp_path):
    def find_nan(dask_worker):
        """A loop that this process has not met, for two types, which the two workers take in opposite orders."""
        import numba

        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(tmp_path)
        loop, found = kernel(_first_not_finite.__wrapped__), {}
        for dtype in ("float32", "float64")[:: 1 if dask_worker.name else -1]:
            found[dtype] = list(loop(Dense(np.array([[1, 2], [3, np.nan]], dtype)), 2))
        numba.config.CACHE_DIR = usual
        return found

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    exact = [{"float32": [1, 1], "float64": [1, 1]}] * 2
    assert list(client.run(find_nan).values()) == exact
    assert len(written := files()) == 2
    assert list(client.run(find_nan).values()) == exact
    assert files() == written, "the second time should load what the first wrote"


def test_a_dense_fit_takes_few_rounds_and_survives_the_loss_of_a_worker(client):
    X, y = sorted_by_label(60_000)
    chunked = da.from_array(X, chunks=(uneven(len(X)), 5))
    near = polyak.fit(X, y, threads=1)  # first, so that the workers find the compiled code
    with rounds() as seen:
        first = polyak.fit(chunked, da.from_array(y, chunks=7000), client=client)
    assert_same_model(first, near)
    assert len(seen) <= 15

    def kill(count):
        if count == len(seen) // 2:
            held = client.has_what()
            victim = max(held, key=lambda worker: len(held[worker]))
            psutil.Process(client.run(os.getpid, workers=[victim])[victim]).kill()

    before = set(client.run(os.getpid).values())
    with rounds(kill):
        again = polyak.fit(chunked, y, client=client)
    np.testing.assert_array_equal(again.theta, first.theta)
    assert not before <= set(client.run(os.getpid).values())


def test_only_bounded_samples_leave_the_workers(client):
    rng, size = da.random.default_rng(0), 2_000_000
    X = rng.normal(size=(size, 4), chunks=(size // 4, 4))
    y = X[:, 0] + rng.logistic(size=size, chunks=size // 4) > 0
    with rounds() as seen:
        model = polyak.fit(X, y, client=client)
    np.testing.assert_allclose(model.coef, [1, 0, 0, 0], atol=0.01)
    assert sum(traffic["received"] for traffic in seen) < X.nbytes / 4
    assert max(traffic["sent"] for traffic in seen) < 10_000


def test_frames_give_the_model_of_one_machine(client):
    frame = table()
    options = {"target": "paid", "weights": "weight", "cluster": "firm", "class_weight": "balanced"}
    near = polyak.fit(frame, threads=1, **options)
    assert_same_model(polyak.fit(dask_frame(frame), client=client, **options), near)


def test_clusters_that_span_the_workers_get_the_jackknife_of_one_machine(client):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=2000), "firm": rng.zipf(1.5, 2000) % 200, "y": rng.normal(size=2000)})
    far = polyak.fit(dd.from_pandas(frame, 4), target="y", cluster="firm", client=client)
    np.testing.assert_allclose(far.intervals(), polyak.fit(frame, target="y", cluster="firm").intervals(), rtol=1e-6)


def test_the_default_ridge_does_not_depend_on_the_partitions(client):
    X, y = sorted_by_label(70, 40)
    far, near = polyak.fit(da.from_array(X, chunks=(uneven(70), -1)), y, client=client), polyak.fit(X, y, threads=1)
    assert np.min(near.l2) > 0
    np.testing.assert_allclose(far.l2, near.l2)
    assert_same_model(far, near)


@pytest.mark.parametrize(
    "roles",
    [
        Roles("paid", "weight", cluster="firm"),
        Roles("age", drop=["weight"], interactions=[("town", "paid"), ("debt", "town")]),
        Roles("paid", exposure="age", categorical="weight", hash_bits=4),
    ],
)
def test_vocabularies_are_merged(client, roles, tmp_path):
    frame = table()
    assert_same_rows(load_on_cluster(dask_frame(frame), roles, client), load(frame, roles))
    for k, piece in enumerate(pieces(frame)):
        piece = piece[piece.columns[:: -1 if k > 3 else 1]]
        piece.to_parquet(tmp_path / f"{k}.parquet") if k % 2 else piece.to_csv(tmp_path / f"{k}.csv", index=False)
    assert_same_rows(load_on_cluster(tmp_path, roles, client), load(tmp_path, roles))


def test_a_formula_learns_the_same_from_partitions(client):
    frame, formula = table(), "log(age) ~ poly(debt, 2)*town + bins(weight, [1]):C(paid):town"
    far, near = polyak.fit(dask_frame(frame), formula=formula, client=client), polyak.fit(frame, formula=formula)
    assert (far.formula, far.names) == (near.formula, near.names)
    np.testing.assert_allclose(far.theta, near.theta, rtol=1e-6, atol=1e-8)


def test_y_may_be_a_series_of_a_shuffled_frame(client):
    frame = pd.DataFrame({"x": np.arange(500.0), "y": np.arange(500.0), "key": np.arange(500) % 7})
    shuffled = dd.from_pandas(frame, npartitions=3).shuffle("key")
    source = load_on_cluster(shuffled[["x"]], Roles(shuffled["y"]), client).source
    assert source.reduce(lambda block: int((block.rows.matrix[:, 0] == block.y).sum())) == 500


def test_digits_are_levels_in_a_column_that_began_as_text(client, tmp_path):
    (tmp_path / "a.csv").write_text("code,y\nA7,other\nB1,other\n007,1\n")
    (tmp_path / "b.csv").write_text("code,y\n007,1\n12,2\n")
    assert_same_rows(load_on_cluster(tmp_path, Roles("y"), client), load(tmp_path, Roles("y")))
    backwards = load_on_cluster([tmp_path / "b.csv", tmp_path / "a.csv"], Roles("y"), client)
    assert backwards.encoding.names() == ["code=007", "code=12", "code=A7", "code=B1"]


def test_sparse_chunks_and_libsvm_files(client, tmp_path):
    rng, sizes = np.random.default_rng(2), (3,) * (2 * FAN_IN + 1)  # enough for a tree of two levels
    X = sp.csr_matrix(rng.integers(1, 9, (sum(sizes), 9)) * (rng.random((sum(sizes), 9)) < 0.4), dtype=float)
    labels, weights = np.sort(rng.choice(["a", "b", "c"], sum(sizes))), np.r_[0, 0, 0, rng.random(sum(sizes) - 3)]
    roles = Roles(labels, weights, offset=weights, cluster=rng.integers(5, size=sum(sizes)))
    assert_same_rows(load_on_cluster(da.from_array(X, (sizes, 4), asarray=False), roles, client), load(X, roles))

    dump_svmlight_file(X[:40, :5], np.zeros(40), str(tmp_path / "a.svm"), zero_based=False)
    dump_svmlight_file(X[40:], np.ones(59), str(tmp_path / "b.svm"), zero_based=True)
    assert_same_rows(load_on_cluster(tmp_path, Roles(), client), load(tmp_path, Roles()))


def test_tasks_get_one_thread_and_a_closed_source_frees_the_workers(client):
    def threads(block):
        return [thread_count(), *(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")]

    def widen(columns, block):
        return block._replace(rows=type(block.rows)(block.rows.matrix @ columns))

    before = set(client.refcount)
    source = load_on_cluster(da.ones((10, 2), chunks=5), Roles(np.arange(10.0)), client).source
    assert set(source.reduce(threads)) == {1}
    wide = source.map(partial(widen, np.ones((2, 5000))))  # a job large enough to be shared
    assert (wide.width, wide.stored, wide.reduce(lambda block: block.rows.matrix.sum())) == (5000, 50_000, 100_000)
    source.close()
    with pytest.raises(polyak.errors.PolyakError, match="released"):
        wide.reduce(threads)
    client.nthreads()  # futures are released on the client's event loop
    assert set(client.refcount) <= before


X, Y = sorted_by_label(9000)
CHUNKED = da.from_array(X, chunks=(4000, -1))
GAPPED = da.from_array(np.where(np.arange(9000)[:, None] == 8001, np.nan, X), chunks=(4000, -1))


@pytest.mark.parametrize("passes", [1, 3, 4, 5])
def test_a_small_budget_is_spent_on_whole_rounds(client, passes):
    X, y = sorted_by_label(60_000)
    model = polyak.fit(da.from_array(X, chunks=(20_000, -1)), y, client=client, passes=passes)
    assert model.passes <= passes
    assert model.objective == pytest.approx(polyak.fit(X, y, threads=1).objective, rel=1e-2)


def test_without_a_client_the_partitions_are_streamed(monkeypatch):
    monkeypatch.delattr(da.Array, "__array__")
    model = polyak.fit(CHUNKED, Y, threads=1)
    np.testing.assert_allclose(model.predict(CHUNKED), polyak.fit(X, Y, threads=1).predict(X), atol=1e-3)
    assert_same_rows(load(dask_frame(table()), Roles("paid")), load(table(), Roles("paid")))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (CHUNKED, {"target": Y, "method": "sgd"}, "one after another"),
        (CHUNKED, {"target": Y[1:]}, "one value for each of the 9000 rows"),
        (CHUNKED, {"target": Y, "weights": np.zeros(9000)}, "none with a positive weight"),
        (CHUNKED, {"target": Y, "weights": 8500.0 - np.arange(9000)}, "partition 2: weights must not be negative"),
        (CHUNKED, {"target": Y, "client": "tcp://127.0.0.1:1"}, "must be a running"),
        (CHUNKED[CHUNKED[:, 0] > 0], {"target": Y}, "unknown lengths"),
        (GAPPED, {"target": Y}, "row 8001, column 0"),
        (X, {"target": Y}, "must be a Dask array"),
        (dask_frame(table(60)), {"target": "payd"}, "did you mean 'paid'"),
        (__file__, {"target": Y}, "must be the name of a column"),
    ],
    ids=lambda value: value if isinstance(value, str) and value != __file__ else "",
)
def test_refusals(client, data, options, message):
    with pytest.raises(polyak.InputError, match=message):
        polyak.fit(data, **{"client": client, **options})


def test_gaps_separation_and_nearly_equal_columns(client):
    rng, size = np.random.default_rng(3), 2000
    start, seconds = 1.7e9 + rng.integers(0, 10**8, size), rng.integers(0, 30, size)
    frame = pd.DataFrame({"start": start, "end": start + seconds, "town": rng.choice(["a", "b", "c"], size)})
    frame["age"] = np.where(np.arange(size) < 600, np.nan, rng.normal(size=size))  # so one partition is all gaps
    frame["y"] = (seconds / 10 - 1.5 > rng.logistic(size=size)) & (frame.town != "c")
    frame["firm"] = np.arange(size) % 50
    model = polyak.fit(dd.from_pandas(frame, npartitions=4), target="y", cluster="firm", client=client)
    local = polyak.fit(frame, target="y", cluster="firm")
    assert (model.rows, len(model.aliased), len(model.separated)) == (1400, 0, 1)
    np.testing.assert_allclose(model.predict(frame), local.predict(frame), rtol=0.01)
    np.testing.assert_allclose(model.stderr, local.stderr, rtol=0.01)


def test_text_on_a_cluster_has_the_vocabulary_of_one_machine(client):
    """Over half a million distinct phrases overflow the merged tally, so the workers must count again."""
    rng = np.random.default_rng(0)
    words = np.char.add("word", rng.zipf(1.2, (3000, 60)).astype(str))
    frame = pd.DataFrame({"body": list(map(" ".join, words)), "y": (words == "word9").sum(axis=1) + 0.5})
    options = {"formula": "y ~ text(body, ngrams=5, max_words=200)", "l2": 0.01}
    here, there = polyak.fit(frame, **options), polyak.fit(dd.from_pandas(frame, 3), client=client, **options)
    assert there.encoding.texts == here.encoding.texts
    np.testing.assert_allclose(there.coef, here.coef, atol=1e-3)


def test_absorbed_effects_and_two_way_clusters_are_those_of_one_machine(client):
    rng, worker = np.random.default_rng(0), np.arange(1600) // 4
    firm, x = rng.integers(40, size=1600), rng.normal(size=1600)
    table = pd.DataFrame({"y": rng.poisson(np.exp(x / 2)), "x": x, "worker": worker, "firm": firm})
    options = {"formula": "y ~ x | worker + firm", "loss": "squared", "cluster": ["firm", "worker"]}
    model, expected = polyak.fit(dd.from_pandas(table, 2), client=client, **options), polyak.fit(table, **options)
    np.testing.assert_allclose([model.coef, model.stderr], [expected.coef, expected.stderr], rtol=1e-3)
    np.testing.assert_allclose(model.predict(table), expected.predict(table), atol=1e-2)
