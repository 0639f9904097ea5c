"""What must not change the answer, and what happens when the data does not determine one."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from support.examples import EVERY_LOSS, name_of, table, target

import polyak
from polyak.engine.losses import Logistic, Poisson, Squared

SMOOTH = [loss for loss in EVERY_LOSS if not loss.kinked]


def example(n=20_000, d=8):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) @ rng.normal(size=(d, d))
    return X, target(Logistic(), X)


def fortran_memmap(X, folder):
    np.save(folder / "X.npy", np.asfortranarray(X))
    return np.load(folder / "X.npy", mmap_mode="r")


def wide_indices(X):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def repeated_entries(X):
    n, d = X.shape
    return sp.csr_array((np.c_[X, X].ravel() / 2, np.tile(np.arange(d), 2 * n), np.arange(n + 1) * 2 * d))


def test_units_order_and_storage_change_nothing(tmp_path):
    X, y = example()
    expected, order = polyak.fit(X, y).predict(X), np.argsort(y)
    rescaled = X * np.geomspace(1e-6, 1e6, 8) + 1e6 * np.eye(8)[4]
    forms = [sp.csr_matrix, sp.csc_array, sp.coo_array, wide_indices, repeated_entries, pd.DataFrame, np.ndarray.tolist]
    for Z in (
        rescaled,
        sp.csr_array(rescaled),
        X.astype("f4"),
        fortran_memmap(X, tmp_path),
        *(form(X) for form in forms),
    ):
        np.testing.assert_allclose(polyak.fit(Z, y).predict(Z), expected, atol=1e-3)
    np.testing.assert_allclose(polyak.fit(X[order], y[order]).predict(X), expected, atol=1e-3)


def test_the_chosen_ridge_ignores_order_storage_and_a_tables_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 400)) * (rng.random((300, 400)) < 0.1)
    y, order = target(Logistic(), X), rng.permutation(300)
    model = polyak.fit(X, y)
    assert np.all(model.l2 > 0)
    np.testing.assert_allclose(polyak.fit(sp.csr_array(X[order]), y[order]).l2, model.l2, rtol=1e-9)
    np.testing.assert_allclose(polyak.fit(X, y, l2=model.l2).theta, model.theta, atol=1e-9)

    frame = pd.DataFrame({"size": rng.normal(size=900), "shop": rng.integers(200, size=900).astype(str)})
    frame["y"] = frame["size"] + frame.shop.astype(int) % 3 + rng.normal(size=900)
    other = frame.assign(size=frame["size"] * 1e5 + 7)
    fits = [polyak.fit(table, target="y", categorical=["shop"]) for table in (frame, other)]
    assert fits[0].formula == "y ~ size + re(shop)"
    np.testing.assert_allclose(fits[0].predict(frame), fits[1].predict(other), atol=1e-5)


@pytest.mark.parametrize("loss", SMOOTH, ids=name_of)
def test_a_weight_counts_copies_and_zero_counts_none(loss):
    X = table(400)[0][:, :6]
    y, copies = target(loss, X), np.random.default_rng(0).integers(0, 4, 400)
    weighted = polyak.fit(X, y, loss=loss, weights=copies)
    repeated = polyak.fit(X.repeat(copies, axis=0), y.repeat(copies), loss=loss)
    np.testing.assert_allclose(weighted.theta, repeated.theta, atol=1e-6)


def test_class_weights_are_row_weights():
    X, y = example(2000)
    labels = np.array(["no", "yes"])[y.astype(int)]
    expected = polyak.fit(X, y, weights=1 + 4 * y).theta
    np.testing.assert_allclose(polyak.fit(X, labels, class_weight={"yes": 5}).theta, expected, atol=1e-7)
    balanced = polyak.fit(X, y, weights=np.where(y, 1 / y.mean(), 1 / (1 - y.mean()))).theta
    np.testing.assert_allclose(polyak.fit(X, labels, class_weight="balanced").theta, balanced, atol=1e-7)


@pytest.mark.parametrize("n", [60, 20_000])
@pytest.mark.parametrize("loss", [Squared(), Logistic()], ids=name_of)
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_aliased_columns_are_named_and_held_at_zero(n, loss, form):
    X, y = example(n, 3)
    Z = form(np.c_[X, X[:, 0], np.full(n, 0.1), X[:, 1] - 3 * X[:, 2] + 5])
    model = polyak.fit(Z, y, loss=loss)
    assert model.converged
    assert model.coef[3:].tolist() == [0, 0, 0]
    assert "x3, x4, x5" in model.notes[0]
    np.testing.assert_allclose(model.predict(Z), polyak.fit(X, y, loss=loss).predict(X), atol=1e-3)


def test_separable_classes_get_a_ridge_and_a_statement():
    X, _ = example(500)
    y = X[:, 0] > 0
    model = polyak.fit(X, y)
    assert model.converged
    assert np.all(model.l2 > 0)
    assert "separable" in model.notes[0]
    assert (model.classify(X) == y).mean() > 0.97
    with pytest.warns(polyak.ConvergenceWarning, match="separable"):
        assert np.isfinite(polyak.fit(X, y, l2=0).coef).all()


def test_one_separated_level_leaves_the_rest_unpenalised():
    X, y = example(3000)
    rare = (np.arange(3000) < 40) & (y == 0)
    model = polyak.fit(np.c_[X, rare], y)
    assert (model.l2, model.separated.tolist()) == (0, [8])
    np.testing.assert_allclose(model.coef[:8], polyak.fit(X[~rare], y[~rare]).coef, atol=1e-4)


def test_the_default_loss_follows_the_target():
    X, y = example(300)
    for values, name in [(y, "logistic"), (2 * y - 1, "logistic"), (y > 0, "logistic"), (X[:, 0] + y, "squared")]:
        assert polyak.fit(X, values).loss.name == name
    assert polyak.fit(X, np.array(list("abc") * 100)).classes.tolist() == ["a", "b", "c"]
    with pytest.raises(polyak.InputError, match="softmax, poisson or squared"):
        polyak.fit(X, np.arange(300) % 5)


def test_exposure_is_an_offset_and_is_needed_to_predict():
    X = table(500)[0][:, :3]
    y, exposure = target(Poisson(), X), np.linspace(0.5, 2, 500)
    model = polyak.fit(X, y, loss="poisson", exposure=exposure)
    np.testing.assert_allclose(model.theta, polyak.fit(X, y, loss="poisson", offset=np.log(exposure)).theta)
    assert model.predict(X, exposure=exposure).sum() == pytest.approx(y.sum())
    with pytest.raises(polyak.InputError, match="exposure"):
        model.predict(X)


def test_penalties_and_bounds_go_by_name():
    X, y = example(1000, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    expected = polyak.fit(X, y, l2=[0.5, 0, 0.5]).theta
    np.testing.assert_allclose(polyak.fit(frame, y, l2={"a": 0.5, "c": 0.5}).theta, expected)
    np.testing.assert_allclose(polyak.fit(frame, y, l2=0.5, exempt=["b"]).theta, expected)
    assert polyak.fit(frame, y, lower={"a": 3}, upper={"b": -2}).coef[:2] == pytest.approx([3, -2], abs=1e-15)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("terms", ["x", "x + re(g)", "x | g"])
def test_a_start_from_other_units_changes_nothing(terms):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(size=600), "g": np.arange(600) // 6}
    rows["y"], options = rng.poisson(np.exp(1 + rows["x"] / 2)), {"formula": f"y ~ {terms}", "loss": "poisson"}
    earlier, rescaled = polyak.fit(rows, **options), rows | {"x": 1000 * rows["x"]}
    cold, warm = (polyak.fit(rescaled, start=start, **options) for start in (None, earlier))
    np.testing.assert_allclose(warm.predict(rescaled), cold.predict(rescaled), rtol=1e-6)


def test_a_warm_start_saves_passes():
    X, y = example()
    model = polyak.fit(X, y, l2=1e-3)
    assert polyak.fit(X, y, l2=1e-3, start=model).passes == 1 < model.passes


@pytest.mark.parametrize("method", ["auto", "sgd"])
def test_the_seed_decides_the_model(method):
    X, y = example(100_000)
    first, again, other = (polyak.fit(X, y, method=method, passes=4, seed=seed).theta for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()


def peak_bytes(*args, **options):
    polyak.fit(*args, **options)  # compiling allocates too
    tracemalloc.start()
    polyak.fit(*args, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_input_is_not_copied_and_wide_data_gets_no_square_matrix():
    X, y = example(200_000, 100)
    assert peak_bytes(X, y) < 0.2 * X.nbytes
    wide = sp.random_array((20_000, 30_000), density=0.005, rng=np.random.default_rng(0), format="csr")
    assert peak_bytes(wide, y[:20_000], l2=1e-2) < 0.3 * wide.data.nbytes


def test_fixed_effects_stay_unpenalised_when_their_error_bars_are_asked_for():
    rng = np.random.default_rng(0)
    person, x = np.repeat(np.arange(100), 6), rng.normal(size=600)
    panel = pd.DataFrame({"x": x, "person": person, "y": x + rng.normal(size=100)[person] + rng.normal(size=600)})
    assert np.any(polyak.fit(panel, target="y", categorical="person").l2)
    model = polyak.fit(panel, target="y", categorical="person", cluster="person")
    within = panel - panel.groupby("person").transform("mean")
    assert model.coef[0] == pytest.approx(within.x @ within.y / (within.x @ within.x))
    assert 0.03 < model.stderr[0] < 0.07


@pytest.mark.parametrize("loss", [Squared(), Logistic()], ids=name_of)
def test_the_row_space_leads_to_the_same_ridge_as_the_columns(loss, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 5)) @ rng.normal(size=(5, 900)) + rng.normal(size=(80, 900)) + 50
    y = target(loss, X)
    quick = polyak.fit(X, y, loss=loss)
    monkeypatch.setattr("polyak.api.search.shrinks_in_row_space", lambda _: False)
    np.testing.assert_allclose(quick.l2, polyak.fit(X, y, loss=loss).l2)
