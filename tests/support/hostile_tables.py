"""Seeded awkward tables with a formula and a schema, each sent by some route, saved, and judged by statsmodels."""

import warnings
from typing import NamedTuple

import numpy as np
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf

import polyak

LEVELS = [
    ["north", "south", "east", "west"],
    ["a:b", "a=b", "a, b", 'say "a"'],
    ["Zürich", "İzmir", "東京", "São Paulo"],
    ["007", "07", "7x", "1e3"],
    ["=1+1", "+", "@a", "x'); --"],
    [10, 200, 3, 40_000],
]
NAMES = ["{}", "the {}", "{} (€)", "log {}", "2{}"]
TERMS = {  # ours, and the same span in patsy's notation
    "{z}": "z",
    "log({p})": "np.log(p)",
    "I({z} > 0)": "I(z > 0)",
    "poly({p}, 2)": "p + I(p**2)",
    "bins({p}, [1, 2])": "C(np.digitize(p, [1, 2]))",
    "{g}": "C(g)",
    "{g}*{z}": "C(g)*z",
    "{g}:{p}": "C(g):p",
    "{g}*{flag}": "C(g)*flag",
    "{flag}:{z}": "flag:z",
    "weekday({day})": "C(weekday)",
    "C({h})": "C(h)",
}
FAMILIES = {"squared": sm.families.Gaussian, "logistic": sm.families.Binomial, "poisson": sm.families.Poisson}


class Case(NamedTuple):
    table: pl.DataFrame  # as a user has it
    options: dict
    route: str
    slope: str  # the name of x in the table
    clean: pl.DataFrame  # the rows that count, with plain names and values
    formula: str  # patsy's


def case(seed):
    rng = np.random.default_rng(seed)
    n, loss = int(10 ** rng.uniform(2.8, 3.7)), str(rng.choice([*FAMILIES, "squared"]))
    g, h = rng.choice(4, n, p=[0.4, 0.25, 0.2, 0.15]), rng.integers(rng.integers(2, 9), size=n)
    day = np.datetime64("2021-03-01") + rng.integers(400, size=n)  # a Monday
    x, z, p, flag = rng.normal(size=n) + g / 2, rng.normal(size=n), rng.uniform(0.2, 3, n), rng.random(n) < 0.4
    margin = 0.3 * (x - g / 2) + 0.2 * z + 0.1 * g - 0.2 * flag + 0.05 * h
    y = {
        "squared": margin + rng.standard_t(4, n),
        "logistic": 1.0 * (margin + rng.logistic(size=n) > 0),
        "poisson": 1.0 * rng.poisson(np.exp(margin)),
    }[loss]
    x = (x + rng.choice([0, 0, 1e4])) * 10 ** rng.uniform(-3, 3)
    gaps = rng.random(n) < rng.choice([0, 0.1])
    clean = pl.DataFrame({"y": y, "x": x, "z": z, "p": p, "g": g, "h": h, "flag": flag, "day": day})

    levels, name = LEVELS[rng.integers(len(LEVELS))], NAMES[rng.integers(len(NAMES))].format
    options, route = {"loss": loss}, str(rng.choice(["polars", "pandas", "csv", "tsv", "parquet", "jsonl"]))
    table = clean.with_columns(g=pl.Series(levels).gather(g), x=pl.when(pl.Series(~gaps)).then("x"))
    if isinstance(levels[0], int):
        options["categorical"] = [name("g")]
    if gaps.any() and rng.random() < 0.5:
        table, options["na_values"] = table.with_columns(pl.col("x").fill_null(-999.0)), ["-999"]
    if loss == "logistic" and rng.random() < 0.5:
        table = table.with_columns(y=pl.Series(["no", "yes"]).gather(y.astype(int)))
    table = table.sort("g") if rng.random() < 0.3 else table

    chosen = [str(term) for term in rng.choice(list(TERMS), rng.integers(1, 4), replace=False)]
    ours, theirs = " + ".join(["{y} ~ {x}", *chosen]), " + ".join(["y ~ x", *map(TERMS.get, chosen)])
    if loss != "logistic" and rng.random() < 0.3:
        absorbed = [["h"], ["h", "g"]][rng.integers(2)]
        ours += " | " + " + ".join(f"{{{column}}}" for column in absorbed)
        theirs += "".join(f" + C({column})" for column in absorbed)
    options["formula"] = ours.format(**{column: f"`{name(column)}`" for column in clean.columns})
    clean = clean.with_columns(weekday=pl.col("day").dt.weekday()).filter(~gaps)
    return Case(table.rename(name), options, route, name("x"), clean, theirs)


def sent(table, route, folder):
    if route in ("polars", "pandas"):
        return table if route == "polars" else table.to_pandas()
    path = folder / f"table.{route}"
    writers = {"csv": table.write_csv, "parquet": table.write_parquet, "jsonl": table.write_ndjson}
    writers.get(route, lambda path: table.write_csv(path, separator="\t"))(path)
    return path


def verdict(seed, folder):
    """ "converged", "stopped short", or what a user would wrongly conclude from the saved model."""
    table, options, route, slope, clean, formula = case(seed)
    data, scale = sent(table, route, folder), clean["x"].std()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        polyak.fit(data, **options, inference="classical").save(folder / "model")
        predicted = (model := polyak.load(folder / "model")).predict(data)
        standard = clean.with_columns(x=(pl.col("x") - pl.col("x").mean()) / scale).to_pandas()
        reference = smf.glm(formula, standard, family=FAMILIES[options["loss"]]()).fit()
    if not model.converged:
        return "stopped short"
    at, error = model.names.index(slope), reference.bse["x"] / scale
    if not abs(model.coef[at] - reference.params["x"] / scale) < 0.05 * error:
        return f"wrong slope: {model.coef[at]:.6g} for {reference.params['x'] / scale:.6g}"
    if not abs(model.stderr[at] / error - 1) < 0.01:
        return f"wrong standard error: {model.stderr[at]:.4g} for {error:.4g}"
    complete = table[slope].fill_null(-999.0).to_numpy() != -999
    ours = predicted[complete][np.argsort(table[slope].to_numpy()[complete])]
    theirs = reference.fittedvalues.to_numpy()[np.argsort(clean["x"].to_numpy())]
    if not (np.isfinite(predicted).all() and np.allclose(ours, theirs, rtol=0.01, atol=0.01)):
        return f"wrong predictions: by up to {np.abs(ours - theirs).max():.2g}"
    return "converged"
