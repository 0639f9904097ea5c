"""A model term by term: finding terms by name, and the size and test of each."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from polyak.engine.losses import Logistic, Softmax
from polyak.errors import InputError
from polyak.features.dataset import TermSpan
from polyak.model.fitted import Fitted
from polyak.model.text import listing
from polyak.model.wald import WaldTest, wald_test

# The weak prior leaves a separated level this far from the others if chance would separate it under one time in ten.
_TELLING_MARGIN = 2.0
_CONVINCING = 0.01  # a p-value that says enough without the levels that were left out
_MOST_LEFT_OUT = 1 / 3  # the share of the df that a test may leave out, and still speak for the whole


def find_terms(model: Fitted, wanted: Any, purpose: str) -> list[TermSpan]:
    """Find terms by their labels, in any spacing or order. A column's name stands for the terms that read only it."""
    model.refuse_kernel(purpose)
    terms, names = model.encoding.term_spans(), [wanted] if isinstance(wanted, str) else wanted
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"{purpose} takes a term as `terms` lists it, or a list of them, not {wanted!r:.80}")
    chosen: set[int] = set()
    for name in names:
        own = [k for k, term in enumerate(terms) if term.label == name]
        own = own or [k for k, term in enumerate(terms) if _bare(term.label) == _bare(name)]
        own = own or [k for k, term in enumerate(terms) if term.inputs == (name,) and not _flags_gaps(model, term)]
        if not own:
            raise InputError(f"the model has no term {name!r}; its terms are {listing([t.label for t in terms], 20)}")
        chosen.update(own)
    return [terms[k] for k in sorted(chosen)]


def _bare(label: str) -> list[str]:
    """A cross is labelled with its numbers first, which need not be how its formula had it."""
    return sorted(label.replace(" ", "").replace('"', "'").split(":"))


def _flags_gaps(model: Fitted, term: TermSpan) -> bool:
    return any(gap.flag in term.span for gap in model.encoding.gaps)


def fitted_terms(model: Fitted, purpose: str) -> list[TermSpan]:
    """Leave out the flags of gaps, if the coefficients are those of the complete rows."""
    model.refuse_kernel(purpose)
    unused = set(model.gap_columns.tolist())
    return [term for term in model.encoding.term_spans() if not unused.issuperset(term.span)]


def term_table(model: Fitted, terms: Sequence[TermSpan]) -> dict[str, Any]:
    sd = [model.shrinkage.get(term.label, {}).get("sd", math.nan) for term in terms]
    labels, df = [term.label for term in terms], np.array([model.column_df[term.span].sum() for term in terms])
    return {"term": labels, "df": df, "sd": np.array(sd), "p": _p_values(model, terms)}


def _p_values(model: Fitted, terms: Sequence[TermSpan]) -> np.ndarray:
    found = np.full(len(terms), np.nan)
    if (bars := model.errors) is None:
        return found
    with np.errstate(all="ignore"):
        singles = bars.p_values(model.theta[0, 1:] / bars.stderr[0, 1:], bars.df[0, 1:])
    varying = model.estimated.copy()
    varying[model.aliased] = True
    for k, term in enumerate(terms):
        if term.label in model.shrinkage:
            found[k] = model.shrinkage[term.label]["p"]
        elif term.label in model.absorbed:  # whose levels have no covariance; `compare` tests them
            continue
        elif len(own := np.flatnonzero(varying[term.span]) + term.span.start) == len(model.theta) == 1:
            found[k] = singles[own[0]]
        else:
            with suppress(InputError):  # the data does not support the test
                test, df = wald_test(model, term, 0.0), model.column_df[term.span].sum()
                found[k] = np.nan if why_inconclusive(model, [term], test, df) else test.p
    return found


def why_inconclusive(model: Fitted, terms: Sequence[TermSpan], test: WaldTest, df: float) -> str | None:
    """A test of part of a hypothesis of `df` restrictions can show that it is false, but not that it may be true."""
    if test.p <= _CONVINCING:
        return None
    if any(_hides_evidence(model, term) for term in terms):
        return "separated levels may differ most"
    if df - test.df > _MOST_LEFT_OUT * df:
        return f"it covers only {test.df} of the {df:.0f} degrees of freedom"
    return None


def _hides_evidence(model: Fitted, term: TermSpan) -> bool:
    effects = model.theta[:, 1:][:, term.span]
    distances = np.abs(effects - np.median(effects, axis=1, keepdims=True))
    separated = np.isin(term.span, model.separated)
    return bool(separated.any() and distances.max() > _TELLING_MARGIN)


def level_names(model: Fitted, terms: Sequence[TermSpan]) -> list[str]:
    """Name each column within its term: by its level or word, or else by its whole name."""
    names = model.encoding.names()
    return [level or names[j] for term in terms for j, level in zip(term.span, term.levels, strict=True)]


def ratio_name(model: Fitted) -> str:
    """Say what the exponential of a coefficient is, or refuse if it is nothing."""
    if isinstance(model.loss, Logistic | Softmax):
        return "odds ratio"
    if model.loss.log_link or getattr(getattr(model.encoding, "derived_target", None), "is_logarithm", False):
        return "relativity"
    raise InputError(f"`exp` needs log odds, a log link or a target in log(), and the loss is {model.loss.name}")
