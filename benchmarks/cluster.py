"""A dense logistic fit on a local Dask cluster: traffic against the cost model, two workers against one, and dask-ml.

    python benchmarks/cluster.py [traffic] [scaling] [dask-ml] [--rows N] [--columns D] [--partitions P]

Run it on an idle machine with at least two cores. The last part needs the dask-ml package.
"""

import argparse
import logging
import time
import warnings
from contextlib import contextmanager

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait

import polyak
from polyak.io.cluster.rounds import FAN_IN

GAP = 1e-6


@contextmanager
def workers(count):
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, memory_limit=0, silence_logs=40, **local) as cluster,
        Client(cluster) as client,
    ):
        yield client


def problem(rows, columns, partitions):
    """Correlated columns, made on the workers and left in their memory."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(2 * columns, columns))
    root = np.linalg.cholesky(mixing.T @ mixing / (2 * columns))
    truth, step, draws = 2 * rng.normal(size=columns) / columns**0.5, -(-rows // partitions), da.random.default_rng(1)
    X = draws.standard_normal((rows, columns), chunks=(step, -1)).map_blocks(np.matmul, root.T, dtype=float).persist()
    y = (
        X.map_blocks(np.matmul, truth, drop_axis=1, dtype=float) + draws.logistic(size=rows, chunks=step) > 0
    ).persist()
    wait([X, y])
    return X, y


def traffic_of(run):
    """What `run` returns, and the bytes that the client sent and received in each round."""
    rounds, log, handler = [], logging.getLogger("polyak.cluster"), logging.Handler()
    handler.emit = lambda record: rounds.append((record.args["sent"], record.args["received"]))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        return run(), np.array(rounds)
    finally:
        log.removeHandler(handler)


def cost_model(rows, columns, partitions, steps):
    """Rounds, and the most bytes that the client receives, as docs/clusters.md derives them."""
    p, answers = columns + 1, partitions
    while answers > FAN_IN:
        answers = -(-answers // FAN_IN)
    pilot, curvature = min(rows, 250_000, 4_000_000 // columns), min(rows, 500 * p + 5000)
    return 8 + steps, 8 * p * pilot + 8 * (p + 2) * curvature + 8 * answers * (steps * p + 4 * p**2)


def best_time(run, repeats=3):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - began)
    return min(times), result


def traffic(size):
    print("rows        columns  partitions  tol      steps  rounds (model)  MB received (model)  kB sent")
    rows, columns, parts = size
    cases = [
        (rows // 8, columns, parts, None),
        (*size, None),
        (rows, columns, 8 * parts, None),
        (rows, 10, parts, None),
    ]
    cases.append((*size, 0.05**2 / 2e10))  # as close to the optimum as 1e10 rows would have to come
    with workers(2) as client:
        for *shape, tol in cases:
            X, y = problem(*shape)
            model, rounds = traffic_of(lambda X=X, y=y, tol=tol: polyak.fit(X, y, client=client, tol=tol))
            assert model.converged and np.isfinite(model.stderr).all()
            steps, (sent, received) = len(model.history), rounds.sum(axis=0)
            expected, most = cost_model(*shape, steps)
            print(
                f"{shape[0]:<11,} {shape[1]:<8} {shape[2]:<11} {f'{tol:.0e}' if tol else 'default':<8} {steps:<6} "
                f"{f'{len(rounds)} ({expected})':<15} {f'{received / 1e6:.1f} ({most / 1e6:.1f})':<20} {sent / 1e3:.0f}"
            )
            del X, y


def scaling(size):
    seconds = {}
    for count in (1, 2):
        with workers(count) as client:
            X, y = problem(*size)
            polyak.fit(X, y, client=client)  # compiles, or loads what was compiled
            seconds[count], _ = best_time(lambda X=X, y=y, client=client: polyak.fit(X, y, client=client))
            del X, y
    print(f"one worker {seconds[1]:.2f} s, two {seconds[2]:.2f} s: {seconds[1] / seconds[2]:.2f}x, error bars included")


def against_dask_ml(size):
    """Each of its solvers gets the fewest iterations, from a ladder, that reach the gap. Both sides use l2 = 1/n."""
    from dask_ml.linear_model import LogisticRegression

    l2 = 1 / size[0]
    with workers(2) as client:
        X, y = problem(*size)
        signs, labels = 2.0 * y - 1, y.astype(float).persist()

        def objective(coef, intercept):
            losses = da.logaddexp(0, -signs * (X @ np.ravel(coef) + intercept))
            return float(losses.mean().compute()) + l2 * float(np.vdot(coef, coef)) / 2

        exact = polyak.fit(X, y, client=client, l2=l2, tol=1e-12)
        optimum = objective(exact.coef, exact.intercept)
        ours, model = best_time(lambda: polyak.fit(X, y, client=client, l2=l2, tol=GAP))
        print(f"polyak: {ours:.2f} s, gap {objective(model.coef, model.intercept) / optimum - 1:.1e}")
        ladders = {"lbfgs": (5, 7, 10, 14, 20, 28, 40, 60, 100), "newton": range(2, 9), "admm": (2, 4, 8, 16, 32, 64)}
        for solver, ladder in ladders.items():
            for iterations in ladder:
                rival = LogisticRegression(solver=solver, C=1.0, tol=1e-12, max_iter=iterations)
                seconds, _ = best_time(lambda rival=rival: rival.fit(X, labels), 1)
                if (gap := objective(rival.coef_, rival.intercept_) / optimum - 1) <= GAP:
                    seconds = min(seconds, best_time(lambda rival=rival: rival.fit(X, labels), 2)[0])
                if gap <= GAP or seconds > 50 * ours:
                    break
            verdict = f"{seconds / ours:.1f}x" if gap <= GAP else f"short of the gap after {seconds / ours:.1f}x"
            print(f"dask-ml {solver}, {iterations} iterations: {seconds:.2f} s, gap {gap:.1e}, {verdict}")


PARTS = {"traffic": traffic, "scaling": scaling, "dask-ml": against_dask_ml}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--partitions", type=int, default=16)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    warnings.simplefilter("ignore", FutureWarning)
    for name in arguments.parts or PARTS:
        PARTS[name]((arguments.rows, arguments.columns, arguments.partitions))
