"""The summary as text, HTML, a frame and a figure, and error bars in the model file."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import polyak
from polyak.inference.error_bars import ErrorBars
from polyak.model.text import number_text

HOSTILE = "[red]<script>\x1b[2J$x^$"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    kind, size = rng.choice(["A", "b", HOSTILE], 300), rng.normal(size=300)
    y = np.where(np.arange(300) < 4, np.nan, 2 * size + (kind == "b") + rng.normal(size=300))
    return pd.DataFrame({"size": size, "kind": kind, "y": y})


@pytest.fixture(scope="module")
def model(table):
    return polyak.fit(table, target="y")


def test_the_text_holds_the_facts_and_the_numbers(model, table):
    text = str(model.summary())
    deviance = np.nansum((table["y"] - model.predict(table)) ** 2)
    for expected in ("296 used, 4 dropped", "HC2", "from sampling", "97.5%", f"{deviance:.6g}"):
        assert expected in text
    lines = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line}
    assert lines["kind=A"] == ["0", "reference"]
    shown = [float(lines["size"][k]) for k in (0, 1, 4, 5)]
    np.testing.assert_allclose(shown, [model.coef[0], model.stderr[0], *model.intervals()[0]], atol=1e-4)


def test_names_stay_text(model):
    console = Console(file=io.StringIO(), width=200)
    console.print(model.summary())
    for text in (str(model.summary()), console.file.getvalue()):
        assert "[red]<script>\\x1b[2J" in text
        assert "\x1b" not in text
    assert "<script>" not in model.summary()._repr_html_()
    assert "&lt;script&gt;" in model.summary()._repr_html_()
    figure = model.plot_coefficients()
    figure.savefig(io.BytesIO(), format="svg")
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xdata(), model.intervals()[0])


def test_frames_list_every_coefficient(model):
    frame = model.summary(limit=1).to_polars()
    assert frame["name"].to_list() == ["intercept", *model.names]
    np.testing.assert_array_equal(frame["stderr"], [model.intercept_stderr, *model.stderr])
    np.testing.assert_allclose(np.sqrt(model.covariance.diagonal()), frame["stderr"])


def test_softmax_has_a_section_for_each_class_but_the_first(table):
    model = polyak.fit(table.dropna(), target="kind")
    assert str(model.summary()).count("against A") == 2
    assert model.stderr.shape == model.coef.shape == model.intervals().shape[:2]
    assert model.summary().to_dict()["class"] == np.repeat(model.classes, 3).tolist()
    assert model.wald("y").df == 2
    bands, shares = model.predict_interval(table.dropna()), model.predict(table.dropna())
    assert ((bands[..., 0] < shares) & (shares < bands[..., 1])).all()


def test_a_wide_model_shows_its_largest_coefficients():
    X = np.random.default_rng(0).normal(size=(100, 300))
    text = str(polyak.fit(X, 10 * X[:, 217], l2=1.0).summary())
    assert "The 40 largest of 301" in text
    assert "\nx217 " in text
    assert len(text.splitlines()) < 60


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [(1.23456, 0.0123, "1.2346"), (123456.7, 4321, "123457"), (1.5e-9, 2e-10, "1.500e-09"), (0.5, np.nan, "0.50000")],
)
def test_digits_follow_the_error(value, error, text):
    assert number_text(value, error) == text


def test_error_bars_are_saved_and_checked(model, table, tmp_path):
    model.save(tmp_path / "model")
    loaded = polyak.load(tmp_path / "model")
    assert str(loaded.summary()) == str(model.summary())
    np.testing.assert_array_equal(loaded.predict_interval(table), model.predict_interval(table))
    bars = model.errors
    for damage in ({"kind": "x"}, {"root": bars.root[1:]}, {"most_df": "x"}, {"causes": bars.causes + 99}):
        with pytest.raises(polyak.InputError, match="damaged"):
            ErrorBars.from_state(replace(bars, **damage).to_state())


def test_bad_requests_are_named(model):
    for call, message in (
        (lambda: model.intervals(95), "between 0 and 1"),
        (lambda: model.summary(limit=0), "`limit`"),
        (lambda: model.wald("nothing"), "not one of"),
        (lambda: model.wald([1, 2]), "needs 4 factors"),
        (lambda: model.wald(["size", "size"], [0, 1]), "contradict"),
    ):
        with pytest.raises(polyak.InputError, match=message):
            call()


@pytest.mark.parametrize(("options", "order"), [({}, "most significant"), ({"l2": "auto"}, "largest")])
def test_a_long_table_leads_with_what_matters_whatever_the_units(options, order):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 250)) * np.r_[1e6, np.ones(249)]).add_prefix("c")
    summary = polyak.fit(frame, frame.c0 / 1e6 + rng.normal(size=2000), **options).summary()
    assert summary.lines.name[:2] == ["intercept", "c0"]
    assert f"The 40 {order} of 251" in str(summary)
