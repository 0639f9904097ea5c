"""Choosing a theorem, the ways to give steps, refusals, rates and the Cramér-Rao term."""

import math
from dataclasses import replace

import numpy as np
import pytest
from quadratics import Quadratic, power_steps

from polyak.bounds import Assumptions, PowerLaw, bound, cramer_rao, curve, rate
from polyak.errors import InputError

STRONG = Assumptions(delta0=1, mu=0.1, L=1, sigma=1, M=0)


@pytest.mark.parametrize(
    "steps", [PowerLaw(2, 0.5), power_steps(2, 0.5, 80), list(power_steps(2, 0.5, 50)), lambda k: 2 / np.sqrt(k)]
)
def test_every_way_to_give_steps_agrees(steps):
    assert bound(STRONG, steps, 50).value == pytest.approx(bound(STRONG, (2, 0.5), 50).value)


def test_step_functions_may_be_written_for_one_k():
    capped = np.minimum(0.3, power_steps(1, 0.5, 50))
    assert bound(STRONG, lambda k: min(0.3, 1 / math.sqrt(k)), 50).value == pytest.approx(
        bound(STRONG, capped, 50).value
    )
    assert bound(STRONG, lambda k: 0.3, 50) == bound(STRONG, (0.3, 0), 50)


def test_the_tightest_theorem_is_chosen_for_each_n():
    known, n = replace(STRONG, mu=0.01, M=1e-9, tau=1), [10, 200_000]
    best = curve(known, (1, 0.6), n, quantity="gap_avg")
    each = [curve(known, (1, 0.6), n, quantity="gap_avg", theorem=theorem).values for theorem in (3, 6)]
    np.testing.assert_array_equal(best.values, np.min(each, axis=0))
    assert list(best.theorems) == list(np.array([3, 6])[np.argmin(each, axis=0)])
    assert bound(known, (1, 0.6), 10, quantity="gap_avg").theorem == 6
    assert bound(replace(known, mu=0.5), (1, 0.6), 200_000, quantity="gap_avg").theorem == 3


def test_theorem_2_is_chosen_only_for_projected_iterates():
    known = Assumptions(delta0=1, mu=1, B=2)
    assert bound(replace(known, projected=True), (1, 0.5), 100).theorem == 2
    with pytest.raises(InputError, match="Theorem 2 needs projected iterates"):
        bound(known, (1, 0.5), 100)


def test_weaker_constants_stand_in_for_missing_ones():
    implied = Assumptions(delta0=3, mu=0.5, L=1, M=1, B=2)
    stated = replace(implied, sigma=2, tau=2, trace=16, w0=9)
    assert bound(implied, (1, 0.6), 5000, theorem=3) == bound(stated, (1, 0.6), 5000, theorem=3)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"mu": -1}, {}, "mu must be"),
        ({"sigma": math.nan}, {}, "sigma must be"),
        ({"L": 0}, {}, "L must be"),
        ({"delta0": None}, {}, "delta0 must be"),
        ({"mu": 2}, {}, "mu = 2 exceeds L = 1"),
        ({"mu": 0}, {"theorem": 1}, r"Theorem 1 needs mu \(strong convexity\)"),
        ({"sigma": None}, {}, "no theorem bounds dist2_last.*Theorem 1 needs sigma"),
        ({"mu": None}, {"quantity": "dist2_avg"}, "Theorem 3 needs mu"),
        ({"M": 1}, {"theorem": 3}, "needs tau"),
        ({"smooth_samples": False}, {"theorem": 4}, "smoothness of every sample"),
        ({"projected": True}, {"theorem": 6}, "not projected"),
        ({}, {"theorem": 9}, "from 1 to 8"),
        ({"M": 1}, {"theorem": 8}, "M = 0"),
        ({"mu": None}, {"theorem": 8}, "needs residual.*and dimension"),
        ({}, {"confidence": 99}, "confidence must"),
        ({}, {"confidence": 0.9, "form": "closed"}, "only the mean"),
        ({}, {"theorem": 3, "form": "closed"}, "Theorem 3 has no closed form"),
        ({}, {"theorem": 1, "quantity": "gap_avg"}, "about the last iterate"),
        ({}, {"form": "printed"}, "name a theorem"),
        ({}, {"form": "exact"}, "unknown form"),
        ({}, {"quantity": "loss"}, "unknown quantity"),
        ({}, {"theorem": 4, "form": "printed", "steps": (1, 0.4)}, "alpha of at least 1/2"),
        ({}, {"n": 0}, "n must be"),
        ({}, {"n": 2.5}, "n must be"),
        ({}, {"n": 1e12}, "use the strided form"),
        ({}, {"batch": 0}, "batch must be"),
        ({}, {"steps": (0, 0.5)}, "C must be"),
        ({}, {"steps": (1, 1.5)}, "alpha must"),
        ({}, {"steps": 0.1}, "steps must be"),
        ({}, {"steps": [1.0, 0.5]}, "the array holds 2"),
        ({}, {"steps": lambda k: 4 - k}, "step 4 is 0"),
        ({}, {"steps": np.ones(10), "form": "closed"}, r"given as \(C, alpha\)"),
        ({}, {"average_from": 3}, "about the last iterate"),
        ({}, {"theorem": 3, "average_from": 10}, "nothing to average"),
        ({}, {"theorem": 6, "average_from": 3, "form": "closed"}, "averages from the start"),
    ],
)
def test_refusals_name_their_cause(changes, options, message):
    with pytest.raises(InputError, match=message):
        bound(replace(STRONG, **changes), **{"steps": (1, 0.5), "n": 10, **options})


@pytest.mark.parametrize(
    ("alpha", "row"),
    [
        (0.2, [0.2, 0.2, 0.4, None, None, None, 0.2]),
        (0.4, [0.4, 0.4, 0.8, None, 0.1, None, 0.4]),
        (0.6, [0.6, 0.6, 1, 0.3, 0.3, 0.4, 0.4]),
        (0.8, [0.8, 0.8, 1, 0.2, 0.2, 0.2, 0.2]),
    ],
)
def test_table_1(alpha, row):
    assert [rate(theorem, alpha) for theorem in range(1, 8)] == pytest.approx(row)
    assert rate(3, alpha, quadratic=True) == 1


@pytest.mark.parametrize("alpha", [0.3, 0.7])
@pytest.mark.parametrize("theorem", [1, 2, 4, 5, 6, 7])
def test_closed_forms_fall_at_the_improved_rates(theorem, alpha):
    known = Assumptions(delta0=1, mu=1, L=1, sigma=1, B=2)
    early, late = curve(known, (0.5, alpha), [1e14, 1e15], theorem=theorem, form="closed").values
    expected = rate(theorem, alpha, improved=True)
    if expected is None:
        assert late == math.inf
    else:
        assert math.log10(early / late) == pytest.approx(expected, abs=0.04)


def test_cramer_rao_term():
    hessian, covariance = np.array([[2.0, 1], [1, 3]]), np.array([[1.0, -0.5], [-0.5, 4]])
    inverse = np.linalg.inv(hessian)
    assert cramer_rao(hessian, covariance, 10) == pytest.approx(np.trace(inverse @ covariance @ inverse) / 10)
    exact = Quadratic(np.full(2, 2.0), np.array([3.0, -3]), 0).errors(power_steps(0.5, 0.6, 3000))["dist2_avg"][-1]
    assert cramer_rao(2, 9, 3000) == pytest.approx(exact, rel=0.05)
    with pytest.raises(InputError, match="positive definite"):
        cramer_rao(np.ones((2, 2)), covariance)
