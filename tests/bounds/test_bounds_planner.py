"""Plans are true, close to the best that brute force finds, and warn of bad steps."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from polyak.bounds import Assumptions, bound, plan, step_warnings
from polyak.errors import InputError

STRONG = Assumptions(delta0=1, mu=0.1, L=1, sigma=1)
PROBLEMS = [
    (STRONG, "dist2_last"),
    (replace(STRONG, M=0.5, tau=1.5), "dist2_avg"),
    (Assumptions(delta0=1e-6, mu=300, B=2, projected=True), "dist2_last"),
    (Assumptions(delta0=50, L=0.01, sigma=3), "gap_last"),
    (Assumptions(delta0=1e4, B=0.1), "gap_avg"),
]


@pytest.mark.parametrize(("known", "quantity"), PROBLEMS)
def test_plan_for_a_budget_is_true_and_as_good_as_brute_force(known, quantity):
    best = plan(known, n=3000, quantity=quantity)

    def recursion(steps):
        return bound(known, steps, 3000, quantity=quantity).value

    assert recursion(best.steps) * (1 - 1e-9) <= best.bound.value <= 1.02 * recursion(best.steps)
    rivals = [(best.C * factor, alpha) for factor in np.geomspace(1e-3, 1e3, 37) for alpha in (0, 0.25, 0.5, 0.75, 1)]
    assert recursion(best.steps) <= 1.02 * min(map(recursion, rivals))


@pytest.mark.parametrize(("known", "quantity"), PROBLEMS)
def test_a_target_gives_back_the_budget_that_reaches_it(known, quantity):
    target = plan(known, n=50_000, quantity=quantity).bound.value
    needed = plan(known, target=target, quantity=quantity)
    assert needed.n == pytest.approx(50_000, rel=0.05)
    assert bound(known, needed.steps, needed.n, quantity=quantity).value <= target * (1 + 1e-9)


def test_huge_budgets_find_the_known_optima():
    # Gradients of size B and a constant step: the best bound is B·√(δ₀/n), at C = √(δ₀/n)/B.
    best = plan(Assumptions(delta0=4, B=5), n=1e12, quantity="gap_avg")
    assert (best.alpha, best.C, best.bound.value) == pytest.approx((0, 4e-7, 1e-5), rel=0.03)
    # Additive noise: the steps 1/(mu·k) give the sample mean, whose error is σ²/(mu²·n).
    best = plan(Assumptions(delta0=1, mu=2, L=2, sigma=3), n=1e9)
    assert (best.alpha, best.C) == pytest.approx((1, 0.5), rel=0.1)
    assert 2.25e-9 <= best.bound.value <= 2.25e-9 * 1.05


def test_a_budget_too_small_to_beat_the_noise_is_flagged():
    noisy = replace(STRONG, sigma=100)
    assert plan(noisy, n=10, alpha=0).warnings[0].startswith("no progress")
    assert plan(noisy, n=1e8, alpha=0).warnings == ()


def test_steps_needed_by_given_steps_are_the_fewest():
    needed = plan(STRONG, target=0.5, C=0.5, alpha=0.5)
    assert (needed.C, needed.alpha) == (0.5, 0.5)
    assert bound(STRONG, needed.steps, needed.n).value <= 0.5 < bound(STRONG, needed.steps, needed.n - 1).value


@pytest.mark.parametrize(
    ("changes", "C", "alpha", "regimes"),
    [
        ({}, 1, 0.5, []),
        ({}, 1, 1, ["slow"]),
        ({"mu": 1}, 1, 1, []),
        ({"mu": None}, 1, 1, ["slow"]),
        ({}, 3, 1, ["slow", "explosive"]),
        ({}, 30, 0.5, ["explosive"]),
        ({"projected": True}, 30, 0.5, []),
        ({"smooth_samples": False}, 1, 0.5, ["explosive"]),
    ],
)
def test_regimes(changes, C, alpha, regimes):
    assert [warning.split()[0] for warning in step_warnings(replace(STRONG, **changes), C, alpha)] == regimes


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {}, "either n"),
        ({}, {"n": 10, "target": 1}, "either n"),
        ({}, {"target": 0}, "target must be"),
        ({}, {"n": 10, "alpha": 2}, "alpha must"),
        ({"delta0": 0}, {"n": 10}, "start is the optimum"),
        ({}, {"target": 1e-6, "C": 0.1, "alpha": 1}, "no run of up to.*slow regime"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(InputError, match=message):
        plan(replace(STRONG, **changes), **options)


def test_planning_does_not_import_numba():
    code = (
        "import sys; from polyak.bounds import *; plan(Assumptions(delta0=1, B=1), n=9); print('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "False"
