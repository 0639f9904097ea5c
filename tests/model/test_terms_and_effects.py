"""Terms, effects, explanations and their plots, against statsmodels and the model's own margins."""

import io
import json
from datetime import datetime, timedelta

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
import scipy.sparse
import statsmodels.formula.api as smf

import polyak
from polyak import InputError
from polyak.cli import run
from polyak.features.dataset import Roles
from polyak.model import calibration

RICH = "y ~ poly(x, 2) + log(size) + g * h + x:g + bins(age, [30, 50]) + x:size + when + I(age > 60)"


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(1), 900
    x, size, g = rng.normal(size=n), rng.lognormal(3, 1.5, n), rng.choice(["a", "b", "=c"], n)
    margin = x - 0.3 * x**2 + 0.2 * np.log(size) + (g == "b")
    columns = {"x": x, "size": size, "g": g, "h": rng.choice(["u", "v"], n), "age": rng.integers(18, 80, n)}
    return pl.DataFrame(columns).with_columns(
        when=pl.Series([datetime(2024, 1, 1) + timedelta(days=int(d)) for d in rng.integers(365, size=n)]),
        shop=pl.Series([f"s{k}" for k in rng.integers(60, size=n)]),
        years=(years := rng.uniform(0.2, 2, n)),
        y=margin + rng.normal(size=n),
        count=rng.poisson(years * np.exp(margin / 2)),
        label=np.array(["p", "q", "r"])[np.digitize(margin + rng.logistic(size=n), [0, 1.5])],
    )


@pytest.fixture(scope="module")
def rich(table):
    return polyak.fit(table, formula=RICH, inference="classical")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_each_term_has_the_f_test_of_dropping_it(table):
    model = polyak.fit(table, formula="y ~ poly(x, 2) + age + g + h + size:g", inference="classical")
    terms = {"poly(x, 2)": "x + I(x**2)", "age": "age", "g": "g", "h": "h", "size:g": "size:g"}
    whole = smf.ols(f"y ~ {' + '.join(terms.values())}", table.to_pandas()).fit()
    found = {term: (df, p) for term, df, _, p in model.terms().rows()}
    assert found.keys() == terms.keys()
    for label in terms:
        rest = " + ".join(own for other, own in terms.items() if other != label)
        _, p, df = whole.compare_f_test(smf.ols(f"y ~ {rest}", table.to_pandas()).fit())
        assert found[label] == pytest.approx((df, p), rel=1e-4, abs=1e-14)
    assert model.wald("poly(x, 2)").df == 2


def test_an_effect_runs_along_the_raw_column_with_the_interval_of_its_contrast(table):
    model = polyak.fit(table, formula="y ~ log(size) + x + I(x**2)", inference="classical")
    theirs = smf.ols("y ~ np.log(size) + x + I(x**2)", table.to_pandas()).fit()
    curve = model.effects("log(size)")
    assert curve["size"][[0, -1]].to_list() == pytest.approx([table["size"].min(), table["size"].max()])
    assert (curve["size"] < table["size"].median()).sum() > 15  # an even grid would put one point there
    test = theirs.t_test(np.outer(np.log(curve["size"]), [0, 1, 0, 0]))
    assert curve.drop("size").to_numpy() == pytest.approx(np.c_[test.effect, test.conf_int()], rel=1e-6)
    both = model.effects(["x", "I(x**2)"], 0.9, at={"x": [-1, 2]}, relative_to={"x": 0.5})
    test = theirs.t_test([[0, 0, x - 0.5, x**2 - 0.25] for x in (-1, 2)])
    assert both.drop("x").to_numpy() == pytest.approx(np.c_[test.effect, test.conf_int(0.1)], rel=1e-6)
    assert model.effects("size").equals(curve)


def test_effects_are_the_shares_that_explain_gives(rich, table):
    for term in ("poly(x, 2)", "log(size)", "g", "g:h", "x:g", "x:size", "when"):
        effect = rich.effects(term)
        points = effect.drop("effect", "lower", "upper")
        rows = points.join(table.drop(points.columns).head(1), how="cross")
        assert effect["effect"].to_numpy() == pytest.approx(rich.explain(rows)[term].to_numpy(), abs=1e-8)
        assert (effect["lower"] <= effect["upper"]).all()
    bands = rich.effects("age")  # both terms that read only it
    assert bands.columns[:2] == ["I(age > 60)", "bins(age, [30, 50])"]
    assert rich.effects("bins(age, [30,50])").row(0) == ("(-inf, 30)", 0, 0, 0)


@pytest.mark.parametrize(
    "options", [{"formula": RICH}, {"formula": "count ~ x + g", "loss": "poisson", "exposure": "years"}]
)
def test_shares_sum_to_the_margin_even_with_gaps(table, options):
    gappy = table.with_columns(x=pl.when(pl.col("age") < 70).then("x"))
    model = polyak.fit(gappy, **options)
    shares = model.explain(gappy)
    assert model.gap_theta is not None and shares["intercept"].n_unique() == 2
    assert shares.sum_horizontal().to_numpy() == pytest.approx(model.margins(gappy), abs=1e-9)
    assert ("offset" in shares) == ("exposure" in options) and "x=(missing)" not in model.terms()["term"]
    assert model.explain(gappy.head(0)).columns == shares.columns


def test_softmax_and_matrices(table):
    model = polyak.fit(table, formula="label ~ x + g")
    shares = model.explain(table.head(5))
    assert shares.drop("row", "class").sum_horizontal().to_numpy() == pytest.approx(
        model.margins(table.head(5)).ravel()
    )
    assert model.terms()["df"].to_list() == [2, 4]
    odds = model.effects("g", exp=True).filter(g="b")
    assert odds["effect"].to_numpy() == pytest.approx(np.exp(model.coef[:, model.names.index("g=b")]))
    assert len(model.plot_effects().axes[0].get_legend().texts) == 2
    X = table.select("x", "age").to_numpy()
    model = polyak.fit(X, table["y"].to_numpy())
    assert model.explain(scipy.sparse.csr_array(X)).drop("intercept").to_numpy() == pytest.approx(X * model.coef)
    assert model.effects("x1").row(0)[1:] == pytest.approx((model.coef[1], *model.intervals()[1]))
    assert model.effects("x1", at={"x1": [3]})["effect"][0] == pytest.approx(3 * model.coef[1])


def test_a_column_may_have_one_of_our_names(table):
    model = polyak.fit(table.select("y", effect="x", offset="age"), target="y")
    assert model.effects("effect").columns == ["effect'", "effect", "lower", "upper"]
    assert model.explain({"effect": [1], "offset": [30]}).columns == ["intercept", "effect", "offset'"]


def test_ratios_and_exported_tables(table):
    model = polyak.fit(table, formula="count ~ x + g", loss="poisson")
    plain, ratios = model.summary().to_polars(), model.summary(exp=True).to_polars(references=True)
    assert plain["name"].to_list() == ["intercept", *model.names]
    assert ratios.select("term", "level").rows() == [
        ("intercept", None),
        ("x", None),
        ("g", "=c"),
        ("g", "a"),
        ("g", "b"),
    ]
    assert ratios.filter(note="reference")["estimate"].to_list() == [1]
    ends = ["estimate", "lower", "upper"]
    assert ratios.filter(note="")[ends].to_numpy() == pytest.approx(np.exp(plain[ends].to_numpy()))
    assert "relativity" in str(polyak.fit(table, formula="log(size) ~ g").summary(exp=True))
    with pytest.raises(InputError, match="`exp` needs"):
        polyak.fit(table, formula="y ~ g").summary(exp=True)


def test_a_long_summary_folds_its_large_terms(table):
    model = polyak.fit(table, formula="y ~ shop + x + g")
    text = str(model.summary(limit=50))
    assert "shop=" not in text and "60 coefficients" in text and all(f"g={level}" in text for level in ("a", "b", "=c"))
    assert str(model.summary()).count("shop=") == 60 and len(model.summary(limit=50).to_dict()["name"]) == 63


def test_each_term_gets_a_panel(rich):
    figure = rich.plot_effects()
    panels = {axes.get_title().split("\n")[0]: axes for axes in figure.axes if axes.get_title()}
    assert list(panels) == rich.terms()["term"].to_list()
    assert panels["log(size)"].get_xscale() == "log" and len(panels["x:g"].get_legend().texts) == 3
    figure.savefig(io.BytesIO(), dpi=20)


def test_calibration_compares_rates_in_groups_however_the_rows_are_batched(table, monkeypatch):
    model = polyak.fit(table, formula="count ~ x + size", loss="poisson", exposure="years")
    rows = table.with_columns(mean=model.predict(table)).sort(pl.col("mean") / pl.col("years"))
    half = (pl.col("years").cum_sum() - pl.col("years") / 2) > pl.col("years").sum() / 2
    rates = rows.group_by(half.alias("half")).agg(pl.sum("mean", "count") / pl.sum("years")).sort("half")
    line = model.plot_calibration(table, groups=2).axes[0].lines[0]
    assert line.get_xydata() == pytest.approx(rates.drop("half").to_numpy())
    monkeypatch.setattr(calibration, "_MOST_CELLS", 400)
    monkeypatch.setattr(calibration, "_POOLED_CELLS", 300)
    (pooled,) = calibration.calibration(model, table.iter_slices(100), Roles(target="count"), 2)
    assert pooled.observed == pytest.approx(rates["count"].to_numpy(), rel=0.03)


def test_refusals(rich, table):
    with pytest.raises(InputError, match="no term 'z'; its terms are"):
        rich.effects("z")
    with pytest.raises(InputError, match="one point"):
        rich.effects("g", relative_to={"g": ["a", "b"]})
    with pytest.raises(InputError, match="none to calibrate"):
        polyak.fit(table, formula="y ~ x", loss="quantile").plot_calibration(table)
    kernel = polyak.fit(table.select("x", "y"), target="y", kernel="rbf")
    for action in (kernel.terms, kernel.plot_effects, lambda: kernel.effects("x"), lambda: kernel.explain(table)):
        with pytest.raises(InputError, match="kernel"):
            action()


def test_the_command_line_gives_the_same(table, tmp_path, monkeypatch, capsys):
    def output(*words):
        assert run(list(words)) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    table.write_csv("rows.csv")
    small, large = (polyak.fit(table, formula=f"count ~ {rest}", loss="poisson") for rest in ("g", "poly(x, 2) + g"))
    small.save("small")
    large.save("large")
    levels = pl.read_csv(output("summary", "large", "--effects", "g", "--exp").encode())
    assert levels["g"][0] == "'=c" and levels["upper"].to_list() == large.effects("g", exp=True)["upper"].to_list()
    record = json.loads(output("summary", "large", "--terms", "--compare", "small", "--test", "poly(x, 2)", "--json"))
    assert (record["aic"], record["comparison"]["p"]) == (large.aic, polyak.compare(small, large).p)
    assert record["terms"][0]["p"] == record["tests"]["poly(x, 2)"]["p"]
    assert "poly(x, 2)" in output("summary", "large", "--terms")
    shares = pl.read_csv(output("predict", "large", "rows.csv", "--explain").encode())
    assert shares.sum_horizontal().to_numpy() == pytest.approx(large.margins(table))
    for flags in (["--term", "g", "--exp"], ["--calibration", "rows.csv"]):
        assert "<svg" in (tmp_path / output("plot", "large", *flags, "-o", "figure.svg").strip()).read_text()
    assert run(["plot", "large", "--exp"]) == run(["summary", "large", "--effects", "g", "--terms"]) == 2


def test_shrunk_terms_take_one_line_and_count_their_effective_df(table):
    model = polyak.fit(table, formula="y ~ s(x) + re(shop) + g")
    text, terms = str(model.summary(limit=None)), {row[0]: row[1:] for row in model.terms().rows()}
    assert text.count("effective df") == 2 and "s(x)[" not in text and "shop=" not in text
    assert 2 < terms["s(x)"][0] < 12 and terms["s(x)"][2] < 1e-16 and terms["re(shop)"][1] < 0.3
    assert model.deviance == pytest.approx(((table["y"] - model.predict(table)) ** 2).sum())
    assert model.aic == pytest.approx(2 * (2 + sum(df for df, *_ in terms.values())) - 2 * model.loglik)
    curve, x = model.effects("s(x)"), table["x"]
    truth = curve["x"] - 0.3 * curve["x"] ** 2 - (x - 0.3 * x**2).mean()
    assert truth.is_between(curve["lower"], curve["upper"]).mean() > 0.8
    assert sorted(model.effects("shop")["shop"]) == sorted(table["shop"].unique())
    assert polyak.compare(polyak.fit(table, formula="y ~ x + g"), model).p < 1e-6
    assert polyak.compare(model, polyak.fit(table, formula="y ~ s(x) + re(shop) + g + s(age)")).p > 0.05


def test_the_effects_of_text_are_its_words(table):
    rows = table.with_columns(note=pl.when(pl.col("y") > 0).then(pl.lit("very good")).otherwise(pl.lit("very bad")))
    model = polyak.fit(rows, formula="y ~ text(note) + h", l2=0.01)
    assert model.effects("note").sort("effect")["level"].to_list() == ["bad", "very", "good"]
    assert (
        model.effects("note", at=rows.head(3))["effect"].to_list()
        == model.explain(rows.head(3))["text(note)"].to_list()
    )


def test_a_cross_is_found_as_its_formula_wrote_it(table):
    model = polyak.fit(table, formula="y ~ g * x")
    assert model.effects("g:x").equals(model.effects("x:g"))


def test_the_reference_of_an_exempt_category_is_no_parameter(table):
    lasso = polyak.fit(table, formula="y ~ x + g", l1=1e-12, exempt=["g"])
    assert lasso.terms()["df"].to_list() == [1, 2]
    assert lasso.aic == pytest.approx(polyak.fit(table, formula="y ~ x + g").aic)


@pytest.mark.parametrize(("name", "rows", "has_p"), [("z", 300, False), ("a", 300, False), ("z", 2, True)])
def test_a_category_is_not_called_idle_when_its_separated_level_says_otherwise(name, rows, has_p):
    shops = ["m"] * 200 + ["n"] * 200 + ["o"] * 200 + [name] * rows
    sold = np.r_[np.arange(600) % 4 == 0, np.zeros(rows, bool)]
    p = polyak.fit(pl.DataFrame({"shop": shops, "sold": sold}), formula="sold ~ shop").terms()["p"][0]
    assert p > 0.9 if has_p else np.isnan(p)


def legend(axes):
    return [text.get_text() for text in axes.get_legend().texts]


def test_levels_that_differ_only_in_the_middle_of_a_long_name_stay_apart(table):
    names = {g: f"The county's own joint department of {g} and other services to the community" for g in ("a", "b")}
    model = polyak.fit(table.with_columns(pl.col("g").replace(names)), formula="y ~ x * g")
    _, levels, slopes = model.plot_effects().axes
    assert sorted(legend(slopes)) == sorted(label.get_text() for label in levels.get_yticklabels())
    assert sorted(legend(slopes)) == ["=c", *names.values()]
    assert all(f"g={name}" in str(model.summary()) for name in names.values())


def test_curves_at_close_values_of_a_second_number_stay_apart(table):
    hours = pl.datetime(2024, 1, 1, pl.col("age") % 21)
    close = table.with_columns(year=2000 + pl.col("age") % 5, hour=hours)
    years, times = (polyak.fit(close, formula=f"y ~ x:{name}:h").plot_effects().axes[0] for name in ("year", "hour"))
    assert set(legend(years)) == {f"year={year}.0, {h}" for year in (2000, 2002, 2004) for h in "uv"}
    assert len(legend(times)) == 6 and "hour=2024-01-01 20:00:00, u" in legend(times)


def test_a_path_names_the_class_of_each_curve(table):
    path = polyak.path(table.select("x", "g"), target="g", strengths=3)
    drawn = {line.get_label(): line.get_ydata() for line in path.plot().axes[0].lines}
    for k, name in enumerate(path.models[0].classes):
        assert drawn[f"{name}: x"] == pytest.approx(path.coefs[:, k, 0])


def test_a_column_called_intercept_is_drawn(table):
    model = polyak.fit(table.select("y", "size", intercept="x"), target="y")
    assert len(model.plot_coefficients().axes[0].get_yticklabels()) == 2


def test_a_run_that_lands_on_the_optimum_is_drawn(table):
    (line,) = polyak.fit(table, formula="y ~ s(x)").plot().axes[0].lines
    assert 0 < line.get_ydata()[-1] < 1e-12
