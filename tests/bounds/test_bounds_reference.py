"""Reference values, and the problems on which the paper's printed formulas fail."""

import csv
from pathlib import Path

import numpy as np
import pytest
from quadratics import Quadratic, errors_over_all_paths, huber, power_steps

from polyak.bounds import Assumptions, bound

CASES = Path(__file__).parents[3] / "shared" / "theory_cases.csv"
ROWS = list(csv.DictReader(CASES.read_text().splitlines())) if CASES.exists() else []
CONSTANTS = ["mu", "L", "sigma", "B", "M", "tau", "trace", "delta0", "w0"]


@pytest.mark.skipif(not ROWS, reason="the table of reference values is not beside this checkout")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row[key] for key in ("id", "theorem", "form", "n")))
def test_reference_value(row):
    known = Assumptions(**{name: float(row[name]) for name in CONSTANTS if row[name]})
    steps = float(row["C"]), float(row["alpha"])
    result = bound(known, steps, int(row["n"]), theorem=int(row["theorem"]), form=row["form"])
    assert result.value == pytest.approx(float(row["bound"]), rel=1e-8, abs=0)
    assert result.quantity == row["quantity"]
    if row["exact"]:
        assert (result.value >= float(row["exact"]) * (1 - 1e-9)) == (row["holds"] == "yes")
    assert not (result.guaranteed and row["holds"] == "NO")


def on_quadratic(curvature, noise, start):
    return Quadratic(np.full(2, float(curvature)), np.array([noise, -noise]), start).errors


def on_huber(width, start):
    return lambda steps: errors_over_all_paths(*huber(width), 0, start, steps)


# In the cases for Theorem 2, no iterate can leave the ball on which B holds, so the projection never acts.
COUNTER_EXAMPLES = [
    (1, "printed", {"mu": 1, "L": 1, "sigma": 0, "delta0": 1}, (3, 0.5), 1, on_quadratic(1, 0, 1)),
    (2, "printed", {"mu": 100, "B": 2, "delta0": 0}, (0.01, 0.5), 1, on_quadratic(100, 1, 0)),
    (2, "printed", {"mu": 100, "B": 2, "delta0": 0}, (0.01, 0.5), 10_000, on_quadratic(100, 1, 0)),
    (2, "printed_C_fixed", {"mu": 1, "B": 1.015, "delta0": 0}, (0.001, 0.99), 100_000, on_quadratic(1, 1, 0)),
    (2, "printed", {"mu": 1, "B": 1.002, "delta0": 0}, (0.001, 1), 2, on_quadratic(1, 1, 0)),
    (5, "printed", {"L": 1, "B": 1e6, "delta0": 1e12}, (1e-4, 0.4), 2, on_huber(1e6, 1e6)),
    (7, "printed", {"B": 1, "delta0": 1}, (100, 1), 2, on_huber(1, 1)),
    (7, "printed_C_fixed", {"B": 1, "delta0": 1}, (100, 1), 2, on_huber(1, 1)),
]


@pytest.mark.parametrize(("theorem", "form", "constants", "steps", "n", "errors"), COUNTER_EXAMPLES)
def test_printed_form_fails_where_ours_hold(theorem, form, constants, steps, n, errors):
    known = Assumptions(**constants)
    printed = bound(known, steps, n, theorem=theorem, form=form)
    exact = errors(power_steps(*steps, n))[printed.quantity][-1]
    assert printed.value < 0.9 * exact
    assert not printed.guaranteed
    assert "≤" not in str(printed)
    for ours in ("recursion", "strided", "closed"):
        assert bound(known, steps, n, theorem=theorem, form=ours).value >= exact * (1 - 1e-12)
