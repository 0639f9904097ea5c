"""The system that eliminates wide categories, against the dense Hessian."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from polyak.engine.losses import Poisson, Squared
from polyak.engine.rows import Coded, frozen
from polyak.features.dataset import Category
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.driver import drive
from polyak.solvers.goal import Goal
from polyak.solvers.monitor import Monitor
from polyak.solvers.wide.laplacian import LaplacianFactor
from polyak.solvers.wide.newton import Elimination, first_system
from polyak.solvers.wide.system import WideSystem


def wide_problem(levels, ridges, loss, seed=0):
    """Return the problem and its centred rows as a sparse matrix. `levels` is [row, category]."""
    rng, size = np.random.default_rng(seed), len(levels)
    starts = 2 + np.r_[0, np.cumsum(levels.max(axis=0) + 1)]
    numbers, codes = rng.normal(size=(size, 2)) + levels[:, :1] % 3, levels + starts[:-1]
    y = rng.poisson(3 + levels[:, 1] % 5) + 1.0
    block = Block(
        Coded(frozen(numbers), frozen(codes, np.uint32), int(starts[-1])), frozen(y), frozen(rng.random(size) + 1)
    )
    spans = zip(starts.tolist(), starts[1:].tolist(), ridges, strict=False)
    categories = [Category(str(a), a, b, None, shrunk=ridge > 0, absorbed=not ridge) for a, b, ridge in spans]
    penalty = Penalty.of(starts[-1], np.repeat([0, *ridges], np.diff([0, *starts])))
    problem = Problem.of(MemorySource(block), loss, penalty, categories=categories)
    ones = scipy.sparse.csr_array((np.ones(codes.size), codes.ravel() - 2, np.arange(size + 1) * len(ridges)))
    return problem, scipy.sparse.hstack([np.c_[np.ones(size), numbers - problem.design.centring.centre[:2]], ones])


def hessian_of(problem, rows, curvatures=1.0):
    weights = problem.design.source.resident.weights * curvatures / problem.design.weight
    return (rows.T @ (rows * weights[:, None])).toarray() + np.diag(problem.penalty.l2)


@pytest.mark.parametrize("sizes", [(40, 9, 5), (5, 40, 9), (9, 5, 40)])
def test_solves_are_those_of_the_dense_hessian(sizes):
    rng = np.random.default_rng(0)
    problem, rows = wide_problem(rng.integers(sizes, size=(600, 3)), [0.01, 0.1, 0.02], Poisson())
    theta = rng.normal(size=problem.free.shape) / 5
    system, hessian = WideSystem(problem, theta), hessian_of(problem, rows, np.exp(rows @ theta[0]))
    np.testing.assert_allclose(system.point.gradient, problem.evaluate(theta).gradient, atol=1e-12)
    right = rng.normal(size=(5, theta.size))
    np.testing.assert_allclose(system.solve(right, 1e-14), np.linalg.solve(hessian, right.T).T, atol=1e-3)
    np.testing.assert_allclose(np.linalg.inv(system.schur), np.linalg.inv(hessian)[:3, :3], rtol=1e-6)
    weaker = replace(problem, penalty=problem.penalty.with_l2(problem.penalty.l2 / 10))
    np.testing.assert_allclose(system.with_penalty(weaker.penalty).schur, WideSystem(weaker, theta).schur, atol=1e-7)


@pytest.mark.parametrize("ridge", [0.0, 1e-7])
def test_a_long_chain_of_groups_takes_few_passes_and_its_gap_is_honest(ridge):
    rng = np.random.default_rng(0)
    worker = np.arange(2400) // 4
    firm = np.minimum(worker // 2 + rng.integers(3, size=2400), 299)
    problem, rows = wide_problem(np.c_[worker, firm, rng.integers(4, size=2400)], [ridge] * 3, Squared())
    monitor = Monitor(Goal(1e-9), reads=problem.design.reads)
    solution = drive(Elimination(first_system(problem, monitor, None), monitor))
    assert solution.converged
    assert monitor.passes < 50  # conjugate gradients alone take some 600
    point, hessian = problem.evaluate(solution.theta), hessian_of(problem, rows)
    assert solution.objective == pytest.approx(point.value, rel=1e-12)
    step = np.linalg.solve(hessian + 1e-13 * np.eye(len(hessian)), point.gradient[0])
    assert point.gradient[0] @ step / 2 < 1e-9 * point.value


@pytest.mark.parametrize(("degree", "ridge", "worst"), [(2, 0.0, 1 + 1e-9), (4, 0.0, 30), (4, 0.1, 30)])
def test_the_factor_is_exact_on_a_chain_and_near_on_any_graph(degree, ridge, worst):
    rng = np.random.default_rng(0)
    ends = np.arange(199)[:, None] + np.arange(2) if degree == 2 else rng.integers(200, size=(900, degree))
    weights = np.exp(3 * rng.normal(size=ends.size))
    pairs = scipy.sparse.csr_array((weights, (np.arange(len(ends)).repeat(degree), ends.ravel())))
    dense = pairs.toarray()
    schur = np.diag(dense.sum(axis=0) + ridge) - dense.T @ (dense / (dense.sum(axis=1) + ridge)[:, None])
    inverse = LaplacianFactor.of(pairs, np.full(len(ends), ridge), np.full(200, ridge)).solve(np.eye(200))
    spectrum = np.sort(np.linalg.eigvals(inverse @ schur).real)[0 if ridge else 1 :]
    assert 1 <= spectrum[-1] / spectrum[0] < worst + 1e-5
