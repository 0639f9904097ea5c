"""`polyak bound` and `polyak plan`."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import polyak
from polyak import bounds
from polyak.api.guarantees import constants
from polyak.cli.app import app
from polyak.errors import InputError

CONSTANTS = "--mu .1 --L 1 --sigma 1 --delta0 1"
KNOWN = bounds.Assumptions(mu=0.1, L=1, sigma=1, delta0=1)


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def run_json(line):
    return json.loads(run(f"{line} --json").stdout, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_bound_names_its_theorem():
    line = f"bound {CONSTANTS} --C 1 --alpha .5 --n 1e4"
    expected = bounds.bound(KNOWN, (1, 0.5), 10_000)
    assert run(line).stdout.strip() == str(expected)
    assert run_json(line).items() >= {"bound": expected.value, "theorem": 1, "n": 10_000, "guaranteed": True}.items()


def test_every_option_reaches_the_bound():
    known = bounds.Assumptions(mu=0.5, L=1, sigma=1, delta0=1, M=0.1, tau=2, trace=3, w0=4)
    expected = bounds.bound(known, (1, 0.6), 5000, theorem=3, quantity="gap_avg", batch=4, average_from=9)
    line = "bound --mu .5 --L 1 --sigma 1 --delta0 1 --M .1 --tau 2 --trace 3 --w0 4 --C 1 --alpha .6 --n 5000"
    assert run_json(f"{line} --theorem 3 --quantity gap_avg --batch 4 --average-from 9")["bound"] == expected.value
    assert run_json("bound --mu 1 --B 2 --delta0 1 --projected --C 1 --alpha .5 --n 9")["theorem"] == 2
    with pytest.raises(InputError, match="smoothness of every sample"):
        run(f"{line} --theorem 3 --mean-square-smooth")


def test_an_infinite_bound_is_valid_json():
    record = run_json(f"bound --theorem 1 {CONSTANTS} --C 1000 --alpha .1 --n 1000")
    assert record["bound"] == math.inf
    assert record["warnings"][0].startswith("explosive")


def test_printed_forms_are_marked():
    line = f"bound --theorem 1 --form printed {CONSTANTS} --C 1 --alpha .5 --n 100"
    assert "for comparison only" in run(line).stdout
    assert run_json(line)["guaranteed"] is False


def test_plan():
    record, expected = run_json(f"plan {CONSTANTS} --n 1e9"), bounds.plan(KNOWN, n=1e9)
    assert (record["C"], record["alpha"], record["bound"]) == (expected.C, expected.alpha, expected.bound.value)
    assert run_json(f"plan {CONSTANTS} --error .3 --alpha .5")["bound"] <= 0.3


def test_warnings_go_to_standard_error():
    result = run(f"plan {CONSTANTS} --n 100 --C 1 --alpha 1")
    assert "slow regime" in result.stderr
    assert "slow regime" not in result.stdout


@pytest.fixture
def table(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [f"{x + rng.normal():.3f},{x:.3f},{'abc'[k % 3]},{1 + k % 2},{k}" for k, x in enumerate(rng.normal(size=90))]
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("\n".join(["y,x,group,w,id", *rows]))


def test_plan_and_bound_from_a_file(table):
    measured = constants("rows.csv", target="y", weights="w", drop=["id"], l2=0.5, exempt=["x"])
    data = "rows.csv --target y --weights w --drop id --l2 .5 --exempt x"
    record, expected = run_json(f"plan {data} --error .01"), bounds.plan(measured.assumptions, target=0.01)
    assert (record["C"], record["n"]) == (expected.C, expected.n)
    assert record["constants"]["mu"] == measured["mu"]._asdict()
    assert str(measured) in run(f"plan {data} --n 1000").stdout
    overridden = bounds.bound(replace(measured.assumptions, sigma=9), (0.1, 0.5), 100)
    assert run_json(f"bound {data} --sigma 9 --C .1 --alpha .5 --n 100")["bound"] == overridden.value


def test_guarantee_constants_and_plan_agree_on_a_file(table):
    data = "rows.csv --target y --drop id --method sgd"
    record = run_json(f"guarantee {data} --passes 50 --confidence .9 --replications 2 --output m.polyak")
    planned = run_json(f"plan {data} --n 4500 --confidence .9")
    shared = ("C", "alpha", "n", "quantity", "confidence", "constants")
    assert [record[key] for key in shared] == [planned[key] for key in shared]
    assert record["observed"] < record["bound"] == pytest.approx(planned["bound"], rel=0.02)
    assert run_json(f"constants {data}") == record["constants"]
    assert polyak.load("m.polyak").details["step"] == record["C"]


def test_a_hopeless_bound_is_flagged_once(table):
    result = run("bound rows.csv --target y --C .5 --alpha .5 --n 1000")
    assert "worse than not moving" in result.stderr and "sgd" in result.stderr and "moving" not in result.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"plan {CONSTANTS} --target .3", "--error"),
        (f"plan {CONSTANTS} --n 9 --l2 0", "--l2 describes data"),
        ("plan rows.csv --target y --n 9 --loss huber --epsilon 1", "--loss logistic"),
        ("plan --mu 1 --n 9", "--delta0"),
        ("plan rows.csv --target y --n 9 --projected", "--radius"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(line, cause):
    with pytest.raises(InputError, match=cause):
        run(line)
