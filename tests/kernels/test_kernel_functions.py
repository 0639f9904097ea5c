"""The kernels' values, their random features, and the block products on a second array library."""

from importlib.util import find_spec

import numpy as np
import pytest
from kernel_support import make
from sklearn.gaussian_process import kernels as peer
from sklearn.metrics import pairwise

import polyak
from polyak.api.kernel.criteria import LEAVE_ONE_OUT, LIKELIHOOD, judge
from polyak.features.kernels.basis import Fourier, random_features
from polyak.features.kernels.products import Device, Products
from polyak.kernels import RBF, Custom, Laplacian, Linear, Matern, Polynomial

PAIRS = [
    (RBF(), peer.RBF()),
    (Laplacian(), peer.Matern(nu=0.5)),
    *((Matern(smoothness=nu), peer.Matern(nu=nu)) for nu in (0.5, 1.5, 2.5)),
    (Polynomial(4, 0.5), lambda a, b: pairwise.polynomial_kernel(a, b, 4, 1, 0.5)),
    (Linear(), pairwise.linear_kernel),
    (Custom(lambda a, b: (a @ b.T) ** 2), lambda a, b: pairwise.polynomial_kernel(a, b, 2, 1, 0)),
]
A, B = np.random.default_rng(0).normal(size=(2, 90, 3))


@pytest.fixture
def strict():
    """A library that has the array API and nothing else, on a device whose arrays NumPy cannot read."""
    xp = pytest.importorskip("array_api_strict")

    def fetch(array):
        return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))

    return Device(xp, xp.Device("device1"), fetch, tile=1 << 12, threaded=False)


@pytest.mark.parametrize(("kernel", "expected"), PAIRS)
def test_values_are_those_of_scikit_learn(kernel, expected):
    np.testing.assert_allclose(kernel.matrix(A, B), expected(A, B), atol=1e-11)
    np.testing.assert_allclose(kernel.diagonal(A), np.diag(expected(A, A)), atol=1e-11)


@pytest.mark.parametrize(("kernel", "expected"), PAIRS[:5])
def test_random_features_approximate_their_kernel(kernel, expected):
    basis = random_features(kernel, 20_000, 3, np.random.default_rng(1))
    a, b = (basis.kernel.matrix(points[:20], basis.vectors) for points in (A, B))
    assert np.abs(a @ b.T - expected(A[:20], B[:20])).max() < 0.03


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("kernel", [*(kernel for kernel, _ in PAIRS), Fourier(90)])
def test_block_products_run_on_another_array_library(kernel, single, strict):
    vectors = np.column_stack([B, B[:, 0]]) if isinstance(kernel, Fourier) else B
    whole, products = kernel.matrix(A, vectors), Products(kernel, single, strict)
    left, right, weights = products.left(A), products.right(vectors), B[:, :2]
    close = {"atol": np.abs(whole).max() * (1e-4 if single else 1e-12)}
    np.testing.assert_allclose(products.matrix(left, right), whole, **close)
    np.testing.assert_allclose(products.times(left, right, weights), whole @ weights, **close)
    back, count = products.there_and_back(left, right, weights, lambda rows, z: (A[rows, :2] + 0 * z, len(z)))
    np.testing.assert_allclose(back, whole.T @ A[:, :2], **close)
    assert count == len(A)


@pytest.mark.parametrize(
    "options",
    [{"kernel": RBF(1.0)}, {"kernel": Matern(1.0, centres=40)}, {"kernel": RBF(1.0), "method": "sgd", "passes": 2}],
)
def test_a_whole_fit_runs_on_another_array_library(options, strict, monkeypatch):
    x, y = make(200, "logistic")
    expected = polyak.fit(x, y, l2=1e-3, **options).predict(x)
    monkeypatch.setattr("polyak.api.kernel.fit.open_device", {"cuda": strict}.get)
    np.testing.assert_allclose(polyak.fit(x, y, l2=1e-3, device="cuda", **options).predict(x), expected, atol=1e-7)


@pytest.mark.skipif(bool(find_spec("torch") or find_spec("cupy")), reason="there may be a GPU")
def test_asking_for_a_missing_gpu_is_a_clear_error():
    with pytest.raises(polyak.InputError, match="needs an NVIDIA GPU"):
        polyak.fit(*make(30), kernel="rbf", device="cuda")


@pytest.mark.parametrize("kernel", [RBF(), Laplacian(), Matern()])
@pytest.mark.parametrize("criterion", [LIKELIHOOD, LEAVE_ONE_OUT], ids=lambda criterion: criterion.name)
def test_a_criterions_derivatives_match_differences(criterion, kernel):
    targets, weights, step = B[:, :2], np.exp(B[:, 2] / 3), 1e-5

    def score(logs):
        noise = np.exp(logs[0] - 1) / weights
        found, by_noise, by_length = judge(criterion, kernel, A / np.exp(logs[1:]), targets, weights, noise)
        return found.value, by_noise.sum(), by_length

    differences = [(score(step * unit)[0] - score(-step * unit)[0]) / (2 * step) for unit in np.eye(4)]
    np.testing.assert_allclose(np.r_[score(np.zeros(4))[1:]], differences, rtol=1e-3)


def test_the_leave_one_out_error_is_that_of_refitting():
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.model_selection import LeaveOneOut, cross_val_predict

    predicted = cross_val_predict(KernelRidge(alpha=0.3, kernel="rbf", gamma=0.5), A, B[:, 0], cv=LeaveOneOut())
    score, *_ = judge(LEAVE_ONE_OUT, RBF(), A, B[:, :1], np.ones(len(A)), np.full(len(A), 0.3))
    assert score.variance == pytest.approx(np.mean((predicted - B[:, 0]) ** 2))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: RBF(-1), "bandwidth"),
        (lambda: RBF(np.nan), "bandwidth"),
        (lambda: RBF(centres=0), "centres"),
        (lambda: RBF(centres=5, features=5), "not both"),
        (lambda: RBF(scaling="yes"), "scaling"),
        (lambda: RBF(memory="1GB"), "memory"),
        (lambda: Matern(smoothness=2), "smoothness"),
        (lambda: Polynomial(2.5), "degree"),
        (lambda: Polynomial(features=10), "features"),
        (lambda: Custom(3), "function"),
    ],
)
def test_bad_settings_are_refused_by_name(build, name):
    with pytest.raises(polyak.InputError, match=name):
        build()
