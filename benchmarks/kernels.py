"""Kernel models against scikit-learn's: each figure beside its target. Run it on an otherwise idle machine.

    python benchmarks/kernels.py svc nystroem tables memory --data DATA_FOLDER --fashion IDX_FOLDER

The data folder holds california-housing.csv.gz, adult.csv.gz and adult-test.csv.gz. The memory part needs a Unix.
"""

import argparse
import gzip
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from problems import DATA, FASHION

import polyak
from polyak.kernels import RBF


def report(name, figure, target, holds):
    print(f"{name:48} {figure:>18}   target {target:24} {'met' if holds else 'MISSED'}", flush=True)


def timed(function, *args, **options):
    began = time.perf_counter()
    return function(*args, **options), time.perf_counter() - began


def fashion(arguments):
    def read(name, header):
        return np.frombuffer(gzip.decompress((arguments.fashion / f"{name}-ubyte.gz").read_bytes()), np.uint8)[header:]

    x, new_x = (read(f"{part}-images-idx3", 16).reshape(-1, 784) / 255 for part in ("train", "t10k"))
    y, new_y = (read(f"{part}-labels-idx1", 8) for part in ("train", "t10k"))
    polyak.fit(x[:1600], y[:1600], loss="softmax", kernel="rbf").classify(new_x[:10])  # compile before timing
    return x[: arguments.rows], y[: arguments.rows], new_x, new_y


def svc(arguments):
    """Our defaults, tuning included, against SVC(C=10)."""
    from sklearn.svm import SVC

    x, y, new_x, new_y = fashion(arguments)
    cache = arguments.svc_cache
    peer = json.loads(cache.read_text()) if cache and cache.exists() else {}
    if peer.get("rows") != len(y):
        machine, fitting = timed(SVC(C=10).fit, x, y)
        labels, predicting = timed(machine.predict, new_x)
        peer = {"rows": len(y), "fit": fitting, "predict": predicting, "accuracy": float(np.mean(labels == new_y))}
        if cache:
            cache.write_text(json.dumps(peer))
    print(f"SVC(C=10): fit {peer['fit']:.1f} s, predict {peer['predict']:.1f} s, accuracy {peer['accuracy']:.2%}")

    model, fitting = timed(polyak.fit, x, y, loss="softmax", kernel="rbf")
    labels, predicting = timed(model.classify, new_x)
    accuracy, least = np.mean(labels == new_y), peer["accuracy"] - 0.002
    report("Fashion-MNIST accuracy", f"{accuracy:.2%}", f"at least {least:.2%}", accuracy >= least)
    for name, seconds, most in (("fit", fitting, peer["fit"] / 4), ("predict", predicting, peer["predict"] / 5)):
        report(f"Fashion-MNIST {name}", f"{seconds:.1f} s", f"at most {most:.1f} s", seconds <= most)


def nystroem(arguments):
    """The time to each accuracy of Nystroem and a ridge classifier. Both are given a bandwidth and a penalty."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import RidgeClassifier
    from sklearn.pipeline import make_pipeline

    x, y, new_x, new_y = fashion(arguments)
    gamma = 1 / (x.shape[1] * x.var())
    kernel, tolerances = RBF(float(2 * gamma) ** -0.5, components=64), [6, 5, 4, 3, 2, 1, 0.7, 0.5, 0.3, 0.1]
    accuracy = seconds = tol = 0
    for centres in (2000, 5000):
        peer = make_pipeline(Nystroem(gamma=gamma, n_components=centres, random_state=0), RidgeClassifier(alpha=0.01))
        limit, goal = timed(peer.fit, x, y)[1] / 2, peer.score(new_x, new_y)
        while accuracy < goal and tolerances:
            tol = tolerances.pop(0)
            model, seconds = timed(polyak.fit, x, y, loss="softmax", kernel=kernel, l2=1 / (30 * len(y)), tol=tol)
            accuracy = model.score(new_x, new_y)["accuracy"]
        name, figure = f"{centres:,} centres' {goal:.2%}, with tol={tol}", f"{accuracy:.2%} in {seconds:.1f} s"
        report(name, figure, f"at most {limit:.1f} s", accuracy >= goal and seconds <= limit)


def tables(arguments):
    """Held-out error of our defaults on raw columns, against our linear model and a grid search on prepared ones."""
    import pandas as pd
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.svm import SVC

    houses = pd.read_csv(arguments.data / "california-housing.csv.gz").sample(frac=1, random_state=0)
    cut, price = len(houses) // 5, "median_house_value"
    houses[price] -= houses[price][cut:].mean()  # KernelRidge has no intercept
    grid = {"gamma": [0.03, 0.1, 0.3], "alpha": [0.01, 0.1, 1]}
    _compare("California RMSE", houses[cut:], houses[:cut], price, KernelRidge(kernel="rbf"), grid)

    adults, new = (pd.read_csv(arguments.data / f"adult{part}.csv.gz", skipinitialspace=True) for part in ("", "-test"))
    new["income"] = new["income"].str.rstrip(".")
    _compare("adult error rate", adults, new, "income", SVC(), {"gamma": [0.01, 0.03, 0.1], "C": [1, 10]})


def _compare(name, rows, new, target, estimator, grid):
    from sklearn import compose, impute, model_selection, pipeline, preprocessing
    from sklearn.base import is_classifier

    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    prepare = compose.make_column_transformer(
        (numbers, compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    classifies = is_classifier(estimator)
    folds = model_selection.ShuffleSplit(1, test_size=0.3, random_state=0)
    search = model_selection.GridSearchCV(estimator, grid, cv=folds)
    peer = pipeline.make_pipeline(prepare, search).fit(rows.drop(columns=target), rows[target])

    def error(predictions):
        truth = new[target].to_numpy()
        return np.mean(predictions != truth) if classifies else np.sqrt(np.mean((predictions - truth) ** 2))

    models = (polyak.fit(rows, target=target, kernel=kernel) for kernel in ("rbf", None))
    ours, linear = (error(model.classify(new) if classifies else model.predict(new)) for model in models)
    searched = error(peer.predict(new.drop(columns=target)))
    report(f"{name}, against linear", f"{ours:.5g}", f"below {linear:.5g}", ours < 0.98 * linear)
    report(f"{name}, against grid search", f"{ours:.5g}", f"at most 1.02 × {searched:.5g}", ours <= 1.02 * searched)


def memory(_):
    """The peak of a whole process that fits a million rows, and how quickly an impossible request is refused."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        peak, fitted, refusal, seconds = pool.submit(_million_rows).result()
    print(fitted)
    report("1e6 × 20, peak memory", f"{peak / 1e9:.2f} GB", "under 2 GB", peak < 2e9)
    print(refusal)
    report("200,000 centres refused", f"{seconds:.2f} s", "at once, with the size", "would need" in refusal)


def _million_rows():
    import resource

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000_000, 20))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 0.3 * rng.normal(size=len(x))
    model, seconds = timed(polyak.fit, x, y, kernel="rbf")
    error = model.score(x[:50_000], y[:50_000])["rmse"]
    fitted = f"{model!r} in {model.passes:.0f} passes and {seconds:.1f} s; RMSE {error:.3f}, where the noise is 0.300"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    began, refusal = time.perf_counter(), "not refused"
    try:
        polyak.fit(x, y, kernel=RBF(centres=200_000))
    except polyak.InputError as error:
        refusal = str(error)
    return peak, fitted, refusal, time.perf_counter() - began


def main():
    parts = {part.__name__: part for part in (svc, nystroem, tables, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--fashion", type=Path, default=FASHION)
    parser.add_argument("--rows", type=int, help="train on this many Fashion-MNIST rows, for a quick look")
    parser.add_argument("--svc-cache", type=Path, help="a file that keeps SVC's figures between runs")
    arguments = parser.parse_args()
    for name in set(arguments.parts) - parts.keys():
        parser.error(f"there is no part called {name}")
    for name in arguments.parts or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
