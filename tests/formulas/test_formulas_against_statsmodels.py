"""Formulas mean what they mean in statsmodels, and so in R."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import polyak


def table(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.uniform(0.5, 4, rows),
            "z": rng.normal(size=rows),
            "w": rng.gamma(3, size=rows),
            "g": rng.choice(["a", "b", "c"], rows),
            "h": rng.choice(["p", "q"], rows),
            "k": rng.choice(["u", "v", "w"], rows),
            "n": rng.integers(1, 5, rows),
            "flag": rng.random(rows) < 0.4,
        }
    )
    margin = 0.3 * frame.x * (frame.g == "b") - 0.3 * frame.z + 0.2 * (frame.h == "q")
    return frame.assign(
        y=np.exp(margin + 0.3 * rng.normal(size=rows)),
        won=(margin > rng.logistic(size=rows)) * 1,
        count=rng.poisson(np.exp(margin)),
    )


FRAME = table()
NAMES = {"log": np.log, "sqrt": np.sqrt, "exp": np.exp, "pmax": np.maximum}
SAME_CODING = [
    "1", "x", "x + g", "x - 1", "0 + g", "g + h - 1", "x:z", "x*z*w", "x:g", "x + x:g", "g + x:g", "x*g", "g*h", "g/h",
    "g/x", "h + g:h", "g:h - 1", "g*h - 1", "g*h*k", "(g + h + x)**2", "x*g*h", "x:g:h", "x:g + x:h", "x*z*g - x:z:g",
    "g*h + g:h:k", "log(x) + sqrt(w) + exp(z)", "I(x**2 / w) + x", "log(x)*g", "pmax(z, 0) + z", "C(n) + x", "C(n)*h",
    "C(n) + n:x", "(x + z):g", "g + g:h + g:k", "x:z:g + x:z",
]  # fmt: skip
OTHER_CODING = [
    "g:h", "g:h:k", "g:h + g:k", "g:h + h:k + g:k", "k + g:h - 1", "x + x:g:h", "g + g:h:k", "x:g:h + x:k", "flag*x",
    "I(z > 0) + x", "C(z > 0):x", "C(flag):g", "x*I(g == 'b')", "I((x > 1) & (z < 0))",
    "x:flag", "flag + flag:g", "I(z > 0):x",
]  # fmt: skip
FAMILIES = {
    "logistic": ("won", sm.families.Binomial()),
    "poisson": ("count", sm.families.Poisson()),
    "gamma": ("y", sm.families.Gamma(sm.families.links.Log())),
}


def reference(formula, frame=FRAME, family=None):
    return smf.glm(formula, frame, family=family, eval_env=NAMES).fit(tol=1e-13)


def key(name):
    """Spell the name of a coefficient, ours or theirs, in one way."""
    name = re.sub(r"\[(?:T\.)?(\w+)\]", r"=\1", re.sub(r"C\((\w+)\)", r"\1", name))
    return frozenset(name.replace(" ", "").split(":"))


def assert_same_estimates(model, theirs):
    wanted = {key(name): pair for name, *pair in zip(theirs.params.index, theirs.params, theirs.bse, strict=True)}
    ours = {key(name): pair for name, *pair in zip(model.names, model.coef, model.stderr, strict=True)}
    ours |= {key("Intercept"): [model.intercept, model.intercept_stderr]} if model.has_intercept else {}
    assert ours.keys() == wanted.keys()
    np.testing.assert_allclose([ours[name] for name in wanted], list(wanted.values()), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("right", SAME_CODING + OTHER_CODING)
def test_least_squares(right):
    model, theirs = polyak.fit(FRAME, formula=f"y ~ {right}", inference="classical"), reference(f"y ~ {right}")
    np.testing.assert_allclose(model.predict(FRAME), theirs.fittedvalues, atol=1e-8)
    assert len(model.names) + model.has_intercept == theirs.df_model + 1 and not len(model.aliased)
    if right in SAME_CODING:
        assert_same_estimates(model, theirs)
    again = polyak.fit(FRAME, formula=model.formula)
    assert (again.formula, again.names) == (model.formula, model.names)
    np.testing.assert_allclose(again.theta, model.theta, atol=1e-9)


@pytest.mark.parametrize("right", ["log(x)*g + h", "g/h + x:k", "0 + g + I(z**2):h"])
@pytest.mark.parametrize("loss", FAMILIES)
def test_other_losses(loss, right):
    target, family = FAMILIES[loss]
    model = polyak.fit(FRAME, formula=f"{target} ~ {right}", loss=loss, inference="classical", tol=1e-13)
    theirs = reference(f"{target} ~ {right}", family=family)
    np.testing.assert_allclose(model.predict(FRAME), theirs.fittedvalues, rtol=1e-5)
    assert_same_estimates(model, theirs)
