"""No guarantee is below an exact error, changes with the units, or comes out as NaN."""

import math
from dataclasses import replace

import numpy as np
import pytest
from quadratics import Quadratic, errors_over_all_paths, huber, power_steps

from polyak.bounds import Assumptions, bound, curve
from polyak.bounds.forms import FORMS

GUARANTEES = [(theorem, name) for name, form in FORMS.items() if form.guaranteed for theorem in form.theorems]
EVERY_FORM = [(theorem, name) for name, form in FORMS.items() for theorem in form.theorems]


def assert_holds(known, steps, errors, theorems, forms=("recursion", "strided", "closed"), **options):
    n = np.arange(options.get("average_from", 0) + 1, len(errors["gap_last"]) + 1)
    for theorem, form in GUARANTEES:
        if theorem in theorems and form in forms:
            result = curve(known, steps, n, theorem=theorem, form=form, **options)
            assert np.all(result.values >= errors[result.quantity][n - 1] * (1 - 1e-9)), (theorem, form, known, steps)


def random_power_law(rng, L):
    return 10 ** rng.uniform(-2, 1.2) / L, rng.choice([0, 0.5, 1, rng.uniform()])


@pytest.mark.parametrize("seed", range(40))
def test_power_laws_on_quadratics(seed):
    rng = np.random.default_rng(seed)
    problem = Quadratic.random(rng)
    known = problem.assumptions()
    steps = random_power_law(rng, known.L)
    errors = problem.errors(power_steps(*steps, 40))
    assert_holds(known, steps, errors, [1, 3, 4, 6, 8], forms=FORMS)
    assert_holds(problem.assumptions(smooth_samples=False), steps, errors, [1], forms=FORMS)
    for quantity, exact in errors.items():
        assert bound(known, steps, 40, quantity=quantity).value >= exact[-1] * (1 - 1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_irregular_steps_with_batches_and_a_delayed_average(seed):
    rng = np.random.default_rng(seed)
    problem, delay = Quadratic.random(rng), int(rng.integers(30))
    known = problem.assumptions()
    steps = 10 ** rng.uniform(-2, 0.5, 40) / known.L
    errors = problem.paired().errors(steps, average_from=delay)
    assert_holds(known, steps, errors, [1, 4], forms=["recursion"], batch=2)
    assert_holds(known, steps, errors, [3, 6, 8], forms=["recursion"], batch=2, average_from=delay)


@pytest.mark.parametrize("seed", range(25))
def test_problems_that_are_not_quadratic(seed):
    rng = np.random.default_rng(seed)
    width, noise, start = 10 ** rng.uniform(-1, 1, 3)
    law = random_power_law(rng, 1)
    steps = power_steps(*law, 10)

    known = Assumptions(delta0=start**2, L=1, sigma=noise, B=width + noise)
    errors = errors_over_all_paths(*huber(width), noise, start, steps)
    assert_holds(known, law, errors, [4, 5, 6, 7])
    assert_holds(replace(known, L=None), law, errors, [5])

    known = Assumptions(delta0=start**2, mu=1, L=1, sigma=noise, B=start + noise, projected=True)
    assert_holds(known, law, errors_over_all_paths(np.square, np.positive, noise, start, steps, radius=start), [1, 2])

    known = Assumptions(delta0=start**2, mu=0.5, L=1.5, sigma=noise, M=0.5, tau=noise, trace=noise**2)
    errors = errors_over_all_paths(np.square, lambda theta: theta + (1 - np.cos(theta)) / 2, noise, start, steps)
    assert_holds(known, law, errors, [1, 3])


def test_theorem_1_is_exact_for_additive_noise():
    problem = Quadratic(np.full(2, 3.0), np.array([2.0, -2.0]), 5.0)
    result = curve(problem.assumptions(), (1, 0.6), np.arange(1, 201), theorem=1)
    np.testing.assert_allclose(result.values, problem.errors(power_steps(1, 0.6, 200))["dist2_last"], rtol=1e-10)


def test_batches_shrink_the_fourth_moment_no_more_than_they_should():
    problem = Quadratic(np.ones(4), np.array([3.0, -1, -1, -1]), 0)
    known = replace(problem.assumptions(), tau=np.mean(problem.noises**4) ** 0.25)
    assert known.constants(batch=2).tau ** 4 == pytest.approx(np.mean(problem.paired().noises ** 4))


def in_other_units(theorem, form, alpha, a, s):
    """The bound for a·f(θ/s), taken back to the units of f."""
    slope, curvature = a / s, a / s**2
    known = Assumptions(
        delta0=2 * s**2, w0=5 * s**4, trace=3 * s**2, mu=0.4 * curvature, L=1.5 * curvature,
        M=0.3 * a / s**3 * (theorem != 8), sigma=slope, tau=1.2 * slope, B=3 * slope,
    )  # fmt: skip
    result = curve(known, ((0.6 if theorem == 8 else 0.8) / curvature, alpha), [1, 7, 1500], theorem=theorem, form=form)
    return result.values / (a if result.quantity.startswith("gap") else s**2)


@pytest.mark.parametrize("alpha", [0.4, 1])
@pytest.mark.parametrize(("theorem", "form"), GUARANTEES)
def test_guarantees_do_not_depend_on_units(theorem, form, alpha):
    plain = in_other_units(theorem, form, alpha, 1, 1)
    assert np.isfinite(plain).all()
    np.testing.assert_allclose(in_other_units(theorem, form, alpha, 7e3, 3e-2), plain, rtol=1e-9)


@pytest.mark.parametrize("theorem", [2, 5, 7])
def test_three_printed_forms_depend_on_units(theorem):
    plain, scaled = (in_other_units(theorem, "printed", 0.4, *units)[-1] for units in [(1, 1), (7e3, 3e-2)])
    assert scaled != pytest.approx(plain, rel=0.1)


@pytest.mark.parametrize(("theorem", "form"), EVERY_FORM)
def test_extreme_constants_never_give_nan(theorem, form):
    rng = np.random.default_rng(theorem)
    for _ in range(30):
        names = ["delta0", "sigma", "B", "M", "tau"]
        mu, L = np.sort(rng.choice([1e-200, 1, 1e200], 2))
        known = Assumptions(mu=mu, L=L, **dict(zip(names, rng.choice([0, 1e-200, 1, 1e200], 5), strict=True)))
        known = replace(known, M=0) if theorem == 8 else known
        steps = rng.choice([1e-200, 1, 1e3, 1e200]), rng.choice([0.5, 1])
        assert np.all(curve(known, steps, [1, 2, 20], theorem=theorem, form=form).values >= 0), (known, steps)


@pytest.mark.parametrize("form", ["recursion", "strided", "closed"])
@pytest.mark.parametrize("theorem", [1, 4, 6])
def test_overflow_is_infinite_unless_there_is_no_error_to_amplify(theorem, form):
    known = Assumptions(delta0=1, mu=1, L=1, sigma=0)
    assert bound(known, (1e3, 0.1), 500, theorem=theorem, form=form).value == math.inf
    assert bound(replace(known, delta0=0), (1e3, 0.1), 500, theorem=theorem, form=form).value == 0
