"""The lasso's active-set method: its factor, its coarse prices, and its proofs on awkward columns."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import ElasticNet
from support import reference

import polyak
from polyak.engine.losses import Logistic
from polyak.io.arrays import matrix_rows
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.design import Design
from polyak.solvers import pricing
from polyak.solvers.face import FaceFactor


def plain_descent(hessian, point, gradient, l1):
    """Follow Newton's step on the face to the first zero, drop that parameter, and go on."""
    point, signs, members = point.copy(), np.sign(np.where(point, point, -gradient)), np.arange(len(point))
    pull = gradient + l1 * signs
    while True:
        step = -np.linalg.solve(hessian[np.ix_(members, members)], pull[members])
        walls = np.where(signs[members] * step < 0, -point[members] / step, np.inf)
        length = min(walls.min(), 1)
        point[members] += length * step
        pull += length * hessian[:, members] @ step
        if length == 1:
            return point, members
        members = members[walls > length]


@pytest.mark.parametrize("seed", range(5))
def test_the_factor_follows_its_members(seed):
    rng = np.random.default_rng(seed)
    A, l1, face = rng.normal(size=(60, 30)), np.full(30, 5.0), FaceFactor(30)
    hessian, point, gradient = A.T @ A, rng.normal(size=30) * (rng.random(30) < 0.7), 20 * rng.normal(size=30)
    for entrants in np.split(rng.permutation(30), [4, 5, 20]):
        face.admit(entrants, hessian[np.ix_(entrants, face.members)], hessian[np.ix_(entrants, entrants)])
    (end, fall), (expected, members) = face.descend(point, gradient, l1), plain_descent(hessian, point, gradient, l1)
    assert sorted(face.members) == list(members) and len(members) < 28
    np.testing.assert_allclose(end, expected, atol=1e-7)
    step, root = end - point, np.triu(face.root[: face.size, : face.size])
    assert -fall == pytest.approx(step @ (gradient + hessian @ step / 2) + l1 @ (np.abs(end) - np.abs(point)))
    np.testing.assert_allclose(root.T @ root, hessian[np.ix_(face.members, face.members)], atol=1e-7)


@pytest.mark.parametrize("unit", [1.0, 1e30])
def test_coarse_prices_are_within_their_bound_in_any_units(unit, monkeypatch):
    monkeypatch.setattr(pricing, "_FEWEST_VALUES", 0)
    rng = np.random.default_rng(0)
    X = (rng.standard_t(2, size=(203, 50)) + 1e4 * (rng.random(50) < 0.3)) * np.geomspace(1e-8, 1e8 * unit, 50)
    design = Design(MemorySource(Block(matrix_rows(X), np.zeros(203))))
    prices, centred = pricing.Pricing(design), np.c_[np.ones(203), X - design.centring.centre]
    for row_slopes in rng.normal(size=(8, 203)):
        (slopes,), doubt = prices(row_slopes)
        sizes = np.linalg.norm(centred, axis=0) * np.linalg.norm(row_slopes)
        assert (np.abs(slopes - row_slopes @ centred) <= doubt + 1e-10 * sizes).all() and (doubt <= sizes / 200).all()
    assert (prices.coarse is None) == (unit > 1)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("l2", [0.0, 0.02])
def test_a_saturated_path_with_repeated_columns_is_proved_and_its_proofs_are_true(form, l2, monkeypatch):
    monkeypatch.setattr(pricing, "_FEWEST_VALUES", 0)
    rng = np.random.default_rng(1)
    X = rng.normal(size=(40, 300)) + rng.normal(size=(40, 1))
    X[:, 10:15], X[:, 15] = -X[:, :5], 0
    y, weights = X[:, :5] @ rng.normal(size=5) + rng.normal(size=40), rng.uniform(0.5, 2, 40)
    path = polyak.path(form(X), y, l2=l2, weights=weights, strengths=25, ratio=2e-3, standardize=False, folds=None)
    assert all(model.certified and "coefficients in use" in model.method for model in path.models)
    for model in path.models[4::5]:
        peer = ElasticNet(model.l1 + l2, l1_ratio=model.l1 / (model.l1 + l2), tol=1e-12, max_iter=10**6)
        theta = np.r_[peer.fit(X, y, weights).intercept_, peer.coef_][None]
        ours, least = (
            reference.objective(model.loss, X, y, at, l1=model.l1, l2=l2, weights=weights)
            for at in (model.theta, theta)
        )
        assert ours <= least * (1 + model.gap + 1e-12) and model.gap <= 1e-6


def test_a_logistic_path_with_an_exempt_column_meets_the_conditions_of_an_optimum():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(80, 400))
    y = (X[:, :3].sum(axis=1) + rng.logistic(size=80) > 0).astype(int)
    for model in polyak.path(X, y, loss=Logistic(), exempt=[7], strengths=15, folds=None).models:
        slopes, l1 = X.T @ (model.predict(X) - y) / 80, model.l1
        excess = np.where(model.coef, np.abs(slopes + l1 * np.sign(model.coef)), np.abs(slopes) - l1)
        assert model.converged and model.coef[7] and excess.max() < 1e-4 * l1.max()
