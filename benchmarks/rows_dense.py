"""Dense logistic regression and least squares with no penalty, large and small, as `fit(X, y)` does them by default.

Every fit must come within 1e-6 of the least objective. The peers give no error bars. On large data only the peer and
setting that won a race of them all is run again; `race.py` holds that race.
"""

import dataclasses
from functools import cache, partial

import numpy as np
import pandas as pd
import problems
from clock import timed
from contest import Outcome, Row, fastest
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

import polyak
from polyak.estimators import Classifier, Regressor

GAP = 1e-6
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8)
NO_RIDGE = 1e-8  # on the summed loss, for the solvers that cannot do without one
FEWEST_REPEATS_SECONDS = 0.3


def claims():
    """Whether a policy had a claim, from its 42 columns and its exposure."""
    X, count, exposure = problems.claims()
    return np.column_stack([X, np.log(exposure)]), (count > 0).astype(int)


def gaussian(n, d):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    margins = X @ rng.normal(size=d)
    return X, problems.coin_flips(rng, 1.5 * margins / margins.std())


def wine(name, n):
    table = pd.read_csv(problems.DATA / f"winequality-{name}.csv.gz", sep=None, engine="python")
    table = table.sample(n, random_state=0)
    return np.ascontiguousarray(table.drop(columns="quality"), float), (table.quality > 5).to_numpy(int)


def california(n):
    table = problems.california_table().select_dtypes("number").dropna().sample(n, random_state=0)
    value = table.pop("median_house_value")
    return np.ascontiguousarray(table, float), (value > value.median()).to_numpy(int)


LARGE = {"flights": problems.flights, "wishart": problems.wishart, "fashion": problems.fashion, "claims": claims}
TINY = {"100 × 5": partial(gaussian, 100, 5), "California": partial(california, 100), "wine": partial(wine, "red", 100)}
SMALL = {
    "2,000 × 20": partial(gaussian, 2000, 20),
    "20,000 × 50": partial(gaussian, 20_000, 50),
    "California 20,000": partial(california, 20_000),
    "wine 4,000": partial(wine, "white", 4000),
}


@dataclasses.dataclass
class Contestants:
    """One problem under one loss. The rows of the table share its peer's time, which is measured once."""

    X: np.ndarray
    y: np.ndarray
    loss: str

    def __post_init__(self):
        self.least = self.objective(polyak.fit(self.X, self.y, loss=self.loss, inference=None))
        self.peer = fastest(self.ladders(), self.reached)

    def objective(self, fitted):
        if isinstance(fitted, polyak.Model):
            z = fitted.margins(self.X)
        else:
            z = self.X @ np.ravel(fitted.coef_) + fitted.intercept_
        return np.mean(np.logaddexp(0, z) - self.y * z) if self.loss == "logistic" else np.mean((z - self.y) ** 2)

    def reached(self, fitted):
        return self.objective(fitted) <= self.least * (1 + GAP)

    def ladders(self):
        is_large = self.X.size > 5e6
        if self.loss == "squared":
            found = {"Ridge": [Ridge(NO_RIDGE)], "LinearRegression": [] if is_large else [LinearRegression()]}
        else:
            model = partial(LogisticRegression, C=1 / NO_RIDGE, max_iter=1000)
            solvers = ["newton-cholesky"] if is_large else ["newton-cholesky", "liblinear", "lbfgs"]
            found = {name: [model(solver=name, tol=tol) for tol in TOLERANCES[is_large:]] for name in solvers}
        return {name: [partial(model.fit, self.X, self.y) for model in ladder] for name, ladder in found.items()}

    def against(self, name, ours):
        call = partial(ours, self.X, self.y)
        if not self.reached(call()):
            raise AssertionError(f"polyak did not reach the goal on {name}")
        return Outcome(name, timed(call, FEWEST_REPEATS_SECONDS * (1 + 4 * (self.X.size > 5e6)), 200)[0], *self.peer)


@cache
def contestants(load, loss):
    X, y = loaded(load)
    return Contestants(X, y if loss == "logistic" else y.astype(float), loss)


@cache
def loaded(load):
    return load()


def outcomes(sets, loss, ours, wanted):
    for name in filter(wanted, sets):
        yield contestants(sets[name], loss).against(name, partial(ours, loss))


def default(loss, X, y):
    return polyak.fit(X, y, loss=loss)


def bare(loss, X, y):
    return polyak.fit(X, y, loss=loss, inference=None)


def estimator(loss, X, y):
    return (Classifier if loss == "logistic" else Regressor)().fit(X, y)


ROWS = [
    Row("Large dense logistic, error bars included", 5, partial(outcomes, LARGE, "logistic", default)),
    Row("Large dense least squares, error bars included", 1.5, partial(outcomes, LARGE, "squared", default)),
    Row("Large dense logistic, `inference=None`", 10, partial(outcomes, LARGE, "logistic", bare), in_mean=True),
    Row("Large dense least squares, `inference=None`", 4, partial(outcomes, LARGE, "squared", bare), in_mean=True),
    *(
        Row(f"{size}, {kind}, {face}", target, partial(outcomes, sets, loss, ours))
        for size, sets, target in (("100 rows", TINY, 1), ("2,000 to 20,000 rows", SMALL, 2))
        for kind, loss in (("logistic", "logistic"), ("least squares", "squared"))
        for face, ours in (("error bars included", default), ("`inference=None`", bare), ("estimator", estimator))
    ),
]
