"""Test whether a larger model fits the same rows better than a smaller one."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from polyak.errors import InputError
from polyak.inference.error_bars import Cause
from polyak.model.fitted import Fitted
from polyak.model.likelihood import akaike, parameters, recorded
from polyak.model.nesting import restrictions, unshrunk_parameters
from polyak.model.page import Page, Printed, Section
from polyak.model.terms import why_inconclusive
from polyak.model.text import listing, p_text, total_text
from polyak.model.wald import wald_test

_SAME_SUMS = 1e-9  # the relative difference that another order of the rows could cause
_SAME_DEVIANCE = 1e-5  # the relative difference that the solver's tolerance could cause
_LEAST_DF = 0.05  # effective degrees of freedom, under which two smooth models are of one size
_SLIGHT, _CHANCE_DEVIATIONS = 0.25, 4  # overdispersion that takes a 5% test to 8%, and the least that is not chance
_DOUBTING_DEVIATIONS = 2  # which are enough to doubt a test if that would change its conclusion
_DECISIVE, _SUGGESTIVE = 1e-3, 0.1  # p-values, beyond which the choice of test changes no conclusion
_SPARSE_DEVIANCE = 2 * math.log(2)  # the most that small counts raise the mean deviance to, as for tosses of a coin
_LEAST_DISPERSION = 1e-300  # keeps the ratio of a perfect fit defined
_CONDITIONAL = "The deviance and the AIC are conditional on the shrunk levels, which stand in for a missing term."
_NO_TEST_OF_LEVELS = f"No test holds. {_CONDITIONAL} Use `terms`, or `score` both on other levels."


@dataclass(frozen=True, repr=False)
class Comparison(Printed):
    """Each pair is for the smaller model and then the larger. What does not apply is NaN."""

    parameters: tuple[float, float]
    deviance: tuple[float, float]
    aic: tuple[float, float]
    df: float
    test: str | None = None  # "likelihood ratio", "F", "Wald" or "shrunk term"; None if no test holds
    statistic: float = math.nan
    denominator_df: float = math.inf
    p: float = math.nan
    notes: tuple[str, ...] = ()

    def page(self) -> Page:
        columns = zip(("small", "large"), self.parameters, self.deviance, self.aic, strict=True)
        rows = [[name, f"{count:,.5g}", *map(total_text, totals), ""] for name, count, *totals in columns]
        df = f"{self.df:.4g}" + (f" and {self.denominator_df:,.0f}" if self.denominator_df < math.inf else "")
        statistic = "" if math.isnan(self.statistic) else f" {self.statistic:.5g}"
        result = f"{self.test}{statistic} on {df} df, p {p_text(self.p, '= ')}" if self.test else "none"
        header = ["", "parameters", "deviance", "AIC", ""]
        return Page("Comparison of two models", [("Test", result)], header, [Section("", rows)], list(self.notes))


def compare(small: Fitted, large: Fitted) -> Comparison:
    """Test the smaller of two models of the same rows against the larger, as R's `anova` does.

    That is a likelihood-ratio test, or an F test if the loss has a dispersion. Clusters, sampling weights and
    shrunk levels spoil those, so a Wald test with the larger model's error bars then stands in. Models that are not
    nested get no test, and are left to be ranked by their AIC.
    """
    _check_comparable(small, large)
    if (is_subset := _is_subset(small, large)) == _is_subset(large, small):
        small, large = sorted((small, large), key=lambda model: parameters(model, "`compare`"))
    elif not is_subset:
        small, large = large, small
    counts = parameters(small, "`compare`"), parameters(large, "`compare`")
    deviances = recorded(small, "`compare`").deviance, recorded(large, "`compare`").deviance
    # The choice of an added term's smoothness also fits the noise, and takes about one more degree of freedom.
    df = counts[1] - counts[0] + len(large.shrinkage.keys() - small.shrinkage.keys())
    found = Comparison(counts, deviances, (_aic(small), _aic(large)), df)
    if _shrinks_free_levels(small, large):
        return replace(found, notes=(_NO_TEST_OF_LEVELS,))
    if any(math.isfinite(term["sd"]) for term in small.shrinkage.values()):
        return _beside_shrunk_levels(small, large, found)
    if reason := _why_not_by_size(small, large):
        return _by_wald(small, large, found, reason)
    if reason := _why_not_nested(small, large, found):
        return replace(found, notes=(f"No test holds, as {reason}. Compare their AIC, or `score` both.",))
    found = replace(found, df=max(found.df, 1))  # curves can leave a sliver, on which any gain looks significant
    if any(np.any(model.l1) or model.bounded for model in (small, large)):
        return replace(found, notes=("No test holds with an l1 penalty or with bounds. Use `score` on other rows.",))
    if reason := _why_no_ratio(small) or _why_no_ratio(large) or _other_dispersion(large, found):
        return _by_wald(small, large, found, f"A likelihood ratio and the AIC do not hold, since {reason}.")
    notes = []
    if small.shrinkage or large.shrinkage:
        notes.append("The test is approximate, as it counts the effective degrees of freedom of shrunk terms.")
    if not _is_subset(small, large):
        notes.append("The test holds if the small model is a special case of the large, which their terms do not show.")
    tested = replace(_by_ratio(large, found), notes=tuple(notes))
    return _if_variances_differ(small, large, found, tested) or tested


def _check_comparable(small: Fitted, large: Fitted) -> None:
    if not (isinstance(small, Fitted) and isinstance(large, Fitted)):
        raise InputError("`compare` takes two fitted models")
    sums = [recorded(model, "`compare`").fingerprint for model in (small, large)]
    if small.loss != large.loss:
        raise InputError(f"the models have different losses, {small.loss} and {large.loss}")
    if small.rows != large.rows:
        raise InputError(
            f"the models were fitted on different rows, {small.rows:,} and {large.rows:,}; if gaps are the cause, "
            "drop the rows that have one before fitting either; an absorbed level with no events also loses its rows"
        )
    weight, squares = sums[0][:2]  # these bound the sum of the targets, which may itself cancel to nothing
    slack = _SAME_SUMS * np.array([weight, squares] + [math.sqrt(weight * squares)] * (len(sums[0]) - 2))
    if (np.abs(np.subtract(sums[0], sums[1])) > slack).any():
        raise InputError("the models were fitted on different rows, targets or weights")
    if stopped := [model.reason for model in (small, large) if not model.converged]:
        raise InputError(f"`compare` needs models that have converged, but one stopped short: {stopped[0]}")


def _shrinks_free_levels(small: Fitted, large: Fitted) -> bool:
    """Whether the large model has re(g) in place of the small one's g."""
    shrunk = {label for label, term in large.shrinkage.items() if math.isfinite(term["sd"])}
    added = {term.inputs for term in large.encoding.term_spans() if term.label in shrunk - _labels(small)}
    dropped = _labels(small) - _labels(large)
    return any(term.inputs in added for term in small.encoding.term_spans() if term.label in dropped)


def _why_not_by_size(small: Fitted, large: Fitted) -> str | None:
    """Say why effective degrees of freedom misjudge what the large model adds, if its error bars can test that."""
    added = _labels(large) - _labels(small)
    if not (large.errors and added and _is_subset(small, large)) or small.shrinkage.keys() - _labels(large):
        return None
    if small.shrinkage and added.isdisjoint(large.shrinkage) and large.absorbed.keys() == small.absorbed.keys():
        return "A curve's size changes with the terms beside it."
    is_one_category = len(added) == 1 and math.isfinite(large.shrinkage.get(min(added), {}).get("sd", math.nan))
    return "Choosing a deviation flatters the deviance." if is_one_category else None


def _why_not_nested(small: Fitted, large: Fitted, found: Comparison) -> str | None:
    own, others = ({name for term in m.encoding.term_spans() for name in term.inputs} for m in (small, large))
    if small.encoding.has_units and large.encoding.has_units and own - others:
        return f"they are not nested: only the smaller uses {listing(sorted(own - others))}"
    if found.df < _LEAST_DF:
        return "neither model is the larger"
    is_worse = found.deviance[1] > found.deviance[0] * (1 + _SAME_DEVIANCE)
    return "the larger fits worse, so they are not nested" if is_worse and not large.shrinkage else None


def _is_subset(small: Fitted, large: Fitted) -> bool:
    """Say whether the large model has every column of the small. The names of a matrix's columns show nothing."""
    named = small.encoding.has_units and large.encoding.has_units
    alike = all(small.roles.get(role, "") == large.roles.get(role, "") for role in ("offset", "exposure"))
    alike &= math.isclose(*(recorded(m, "`compare`").offsets for m in (small, large)), rel_tol=_SAME_DEVIANCE)
    has_all = (small.encoding.positions_in(large.encoding) >= 0).all()
    return bool(named and alike and has_all and small.has_intercept <= large.has_intercept)


def _why_no_ratio(model: Fitted) -> str | None:
    sums = recorded(model, "`compare`")
    if sums.clustered:
        return "the rows of a cluster are not independent"
    if not sums.reweighted:
        return None
    if model.loss.unit_dispersion:
        return "the weights do not count observations, or the targets do not count events"
    return 'the weights are not taken for inverse variances without inference="classical"'


def _other_dispersion(model: Fitted, found: Comparison) -> str | None:
    """Say so if counts or proportions vary clearly more or less than their law allows, as the sandwich shows."""
    bars, sums = model.errors, recorded(model, "`compare`")
    if model.loss.name not in ("poisson", "binomial") or (bars and bars.kind == "classical"):
        return None
    left = max(sums.observations - found.parameters[1], 1)
    limit = _beyond_chance(_CHANCE_DEVIATIONS, left)
    if bars and bars.noise:
        # The sandwich has no direction for an eliminated level, and a whole one for each that is shrunk.
        moving = bars.root.any(axis=1) & (bars.causes.ravel() != Cause.ABSORBED)
        directions = max(min(bars.root.shape[1], int(moving.sum())), 1)
        factor = 2 * bars.noise * model.details.get("total_weight", model.rows) / directions
        is_clear = factor > limit or (factor < 1 / limit and not len(model.separated))
        if factor > _beyond_chance(_DOUBTING_DEVIATIONS, left):
            is_clear |= _chance(found) < _SUGGESTIVE and _chance(found, factor) > _DECISIVE
    else:  # small counts have a small deviance, so only an excess tells
        is_clear = (factor := sums.deviance / left) > limit * _SPARSE_DEVIANCE
    return f"the rows vary {factor:.3g} times as much as the law allows" if is_clear else None


def _beyond_chance(deviations: float, df: float) -> float:
    """Return the least ratio of a variance with these degrees of freedom to the model's that counts."""
    return 1 + max(deviations * math.sqrt(2 / df), _SLIGHT)


def _chance(found: Comparison, dispersion: float = 1.0) -> float:
    from scipy.special import chdtrc

    return float(chdtrc(found.df, max(found.deviance[0] - found.deviance[1], 0.0) / dispersion))


def _by_ratio(large: Fitted, found: Comparison) -> Comparison:
    from scipy.special import fdtrc

    sums, gain = recorded(large, "`compare`"), max(found.deviance[0] - found.deviance[1], 0.0)
    if large.loss.unit_dispersion:
        return replace(found, test="likelihood ratio", statistic=gain, p=_chance(found))
    spread, left = sums.pearson if large.loss.log_link else sums.deviance, sums.observations - found.parameters[1]
    if left <= 0 or math.isnan(spread):
        cause = "it has as many parameters as rows" if left <= 0 else "its `passes` were limited"
        raise InputError(f"an F test needs the dispersion of the larger model, but {cause}")
    ratio = gain / found.df / max(spread / left, _LEAST_DISPERSION)
    return replace(found, test="F", statistic=ratio, denominator_df=left, p=float(fdtrc(found.df, left, ratio)))


def _if_variances_differ(small: Fitted, large: Fitted, found: Comparison, tested: Comparison) -> Comparison | None:
    """Return the robust test where an F test finds evidence and clearly overstates it, unless both are decisive."""
    if tested.test != "F" or tested.p > _SUGGESTIVE or large.errors is None or large.errors.kind == "classical":
        return None
    robust = _by_wald(small, large, found, "An F test does not hold, since the rows' variances differ.")
    limit = _beyond_chance(_DOUBTING_DEVIATIONS, robust.denominator_df)
    return robust if robust.p > _DECISIVE and tested.statistic * tested.df > limit * robust.statistic else None


def _beside_shrunk_levels(small: Fitted, large: Fitted, found: Comparison) -> Comparison:
    """The small model's levels take up what it omits, so its deviance and its size say little of what is missing."""
    added, is_replaced = _labels(large) - _labels(small), small.shrinkage.keys() - _labels(large)
    if large.errors is None or not added or not _is_subset(small, large) or is_replaced:
        return replace(found, notes=(_NO_TEST_OF_LEVELS,))
    return _by_wald(small, large, found, _CONDITIONAL)


def _labels(model: Fitted) -> set[str]:
    return {term.label for term in model.encoding.term_spans()}


def _by_wald(small: Fitted, large: Fitted, found: Comparison, because: str) -> Comparison:
    if recorded(small, "`compare`").clustered > recorded(large, "`compare`").clustered:
        raise InputError("only the smaller model has clusters; fit the larger with the same `cluster`")
    if large.absorbed.keys() - small.absorbed.keys():
        return replace(found, notes=(f"{because} Absorbed levels have no error bars, so to test them write C(g).",))
    if large.errors is None:
        return replace(found, notes=(f"{because} A Wald test needs error bars: {large.why_no_errors}.",))
    added, df = _labels(large) - _labels(small), unshrunk_parameters(large) - unshrunk_parameters(small)
    if _is_subset(small, large) and len(added) == 1 and df <= 0 and (own := large.shrinkage.get(min(added))):
        note = f"{because} This is the added term's own test."
        return replace(found, test="shrunk term", df=own["df"], p=own["p"], notes=(note,))
    is_plain = _is_subset(small, large) and not large.shrinkage.keys() - small.shrinkage.keys()
    if not (is_plain and (hypothesis := restrictions(small, large))):
        return replace(found, notes=(f"{because} Test the coefficients that differ with the larger model's `wald`.",))
    try:
        test = wald_test(large, [*hypothesis.terms, *hypothesis.contrasts], 0.0)
    except InputError as error:
        return replace(found, notes=(f"{because} Nor does Wald's test: {error}.",))
    left_out = f" It leaves out levels that have too little support: {listing(test.left_out)}." * bool(test.left_out)
    if reason := why_inconclusive(large, hypothesis.terms, test, df):
        return replace(found, notes=(f"{because} Nor does Wald's test, as {reason}.{left_out}",))
    note = f"{because} This tests the added coefficients with the larger model's error bars.{left_out}"
    tested = replace(found, test="Wald", statistic=test.statistic, df=test.df, denominator_df=test.denominator_df)
    return replace(tested, p=test.p, notes=(note,))


def _aic(model: Fitted) -> float:
    with suppress(InputError):  # the Tweedie loss has a deviance but no density
        return akaike(model)
    return math.nan
