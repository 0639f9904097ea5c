import math
import threading

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the limits are set)
from threadpoolctl import threadpool_info, threadpool_limits

import polyak
from polyak.engine import threads
from polyak.engine.threads import cpu_quota, in_parallel, thread_count, use_threads


def test_results_keep_their_order_and_the_caller_takes_the_last_item():
    for count in range(1, 6):
        items, idents = zip(*in_parallel(lambda k: (k, threading.get_ident()), range(count)), strict=True)
        assert items == tuple(range(count))
        assert idents[-1] == threading.get_ident()


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_threads_are_given_back():
    X = np.random.default_rng(0).normal(size=(50, 2))
    with threadpool_limits(3, user_api="blas"):  # the suite's own limit is 1, which would hide a limit left behind
        with use_threads(2):
            polyak.fit(X[:, :1], X[:, 1])
            assert blas_threads() == {1}
        assert blas_threads() == {3}
        with pytest.raises(polyak.InputError):
            polyak.fit(X, X[:5, 0], threads=1)
        assert blas_threads() == {3}


@pytest.mark.parametrize(("setting", "default"), [("2", 2), ("3,1", 3), ("64", 8), ("", 8), ("0", 8), ("many", 8)])
def test_omp_num_threads_sets_the_default_but_not_the_limit(monkeypatch, setting, default):
    monkeypatch.setattr(threads, "_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    for asked, given in ((None, default), (6, 6), (100, 8)):
        with use_threads(asked):
            assert thread_count() == given


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/jobs/one", {"jobs/one/cpu.max": "400000 100000", "jobs/cpu.max": "200000 100000"}, 2),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_quota_of_a_container_is_found(tmp_path, membership, files, cores):
    assert cpu_quota(tmp_path) == math.inf
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == cores


def test_a_fraction_of_a_core_allows_one_thread(monkeypatch):
    monkeypatch.setattr(threads, "cpu_quota", lambda: 0.5)
    assert threads._cores.__wrapped__() == 1
