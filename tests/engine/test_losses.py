import math

import numpy as np
import pytest
from support import reference
from support.examples import EVERY_LOSS, SCALAR_LOSSES, name_of, table, target

import polyak
from polyak.engine import machine
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, proximal
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms


def compiled_terms(loss, y, z):
    tile = np.empty((4, outputs(loss.part), len(y)))
    tile[MARGIN] = z.T
    fill_terms(loss.part, frozen(y), 0.0, tile)
    return tile[VALUE, 0], tile[SLOPE].T, tile[CURVATURE].T


def example(loss, spread=3):
    y = target(loss, table()[0])
    return y, np.random.default_rng(1).normal(size=(len(y), outputs(loss.part))) * spread


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
def test_value_and_slope_match_the_reference(loss):
    y, z = example(loss)
    values, slopes = reference.values_and_slopes(loss, y, z)
    ours = compiled_terms(loss, y, z)
    np.testing.assert_allclose(ours[0], values, rtol=1e-12, atol=1e-13)
    np.testing.assert_allclose(ours[1], slopes, rtol=1e-12, atol=1e-13)
    assert ours[0].min() > -1e-13


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
def test_derivatives_match_differences(loss):
    loss = loss.smoothed(0.5)
    y, z = example(loss)
    nudge = 1e-6 * np.eye(z.shape[1])[0]
    here, above, below = (compiled_terms(loss, y, z + k * nudge) for k in (0, 1, -1))
    np.testing.assert_allclose((above[0] - below[0]) / 2e-6, here[1][:, 0], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose((above[1] - below[1])[:, 0] / 2e-6, here[2][:, 0], rtol=1e-5, atol=1e-7)
    assert loss.kinked or here[2].max() <= (loss.max_curvature or np.inf)


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
def test_any_margin_gives_finite_terms(loss):
    y, z = example(loss, spread=1e5)
    assert all(np.isfinite(part).all() for part in compiled_terms(loss, y, z))


@pytest.mark.parametrize("loss", SCALAR_LOSSES, ids=name_of)
@pytest.mark.parametrize("reach", [0.01, 1.0, 1e4])
def test_the_proximal_step_minimises_loss_plus_distance(loss, reach):
    y, z = example(loss)
    for label, centre in zip(y[:30], z[:30, 0], strict=True):
        slope, conjugate = proximal(loss.part, label, centre, reach, centre)
        points = centre - reach * slope + np.array([0, -1e-3, 1e-3])
        values = reference.terms(loss, label, points)[0]
        assert np.argmin(values + (points - centre) ** 2 / (2 * reach)) == 0
        assert conjugate == pytest.approx(slope * points[0] - values[0], abs=1e-6)


def test_elementary_functions_are_accurate():
    rng = np.random.default_rng(0)
    for x in rng.uniform(-700, 700, 200):
        assert machine.exp(x) == pytest.approx(math.exp(x), rel=2e-13)
    for x in 10 ** rng.uniform(-300, 300, 200):
        assert machine.log(x) == pytest.approx(math.log(x), rel=1e-15)
    for x in 10 ** rng.uniform(-20, 0, 100):
        assert machine.log1p_unit(x) == pytest.approx(math.log1p(x), rel=1e-15, abs=0)


def test_a_users_loss_is_compiled_and_minimised():
    class LogCosh(polyak.Loss):
        scale: float = 1.0

        def value(self, y, z):
            return math.log(math.cosh((z - y) / self.scale))

        def slope(self, y, z):
            return math.tanh((z - y) / self.scale) / self.scale

        def curvature(self, y, z):
            return (1 - math.tanh((z - y) / self.scale) ** 2) / self.scale**2

    X = table()[0][:, :3]
    y = target(polyak.Huber(1.0), X)
    residuals = polyak.fit(X, y, loss=LogCosh(2.0)).predict(X) - y
    np.testing.assert_allclose(np.tanh(residuals / 2) @ np.c_[X, np.ones(len(y))], 0, atol=1e-5)
