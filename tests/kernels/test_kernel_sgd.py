"""Exact kernel SGD, against linear SGD and a slow twin."""

import numpy as np
import pytest
from kernel_support import make
from sklearn.metrics.pairwise import rbf_kernel

import polyak
from polyak import SGD
from polyak.kernels import RBF


@pytest.mark.parametrize(
    ("loss", "method", "options"),
    [
        ("squared", SGD(0.1), {}),
        ("squared", SGD(0.1, 0.5, average=False, sampling="order"), {"l2": 0.05, "intercept": False}),
        ("squared", SGD(0.3, batch=7, radius=0.2, sampling="shuffle"), {"l2": 0.1, "weights": np.arange(300) % 3 + 1}),
        ("squared", SGD(lambda t: 1 / (20 + t), average_from=90, average_power=1), {"offset": np.arange(300) / 300}),
        ("softmax", SGD(0.5, batch=2, radius=0.5), {"l2": 0.01}),
    ],
)
def test_with_the_linear_kernel_it_takes_the_steps_of_linear_sgd(loss, method, options):
    x, y = make(300, loss)
    for passes in (1, 3):
        shared = {"loss": loss, "method": method, "passes": passes, "inference": None, **options}
        linear, kernel = polyak.fit(x, y, **shared), polyak.fit(x, y, kernel="linear", **shared)
        np.testing.assert_allclose(kernel.coef @ kernel.encoding.vectors, linear.coef, atol=1e-12)
        np.testing.assert_allclose(kernel.intercept, linear.intercept, atol=1e-12)


def test_every_iterate_is_that_of_linear_sgd():
    x, y = make(12)
    for rows in range(2, 13):
        shared = {"method": SGD(0.2, average=False, sampling="order"), "passes": 1, "l2": 0.1, "inference": None}
        linear, kernel = (polyak.fit(x[:rows], y[:rows], kernel=name, **shared) for name in (None, "linear"))
        np.testing.assert_allclose(kernel.predict(x), linear.predict(x), atol=1e-13)
        assert len(kernel.coef) == rows


def test_it_matches_a_slow_twin_and_states_the_bounds_constants():
    x, y = make(300, "logistic")
    gram, l2 = rbf_kernel(x, gamma=0.5), 0.01
    a, total = np.zeros((2, 300))
    for t in range(1, 601):
        i, step = (t - 1) % 300, 2 * t**-0.5
        slope = 1 / (1 + np.exp(-gram[i] @ a)) - y[i]
        total += a
        a *= 1 - step * l2
        a[i] -= step * slope
    model = polyak.fit(x, y, kernel=RBF(1.0), method=SGD(2, 0.5, sampling="order"), passes=2, l2=l2, intercept=False)
    np.testing.assert_allclose(model.coef, total / 600, atol=1e-12)
    assert (model.details["R2"], model.details["mu"], model.details["L"]) == (1, l2, 0.25 + l2)

    best = polyak.fit(x, y, kernel=RBF(1.0), l2=l2, intercept=False).objective
    assert not model.converged
    assert 0 < model.objective / best - 1 <= model.gap


def test_the_named_method_chooses_its_own_step_and_takes_a_kinked_loss():
    (x, y), new = make(600, "hinge"), make(500, "hinge", seed=1)
    assert polyak.fit(x, y, loss="hinge", kernel="rbf", method="sgd", l2=1e-4, passes=10).score(*new)["accuracy"] > 0.8


def test_divergence_is_an_error():
    with pytest.raises(polyak.DivergenceError):
        polyak.fit(*make(300), kernel="linear", method=SGD(50, 0), passes=2)
