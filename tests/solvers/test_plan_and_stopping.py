"""The plan, each solver when forced, the counting of passes, and the rule that stops a run."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from support import reference
from support.examples import table, target

import polyak
from polyak.engine.losses import Hinge, Huber, Logistic, Quantile, Squared
from polyak.engine.rows import frozen
from polyak.io.arrays import matrix_rows
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective import design
from polyak.objective.penalty import Penalty, QuadraticBlock
from polyak.objective.problem import Problem
from polyak.solvers import plan
from polyak.solvers.driver import Iterate, Solver, Stop, drive
from polyak.solvers.goal import Goal
from polyak.solvers.monitor import Monitor

SOLVERS = {
    "Cholesky": (plan.solve_directly, Squared()),
    "Newton's method": (plan.solve_small, Logistic()),
    "Newton": (plan.newton, Logistic()),
    "Newton's": (plan.thorough_newton, Hinge()),
    "diagonal": (plan.lbfgs, Logistic()),
    "dual": (partial(plan.dual_ascent, patience=3000), Hinge()),
    "interior": (plan.interior_point, Quantile(0.3)),
    "row space": (partial(plan.solve_in_row_space, plan.thorough_newton), Logistic()),
    "working sets": (plan.WorkingSets(plan.solve_on_all_columns), Logistic()),
}


def problem_of(X, y, loss, penalty):
    return Problem.of(MemorySource(Block(matrix_rows(X), frozen(y, float))), loss, penalty)


@pytest.mark.parametrize("name", SOLVERS)
def test_any_solver_can_be_forced_and_is_named_in_the_plan(name, monkeypatch):
    (solver, loss), X = SOLVERS[name], sp.random_array((150, 40), density=0.2, rng=0, format="csr")
    y, penalty = target(loss, X), {"l2": 0.02, "l1": 0.005 * (name == "working sets")}
    monkeypatch.setattr(plan, "plan", lambda *_: [plan.Stage(solver, "the test says so")])
    model = polyak.fit(X, y, loss=loss, **penalty)
    (step,) = model.plan
    assert name.lower() in step.lower() and step.endswith("because the test says so.")
    best = reference.minimum(loss, X, y, model.theta, **penalty)
    assert model.converged and reference.objective(loss, X, y, model.theta, **penalty) <= best * (1 + 1e-6)


@pytest.mark.parametrize("mean", [0, 100, 1e6])
@pytest.mark.parametrize("rows", [20, 5000])
def test_the_direct_solver_refuses_a_dependency(rows, mean):
    X = np.random.default_rng(0).normal(mean, size=(rows, 3))
    X[:, 2] = X[:, 0] + X[:, 1]
    assert plan.solve_directly(problem_of(X, np.sin(np.arange(rows)), Squared(), Penalty.of(3)), Monitor()) is None


def test_a_solver_that_is_too_slow_hands_over_and_the_plan_is_saved(tmp_path):
    X = np.cumsum(np.random.default_rng(0).normal(size=(60, 900)), axis=1)
    model = polyak.fit(X, target(polyak.Tweedie(), X), loss="poisson", l2=1e-2)
    assert ["L-BFGS" in model.plan[0], "row space" in model.plan[1]] == [True, True]
    model.save(tmp_path / "model")
    assert polyak.load(tmp_path / "model").plan == model.plan


@pytest.mark.parametrize("options", [{"l2": 1e-4}, {"l1": 1e-3}, {"l2": 1e-4, "passes": 8}], ids=str)
def test_passes_are_the_rows_that_were_swept(options, monkeypatch):
    X, swept, sweep = table(3000)[0], [], design.sweep
    monkeypatch.setattr("polyak.solvers.plan.is_small", lambda *_: False)  # that solver makes no sweeps
    monkeypatch.setattr(design, "sweep", lambda *args: swept.append(len(args[1])) or sweep(*args))
    assert polyak.fit(X, target(Logistic(), X), **options).passes == sum(swept) / len(X) > 2


class Halving(Solver):
    """Reads the rows once for each iterate, whose gap is half the last."""

    name = "halving"

    def iterates(self):
        for k in range(30):
            self.problem.design.visit()
            yield Iterate(np.zeros((1, 2)), 1 + 0.5**k, 0.5**k, self.monitor.goal.allowance(1.0))


@pytest.mark.parametrize(
    ("goal", "budget", "patience", "stop", "passes"),
    [
        (Goal(1e-3), np.inf, np.inf, Stop.CONVERGED, 11),
        (Goal(1e-3), 11, np.inf, Stop.CONVERGED, 11),
        (Goal(1e-3, good_enough=1.2), np.inf, np.inf, Stop.SEPARABLE, 4),
        (Goal(1e-3), 5, np.inf, Stop.BUDGET, 5),
        (Goal(1e-3), np.inf, 6, Stop.SLOW, 6),
        (Goal(1e-12), np.inf, np.inf, Stop.STUCK, 30),
    ],
)
def test_the_driver_says_why_it_stopped(goal, budget, patience, stop, passes):
    problem = problem_of(np.eye(3)[:, :1], np.zeros(3), Squared(), Penalty.of(1))
    monitor = Monitor(goal, budget, problem.design.reads)
    solution = drive(Halving(problem, monitor), patience)
    assert (solution.reason, solution.converged, monitor.passes) == (stop, stop is Stop.CONVERGED, passes)


@pytest.mark.parametrize("solver", [plan.solve_by_plan, plan.lbfgs])
def test_a_quadratic_penalty_on_a_block_of_columns(solver):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 8)) + 5, rng.normal(size=300)
    differences, matrix = np.diff(np.eye(5), 2, axis=0), np.zeros((9, 9))
    matrix[3:8, 3:8] = differences.T @ differences
    penalty = replace(Penalty.of(8), blocks=(QuadraticBlock(slice(3, 8), matrix[3:8, 3:8]),))
    problem, U = problem_of(X, y, Squared(), penalty), np.c_[np.ones(300), X]
    theta = problem.design.centring.uncentred(solver(problem, Monitor(Goal(1e-12)), None).theta)[0]
    np.testing.assert_allclose(theta, np.linalg.solve(U.T @ U / 300 + matrix, U.T @ y / 300), atol=1e-6)


@pytest.mark.parametrize("loss", [Huber(), Huber(0.5), Quantile(0.5), Quantile(0.9)], ids=repr)
@pytest.mark.parametrize(("n", "noise"), [(400, 1.0), (30_000, 1.0), (3000, 1e-3)])
def test_the_size_of_outliers_changes_nothing_under_a_robust_loss(loss, n, noise):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, 3)) * [1, 100, 1]
    clean, wild = X @ [1, 0.02, -1] + noise * rng.normal(size=n), rng.choice([-1, 0, 1], n, p=[0.01, 0.96, 0.03])
    sizes = 30 * max(noise, getattr(loss, "delta", 0) or 0), 1e6, 1e18
    near, *far = (polyak.fit(X, clean + size * wild, loss=loss, inference=None) for size in sizes)
    for model, size in zip(far, sizes[1:], strict=True):
        assert model.converged
        np.testing.assert_allclose(model.predict(X), near.predict(X), atol=0.3 * noise / n**0.5 + 0.004 * noise)
        true = reference.objective(model.loss, X, clean + size * wild, model.theta)
        assert model.objective == pytest.approx(true, rel=1e-9) == model.history.objective[-1]


def test_far_targets_that_the_columns_explain_are_not_pulled_in():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 4, 2000)
    y = 3 * x + rng.normal(size=2000)
    model = polyak.fit(x[:, None], y, loss="quantile")
    best = reference.minimum(model.loss, x[:, None], y, model.theta)
    assert model.converged and reference.objective(model.loss, x[:, None], y, model.theta) <= best * (1 + 1e-6)


def test_outliers_do_not_flatten_a_robust_path():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    y = np.where(rng.random(3000) < 0.02, 1e10, X @ [1, -1, 0, 0] + rng.normal(size=3000))
    weakest = polyak.path(X, y, loss="huber", strengths=[0.1, 0.01, 1e-4], folds=None).models[-1]
    np.testing.assert_allclose(weakest.coef, [1, -1, 0, 0], atol=0.07)


@pytest.mark.parametrize("light", ["a level", "the reference"])
@pytest.mark.parametrize("family", [sm.families.Binomial(), sm.families.Poisson()], ids=["logistic", "poisson"])
def test_coefficients_that_rest_on_light_rows_are_as_precise_as_the_others(family, light):
    rng = np.random.default_rng(3)
    X, group = rng.normal(size=(80_000, 8)), rng.random(80_000) < 0.02
    X[:, 0] = group if light == "a level" else ~group
    mean = family.link.inverse(X @ np.r_[1.5, np.full(7, 0.2)] - 1)
    is_logistic, weights = isinstance(family, sm.families.Binomial), np.where(group, 1e-5, 1)
    y = rng.binomial(1, mean) if is_logistic else rng.poisson(mean)
    model = polyak.fit(X, y, loss="logistic" if is_logistic else "poisson", weights=weights)
    exact = sm.GLM(y, sm.add_constant(X), family, var_weights=weights).fit(tol=1e-12, tol_criterion="params")
    assert np.max(np.abs(model.coef - exact.params[1:]) / model.stderr) < 0.05


@pytest.mark.parametrize("penalty", [{"l2": 0.01}, {"l1": 0.01}, {"l2": 0.01, "lower": 0}, {}], ids=str)
@pytest.mark.parametrize("loss", [Hinge(), Quantile(0.8)], ids=repr)
def test_the_judge_sees_a_small_gap_at_a_kink(loss, penalty):
    X = np.random.default_rng(0).normal(size=(1500, 6))
    y, sizes = target(loss, X), {name: penalty.get(name, 0.0) for name in ("l2", "l1")}
    best = polyak.fit(X, y, loss=loss, tol=1e-10, **penalty)
    rough = best.theta * 1.01
    assert reference.objective(loss, X, y, rough, **sizes) > best.objective * (1 + 1e-6)
    assert reference.minimum(loss, X, y, rough, **penalty) == pytest.approx(best.objective, rel=1e-8)
