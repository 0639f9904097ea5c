"""No guarantee may lie significantly below the error of our own SGD."""

import numpy as np
import pytest
from designs import Design
from quadratics import huber

import polyak
from polyak import bounds
from polyak.api.guarantees import constants, guarantee
from polyak.bounds.forms import FORMS
from polyak.errors import InputError


def assert_above(known, steps, n, quantity, errors, **options):
    """Hold every form of every theorem that applies above the mean of `errors` less four standard errors."""
    floor, tried = errors.mean(axis=0) - 4 * errors.std(axis=0) / np.sqrt(len(errors)), set()
    for name, form in FORMS.items():
        for theorem in form.theorems if form.guaranteed else ():
            try:
                curve = bounds.curve(known, steps, n, theorem=theorem, form=name, quantity=quantity, **options)
            except InputError:
                continue
            assert np.all(curve.values >= floor * (1 - 1e-9)), (theorem, name, quantity, known, steps)
            tried.add(theorem)
    return tried


def fitted_errors(design, optimum, method, passes, runs=12):
    """[run, distance or gap]."""
    fits = (polyak.fit(**design.arguments, method=method, passes=passes, seed=s, inference=None) for s in range(runs))
    return np.array([design.errors(design.parameters(model), optimum) for model in fits])


@pytest.mark.parametrize("centre", [0, 5])
@pytest.mark.parametrize(
    ("loss", "penalty", "radius", "theorems"),
    [
        ("huber", {}, None, {4, 5, 6, 7}),
        ("huber", {"l2": 0.5}, None, {4, 6}),
        ("huber", {"l2": 0.5, "intercept": False}, 3.0, {1, 2}),
        ("logistic", {}, None, {4, 5, 6, 7}),
        ("logistic", {"l2": (0.5, 0)}, None, {4, 6}),
        ("logistic", {"l2": 0.5, "intercept": False}, None, {1, 3, 4, 6}),
        ("ridged", {"l2": 0.5}, None, {1, 3, 4, 6}),
    ],
)
def test_bounds_hold_for_fits(loss, penalty, radius, theorems, centre):
    rng, tried = np.random.default_rng([centre, *map(ord, loss)]), set()
    for average in (False, True):
        design = Design.random(loss, rng.integers(1000), centre, **penalty)
        measured = constants(**design.arguments, radius=radius)
        known, optimum = measured.assumptions, design.parameters(measured.optimum)
        steps, batch = (10 ** rng.uniform(-1, 0.5) / known.L, rng.choice([0, 0.3, 0.5, 0.7, 1])), rng.choice([1, 4])
        errors = fitted_errors(design, optimum, polyak.SGD(*steps, average, batch, radius), passes=3)
        for measure, column in zip(("dist2", "gap"), errors.T, strict=True):
            quantity = f"{measure}_{'avg' if average else 'last'}"
            tried |= assert_above(known, steps, [180 // batch], quantity, column, batch=batch)
    assert tried == theorems


@pytest.mark.parametrize("seed", range(6))
def test_bounds_hold_for_minimize(seed):
    rng = np.random.default_rng(seed)
    width, noise, start, C = 10 ** rng.uniform(-1, 0.7, 4)
    (f, slope), alpha = huber(width), rng.choice([0, 0.3, 0.5, 0.7, 1])

    # The coordinates are independent, so each is a run of its own.
    def gradient(theta, rng):
        return slope(theta) + rng.uniform(-noise, noise, len(theta))

    runs = polyak.minimize(gradient, np.full(400, start), polyak.SGD(C, alpha), 300, checkpoints=[1, 2, 5, 30, 300])
    known = bounds.Assumptions(delta0=start**2, L=1, sigma=noise / np.sqrt(3), B=width + noise)
    assert assert_above(known, (C, alpha), runs.checkpoints, "gap_last", f(runs.last_path.T)) == {4, 5}
    assert assert_above(known, (C, alpha), runs.checkpoints, "gap_avg", f(runs.x_path.T)) == {6, 7}


def test_taking_the_ridge_for_mu_is_caught():
    """With a free intercept and uncentred columns the ridge is not mu, and these tests can tell."""
    design = Design.random("ridged", 0, centre=10, l2=1.0)
    design.y = (design.X[:, 0] > 9).astype(float)
    measured = constants(**design.arguments)
    steps = (0.5 / measured["L"].value, 0.0)
    errors = fitted_errors(
        design, design.parameters(measured.optimum), polyak.SGD(*steps, False, 60), passes=1500, runs=1
    )
    assert_above(measured.assumptions, steps, [1500], "dist2_last", errors[:, 0], batch=60)
    wishful = bounds.Assumptions(**{**vars(measured.assumptions), "mu": 1.0})
    with pytest.raises(AssertionError):
        assert_above(wishful, steps, [1500], "dist2_last", errors[:, 0], batch=60)


@pytest.mark.parametrize(
    "method",
    [
        polyak.SGD(0.05, 0.5),
        polyak.SGD(0.05, 0.5, average=False, batch=7),
        polyak.SGD(lambda k: 1 / (k + 20), average_from=50),
        polyak.SGD(0.2, 0.3, precondition=True, sampling="importance", include_newest=True),
    ],
)
def test_a_guarantee_describes_the_fit(method):
    design = Design.random("ridged", 1, l2=0.2)
    report = guarantee(**design.arguments, method=method, passes=4, seed=3, replications=5)
    optimum = design.parameters(report.constants.optimum)
    for replication in (0, 4):
        model = polyak.fit(**design.arguments, method=method, passes=4, seed=3 + replication, inference=None)
        assert report.errors[replication, -1] == pytest.approx(design.errors(design.parameters(model), optimum)[1])
        assert np.array_equal(model.theta, report.model.theta) == (replication == 0)
    assert report.bound.n == 4 * -(-60 // method.batch) + method.include_newest
    assert np.all(report.observed <= report.curve.values)
    drawn = report.plot().axes[0].lines
    assert np.array_equal(drawn[0].get_ydata(), report.curve.values)
    assert np.array_equal(drawn[-1].get_ydata(), report.observed)


def test_an_automatic_step_is_planned_and_a_short_batch_counts():
    design = Design.random("squared", 2)
    report = guarantee(**design.arguments, method=polyak.SGD(batch=7), passes=2, quantity="dist2_avg")
    known, asked = report.constants.assumptions, {"n": 18, "quantity": "dist2_avg", "batch": 4}
    steps = (report.model.details["step"], 2 / 3)
    assert steps[0] == bounds.plan(known, alpha=2 / 3, **asked).C
    assert report.bound == bounds.bound(known, steps, **asked)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "auto"}, "not the method auto"),
        ({"method": polyak.AdaGrad()}, "not the method adagrad"),
        ({"method": polyak.SGD(sampling="shuffle")}, "independent"),
        ({"method": polyak.SGD(sampling="stratified")}, "independent"),
        ({"confidence": 1}, "confidence"),
        ({"method": polyak.SGD(implicit=True)}, "implicit"),
        ({"method": polyak.SGD(average_power=1)}, "equal weights"),
        ({"method": polyak.SGD(radius=50)}, "not projected"),
        ({"method": polyak.SGD(0.1, average_from=999)}, "leaves no average"),
        ({"passes": None}, "passes"),
        ({"tol": 1e-3}, "random number of steps"),
        ({"l1": 0.1}, "l1"),
        ({"quantity": "gap_last"}, "average=False"),
        ({"quantity": "dist2_avg", "loss": "logistic"}, "strong convexity"),
    ],
)
def test_a_fit_outside_the_theorems_is_told_why(options, cause):
    design = Design.random("logistic", 3)
    with pytest.raises(InputError, match=cause):
        guarantee(design.X, design.y, **{"method": polyak.SGD(), "passes": 2, **options})


def test_data_on_disk_has_constants_but_no_guarantee(tmp_path, monkeypatch):
    design, file = Design.random("squared", 4), tmp_path / "rows.csv"
    np.savetxt(file, np.column_stack([design.y, design.X]), delimiter=",", header="y,a,b", comments="")
    monkeypatch.setattr("polyak.io.spool.MEMORY_BUDGET", 0)
    assert constants(file, target="y")["mu"].value == pytest.approx(constants(design.X, design.y)["mu"].value)
    with pytest.raises(InputError, match="a block at a time"):
        guarantee(file, target="y", method=polyak.SGD(0.1), passes=1)
