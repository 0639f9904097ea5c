"""`polyak reproduce`."""

import csv

import numpy as np
import pytest
from click.testing import CliRunner
from quadratics import Quadratic, power_steps
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from polyak import experiments
from polyak.cli.reproduce import reproduce
from polyak.errors import InputError
from polyak.experiments import classification, datasets, scalar
from polyak.experiments.results import FULL, Check, Result, Trace


def test_a_quick_run_writes_every_figure_with_its_numbers(tmp_path):
    result = CliRunner().invoke(reproduce, ["--quick", "--output", str(tmp_path / "out")], catch_exceptions=False)
    assert result.exit_code == 0 and result.stdout.count("not checked") == 4
    for name, column in {"figure1": "gap", "figure2": "gap", "figure3": "gap", "table1": "measured"}.items():
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / "out" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        rows = csv.DictReader((tmp_path / "out" / f"{name}.csv").read_text().splitlines())
        numbers = [float(row[column]) for row in rows]
        assert len(numbers) >= 28 and np.isfinite(numbers).all()


def test_compiled_replications_match_exact_errors():
    traces = scalar.QUADRATIC.mean_errors(FULL._replace(steps=1000), seed=0, step=5.0, decay=0.5)
    exact = Quadratic(np.ones(2), np.array([1.0, -1.0]), 10.0).errors(power_steps(5, 0.5, 1000))
    for trace, quantity in zip(traces.values(), ("gap_last", "gap_avg"), strict=True):
        assert np.abs(np.log(trace.error / exact[quantity][trace.n - 1])).max() < np.log(1.8)


def test_a_point_of_figure_3_is_one_pass_in_order():
    data = datasets.synthetic(300, np.random.default_rng(0))
    theta, expected = np.zeros(100), []
    for k, (x, y) in enumerate(zip(data.X, data.y, strict=True), 1):
        theta -= 0.5 / np.sqrt(k) * (1 / (1 + np.exp(-x @ theta)) - y) * x
        expected.append(np.logaddexp(0, (1 - 2 * data.test_y) * (data.test_X @ theta)).mean())
    losses = classification._test_losses(data, 0.5, "SGD", [(0.5, 50), (0.5, 300)])
    np.testing.assert_allclose(losses, [expected[49], expected[299]], rtol=1e-7)


def test_figure_3_measures_from_the_least_test_loss():
    data = datasets.synthetic(3000, np.random.default_rng(0), width=5)
    data.test_y[::4] = 1 - data.test_y[::4]
    best = LogisticRegression(C=1e9, fit_intercept=False, tol=1e-9).fit(data.test_X, data.test_y)
    assert classification._least_test_loss(data) == pytest.approx(
        log_loss(data.test_y, best.predict_proba(data.test_X))
    )


def test_a_slope_is_fitted_to_the_last_two_decades():
    n = 10 ** np.arange(6)
    assert Trace(n, np.minimum(1, (n / 1000) ** -0.7)).slope() == pytest.approx(-0.7)


def test_a_failed_check_is_shown_and_sets_the_exit_status(monkeypatch):
    checks = [Check("inside", 1, 0, 2), Check("below", 1, low=2), Check("missing", np.nan)]
    monkeypatch.setattr(experiments, "reproduce", lambda *_, **__: [Result("name", "Title", [], None, checks)])
    result = CliRunner().invoke(reproduce, [])
    assert (result.exit_code, result.stdout.count("FAILED")) == (1, 2)
    assert "1 of 3 checks passed" in result.stdout


def test_an_unusable_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"):
        next(experiments.reproduce(tmp_path / "file"))
