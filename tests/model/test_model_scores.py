"""`Model.score` against scikit-learn's metrics."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import metrics

import polyak
from polyak.model import metrics as ours

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 2)).round(1)  # so that margins tie
NOISY, WEIGHTS = X[:, 0] + rng.normal(size=600), rng.uniform(0, 2, 600)
WEIGHED = {"sample_weight": WEIGHTS}


def test_classes():
    y = np.where(NOISY > 0, "up", "down")
    model = polyak.fit(X, y, threads=1)
    scores, chances = model.score(X, y, weights=WEIGHTS), model.predict(X)
    assert scores["loss"] == pytest.approx(metrics.log_loss(y, chances, **WEIGHED))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(y, chances, **WEIGHED))
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(y, model.classify(X), **WEIGHED))
    with pytest.raises(polyak.InputError, match=r"never saw \('down\.', 'up\.'\)"):
        model.score(X, np.char.add(y, "."))


def test_counts():
    y = rng.poisson(np.exp(X[:, 0]))
    model = polyak.fit(X, y, loss="poisson", threads=1)
    scores, means = model.score(X, y, weights=WEIGHTS), model.predict(X)
    assert scores["deviance"] == pytest.approx(metrics.mean_poisson_deviance(y, means, **WEIGHED) * WEIGHTS.sum())
    assert scores["r2"] == pytest.approx(metrics.r2_score(y, means, **WEIGHED))
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, means, **WEIGHED))
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, means, **WEIGHED))


def test_the_auc_of_a_long_stream_needs_bounded_memory(monkeypatch):
    monkeypatch.setattr(ours, "_RANK_CELLS", 4000)
    ranks, margins = (ours._Ranks(), ours._Ranks()), rng.normal(size=50_000)
    y = margins + rng.logistic(size=len(margins)) > 0
    for z, labels in zip(np.split(margins, 50), np.split(y, 50), strict=True):
        for label, own in enumerate(ranks):
            own.add(z[labels == label], np.ones(np.sum(labels == label)))
    assert max(own.size for own in ranks) <= 5000
    assert abs(ours._auc(*ranks) - metrics.roc_auc_score(y, margins)) < 2e-4


def test_a_matrix_stored_by_columns_predicts_the_same():
    X, y = rng.normal(size=(300, 4)), rng.integers(3, size=300)
    for model in (polyak.fit(X, y, loss="softmax"), polyak.fit(X, y, loss="poisson")):
        for stored in (np.asfortranarray(X), sp.csc_array(X)):
            np.testing.assert_allclose(model.predict(stored), model.predict(X), rtol=1e-12)
    X[7, 2] = np.nan
    with pytest.raises(polyak.InputError, match="row 7, column 2"):
        model.predict(np.asfortranarray(X))


def test_another_letter_case_is_the_same_label_only_in_a_word():
    words, codes = np.where(NOISY > 0, "Yes", "No"), np.where(NOISY > 0, "AA", "Bb")
    model = polyak.fit(X, words)
    assert model.score(X, np.char.upper(words)) == model.score(X, words)
    with pytest.raises(polyak.InputError, match=r"never saw \('aa', 'bb'\)"):
        polyak.fit(X, codes).score(X, np.char.lower(codes))


@pytest.mark.parametrize("form", [np.asfortranarray, sp.csc_array])
def test_a_matrix_stored_by_columns_scores_the_same(form):
    counts, roles = np.rint(np.exp(NOISY / 2)), {"weights": WEIGHTS, "exposure": 1 + WEIGHTS}
    model = polyak.fit(X, counts, loss="poisson", **roles)
    assert model.score(form(X), counts, **roles) == pytest.approx(model.score(X, counts, **roles), rel=1e-12)
    with pytest.raises(polyak.InputError, match="exposure"):
        model.predict(form(X))
