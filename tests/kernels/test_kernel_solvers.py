"""Each method reaches the optimum that scikit-learn finds, and its gap tells the truth on the way."""

import numpy as np
import pytest
from kernel_support import make, reference, root_of
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

import polyak
from polyak.api.kernel.sizes import Sizes
from polyak.kernels import RBF, Polynomial

LOSSES = ["squared", "logistic", "softmax", "poisson"]


@pytest.fixture
def small_batches(monkeypatch):
    def plan(kernel, rows, width, outputs, _):
        return Sizes(rows, width, outputs, None, 120)

    monkeypatch.setattr("polyak.api.kernel.fit.choose_sizes", plan)


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        (RBF(2.0), {"kernel": "rbf", "gamma": 1 / 8}),
        (Polynomial(2, bandwidth=2.0), {"kernel": "poly", "degree": 2, "gamma": 1 / 4}),
        (lambda a, b: rbf_kernel(a, b, 0.3), {"kernel": "rbf", "gamma": 0.3}),
    ],
)
def test_least_squares_is_kernel_ridge(kernel, settings):
    (x, y), new = make(300), make(50, seed=1)[0]
    model = polyak.fit(x + 1, y, kernel=kernel, l2=1e-4, intercept=False)
    assert model.converged
    np.testing.assert_allclose(model.predict(new), KernelRidge(0.03, **settings).fit(x + 1, y).predict(new), atol=1e-7)


def test_batches_converge_to_kernel_ridge(small_batches):
    x, y = make(500)
    model = polyak.fit(x, y, kernel=RBF(1.0), l2=1e-3, intercept=False, tol=1e-12)
    np.testing.assert_allclose(
        model.predict(x), KernelRidge(0.5, kernel="rbf", gamma=0.5).fit(x, y).predict(x), 0, 1e-4
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_one_batch_reaches_the_optimum_with_weights_and_an_intercept(loss):
    x, y = make(250, loss)
    weights = np.random.default_rng(0).uniform(0.2, 3, 250)
    best, mean = reference(root_of(rbf_kernel(x, gamma=0.5)), y, loss, 1e-3, weights)
    model = polyak.fit(x, y, loss=loss, kernel=RBF(1.0), l2=1e-3, weights=weights)
    assert model.converged
    assert model.objective == pytest.approx(best, rel=1e-6)
    np.testing.assert_allclose(model.predict(x), mean, atol=2e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_duality_gap_covers_the_error(loss, small_batches):
    x, y = make(500, loss)
    best, _ = reference(root_of(rbf_kernel(x, gamma=0.5)), y, loss, 3e-4)
    model = polyak.fit(x, y, loss=loss, kernel=RBF(1.0), l2=3e-4, tol=1e-5)
    assert model.converged
    assert (model.history.objective / best - 1 <= model.history.gap).all()
    assert abs(model.objective / best - 1) <= 1e-5

    short = polyak.fit(x, y, loss=loss, kernel=RBF(1.0), l2=3e-4, passes=1)
    assert not short.converged
    assert short.passes <= 1


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kernel", [RBF(1.0, centres=60), RBF(1.0, features=60)])
def test_a_fixed_basis_reaches_its_optimum(kernel, loss):
    x, y = make(1500, loss)
    model = polyak.fit(x, y, loss=loss, kernel=kernel, l2=1e-4)
    encoding = model.encoding
    features = np.vstack([block.rows.matrix for block, _ in encoding.encode(x, polyak.features.dataset.Roles())])
    if not kernel.features:
        features = features @ np.linalg.pinv(root_of(rbf_kernel(encoding.vectors, gamma=0.5))).T
    best, mean = reference(features, y, loss, 1e-4)
    assert model.converged
    assert model.objective == pytest.approx(best, rel=3e-6)
    np.testing.assert_allclose(model.predict(x), mean, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("kernel", [RBF(1.0), RBF(0.4, centres=420)])
def test_a_large_fit_in_float32_stops_within_its_gap(kernel):
    x, y = make(4500 if kernel.centres == "auto" else 50_000)
    quick, exact = (polyak.fit(x, y, kernel=kernel, l2=0.3 / len(y), tol=tol) for tol in (None, 1e-6))
    assert exact.converged and quick.converged and quick.encoding.single and not exact.encoding.single
    assert quick.passes < exact.passes
    assert abs(quick.objective / exact.objective - 1) <= quick.gap
    assert quick.score(x, y)["loss"] + quick.details["penalty"] == pytest.approx(quick.objective, rel=1e-4)


def test_one_pass_on_centres_gives_a_useful_model_and_says_how_far_off_it_is():
    x, y = make(40_000)
    one, full = (polyak.fit(x, y, kernel=RBF(1.5, centres=80), l2=1e-6, passes=passes) for passes in (1, None))
    assert one.passes == 1 and not one.converged
    assert one.objective / full.objective - 1 < min(one.gap, 0.1)
