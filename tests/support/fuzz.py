"""Seeded damage to small files and to a formula. Each must then work, or be refused with an InputError."""

import copy
import re
import warnings
from contextlib import suppress
from functools import cache

import numpy as np
import polars as pl

import polyak
from polyak.model.statefile import read_state, write_state

TOKENS = [*(bytes([byte]) for byte in b',;\t\n\r" :#.-e0\x00\xff'), b"NA", b"1e999", b"99999999999", b"qid:", b"\r\n"]
FORMULA = "I(y == 'yes') ~ poly(x, 2)*C(town, ref='a') + exp(x / 2):month(day) + bins(x, [0]):`flag` - 1"
WITH_EFFECTS = ["y ~ s(x, by=town) + re(flag) + re(town:month(day))", "x ~ flag + month(day) | town + y"]
CALLS = ["log(", "C(", "I(", "poly(", "hour(", "s(", "re(", "text("]
PIECES = [*"~+-*/:^|&!<=,.()[]`'\\ 01", "x", "town", "day", "flag", "y", "1e999", *CALLS]
VALUES = [None, True, -1, 0, 2, 10**12, 1.5, np.nan, "", "x", [], {}, [[]], ["a", 1], np.zeros(0), np.ones((2, 2))]


@cache
def table():
    rng = np.random.default_rng(0)
    x, days = rng.normal(size=40).round(2), np.datetime64("2020-01-01") + rng.integers(900, size=40)
    columns = {"x": [None, *x[1:]], "day": days, "town": rng.choice(["a", "b b", "c,c"], 40), "flag": x > 0.3}
    return pl.DataFrame(columns | {"y": rng.choice(["no", "yes"], 40)})


def spoil_text(rng, content):
    for _ in range(rng.integers(1, 5)):
        at, other = rng.integers(len(content) + 1, size=2) // rng.choice([1, 10])
        inserted = [TOKENS[rng.integers(len(TOKENS))] * rng.choice([1, 1, 50]), content[other : other + 30], b""]
        content = content[:at] + inserted[rng.integers(3)] + content[at + rng.choice([0, 1, 5]) :]
    return content


def spoil_formula(rng, formula):
    tokens = re.findall(r"\w+\(?|.", formula.replace(" ", ""))
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(len(tokens))
        tokens[at : at + rng.integers(2)] = rng.choice(PIECES, rng.integers(2))
    return "".join(tokens)


def spoil_state(rng, state):
    """Change, remove or cut short one field somewhere in the tree."""
    key = list(state)[rng.integers(len(state))] if isinstance(state, dict) else rng.integers(len(state))
    value = state[key]
    if isinstance(value, dict | list) and len(value) and rng.random() < 0.93:
        spoil_state(rng, value)
    elif isinstance(value, np.ndarray) and value.ndim and value.dtype.kind != "U" and rng.random() < 0.7:
        state[key] = [value[:-1], value[..., :-1], value.astype(bool), value + 10**6 * value.any()][rng.integers(4)]
    elif rng.random() < 0.15:
        del state[key]
    else:
        state[key] = VALUES[rng.integers(len(VALUES))]


@cache
def saved_states(folder):
    frame, matrix = table(), np.random.default_rng(0).normal(size=(40, 3))
    labels, states = frame["y"].to_numpy(), []
    for data, saved in [
        (frame, polyak.fit(frame, target="y", interactions=[("x", "town")])),
        (frame, polyak.fit(frame, target="y", hash_bits=3, l2=0.1)),
        (frame, polyak.fit(frame, formula=FORMULA, l2=0.1)),
        *((frame, polyak.fit(frame, formula=formula)) for formula in WITH_EFFECTS),
        (frame, polyak.fit(frame, formula="y ~ x + text(town)")),
        (frame, polyak.Online("logistic", formula="y ~ x*town", half_life="auto").update(frame)),
        (matrix, polyak.fit(matrix, labels, kernel="rbf")),
        (frame, polyak.Online("logistic").update(frame, "y")),
        (matrix, polyak.Online("logistic", method="diagonal").update(matrix, labels)),
    ]:
        saved.save(folder / "whole")
        states.append((data, isinstance(saved, polyak.Online), read_state(folder / "whole")))
    return states


def attempt(kind, seed, folder):
    """True if the damaged file was accepted. Any exception but InputError escapes."""
    rng, path = np.random.default_rng(seed), folder / f"spoilt.{kind}"
    with warnings.catch_warnings(), suppress(polyak.InputError):
        warnings.simplefilter("ignore")
        if kind == "polyak":
            data, resumes, state = (states := saved_states(folder))[seed % len(states)]
            spoil_state(rng, state := copy.deepcopy(state))
            write_state(path, state)
            model = polyak.load(path)
            str(model.summary())
            model.predict(data)
            model.predict_one(data.row(1, named=True) if isinstance(data, pl.DataFrame) else data[1])
            if resumes:
                polyak.Online.load(path).update(data, table()["y"].to_numpy())
        elif kind == "formula":
            formula = [FORMULA, FORMULA, *WITH_EFFECTS][seed % 4]
            model = polyak.fit(table(), formula=spoil_formula(rng, formula), l2=1.0, tol=1e-2)
            model.save(path)
            assert np.isfinite(polyak.load(path).margins(table())).all()
        else:
            lines = (f"{k % 2} {1 + k % 3}:{k / 7:.2f} {4 + k % 5}:1\n" for k in range(40))
            path.write_bytes(spoil_text(rng, (table().write_csv() if kind == "csv" else "".join(lines)).encode()))
            model = polyak.fit(path, target="y" if kind == "csv" else None, l2=1.0, tol=1e-2)
            assert np.isfinite(model.theta).all()
        return True
    return False
