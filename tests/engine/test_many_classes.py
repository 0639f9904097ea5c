"""The passes and Hessians of a softmax with many classes, against NumPy."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.special import softmax
from support import reference
from support.examples import rows_of

import polyak
from polyak.engine.classes import suits_table
from polyak.engine.losses import Softmax
from polyak.engine.rows import frozen
from polyak.io.arrays import matrix_rows
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.centring import Centring
from polyak.objective.classes import kronecker_gram
from polyak.objective.hessian import Hessian, MomentCollector
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem

CLASSES = 19


def example(storage):
    X, rows = rows_of(storage)
    X, rows = (X[:, :4], matrix_rows(X[:, :4].copy())) if storage == "dense" else (X, rows)
    rng = np.random.default_rng(0)
    block = Block(rows, frozen(rng.integers(CLASSES, size=len(X)), float), frozen(rng.uniform(0.5, 3, len(X))))
    problem = Problem.of(MemorySource(block), Softmax(CLASSES), Penalty.of(X.shape[1]))
    return np.c_[np.ones(len(X)), X - problem.design.centring.centre], block, problem


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize("scale", [1, 300])
def test_a_pass_by_table_gives_the_loss_its_gradient_and_its_diagonal(storage, scale):
    U, block, problem = example(storage)
    theta, shares = scale * np.random.default_rng(1).normal(size=problem.free.shape), block.weights / block.total_weight
    assert suits_table(block.rows, CLASSES)
    point, p = problem.evaluate(theta, MomentCollector(CLASSES, 0.0)), softmax(U @ theta.T, axis=1)
    values, slopes = reference.values_and_slopes(problem.loss, block.y, U @ theta.T)
    assert point.value == pytest.approx(shares @ values, rel=1e-13)
    np.testing.assert_allclose(point.gradient, (slopes.T * shares) @ U, atol=1e-13)
    curvatures = (p * (1 - p)).T * block.weights
    np.testing.assert_allclose(point.collected, np.stack([curvatures @ U, curvatures @ U**2], axis=1), atol=1e-10)


def wide_example():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 36)) * (rng.random((200, 36)) < 0.2)
    X[:, 0] = 50 + rng.normal(size=200)  # which is centred
    block = Block(
        matrix_rows(csr_array(X)), frozen(rng.integers(CLASSES, size=200), float), frozen(1 + rng.random(200))
    )
    problem = Problem.of(MemorySource(block), Softmax(CLASSES), Penalty.of(36))
    problem.design.centring = Centring(frozen(50.0 * (np.arange(36) == 0)))
    return np.c_[np.ones(200), X - problem.design.centring.centre], block, problem


@pytest.mark.parametrize("is_narrow", [True, False])
def test_exact_hessians_and_outer_products_of_either_sign(is_narrow):
    U, block, problem = example("dense") if is_narrow else wide_example()
    rng, rows = np.random.default_rng(1), problem.design.rows(block)
    hessian = Hessian(problem.loss, rng.normal(size=problem.free.shape))
    p = softmax(U @ hessian.theta.T, axis=1)
    coupling = block.weights[:, None, None] * p[:, :, None] * (np.eye(CLASSES) - p[:, None, :])
    expected = np.einsum("iab,ij,ik->ajbk", coupling, U, U, optimize=True)
    np.testing.assert_allclose(hessian.whole(rows), expected.reshape(hessian.theta.size, -1), atol=1e-11)
    if is_narrow:  # or else they are sampled
        np.testing.assert_allclose(hessian.blocks(rows), np.einsum("ajak->ajk", expected), atol=1e-11)
    factors, lines = rng.normal(size=len(U)), (p[:, :, None] * U[:, None]).reshape(len(U), -1)
    np.testing.assert_allclose(kronecker_gram(rows, p.T, factors), (lines.T * factors) @ lines, atol=1e-11)


@pytest.mark.parametrize("l2", [0, 1e-4])
def test_many_classes_take_few_passes(l2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    y = np.argmax(X @ rng.normal(size=(2, 60)) / 2 + rng.gumbel(size=(4000, 60)), axis=1)
    model = polyak.fit(X, y, loss="softmax", l2=l2, inference=None)
    U = np.c_[np.ones(len(y)), X]
    slopes = reference.values_and_slopes(model.loss, y, U @ model.theta.T)[1]
    assert model.converged and model.passes < 20 and len(model.plan) == 1
    np.testing.assert_allclose(slopes.T @ U / len(y) + l2 * model.theta * [0, 1, 1], 0, atol=1e-4)


@pytest.mark.parametrize("penalty", [{"l2": 1e-5}, {"l1": 3e-3}])
def test_classes_with_fewer_rows_than_columns_do_not_stall_the_fit(penalty):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 49))
    y = (X @ rng.normal(size=(49, 40)) / 7 + rng.gumbel(size=(3000, 40)) + np.linspace(0, 3, 40)).argmax(axis=1)
    model = polyak.fit(X, y, loss="softmax", **penalty)
    assert model.converged
    assert model.passes < 150
    slopes = (model.predict(X) - np.eye(40)[y]).T @ X / 3000 + model.l2 * model.coef
    assert np.abs(slopes).max() < model.l1 + 1e-4
