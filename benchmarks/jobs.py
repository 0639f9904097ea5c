"""Whole jobs beside the peer that people use for them, on two threads.

python benchmarks/jobs.py                 # all of them
python benchmarks/jobs.py epochs online
"""

import signal
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import glum
import joblib
import numpy as np
import problems
import scipy.sparse as sp
import statsmodels.api as sm
from clock import PeakMemory, duration, timed
from sklearn import linear_model
from sklearn.metrics import log_loss, roc_auc_score

import polyak
from polyak.engine.losses import Logistic
from polyak.estimators import Classifier
from polyak.features.dataset import Roles
from polyak.features.matrix import load_matrix
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem

LIMIT = 30  # seconds for a peer


def give_up(*_):
    raise TimeoutError


def versus(job, ours, peer, theirs, remark=lambda *_: ""):
    ours()  # loads the compiled loops
    mine, my_result = timed(ours)
    signal.alarm(LIMIT)
    try:
        other, their_result = timed(theirs)
    except TimeoutError:
        other, their_result = LIMIT, None
    signal.alarm(0)
    over = "> " if their_result is None else ""
    cells = (
        job,
        duration(mine),
        f"{peer} {over}{duration(other)}",
        f"{over}{other / mine:.1f}",
        remark(my_result, their_result),
    )
    print("|", " | ".join(cells), "|", flush=True)
    return other / mine


def epochs():
    """One shuffled pass of averaged SGD, SAG and SAGA with a set step."""
    ratios = []
    for name, load in problems.BINARY.items():
        X, y = load()
        l2, step = 1 / len(y), 0.01 / (1 + (X[:100].power(2) if sp.issparse(X) else X[:100] ** 2).sum() / 100)
        fit = partial(polyak.fit, X, y, l2=l2, passes=1)
        settings = {"learning_rate": "invscaling", "eta0": step, "power_t": 0.5, "max_iter": 1, "tol": None}
        peer = linear_model.SGDClassifier("log_loss", alpha=l2, average=True, **settings)
        method = polyak.SGD(step, 0.5, sampling="shuffle")
        ratios.append(
            versus(f"SGD epoch, {name}", partial(fit, method=method), "SGDClassifier", partial(peer.fit, X, y))
        )
        for method in (polyak.SAG(), polyak.SAGA()) if name in ("flights", "fashion", "a9a", "imdb") else ():
            peer = linear_model.LogisticRegression(solver=method.name, max_iter=1)
            versus(
                f"{method.name.upper()} epoch, {name}",
                partial(fit, method=method),
                method.name,
                partial(peer.fit, X, y),
            )
    print(f"| SGD epoch, geometric mean | | | {np.exp(np.mean(np.log(ratios))):.1f} | |")


def defaults():
    """A fit with no options, penalty search included, on four fifths of the rows; the rest are held out."""
    for name in ("imdb", "clicks"):
        X, y = problems.BINARY[name]()
        cut = len(y) * 4 // 5
        train, test = (X[:cut], y[:cut]), (X[cut:], y[cut:])
        grid = [
            polyak.fit(*train, l2=k / cut, tol=1e-4) for k in 2.0 ** np.arange(-6, 7) if (k < 1) == (name == "imdb")
        ]
        best = min(model.score(*test)["loss"] for model in grid)

        def losses(ours, theirs, test=test, best=best):
            other = f"; peer {log_loss(test[1], theirs.predict_proba(test[0])):.4f}" if theirs else ""
            return f"held-out loss {ours.score(*test)['loss']:.4f}; best ridge on a grid {best:.4f}{other}"

        peer = linear_model.LogisticRegressionCV(n_jobs=2)
        versus(
            f"default fit, {name}",
            partial(polyak.fit, *train),
            "LogisticRegressionCV",
            partial(peer.fit, *train),
            losses,
        )


def one_pass():
    """How far one pass lands from the exact fit, as the mean squared distance in standard errors."""
    for name in ("flights", "wishart"):
        X, y = problems.BINARY[name]()
        best = polyak.fit(X, y, inference=None).objective
        for label, order in (("as stored", slice(None)), ("sorted by label", np.argsort(y, kind="stable"))):
            seconds, model = timed(partial(polyak.fit, X[order], y[order], passes=1, inference=None))
            distance = 2 * len(y) * (model.score(X, y)["loss"] - best) / X.shape[1]
            print(f"| one pass, {name}, {label} | {duration(seconds)} | | | 2n(f − f*)/d = {distance:.3f} |")


def paths():
    """A lasso path of 100 points down to a hundredth of the strongest penalty, each to a gap of 1e-4."""
    for name, (X, y) in (
        ("flights", problems.flight_delays()),
        ("wishart", problems.wishart()),
        ("imdb", problems.libsvm("imdb")),
    ):
        y = 1.0 * y
        options = {"loss": "squared", "ratio": 0.01, "folds": None, "standardize": False, "tol": 1e-4}

        def theirs(X=X, y=y):
            means, top = np.ravel(X.mean(axis=0)), np.abs(X.T @ (y - y.mean())).max() / len(y)
            centring = {"X_offset": means, "X_scale": np.ones(len(means))} if sp.issparse(X) else {}
            Z = X if centring else X - means
            return linear_model.lasso_path(
                Z, y - y.mean(), alphas=top * np.geomspace(1, 0.01, 100), tol=1e-4, **centring
            )

        versus(f"lasso path, {name}", partial(polyak.path, X, y, **options), "lasso_path", theirs)


def tables():
    """An unpenalised fit with its table of robust standard errors."""
    claims = problems.claims_table()
    cases = [("wishart", *problems.wishart(), None, "binomial"), ("claims", *problems.claims(), "poisson")]
    for name, X, y, exposure, family in cases:
        offset = None if exposure is None else np.log(exposure)
        frame = claims.drop(columns=["ClaimNb", "Exposure"]) if name == "claims" else X
        frame = (
            frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category")) if name == "claims" else X
        )

        def ours(frame=frame, y=y, offset=offset, family=family):
            return str(polyak.fit(frame, y, offset=offset, loss=family.replace("binomial", "logistic")).summary())

        def with_glum(frame=frame, y=y, offset=offset, family=family):
            model = glum.GeneralizedLinearRegressor(family=family, drop_first=True).fit(frame, y, offset=offset)
            return model.coef_table(frame, y, offset=offset, robust=True)

        def with_statsmodels(X=X, y=y, offset=offset, family=family):
            model = {"binomial": sm.Logit, "poisson": sm.Poisson}[family](y, sm.add_constant(X), offset=offset)
            return model.fit(cov_type="HC0", disp=False).summary()

        versus(f"fit and table, {name}", ours, "glum", with_glum)
        versus(f"fit and table, {name}", ours, "statsmodels", with_statsmodels)
    X, y = cases[0][1:3]
    with PeakMemory() as memory:
        polyak.fit(X, y)
    print(f"| extra memory, wishart | | | | {memory.megabytes:.0f} MB beside {X.nbytes / 2**20:.0f} MB of data |")


def online():
    """Predict and then update, on standardised and shuffled rows so that the peer's default step works."""
    dense, late = problems.flights()
    order = np.random.default_rng(0).permutation(len(late))
    dense, late = ((dense - dense.mean(axis=0)) / dense.std(axis=0))[order], late[order]
    for name, (X, y) in (("flights", (dense, late)), ("imdb", problems.libsvm("imdb"))):
        for size, calls in ((1, 2000), (100, 1000), (10_000, 30)):
            batches = [(X[k : k + size], y[k : k + size]) for k in range(0, min(size * calls, len(y)), size)]

            def ours(batches=batches):
                learner = polyak.Online(loss="logistic").update(*batches[0])
                return [(learner.predict(rows), learner.update(rows, labels))[0] for rows, labels in batches[1:]]

            def theirs(batches=batches):
                peer = linear_model.SGDClassifier("log_loss").partial_fit(*batches[0], classes=[0, 1])
                return [
                    (peer.predict_proba(rows)[:, 1], peer.partial_fit(rows, labels))[0] for rows, labels in batches[1:]
                ]

            def losses(*predictions, batches=batches):
                labels = np.concatenate([labels for _, labels in batches[1:]])
                return "progressive loss {:.3f}; peer {:.3f}".format(
                    *(log_loss(labels, np.concatenate(p)) for p in predictions)
                )

            versus(f"Online, {name}, {len(batches)} calls of {size}", ours, "partial_fit", theirs, losses)


def interfaces():
    """On each awkward shape: the estimator's overhead; then predict, its own too, score, and save with load."""
    with tempfile.TemporaryDirectory() as folder:
        for name in problems.SHAPES:
            X, y = problems.shaped(name)
            options = {"loss": "softmax" if y.max() > 1 else "logistic", "l2": 1e-2, "tol": 1e-2}
            model, peer = polyak.fit(X, y, **options), linear_model.LogisticRegression()
            peer.coef_, peer.intercept_ = np.atleast_2d(model.coef).astype(X.dtype), np.atleast_1d(model.intercept)
            peer.classes_, path = model.classes, Path(folder, "model")

            def their_score(X=X, y=y, peer=peer):
                shares = peer.predict_proba(X)
                ranked = len(peer.classes_) == 2 and roc_auc_score(y, shares[:, 1])
                return log_loss(y, shares), np.mean(shares.argmax(axis=1) == y), ranked

            estimator = Classifier(**options)
            pairs = [
                (partial(estimator.fit, X, y), partial(polyak.fit, X, y, **options)),
                (partial(model.predict, X), partial(peer.predict_proba, X)),
                (partial(estimator.predict_proba, X), partial(peer.predict_proba, X)),
                (partial(model.score, X, y), their_score),
                (
                    lambda model=model, path=path: (model.save(path), polyak.load(path)),
                    lambda peer=peer, path=path: joblib.load(*joblib.dump(peer, path)),
                ),
            ]
            times = [[timed(call, 0.5, 20)[0] for call in pair] for pair in pairs]
            cells = [f"{times[0][0] / times[0][1] - 1:+.0%}"]
            cells += [f"{duration(ours)}, {theirs / ours:.1f}" for ours, theirs in times[1:]]
            print("|", " | ".join([name, *cells]), "|", flush=True)


def growth():
    """A default fit at ten times the rows, the columns or the levels."""
    rng = np.random.default_rng(0)

    def dense(n, d):
        return (X := rng.normal(size=(n, d))), problems.coin_flips(rng, X[:, 0])

    def coded(n, levels):
        codes, x = rng.integers(levels, size=n), rng.normal(size=n)
        return {"x": x, "level": codes}, problems.coin_flips(rng, x + rng.normal(size=levels)[codes])

    for name, make, sizes in [
        ("rows", dense, [(300_000, 30), (3_000_000, 30)]),
        ("columns", dense, [(300_000, 30), (300_000, 300)]),
        ("levels", coded, [(1_000_000, 20_000), (1_000_000, 200_000)]),
    ]:
        cells = []
        for size in sizes:
            fit = partial(polyak.fit, *make(*size), **({"categorical": ["level"]} if make is coded else {}))
            fit()
            with PeakMemory() as memory:
                seconds = timed(fit)[0]
            cells.append(f"{size[0]:,} × {size[1]:,}: {duration(seconds)}, {memory.megabytes:.0f} MB")
        print(f"| ten times the {name} | {' | '.join(cells)} |", flush=True)
    for shape in ((1_000_000, 100), (2_000_000, 30), (100_000, 1000)):
        X, y = dense(*shape)
        problem = Problem.of(load_matrix(X, Roles(y)).source, Logistic(), Penalty.of(shape[1]))
        theta = np.full((1, shape[1] + 1), 0.01)
        ours, theirs = timed(partial(problem.evaluate, theta))[0], timed(partial(np.matmul, X, theta[0, 1:]))[0]
        print(f"| gradient pass, {shape[0]:,} × {shape[1]} | {duration(ours)} | {ours / theirs:.2f} × `X @ w` |")


JOBS = {job.__name__: job for job in (epochs, defaults, one_pass, paths, tables, online, interfaces, growth)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, give_up)
    for job in sys.argv[1:] or JOBS:
        JOBS[job]()
