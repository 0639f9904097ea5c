"""Kernel models as a user meets them: defaults, every kind of data, the model file, streams and refusals."""

import pickle
import tracemalloc

import numpy as np
import polars as pl
import pytest
import scipy.sparse
from kernel_support import make, surface
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV

import polyak
from polyak import SGD, InputError
from polyak.features.kernels.encoding import restore_kernel
from polyak.kernels import RBF, Matern


def table(size, seed=0):
    x, y = make(size, seed=seed)
    kind = np.random.default_rng(seed).integers(3, size=size)
    columns = {"a": x[:, 0] * 1e-4, "b": x[:, 1] * 1e5 + 1e9, "c": x[:, 2], "kind": np.array([*"pqr"])[kind]}
    return pl.DataFrame({**columns, "y": y + (kind == 1) * x[:, 0]})


def test_defaults_beat_a_grid_search_when_some_columns_are_noise():
    (x, y), (new, _) = make(400, width=6), make(1000, seed=1, width=6)
    grid = {"alpha": [0.01, 0.1, 1], "gamma": [0.03, 0.1, 0.3]}
    peer, ours = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=3).fit(x, y), polyak.fit(x, y, kernel="rbf")
    assert np.std(ours.predict(new) - surface(new)) < 0.7 * np.std(peer.predict(new) - surface(new))
    again = polyak.fit(x, y, kernel="rbf", l2=ours.l2, l1=ours.l1)
    np.testing.assert_allclose(again.predict(new), ours.predict(new))


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "matern", "polynomial"])
def test_raw_tables_need_no_preparation(kernel):
    rows, new = table(300), table(500, seed=1)
    model, linear = polyak.fit(rows, target="y", kernel=kernel), polyak.fit(rows, target="y")
    assert model.converged
    assert model.score(new)["rmse"] < 0.7 * linear.score(new)["rmse"]
    assert "kernel" not in model.names and str(model.summary())


def test_units_and_storage_do_not_change_predictions(tmp_path, monkeypatch):
    rows = table(250)
    expected = polyak.fit(rows, target="y", kernel="matern").predict(rows)
    rescaled = rows.with_columns(pl.col("c") * 1000 - 5)
    np.testing.assert_allclose(polyak.fit(rescaled, target="y", kernel="matern").predict(rescaled), expected, atol=1e-3)

    monkeypatch.setattr("polyak.io.spool.MEMORY_BUDGET", 0)
    rows.write_parquet(path := tmp_path / "rows.parquet")
    for kernel in (RBF(2.0), RBF(2.0, features=100)):
        in_memory, on_disk = (polyak.fit(data, target="y", kernel=kernel, l2=1e-3) for data in (rows, path))
        np.testing.assert_allclose(on_disk.predict(path), in_memory.predict(rows), atol=1e-6)


@pytest.mark.parametrize("components", [None, 3])
def test_sparse_rows_give_the_dense_model_and_a_projection_keeps_their_distances(components):
    x, y = make(200)
    wide = x @ np.linalg.qr(np.random.default_rng(0).normal(size=(12, 3)))[0].T
    model = polyak.fit(scipy.sparse.csr_array(wide), y, kernel=RBF(1.0, components=components), l2=1e-3)
    assert model.encoding.vectors.shape[1] == (components or 12)
    np.testing.assert_allclose(model.predict(wide), polyak.fit(x, y, kernel=RBF(1.0), l2=1e-3).predict(x), atol=1e-8)


def test_a_wide_matrix_is_standardised_only_if_that_helps():
    rng = np.random.default_rng(0)
    x, y = make(200)
    signal, noise = x @ rng.normal(size=(3, 60)), rng.normal(size=(200, 60))
    for loudness, standardised in ((1e-3, False), (1e3, True)):
        lengths = polyak.fit(np.hstack([signal, noise * loudness]), y, kernel="rbf").encoding.coordinates.lengths
        assert (np.ptp(lengths) > 0) == standardised


def test_copies_of_rows_do_not_pass_for_an_absence_of_noise():
    (x, y), (new, _) = make(200), make(500, seed=1)
    once, thrice = (polyak.fit(np.tile(x, (k, 1)), np.tile(y, k), kernel="rbf") for k in (1, 3))
    assert np.std(thrice.predict(new) - once.predict(new)) < 0.05
    assert thrice.l2 == pytest.approx(once.l2, rel=0.3)


def test_exposure_multiplies_the_mean():
    x, _ = make(400)
    exposure = np.random.default_rng(0).uniform(1, 30, 400)
    rate = np.exp(np.sin(2 * x[:, 0]))
    y = np.random.default_rng(1).poisson(rate * exposure)
    model = polyak.fit(x, y, loss="poisson", exposure=exposure, kernel="rbf")
    assert np.abs(model.predict(x, exposure=np.full(400, 2)) / (2 * rate) - 1).mean() < 0.06


@pytest.mark.parametrize("kernel", [Matern(2.0, 2.5), RBF(2.0, features=30, components=2), "linear"])
def test_the_model_file_and_pickle_restore_predictions(kernel, tmp_path):
    rows = table(100)
    model = polyak.fit(rows, target="y", kernel=kernel, l2=1e-3)
    model.save(tmp_path / "model")
    for restored in (polyak.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(restored.predict(rows), model.predict(rows), atol=1e-12)
        assert restored.encoding.kernel == model.encoding.kernel
    state = model.encoding.to_state()
    for damage in ({"vectors": state["vectors"][:, 1:]}, {"lengths": 0 * state["lengths"]}, {"name": "os.system"}):
        with pytest.raises(InputError, match="damaged"):
            restore_kernel(state | damage)


def test_a_users_kernel_is_never_written_to_a_file(tmp_path):
    with pytest.raises(InputError, match="your own kernel"):
        polyak.fit(*make(30), kernel=lambda a, b: a @ b.T, l2=0.1).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_small_budget_is_kept_by_using_fewer_centres():
    x, y = make(150_000)
    polyak.fit(x[:50], y[:50], kernel=RBF(1.0, centres=5), l2=1e-5)  # compiling would count
    tracemalloc.start()
    model = polyak.fit(x, y, kernel=RBF(1.5, memory=1.1e8), l2=1e-6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1e8
    assert model.score(*make(2000, seed=1))["rmse"] < 0.32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": RBF(features=100_000)}, r"would need 480 GB.*`memory` is 1 GB"),
        ({"kernel": "gaussian"}, "must be one of"),
        ({"kernel": lambda a, b: a[:, 0]}, "shape"),
        ({"kernel": lambda a, b: -a @ b.T, "l2": 1e-3}, "positive semi-definite"),
        ({"kernel": lambda a, b: np.nan * a @ b.T, "l2": 1e-3}, "NaN"),
        ({"kernel": RBF(centres=5), "method": "sgd"}, "centres"),
        ({"l1": 0.1}, "`l1`"),
        ({"lower": 0}, "`lower`"),
        ({"exempt": [0]}, "`exempt`"),
        ({"inference": "robust"}, "`inference`"),
        ({"l2": [1, 2, 3]}, "one number"),
        ({"l2": 0}, "positive"),
        ({"loss": "quantile"}, "kink"),
        ({"method": "saga"}, "saga"),
        ({"method": SGD(precondition=True)}, "precondition"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        polyak.fit(*make(40), **{"kernel": "rbf", **options})


def test_nan_is_refused_in_a_fit_and_in_a_prediction():
    x, y = make(40)
    model = polyak.fit(x, y, kernel=RBF(1.0), l2=0.01)
    x[7, 1] = 1e200
    assert model.predict(x)[7] == pytest.approx(model.intercept)
    x[7, 1] = np.nan
    for call in (lambda: model.predict(x), lambda: polyak.fit(x, y, kernel="rbf")):
        with pytest.raises(InputError, match="row 7, column 1"):
            call()


def test_a_stream_of_frames_learns_a_curve_and_resumes_from_its_file(tmp_path):
    batches, new = [*table(6000).iter_slices(300)], table(500, seed=1)
    learner = polyak.Online("squared", kernel="rbf")
    for batch in batches[:-1]:
        learner.update(batch, "y")
    learner.save(tmp_path / "learner")
    resumed = polyak.Online.load(tmp_path / "learner").update(batches[-1], "y")
    np.testing.assert_allclose(resumed.predict(new), learner.update(batches[-1], "y").predict(new), atol=1e-9)
    assert learner.model.score(new)["rmse"] < 0.4


def test_a_stream_of_single_rows_needs_a_bandwidth():
    (x, y), new = make(500, "logistic"), make(500, "logistic", seed=1)
    with pytest.raises(InputError, match="first update"):
        polyak.Online("logistic", kernel="rbf").update(x[:1], y[:1])
    learner = polyak.Online("logistic", kernel=RBF(1.0, features=300))
    for i in range(500):
        learner.update(x[i : i + 1], y[i : i + 1])
    assert learner.model.score(*new)["accuracy"] > 0.8


def test_many_classes_keep_every_column_that_tells_them_apart():
    rng = np.random.default_rng(0)
    centres, y = rng.normal(size=(12, 8)), rng.integers(12, size=2400)
    X = np.round(2 * centres[y] + 0.9 * rng.normal(size=(len(y), 8)))  # whole numbers, so that neighbours share values
    model = polyak.fit(X[:1600], y[:1600], loss="softmax", kernel="rbf")
    nearest_centre = np.linalg.norm(X[1600:, None] - 2 * centres, axis=2).argmin(axis=1)  # Bayes's rule, near enough
    assert model.score(X[1600:], y[1600:])["accuracy"] > np.mean(nearest_centre == y[1600:]) - 0.015


def test_outlying_rows_get_no_wild_predictions(tmp_path):
    rng = np.random.default_rng(0)
    size = np.exp(1.2 * rng.normal(size=(900, 2)))
    price = 5 + np.log1p(size).prod(axis=1) * np.exp(0.03 * rng.normal(size=900))
    model = polyak.fit(size[:600], price[:600], kernel="rbf")
    assert np.median(np.abs(model.predict(size[600:]) / price[600:] - 1)) < 0.01
    far = np.r_[size[600:] * [30, 1], size[600:] * [1, -3]]
    predicted = model.predict(far)
    assert price[:600].min() <= predicted.min() and predicted.max() <= price[:600].max()
    model.save(tmp_path / "prices.polyak")
    np.testing.assert_array_equal(polyak.load(tmp_path / "prices.polyak").predict(far), predicted)


def test_one_wild_value_does_not_switch_its_column_off():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3))
    truth = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2
    X[0, 0] = 1e6
    model = polyak.fit(X[:500], truth[:500] + 0.2 * rng.normal(size=500), kernel="rbf")
    assert np.std(model.predict(X[500:]) - truth[500:]) < 0.2


@pytest.mark.parametrize("stored", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("components", ["auto", 10])
def test_one_wild_value_among_many_columns(stored, components, tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 900))
    X = np.c_[a, np.outer(b, rng.normal(0, 0.1, 119)) + rng.normal(0, 0.01, (900, 119))]
    truth, X[0, 0] = np.sin(2 * a) + b**2 / 2, 1e6
    model = polyak.fit(stored(X[:500]), truth[:500] + 0.2 * rng.normal(size=500), kernel=RBF(components=components))
    model.save(tmp_path / "wide.polyak")
    assert np.std(polyak.load(tmp_path / "wide.polyak").predict(stored(X[500:])) - truth[500:]) < 0.2


def test_proportions_are_predicted_over_their_whole_range():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    chance = 1 / (1 + np.exp(-2 * np.sin(2 * X[:, 0])))
    model = polyak.fit(X, rng.binomial(20, chance) / 20, loss="binomial", weights=np.full(600, 20), kernel="rbf")
    assert np.abs(model.predict(X) - chance).mean() < 0.02


def test_a_faint_ridge_on_noisy_classes_still_converges():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1600, 8))
    y = np.digitize(X[:, 0] + rng.normal(size=len(X)), [-4, -2, -0.5, 1, 3])
    model = polyak.fit(X, y, loss="softmax", kernel=RBF(3.0), l2=1e-3 / len(y))
    assert model.converged and model.objective < polyak.fit(X, y, loss="softmax").objective


@pytest.mark.parametrize("are_precisions", [False, True])
def test_uneven_weights_suit_a_kernel_whether_or_not_they_are_precisions(are_precisions):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(1500, 4)), rng.lognormal(0, 1.2, 500)
    truth = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2
    y = truth[:500] + 0.7 * rng.normal(size=500) / np.sqrt(weights / weights.mean() if are_precisions else 1)
    model = polyak.fit(X[:500], y, kernel="rbf", weights=weights)
    assert np.mean((model.predict(X[500:]) - truth[500:]) ** 2) < 0.2 * truth.var()


@pytest.mark.parametrize(("wild", "loss"), [(0, "huber"), (0.05, "huber"), (0.05, polyak.Huber(0.01))])
def test_huber_follows_a_signal_that_is_far_larger_than_delta(wild, loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 3))
    truth = x @ [1, 2, 3]
    y = truth + rng.normal(size=800) * np.where(rng.random(800) < wild, 100, 0.1)
    model = polyak.fit(x[:300], y[:300], kernel="rbf", loss=loss)
    assert np.std(model.predict(x[300:]) - truth[300:]) < 0.05 * truth.std()


@pytest.mark.parametrize("loss", ["gamma", "poisson", "tweedie"])
def test_a_log_link_follows_means_that_span_many_orders_of_magnitude(loss):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 3))
    truth = 3 * (np.sin(2 * x[:, 0]) + x[:, 1]) + 6
    means = np.exp(truth[:300])
    model = polyak.fit(
        x[:300], rng.gamma(10, means / 10) if loss == "gamma" else rng.poisson(means), kernel="rbf", loss=loss
    )
    assert np.std(model.margins(x[300:]) - truth[300:]) < 0.15 * truth.std()


@pytest.mark.parametrize("loss", ["huber", "tweedie"])
def test_a_target_with_no_noise_is_fitted(loss):
    x = np.random.default_rng(0).uniform(1, 3, size=(900, 3))
    y = 100 * x[:, 0] * x[:, 1] * (x[:, 2] > 1.5 if loss == "tweedie" else 1)
    model = polyak.fit(x[:600], y[:600], kernel="rbf", loss=loss)
    assert np.median(np.abs(model.predict(x[600:]) - y[600:])) < 0.1 * y.std()


@pytest.mark.parametrize(("loss", "seed"), [("logistic", 3), ("logistic", 6), ("poisson", 0), ("tweedie", 1)])
def test_rare_events_that_no_column_explains_are_predicted_at_their_rate(loss, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(4000, 10))
    y = rng.random(4000) < 0.05 if loss == "logistic" else rng.poisson(0.15, 4000)
    model = polyak.fit(x[:400], y[:400], kernel="rbf", loss=loss)
    assert model.predict(x[400:]).mean() == pytest.approx(y[:400].mean(), rel=0.2)


def test_a_stream_of_overdispersed_counts_is_not_overfitted():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(6000, 8))
    y = rng.poisson(rng.gamma(0.05, 20 * np.exp(X[:, 0] / 4)))
    model = polyak.Online("poisson", kernel="rbf").update(X[:500], y[:500]).update(X[500:3000], y[500:3000]).model
    constant = polyak.fit({"y": y[:3000]}, formula="y ~ 1", loss="poisson")
    assert model.score(X[3000:], y[3000:])["loss"] < 1.15 * constant.score({"y": y[3000:]})["loss"]


def test_a_stream_of_noisy_labels_is_predicted_better_than_by_a_constant():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 20))
    y = X[:, 0] + rng.logistic(size=5000) > 2
    model = polyak.Online("logistic", kernel="rbf").update(X[:200], y[:200]).update(X[200:2000], y[200:2000]).model
    constant = polyak.fit({"y": y[:2000]}, formula="y ~ 1")
    assert model.score(X[2000:], y[2000:])["loss"] < constant.score({"y": y[2000:]})["loss"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_a_short_stream_with_no_signal_is_predicted_nearly_as_by_a_constant(loss, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(3000, 3)), rng.poisson(3, 3000) if loss == "poisson" else rng.random(3000) < 0.5
    model = polyak.Online(loss, kernel="rbf").update(X[:200], y[:200]).update(X[200:500], y[200:500]).model
    constant = polyak.fit({"y": y[:500]}, formula="y ~ 1", loss=loss)
    assert model.score(X[500:], y[500:])["loss"] < 1.08 * constant.score({"y": y[500:]})["loss"]


@pytest.mark.parametrize("loss", ["quantile", "poisson", "tweedie"])
def test_a_streamed_kernel_does_not_depend_on_the_unit_of_the_target(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    y = np.exp(np.sin(1.5 * X[:, 0])) * rng.gamma(3, 1 / 3, 1000)
    small, large = (
        polyak.Online(loss, kernel="rbf").update(X[:200], unit * y[:200]).update(X[200:], unit * y[200:]).predict(X)
        / unit
        for unit in (1e-4, 1e4)
    )
    assert np.abs(small - large).mean() < 0.05


@pytest.mark.parametrize("loss, is_streamed", [("logistic", True), ("poisson", True), ("poisson", False)])
def test_rare_events_show_a_kernel_their_curve(loss, is_streamed):
    rng = np.random.default_rng(0)
    X = np.c_[rng.uniform(0, 12, 40_000), rng.normal(size=40_000)]
    truth = np.sin(X[:, 0]) + X[:, 1] / 2 - 4.5
    y = rng.poisson(np.exp(truth)) if loss == "poisson" else rng.logistic(size=len(X)) < truth
    if is_streamed:
        model = polyak.Online(loss, kernel="rbf").update(X, y).model
    else:
        model = polyak.fit(X, y, loss=loss, kernel=RBF(centres=100))
    assert (model.margins(X[:2000]).ravel() - truth[:2000]).std() < 0.4  # a plane leaves 0.65
