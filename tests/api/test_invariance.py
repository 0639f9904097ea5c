"""Changes to the data that must not change a default fit, on both sides of each size threshold.

Each setting is a shape of data, with some thresholds lowered so that a few thousand rows take the route of millions.
"""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from support.examples import EVERY_LOSS, target

import polyak

LOSSES = {loss.name: loss for loss in EVERY_LOSS}
MAIN = ("squared", "logistic", "poisson")
ROBUST = ("huber", "quantile")


@dataclass(frozen=True)
class Setting:
    rows: int
    numbers: int
    levels: tuple[int, ...] = ()  # with none, the data is a matrix
    density: float = 1.0
    gaps: float = 0.0
    losses: tuple[str, ...] = MAIN
    options: dict = field(default_factory=dict)
    lowered: dict = field(default_factory=dict)


MANY_ROWS = {
    "api.rank._SAMPLE_ROWS": 200,
    "api.rank._TILE_VALUES": 4000,
    "api.solving._TINY_VALUES": 0,
    "inference.leverage._TILE_VALUES": 4000,
    "inference.passes._ALL_EXACT": 0,
    "inference.passes._SAMPLE_ROWS": 3000,
    "inference.sums._CACHED_VALUES": 20_000,
    "io.source._LARGEST_BLOCK": 40_000,
    "io.source._SMALLEST_BLOCK": 20_000,
    "model.bands._PIECE_VALUES": 500,
    "model.prediction._CACHED_VALUES": 16,
    "solvers.direct._TINY": 0,
    "solvers.plan._INTERIOR_ROWS": 0,
}
OUT_OF_MEMORY = {
    "features.matrix_survey._PIECE_VALUES": 5000,
    "io.batch.BATCH_CELLS": 5000,
    "io.files.content.CHUNK_BYTES": 50_000,
    "io.spool.MEMORY_BUDGET": 0,
    "objective.design._KEPT_ROWS": 2000,
    "solvers.newton._SAMPLE_VALUES": 20_000,
}
SINGLE_PRECISION = {
    "inference.passes._SINGLE_COLUMNS": 0,
    "inference.passes._SINGLE_PRODUCTS": 0,
    "solvers.newton._SINGLE_COLUMNS": 0,
    "solvers.newton._SINGLE_COST": 0,
}
MANY_COLUMNS = {
    "api.penalties._NARROW": 20,
    "solvers.compress._WIDEST": 0,
    "solvers.newton.MATRIX_LIMIT": 20,
    "solvers.newton._WHOLE_PARAMETERS": 20,
    "solvers.dual._CACHED_COLUMNS": 20,
    "solvers.plan._LASSO_COLUMNS": 5,
    "solvers.row_space._MOST_ROWS": 0,
}
MANY_LEVELS = {"features.dataset._MANY_LEVELS": 100}
SAMPLED = MANY_LEVELS | OUT_OF_MEMORY | {"api.folds._MOST_ROWS": 1500}

SETTINGS = {
    "tiny matrix": Setting(300, 4, losses=tuple(LOSSES)),
    "small table": Setting(1500, 2, (3, 6), losses=(*MAIN, "softmax", *ROBUST)),
    "rare levels": Setting(500, 1, (40,), losses=("logistic", "poisson")),
    "gaps and crosses": Setting(1500, 2, (3, 4), gaps=0.1, options={"interactions": [("g0", "g1"), ("x0", "g0")]}),
    "long matrix": Setting(25_000, 4, losses=("logistic", "huber")),
    "as if long": Setting(5000, 6, losses=(*MAIN, *ROBUST), lowered=MANY_ROWS | SINGLE_PRECISION),
    "as if on disk": Setting(5000, 2, (3, 8), losses=(*MAIN, "softmax"), lowered=MANY_ROWS | OUT_OF_MEMORY),
    "thin levels": Setting(1200, 1, (3, 120), losses=(*MAIN, *ROBUST), lowered=MANY_LEVELS),
    "only levels": Setting(3000, 0, (2, 400), lowered=MANY_LEVELS),
    "wide sparse": Setting(200, 300, density=0.1),
    "wide dense": Setting(60, 400),
    "as if wider": Setting(150, 60, density=0.3, losses=("squared", "softmax"), lowered=MANY_COLUMNS),
    "lasso": Setting(400, 12, (8,), options={"l1": "auto"}),
    "as if a wide lasso": Setting(400, 6, (8,), losses=("logistic",), options={"l1": "auto"}, lowered=MANY_COLUMNS),
    "sampled rows": Setting(4000, 1, (3, 400), losses=("squared", "logistic"), lowered=SAMPLED),
    "sampled levels": Setting(5000, 0, (30, 700), losses=("logistic", "poisson"), lowered=SAMPLED),
}


@dataclass(frozen=True)
class Case:
    X: pd.DataFrame
    y: np.ndarray
    new: pd.DataFrame  # rows to predict
    options: dict

    @property
    def is_table(self):
        return "g0" in self.X

    def plain(self, X):
        return X if self.is_table else X.to_numpy()

    def recoded(self, change):
        return replace(self, X=change(self.X), new=change(self.new))

    def taking(self, rows):
        return replace(self, X=self.X.iloc[rows].reset_index(drop=True), y=self.y[rows])

    def fit(self, **options):
        return polyak.fit(self.plain(self.X), self.y, **self.options, **options)

    def answer(self, **options):
        return answer_of(self.fit(**options), self.plain(self.new))


def answer_of(model, new):
    assert model.converged
    return model.predict(new), model.predict_interval(new) if model.errors else None


@cache
def case_for(name, loss):
    setting, rng = SETTINGS[name], np.random.default_rng(0)
    shape = setting.rows, setting.numbers
    numbers = (rng.normal(size=shape) + rng.normal(size=(setting.rows, 1)) / 2) * (rng.random(shape) < setting.density)
    X = pd.DataFrame(numbers.astype(np.float32).astype(float)).add_prefix("x")
    signal = numbers @ rng.normal(size=setting.numbers)
    for k, count in enumerate(setting.levels):
        codes = rng.integers(count, size=setting.rows)
        X[f"g{k}"], signal = [f"v{code}" for code in codes], signal + rng.normal(size=count)[codes]
    if setting.gaps:
        X["x1"] = X.x1.mask(rng.random(setting.rows) < setting.gaps)
    y = target(LOSSES[loss], signal[:, None])
    return Case(X, y, X[:40], {"loss": loss, **setting.options})


@cache
def expected_for(name, loss):
    return case_for(name, loss).answer()


def assert_same(answer, expected, share=0.01):
    """Predictions agree to a small share of their own error, or of their spread where that error is not known."""
    (means, bounds), (expected_means, expected_bounds) = answer, expected
    assert (bounds is None) == (expected_bounds is None)
    if bounds is None:
        np.testing.assert_allclose(means, expected_means, atol=share * expected_means.std(), rtol=0)
        return
    np.testing.assert_array_equal(np.isnan(bounds), np.isnan(expected_bounds))
    widths = np.nan_to_num(np.ptp(expected_bounds, axis=-1), nan=expected_means.std() / 3)
    assert np.max(np.abs(means - expected_means) / widths) < 0.03
    assert not (np.abs(bounds - expected_bounds) / widths[..., None] >= 0.04).any()  # NaN on both sides is agreement


def over(wanted=lambda setting, loss: True):
    pairs = [(name, loss) for name, setting in SETTINGS.items() for loss in setting.losses if wanted(setting, loss)]
    return pytest.mark.parametrize(("name", "loss"), pairs)


@pytest.fixture
def case(name, loss, monkeypatch):
    for constant, value in SETTINGS[name].lowered.items():
        monkeypatch.setattr(f"polyak.{constant}", value)
    return case_for(name, loss)


@over(lambda setting, _: MANY_ROWS.keys() <= setting.lowered.keys())
def test_both_sides_of_the_thresholds_agree(case, name, loss, monkeypatch):
    lowered = expected_for(name, loss)
    monkeypatch.undo()
    assert_same(case.answer(), lowered)


@over(lambda _, loss: loss != "binomial")  # whose weights are trials
def test_frequency_weights_equal_copies(case, loss):
    copies = np.random.default_rng(1).integers(1, 4, len(case.y))
    repeated = case.taking(np.repeat(np.arange(len(copies)), copies))
    share = 0.02 if loss == "quantile" else 0.01  # a level between two of its rows is placed by its ridge alone
    assert_same(case.answer(weights=copies, weight_kind="frequency"), repeated.answer(), share)


@over()
def test_the_order_of_rows(case, name, loss):
    assert_same(case.taking(np.argsort(case.y, kind="stable")).answer(), expected_for(name, loss))


@over()
def test_the_order_of_columns(case, name, loss):
    assert_same(case.recoded(lambda X: X.iloc[:, ::-1]).answer(), expected_for(name, loss))


@over(lambda setting, _: setting.levels)
def test_the_spelling_of_levels(case, name, loss):
    spellings = {f"v{k}": f"level {other}" for k, other in enumerate(np.random.default_rng(1).permutation(1000))}
    renamed = case.recoded(lambda X: X.assign(**{g: X[g].map(spellings) for g in X.filter(like="g")}))
    assert_same(renamed.answer(), expected_for(name, loss))


@over(lambda setting, _: setting.numbers)
def test_the_units_of_columns(case, name, loss):
    numbers, rng = case.X.filter(like="x").columns, np.random.default_rng(1)
    scales = rng.choice([-1, 1], len(numbers)) * 10 ** rng.uniform(-5, 5, len(numbers))
    origins = scales * rng.uniform(0, 1000, len(numbers))
    if "wide" in name and not case.is_table:  # the columns of a wide matrix are taken to share a unit
        scales, origins = np.full(len(numbers), 1234.5), np.zeros(len(numbers))

    def converted(X):
        return pd.concat([X[numbers] * scales + origins, X.drop(columns=numbers)], axis=1)

    assert_same(case.recoded(converted).answer(), expected_for(name, loss))


@over(lambda _, loss: loss in ("squared", "gamma", "tweedie", *ROBUST))
def test_the_unit_of_the_target(case, name, loss):
    means, bounds = replace(case, y=case.y * 2540).answer()
    assert_same((means / 2540, None if bounds is None else bounds / 2540), expected_for(name, loss))


@over(lambda _, loss: loss in ROBUST)
def test_the_size_of_outliers(case):
    wild = np.arange(len(case.y)) % 100 == 99
    assert_same(*(replace(case, y=case.y + size * wild).answer() for size in (1e9, 1e3)))


def in_batches(X):
    return (X[start : start + 1 + len(X) // 3] for start in range(0, len(X), 1 + len(X) // 3))


def in_file(suffix):
    def write(X, folder):
        getattr(pl.from_pandas(X), f"write_{suffix}")(path := folder / f"{len(X)}.{suffix}")
        return path

    return write


MATRICES = [
    lambda X, _: sp.csr_array(X.to_numpy()),
    lambda X, _: np.asfortranarray(X, np.float32),
    lambda X, _: in_batches(X.to_numpy()),
]
TABLES = [in_file("csv"), in_file("parquet"), lambda X, _: in_batches(pl.from_pandas(X))]


@over()
def test_the_storage_used_to_fit_or_to_predict(case, name, loss, tmp_path):
    storages = TABLES if case.is_table else MATRICES
    for fitted, predicted in zip(storages, [*storages[1:], storages[0]], strict=True):
        model = polyak.fit(fitted(case.X, tmp_path), case.y, **case.options)
        bounds = model.predict_interval(predicted(case.new, tmp_path)) if model.errors else None
        assert_same((model.predict(predicted(case.new, tmp_path)), bounds), expected_for(name, loss))
