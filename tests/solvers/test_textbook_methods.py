"""Every stochastic method, step for step against its formula."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import brentq
from support import reference
from support.examples import EVERY_LOSS, name_of, table, target

import polyak
from polyak.engine.losses import Logistic, Softmax, Squared
from polyak.engine.rows import frozen
from polyak.io.arrays import matrix_rows
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.textbook.run import Run
from polyak.solvers.textbook.settings import METHODS

EVERY_METHOD = [kind(step=0.05) for kind in METHODS.values()] + [polyak.SGD(step=3.0, implicit=True)]


def twin(method, loss, X, y, orders, l2=0.0, l1=0.0, weights=None, box=np.inf):
    n, outputs = len(y), 3 if isinstance(loss, Softmax) else 1
    U, weights = np.c_[np.ones(n), X], np.ones(n) if weights is None else weights / weights.mean()
    l2, l1 = (np.r_[0, np.broadcast_to(penalty, X.shape[1])] for penalty in (l2, l1))
    theta = before = summed = squares = np.zeros((outputs, U.shape[1]))
    remembered, iterates = np.zeros((n, outputs)), []
    batches = [order[start : start + method.batch] for order in orders for start in range(0, n, method.batch)]
    for t, rows in enumerate(batches, 1):
        iterates.append(theta)
        step = method.step(t) if callable(method.step) else method.step * t**-method.decay
        z = U[rows] @ theta.T
        if getattr(method, "implicit", False):
            z = np.array([[landing(loss, y[i], U[i] @ theta[0], step * weights[i] * U[i] @ U[i])] for i in rows])
        slopes = reference.values_and_slopes(loss, y[rows], z)[1] * weights[rows, None]
        g = slopes.T @ U[rows] / len(rows) + l2 * theta
        if getattr(method, "implicit", False):
            new = (theta - step * (g - l2 * theta)) / (1 + step * l2)
        elif method.name == "sgd":
            new = theta - step * g
        elif method.name == "momentum":
            new = (
                theta
                - step * g
                + (method.momentum(t) if callable(method.momentum) else method.momentum) * (theta - before)
            )
        elif method.name == "gradient_averaging":
            summed = summed + g
            new = theta - step / t * summed
        elif method.name == "adagrad":
            squares = squares + g**2
            step = step / (method.epsilon + np.sqrt(squares))
            new = theta - step * g
        else:
            corrected = g - remembered[rows].T @ U[rows] / len(rows) + remembered.T @ U / n
            remembered[rows] = slopes
            new = theta - step * {"sag": remembered.T @ U / n + l2 * theta, "saga": corrected}[method.name]
        new = np.sign(new) * np.maximum(np.abs(new) - step * l1, 0)
        new[:, 1:] = np.clip(new[:, 1:], -box, box)
        before, theta = theta, projected(new, step, method.radius or np.inf)
    if not method.average:
        return theta
    kept = (
        [*iterates, theta][max(method.average_from, 1) :] if method.include_newest else iterates[method.average_from :]
    )
    return np.average(kept, axis=0, weights=np.arange(1, len(kept) + 1.0) ** method.average_power)


def projected(theta, steps, radius):
    if np.linalg.norm(theta) <= radius:
        return theta
    ridge = brentq(lambda ridge: np.linalg.norm(theta / (1 + ridge * steps)) - radius, 0, 1e9, xtol=1e-14, maxiter=500)
    return theta / (1 + ridge * steps)


def landing(loss, y, z, reach):
    return brentq(lambda at: at - z + reach * reference.terms(loss, y, at)[1], z - reach, z + reach, xtol=1e-14)


def compare(method, storage, loss=None, l2=0.0, l1=0.0, weights=None, box=np.inf):
    loss, X = loss or Logistic(), np.c_[table()[0], np.zeros((203, 100))]
    y = target(loss, X)
    block = Block(matrix_rows(storage(X)), frozen(y), frozen([] if weights is None else weights))
    problem = Problem.of(MemorySource(block), loss, Penalty.of(X.shape[1], l2, l1, -box, box))
    run, orders = Run(problem, method, method.step, np.zeros(problem.free.shape)), []
    for _ in range(3):
        order, boosts = run.draw(block)
        assert run.advance(block, order, boosts)
        orders.append(order)
    np.testing.assert_allclose(run.result, twin(method, loss, X, y, orders, l2, l1, weights, box), atol=1e-6)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("method", EVERY_METHOD, ids=name_of)
def test_each_method_follows_its_formula(method, storage):
    weights = np.random.default_rng(0).uniform(0.2, 4, 203)
    compare(replace(method, average=False), storage)
    compare(replace(method, average=True, batch=7, sampling="shuffle"), storage, l2=0.1, weights=weights)
    compare(replace(method, average=True, average_from=50, average_power=2, radius=0.4), storage, l2=0.01)
    compare(replace(method, average=True, include_newest=True), storage)
    compare(replace(method, average=True, include_newest=True, average_from=9, average_power=1), storage, l2=0.1)
    compare(replace(method, decay=0, step=0.25, radius=5.0, average=True), storage, l2=4.0)  # the ridge erases w
    if storage is sp.csr_array:
        compare(replace(method, average=True, radius=0.5), storage, l2=np.linspace(0, 1, 137))
        if method.name != "sag":
            compare(replace(method, average=True), storage, l1=0.004, box=0.05)
            compare(replace(method, batch=3, sampling="order"), storage, l2=0.01, l1=0.002)


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
def test_sgd_takes_every_loss(loss):
    compare(polyak.SGD(step=0.05, batch=2), sp.csr_array, loss, l2=0.01)


def test_least_squares_with_a_constant_step_is_averaged():
    compare(polyak.SGD(step=0.01, decay=0), sp.csr_array, Squared())


def test_schedules_may_be_functions():
    compare(polyak.Momentum(step=lambda t: 0.1 / (1 + t % 5), momentum=lambda t: (t - 1) / (t + 2)), np.asarray, l2=0.1)


def test_fit_runs_the_method_as_given():
    X, method = table()[0], polyak.SGD(step=0.5, sampling="order")
    y = target(Logistic(), X)
    model = polyak.fit(X, y, l2=0.01, method=method, passes=2)
    np.testing.assert_allclose(model.theta, twin(method, Logistic(), X, y, [np.arange(203)] * 2, 0.01), atol=1e-10)
    assert (model.passes, model.converged) == (2, False)
    assert model.history.objective[-1] == pytest.approx(reference.objective(Logistic(), X, y, model.theta, 0.01))


@pytest.mark.parametrize("method", ["sag", "saga", polyak.SAG(), polyak.SAGA()], ids=str)
def test_table_methods_converge_linearly_under_uneven_weights(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5))
    y, options = target(Logistic(), X), {"l2": 0.01, "weights": 10 ** rng.uniform(0, 4, 3000)}
    best = polyak.fit(X, y, **options).objective
    model = polyak.fit(X, y, **options, method=method, tol=1e-12)
    assert model.converged
    assert model.objective / best - 1 < 1e-12
    halfway = model.history.passes[model.history.objective / best - 1 < 1e-6][0]
    assert model.passes < 3 * halfway + 3  # twice the digits, for about twice the passes


@pytest.mark.parametrize("name", METHODS)
def test_a_named_method_works_on_raw_columns(name):
    X = table(4000)[0]
    y = target(Logistic(), X)
    X[:, :3] = X[:, :3] * [1e-4, 1e4, 1] + [0, 0, 1e5]
    best = polyak.fit(X, y, l2=1e-9).objective
    theta = polyak.fit(X, y, l2=1e-9, method=name, passes=30).theta
    assert reference.objective(Logistic(), X, y, theta, 1e-9) < 1.005 * best


@pytest.mark.parametrize("method", ["sgd", "saga", "momentum", "gradient_averaging", polyak.SGD()], ids=str)
def test_the_lasso_has_exact_zeros_under_any_method(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 12))
    y = 1.0 * (X[:, :3].sum(axis=1) + rng.logistic(size=3000) > 0)
    assert np.flatnonzero(polyak.fit(X, y, l1=0.04, method=method, passes=20).coef).tolist() == [0, 1, 2]


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
@pytest.mark.parametrize(("rows", "width", "l2"), [(25, 3, 0.1), (400, 8, 1e-6), (60, 900, 1e-3)])
def test_a_gap_is_of_the_right_size_or_absent(loss, rows, width, l2):
    X = np.random.default_rng(width).normal(size=(rows, width)) / np.sqrt(width)
    options = {"y": target(loss, X), "loss": loss, "l2": l2, "inference": None}
    best, given = polyak.fit(X, **options, tol=1e-10).objective, 0
    for step, passes in [(1e-4, 1), (0.05, 1), (0.1, 30)]:
        model = polyak.fit(X, **options, method=polyak.SGD(step, 0.5), passes=passes)
        true = model.objective / best - 1
        assert np.isnan(model.gap) or true / 2 < model.gap < 25 * true
        given += not np.isnan(model.gap)
    assert given == 3 or loss.kinked or width > rows


@pytest.mark.parametrize("name", ["momentum", "gradient_averaging"])
def test_the_proximal_forms_reach_the_constrained_optimum(name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 5))
    options = {"y": X @ [2, -1, 0.3, 0, 0] + rng.normal(size=3000), "l1": 0.1, "lower": -0.5}
    found = polyak.fit(X, **options, method=name, passes=50)
    np.testing.assert_allclose(found.coef, polyak.fit(X, **options).coef, atol=0.02)


def test_importance_draws_are_independent_and_stratified_ones_are_not():
    block = Block(matrix_rows(np.r_[np.zeros((50, 1)), np.full((50, 1), 2.0)]), frozen(np.zeros(100)))
    problem, variances = Problem.of(MemorySource(block), Logistic(), Penalty.of(1)), []
    for sampling in ("importance", "stratified"):
        run = Run(problem, polyak.SGD(sampling=sampling), 1.0, np.zeros((1, 2)))
        long_rows = [np.sum(run.draw(block)[0] >= 50) for _ in range(1000)]
        assert np.mean(long_rows) == pytest.approx(200 / 3, abs=0.5)
        variances.append(np.var(long_rows))
    assert variances[0] == pytest.approx(100 * 2 / 9, rel=0.15) and variances[1] < 1


def test_a_callback_sees_the_iterates_in_the_data_s_units():
    X, seen = table()[0] + 100, []
    options = {"y": target(Logistic(), X), "l2": 0.01, "inference": None}
    method = polyak.SGD(0.1, precondition=True, callback=lambda *args: seen.append(args), callback_every=29)
    model = polyak.fit(X, **options, method=method, passes=2)
    assert [step for step, _, _ in seen] == list(range(29, 407, 29))
    quiet = replace(method, callback=None, callback_every=1)
    np.testing.assert_allclose(seen[-1][2], model.theta)
    np.testing.assert_allclose(polyak.fit(X, **options, method=quiet, passes=2).theta, model.theta)
    np.testing.assert_allclose(
        seen[6][1], polyak.fit(X, **options, method=replace(quiet, average=False), passes=1).theta
    )


def test_a_run_starts_from_an_array():
    X, start = table()[0][:, :3] + 5, np.array([0.5, 1.0, -2.0, 0.0])
    y, method = X[:, 0] * 3.3, polyak.SGD(1e-3, average=False, batch=203, sampling="order")
    for given, theta in [(start, start), (list(start[1:]), np.r_[0, start[1:]])]:
        U = np.c_[np.ones(203), X]
        model = polyak.fit(X, y, l2=1e-12, method=method, passes=1, start=given)
        np.testing.assert_allclose(model.theta[0], theta - 1e-3 * (U @ theta - y) @ U / 203)
    for bad in ([1, 2], [np.nan, 0, 0]):
        with pytest.raises(polyak.InputError, match="`start` must"):
            polyak.fit(X, y, start=bad)
    with pytest.raises(polyak.InputError, match="curvature"):
        polyak.Online("squared", start=start)


def test_streams_and_kernels_include_the_newest_iterate_too():
    X = table()[0][:, :3]
    y, method = target(Logistic(), X), polyak.SGD(0.3, sampling="order", include_newest=True)
    expected, learner = (
        twin(method, Logistic(), X, y, [np.arange(203)], 0.01),
        polyak.Online("logistic", l2=0.01, method=method),
    )
    learner.update(X, y)
    np.testing.assert_allclose(learner.model.theta, expected, atol=1e-8)
    kernel = polyak.fit(X, y, l2=0.01, method=method, passes=1, kernel=polyak.kernels.Linear(scaling="none"))
    np.testing.assert_allclose(kernel.margins(X), expected[0, 0] + X @ expected[0, 1:], atol=1e-4)
    with pytest.raises(polyak.InputError, match="callback"):
        polyak.Online("logistic", method=replace(method, callback=print))


def test_a_fit_no_better_than_a_constant_says_so():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2)) * [1e4, 1]
    y = 50 + X[:, 1] + rng.normal(size=2000)
    stuck = polyak.fit(X, y, method=polyak.SGD(), passes=3)
    assert "no better than a constant" in stuck.reason
    assert "precondition=True" in str(stuck.summary()) and "precondition=True" in repr(stuck)
    assert "constant" not in polyak.fit(X, y, method=polyak.SGD(precondition=True), passes=3).reason
    assert "constant" not in polyak.fit(X[:, 1:], y, method=polyak.SGD(), passes=3).reason


def test_a_huge_step_raises_unless_it_is_implicit():
    X = table()[0]
    y = X[:, 0] * 3.3
    with pytest.raises(polyak.DivergenceError, match="smaller step"):
        polyak.fit(X, y, l2=0, method=polyak.SGD(step=100.0), passes=3)
    assert polyak.fit(X, y, l2=0, method=polyak.SGD(step=100.0, implicit=True), passes=3).objective < 0.05 * y.var()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "saga", "loss": "hinge"}, "saga needs a smooth loss"),
        ({"method": "sag", "l1": 0.1}, "sag has no proximal form"),
        ({"method": polyak.SGD(implicit=True), "loss": "softmax"}, "not defined for softmax"),
        ({"method": polyak.SGD(radius=1), "lower": 0}, "cannot be combined"),
    ],
)
def test_senseless_combinations_are_refused_by_name(options, cause):
    X = table()[0]
    with pytest.raises(polyak.InputError, match=cause):
        polyak.fit(X, target(Logistic(), X), l2=0.1, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"step": -1},
        {"decay": 2},
        {"batch": 0.5},
        {"radius": 0},
        {"sampling": "x"},
        {"average_power": -1},
        {"callback": 3},
        {"callback_every": 5},
        {"include_newest": 2},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(polyak.InputError, match=next(iter(settings))):
        polyak.SGD(**settings)
