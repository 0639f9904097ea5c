import numba
import numpy as np
import pytest

import polyak


def noisy(x, rng):
    return np.array([1.0, 4.0]) * (x - 1) + rng.normal(0, 1, 2)


def test_the_steps_are_robbins_monro():
    rng, iterates = np.random.default_rng(3).spawn(1)[0], [np.array([5.0, 0])]
    for t in range(1, 51):
        x = iterates[-1] - 0.3 / t**0.5 * (noisy(iterates[-1], rng) + noisy(iterates[-1], rng)) / 2
        iterates.append(x * min(1, 2 / np.linalg.norm(x)))
    found = polyak.minimize(noisy, [5, 0], polyak.SGD(0.3, 0.5, batch=2, radius=2), 50, checkpoints=[10], seed=3)
    np.testing.assert_allclose(found.last, iterates[-1])
    np.testing.assert_allclose(found.x, np.mean(iterates[:-1], axis=0))
    np.testing.assert_allclose(found.last_path, [iterates[10]])


def test_a_compiled_gradient_gives_the_same_path_and_the_cramer_rao_variance():
    compiled, method = numba.njit(noisy), polyak.SGD(0.5, 0.6)
    slow, fast = (polyak.minimize(gradient, [0, 0], method, 200, replications=2) for gradient in (noisy, compiled))
    np.testing.assert_allclose(fast.x_path, slow.x_path)
    many = polyak.minimize(compiled, [1, 1], method, 5000, replications=400)
    np.testing.assert_allclose(5000 * many.x.var(axis=0), [1, 1 / 16], rtol=0.25)


@pytest.mark.parametrize("method", ["sgd", "momentum", "gradient_averaging", "adagrad"])
def test_the_automatic_step_finds_the_minimum(method):
    np.testing.assert_allclose(polyak.minimize(noisy, [3, -2], method, 4000).x, [1, 1], atol=0.4)


@pytest.mark.parametrize("kind", [polyak.SGD, polyak.Momentum, polyak.GradientAveraging])
def test_a_lasso_and_bounds_are_proximal_steps_that_a_callback_sees(kind):
    rng, seen, iterates, summed = np.random.default_rng(0).spawn(1)[0], [], [np.array([0.8, 0.0])] * 2, 0
    for t in range(1, 61):
        x, step = iterates[-1], 0.1 / t**0.5
        summed += (g := noisy(x, rng))
        move = {"sgd": -step * g, "momentum": 0.9 * (x - iterates[-2]) - step * g}.get(kind.name, -step * summed / t)
        iterates.append(np.clip(np.sign(x + move) * np.maximum(np.abs(x + move) - step * np.r_[2, 0.5], 0), -1, 0.8))
    method = kind(0.1, 0.5, average=True, include_newest=True, callback=lambda *args: seen.append(args))
    found = polyak.minimize(noisy, [5, 0], method, 60, l1=[2, 0.5], lower=-1, upper=0.8)
    np.testing.assert_allclose([last for _, last, _ in seen], iterates[2:], atol=1e-12)
    np.testing.assert_allclose([found.x, seen[-1][2]], [np.mean(iterates[2:], axis=0)] * 2)


def test_the_lasso_reaches_the_soft_threshold():
    found = polyak.minimize(noisy, [3, 3], polyak.GradientAveraging(0.2, 0.5), 5000, l1=2)
    assert found.x[0] == 0 and found.x[1] == pytest.approx(0.5, abs=0.05)


def test_the_result_prints_as_a_short_summary():
    many = polyak.minimize(lambda x, rng: x - 1, np.zeros(500), polyak.SGD(0.5), 300, replications=3)
    assert len(str(many)) < 250 and "300 steps" in str(many) and "3 replications" in str(many)
    assert "stderr" in str(polyak.minimize(noisy, [0, 0], polyak.SGD(0.3), 300))


def test_failures_are_named():
    for bad in ({"l1": -1}, {"l1": [1, 2, 3]}, {"lower": 1, "upper": 0}, {"lower": "none"}):
        with pytest.raises(polyak.InputError, match=next(iter(bad))):
            polyak.minimize(noisy, [0, 0], **bad)
    with pytest.raises(polyak.DivergenceError):
        polyak.minimize(noisy, [0, 0], polyak.SGD(3.0, 0), 300)
    with pytest.raises(polyak.InputError, match="needs rows of data"):
        polyak.minimize(noisy, [0, 0], "saga")
    with pytest.raises(polyak.InputError, match="shape"):
        polyak.minimize(lambda x, rng: np.zeros(3), [0, 0])


@pytest.mark.parametrize("kind", [polyak.SGD, polyak.AdaGrad])
def test_a_projected_method_reaches_the_minimum_on_the_ball(kind):
    hessian, pull = np.array([[2, 0.5], [0.5, 1]]), np.array([1.0, -2])
    x = polyak.minimize(lambda x, _: hessian @ x - pull, [0, 0], kind(0.2, 0, average=False, radius=1), 2000).last
    gradient = hessian @ x - pull
    assert x == pytest.approx(-gradient / np.linalg.norm(gradient))
