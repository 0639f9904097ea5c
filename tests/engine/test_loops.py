"""Each compiled loop against the same sum in NumPy."""

import numpy as np
import pytest
from support import reference
from support.examples import STORAGES, rows_of, target

from polyak.engine.coordinates import cycle
from polyak.engine.gram import gram
from polyak.engine.losses import Logistic, Softmax, Squared
from polyak.engine.order import shuffle
from polyak.engine.rows import frozen
from polyak.engine.select import select_columns, transposed_gram
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.hessian import Hessian, LeverageSampler, choose
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows, block_margins


def example(storage, loss, n=203):
    X, rows = rows_of(storage, n)
    rng = np.random.default_rng(2)
    block = Block(rows, frozen(target(loss, X)), frozen(rng.uniform(0.5, 3, n)), frozen(rng.normal(size=n)))
    problem = Problem.of(MemorySource(block), loss, Penalty.of(37, rng.random(37)))
    return X, block, problem, rng.normal(size=problem.free.shape) / 2


def dense(rows):
    size, width = rows.shape
    return block_margins(Block(rows, frozen(np.zeros(size))), np.eye(width + 1)[1:])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("loss", [Logistic(), Softmax(3)], ids=["logistic", "softmax"])
def test_objective_gradient_and_hessian(storage, loss):
    X, block, problem, theta = example(storage, loss)
    l2, shares, U = problem.penalty.l2, block.weights / block.weights.sum(), np.c_[np.ones(len(X)), X]
    point, plain = problem.evaluate(theta), problem.design.centring.uncentred(theta)
    U[:, 1:] -= problem.design.centring.centre
    assert point.value == pytest.approx(reference.objective(loss, X, block.y, plain, l2[1:], 0, *block[2:4]), rel=1e-13)
    slopes = reference.values_and_slopes(loss, block.y, U @ theta.T + block.offsets[:, None])[1]
    np.testing.assert_allclose(point.gradient, (slopes.T * shares) @ U + l2 * theta, atol=1e-13)

    p = slopes + (block.y[:, None] == np.arange(3) if len(theta) > 1 else block.y[:, None])
    coupling = p[:, :, None] * (np.eye(len(theta)) - p[:, None, :])
    expected = np.einsum("i,iab,ij,ik->ajbk", shares, coupling, U, U, optimize=True).reshape(theta.size, -1)
    np.testing.assert_allclose(problem.design.reduce(Hessian.at(problem, theta).whole), expected, atol=1e-13)
    moments = Hessian.at(problem, theta).moments(problem.design.rows(block))
    np.testing.assert_allclose(moments[0], [expected[0, :38], expected.diagonal()[:38]], atol=1e-13)


@pytest.mark.parametrize("storage", STORAGES)
def test_rows_can_be_cut_picked_joined_and_narrowed(storage):
    X, rows = rows_of(storage)
    picks, columns = np.array([5, 5, 200, 0]), np.array([1, 4, 30])
    joined = type(rows).join([rows.between(10, 20), rows.take(picks)])
    np.testing.assert_array_equal(dense(joined), np.r_[X[10:20], X[picks]])
    np.testing.assert_array_equal(dense(select_columns(rows, columns)), X[:, columns])
    np.testing.assert_array_equal(
        DesignRows.uncentred(Block(rows, frozen(X[:, 0]))).extents()[1], np.abs(X).max(axis=0)
    )
    scale = np.arange(37.0)
    np.testing.assert_allclose(sum(task() for task in transposed_gram(rows, 0 * scale, scale)), X * scale**2 @ X.T)
    U = np.c_[np.ones(4), X[picks]]
    np.testing.assert_allclose(
        gram(rows, picks, np.arange(4), frozen(np.zeros(37))), U.T * np.arange(4) @ U, atol=1e-13
    )


def test_the_sampler_scores_rows_by_both_estimates_of_leverage():
    X, block, problem, theta = example("dense", Squared())
    precision, probe = np.random.default_rng(0).random((2, 38)) / 100
    U = np.c_[np.ones(len(X)), X - problem.design.centring.centre]
    chances = np.minimum(
        1, (block.weights + block.weights.mean() / 10) * (U**2 @ precision + (U @ probe) ** 2) * 19 / 38 / 2
    )
    sampler = LeverageSampler(1, precision, 19, 10**6, 0.0, 0, True, probe)
    (drawn,) = problem.evaluate(theta, sampler).collected
    assert len(drawn.picks)
    np.testing.assert_allclose(drawn.multipliers, 1 / chances[drawn.picks])


def test_draws_and_shuffles_are_fair():
    kept = choose(np.tile([0, 0.25, 1], 20_000), 7)
    np.testing.assert_allclose(np.bincount(kept % 3), [0, 5000, 20_000], rtol=0.04)
    orders = np.tile(np.arange(3), (6000, 1))
    for key, order in enumerate(orders):
        shuffle(order, 3 * key)
    np.testing.assert_allclose(np.unique(orders, axis=0, return_counts=True)[1], [1000] * 6, rtol=0.12)


def test_coordinate_descent():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(9, 6))
    matrix, l1, linear = root.T @ root, rng.random(6), 4 * rng.normal(size=6)
    expected = np.zeros(6)
    for j in [*range(6)] * 3:
        free = expected[j] - (linear[j] + matrix[j] @ expected) / matrix[j, j]
        expected[j] = np.clip(np.sign(free) * max(abs(free) - l1[j] / matrix[j, j], 0), -0.3, 2)
    point = np.zeros(6)
    cycle(matrix, frozen(l1), frozen(np.full(6, -0.3)), frozen(np.full(6, 2.0)), point, linear.copy(), 3, 0.0)
    np.testing.assert_allclose(point, expected, atol=1e-13)
