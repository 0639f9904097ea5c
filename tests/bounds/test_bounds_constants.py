"""The constants of a data set, against their definitions."""

import numpy as np
import polars as pl
import pytest
from designs import LOSSES as LOSSES_BY_HAND
from designs import Design
from scipy import optimize

import polyak
from polyak.api.guarantees import constants, measure
from polyak.api.guarantees.shapes import shape_within
from polyak.engine.losses import LOSSES, RidgedLogistic
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms
from polyak.errors import InputError
from polyak.io.block import Block

PENALTIES = [{}, {"l2": 0.3}, {"l2": (0.3, 0)}, {"l2": 0.3, "intercept": False}]


def values(measured):
    return {name: constant.value for name, constant in measured.items()}


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", ["squared", "huber", "logistic", "ridged"])
def test_constants_at_the_optimum(loss, penalty):
    design = Design.random(loss, 1, centre=2, **penalty)

    def objective(theta):
        return [part.mean(axis=0) for part in design.samples(theta)[:2]]

    theta = optimize.minimize(objective, np.zeros(design.U.shape[1]), jac=True, tol=1e-12).x
    _, gradients, hessians = design.samples(theta)
    lengths, H = np.linalg.norm(gradients, axis=1), hessians.mean(axis=0)
    expected = {
        "R": np.linalg.norm(design.U, axis=1).max(),
        "delta0": theta @ theta,
        "sigma": np.mean(lengths**2) ** 0.5,
        "tau": np.mean(lengths**4) ** 0.25,
        "trace": np.sum(np.linalg.solve(H, gradients.T) ** 2) / len(lengths),
        "local_mu": np.linalg.eigvalsh(H)[0],
    }
    measured = values(constants(**design.arguments))
    assert {name: measured[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("radius", [None, 6.0])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", ["squared", "huber", "logistic", "ridged"])
def test_limits_hold_at_every_point(loss, penalty, radius):
    design, rng = Design.random(loss, 2, centre=0.5, **penalty), np.random.default_rng(0)
    known = constants(**design.arguments, radius=radius).assumptions.constants()
    for _ in range(40):
        theta, nudge = rng.normal(size=(2, design.U.shape[1]))
        theta *= (radius or 30) * rng.choice([0.02, 0.2, 1]) / np.linalg.norm(theta)
        _, gradients, hessians = design.samples(theta)
        change = np.linalg.norm(design.samples(theta + 1e-4 * nudge)[2] - hessians, 2, axis=(1, 2)).max()
        assert np.linalg.eigvalsh(hessians.mean(axis=0))[0] >= known.mu - 1e-12
        assert np.linalg.eigvalsh(hessians).max() <= known.L + 1e-12
        assert np.linalg.norm(gradients, axis=1).max() <= known.B + 1e-12
        assert change <= known.M * 1e-4 * np.linalg.norm(nudge) + 1e-12


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie", "quantile", "hinge", "squared_hinge"])
def test_other_losses_keep_within_their_limits(name):
    loss, rng = LOSSES[name](), np.random.default_rng(0)
    y = rng.integers(2, size=20).astype(float) if loss.classifies else rng.uniform(0.1, 3, 20)
    offsets, reach = rng.normal(size=20), rng.uniform(0, 3, 20)
    shape = shape_within(loss, Block(None, y, offsets=offsets), reach)
    tile = np.empty((4, 1, 20))
    for share in np.linspace(-1, 1, 21):
        tile[0] = offsets + share * reach
        fill_terms(loss.part, frozen(y), 0.0, tile)
        slopes, curvatures = tile[2:, 0]
        assert np.all(np.abs(slopes) <= shape.slope) and np.isfinite(shape.slope).all()
        assert np.all((shape.least_curvature <= curvatures) & (curvatures <= shape.most_curvature))
    assert np.isfinite(shape.most_curvature).all() != loss.kinked


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_constants_of_a_preconditioned_run(loss, penalty, monkeypatch):
    """They are worked out here in the data's own coordinates, with the preconditioner as a matrix."""
    monkeypatch.setattr("polyak.io.source._LARGEST_BLOCK", 200)
    design = Design.random(loss, 1, centre=30, **penalty)
    design.offset *= 0
    measured = constants(**design.arguments, method="sgd")
    U, best, ridge = design.U, design.parameters(measured.optimum), np.r_[[0] * design.intercept, design.l2]
    start, weights = np.zeros(len(best)), design.weights / design.weights.mean()
    mean = np.average(design.y, weights=weights) if design.intercept else 0.5 * (loss == "logistic")
    start[0], curvature = (mean, 1) if loss == "squared" else (np.log(mean / (1 - mean)), 0.25)
    # The ridge is weighed against a cautious curvature at the start.
    values, slopes, curvatures = LOSSES_BY_HAND[loss][1](design.y, np.full(60, start[0]))
    parabola = np.maximum(curvatures, slopes**2 / (2 * values)).mean()
    metric = U.T * weights @ U / 60 + np.diag(ridge) / parabola
    whiten = np.linalg.inv(np.linalg.cholesky(metric))
    smoothness = weights * np.sum((U @ whiten.T) ** 2, axis=1)
    chances = (1 + smoothness / smoothness.mean()) / 2
    objectives, gradients, hessians = design.samples(best)
    gradients = ((gradients - ridge * best) / chances[:, None] + ridge * best) @ whiten.T
    H, covariance = whiten @ hessians.mean(axis=0) @ whiten.T, gradients.T * chances @ gradients / 60
    expected = {
        "delta0": (best - start) @ metric @ (best - start),
        "gap0": np.mean(design.samples(start)[0] - objectives),
        "sigma": np.trace(covariance) ** 0.5,
        "tau": np.mean(chances * np.vecdot(gradients, gradients) ** 2) ** 0.25,
        "residual": np.linalg.eigvals(np.linalg.solve(H, covariance)).real.max() ** 0.5,
        "L": curvature * np.max(smoothness / chances) + np.linalg.eigvalsh(whiten * ridge @ whiten.T)[-1],
        "local_mu": np.linalg.eigvalsh(H)[0],
        "dimension": len(best),
    }
    if loss == "logistic" and not penalty:
        expected["B"] = np.max(np.sqrt(weights * smoothness) / chances)
    assert {name: measured[name].value for name in expected} == pytest.approx(expected, rel=1e-4)


def test_least_squares_is_exact():
    design = Design.random("squared", 3, centre=4)
    measured, hessians = constants(**design.arguments), design.samples(np.zeros(3))[2]
    assert measured["mu"][:2] == (pytest.approx(np.linalg.eigvalsh(hessians.mean(axis=0))[0]), "exact")
    assert measured["L"][:2] == (pytest.approx(np.linalg.eigvalsh(hessians).max()), "exact")
    assert (measured["M"][:2], measured["B"][:2]) == ((0, "exact"), (None, "unknown"))


def test_logistic_has_the_textbook_constants():
    design = Design.random("logistic", 3)
    measured = values(constants(design.X, design.y))
    R = measured["R"]
    assert [measured[name] for name in "LBM"] == pytest.approx([R**2 / 4, R, R**3 / (6 * np.sqrt(3))])


def test_a_ridge_is_mu_only_if_it_covers_every_parameter():
    design = Design.random("logistic", 4, centre=20)

    def mu(**options):
        return constants(design.X, design.y, l2=0.5, **options)["mu"].value

    assert mu(intercept=False) == pytest.approx(0.5)
    assert mu() is None
    assert mu(intercept=False, exempt=[0]) is None
    assert 0 < mu(loss="squared") < 0.01


def test_sums_and_peaks_combine_across_blocks(monkeypatch):
    design = Design.random("ridged", 5, l2=0.1)
    expected = values(constants(**design.arguments, radius=5))
    monkeypatch.setattr("polyak.io.source._LARGEST_BLOCK", 200)
    assert values(constants(**design.arguments, radius=5)) == pytest.approx(expected, rel=1e-5)


def test_reference_levels_and_aliased_columns_are_left_out():
    design = Design.random("squared", 6)
    group = np.arange(60) % 3
    table = pl.DataFrame({"x": design.X[:, 0], "group": np.array(list("abc"))[group], "y": design.y})
    measured = constants(table, target="y")
    levels = [np.array(list("abc"))[group] == name[-2:].strip("]=") for name in measured.optimum.names[1:]]
    by_hand = np.column_stack([design.X[:, 0], *levels])
    expected = values(constants(by_hand, design.y))
    assert values(measured) == pytest.approx(expected)

    doubled = constants(np.column_stack([by_hand, by_hand[:, 0]]), design.y)
    assert doubled["mu"].value == pytest.approx(expected["mu"])
    assert doubled["L"].value > expected["L"] and doubled["L"].status == "bounded"


def test_wide_data_claims_only_the_ridge(monkeypatch):
    design = Design.random("squared", 7, l2=0.3, intercept=False)
    monkeypatch.setattr(measure, "_MATRIX_LIMIT", 1)
    measured = constants(**design.arguments)
    assert (measured["mu"][:2], measured["trace"].value) == ((0.3, "bounded"), None)


def test_ridged_logistic_has_an_optimum_on_separable_data():
    design = Design.random("ridged", 8)
    design.y = (design.X[:, 0] > 0).astype(float)
    theta = design.parameters(polyak.fit(**design.arguments, tol=1e-12, inference=None))
    np.testing.assert_allclose(design.samples(theta)[1].mean(axis=0), 0, atol=1e-6)
    with pytest.raises(InputError, match="minimiser"):
        constants(design.X, design.y, l2=0)
    with pytest.raises(InputError, match="epsilon"):
        RidgedLogistic(-1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"l1": 0.01}, "l1"),
        ({"lower": 0}, "lower"),
        ({"radius": 0.01}, "must hold the optimum"),
        ({"radius": -1}, "radius"),
        ({"method": "saga"}, "not the method saga"),
        ({"passes": 3}, "passes"),
        ({"kernel": "rbf"}, "linear"),
    ],
)
def test_refusals(options, cause):
    design = Design.random("squared", 9)
    with pytest.raises(InputError, match=cause):
        constants(design.X, design.y, **options)
