"""`bound` and `curve`: from assumptions and steps to the tightest bound that applies."""

from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import ArrayLike

from polyak.bounds import forms
from polyak.bounds.assumptions import Assumptions
from polyak.bounds.checks import Counts, Floats, count, counts, nan_to_infinity, risk_of
from polyak.bounds.regimes import remedy, starting_error
from polyak.bounds.steps import Steps, as_schedule
from polyak.bounds.theorems import QUANTITIES, is_averaged, is_gap, select
from polyak.errors import InputError

_PROGRESS = 0.99  # the best steps for a hopeless budget barely move, which leaves a bound just under the start's error
_SCOPES = {2: " for projected iterates", 8: " for least squares"}


@dataclass(frozen=True, kw_only=True, eq=False)
class _Terms:
    """These say what a bound is about, and what it is compared with."""

    form: str
    quantity: str
    guaranteed: bool
    confidence: float | None  # the least chance that one run keeps within the bound; None for a bound on the mean
    start: float  # the error before any step
    remedy: str = field(compare=False)  # what to change if the bound is no better than that


@dataclass(frozen=True)
class Bound(_Terms):
    """This is an upper bound on the error after n steps, unless `guaranteed` is false."""

    value: float
    n: int
    theorem: int

    @property
    def statement(self) -> str:
        error, value = QUANTITIES[self.quantity], f"{self.value:.6g} at n = {self.n:,}"
        if self.confidence:
            value += f", with probability at least {self.confidence}"
        else:
            error = f"E {error}" if is_gap(self.quantity) else f"E{error}"
        source = f"Theorem {self.theorem}{_SCOPES.get(self.theorem, '')}, {self.form}"
        if self.guaranteed:
            return f"{error} ≤ {value} ({source})"
        return f"{value} ({source}): for comparison only, {error} may be larger"

    @property
    def warnings(self) -> tuple[str, ...]:
        """There is one if the bound promises no more than standing still does."""
        if self.value <= _PROGRESS * self.start:
            return ()
        verdict = "worse than" if self.value > self.start else "hardly better than"
        return (
            f"no progress: this bound is {verdict} not moving at all, which leaves {self.start:.3g}. {self.remedy}",
        )

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return "\n".join([self.statement, *self.warnings])


@dataclass(frozen=True, eq=False)
class Curve(_Terms):
    """A curve holds the bounds at many n, and the theorem that gave each. `curve[i]` is a `Bound`."""

    values: Floats
    n: Counts
    theorems: Counts

    def __len__(self) -> int:
        return len(self.n)

    def __getitem__(self, i: int) -> Bound:
        terms = {term.name: getattr(self, term.name) for term in fields(_Terms)}
        return Bound(float(self.values[i]), int(self.n[i]), int(self.theorems[i]), **terms)


def bound(
    assumptions: Assumptions,
    steps: Steps,
    n: float,
    *,
    theorem: int | None = None,
    form: str = "recursion",
    quantity: str | None = None,
    batch: int = 1,
    average_from: int = 0,
    confidence: float | None = None,
) -> Bound:
    """Bound the error of θₖ = θₖ₋₁ − γₖ·gₖ after n steps, for independent, unbiased gradients gₖ.

    Args:
        steps: a tuple (C, alpha) for γₖ = C·k^−alpha, an array or list γ₁, γ₂, …, or a function of k ≥ 1.
        theorem: 1 to 8. By default, whichever applies and gives the least bound.
        form: "recursion" is the tightest and visits every step. "strided" is slightly looser, at a fixed cost.
            "closed" is a formula. "printed" is the paper's formula, which is not a guarantee.
        quantity: "dist2_last", "dist2_avg", "gap_last" or "gap_avg": the squared distance to θ* or the gap in f, at
            θₙ or at the average of θ₀, …, θₙ₋₁. By default the theorem's own; with no theorem, that of the
            assumptions, or else "dist2_last" if mu is known and "gap_last" otherwise.
        batch: each gₖ is the mean of this many independent gradients.
        average_from: the first iterate in the average.
        confidence: bound a single run, with at least this probability. By default the bound is on the mean of runs.

    Raises:
        InputError: for an invalid number, or a missing assumption, which it names.
    """
    at = [count("n", n)]
    return curve(
        assumptions,
        steps,
        at,
        theorem=theorem,
        form=form,
        quantity=quantity,
        batch=batch,
        average_from=average_from,
        confidence=confidence,
    )[0]


def curve(
    assumptions: Assumptions,
    steps: Steps,
    n: ArrayLike,
    *,
    theorem: int | None = None,
    form: str = "recursion",
    quantity: str | None = None,
    batch: int = 1,
    average_from: int = 0,
    confidence: float | None = None,
) -> Curve:
    """Evaluate `bound` at each of many n, in any order, in one pass over the steps.

    Theorems 4 and 5 also need a sum of n terms for each n, so space the n logarithmically for those.
    """
    if np.ndim(n) != 1:
        raise InputError("n must be a one-dimensional list of step numbers")
    wanted = counts("n", n)
    distinct, order = np.unique(wanted, return_inverse=True)
    c, risk = assumptions.constants(batch), risk_of(confidence)
    offered, guaranteed = forms.form_named(form, theorem, risk)
    theorems, quantity = select(c, theorem, quantity, among=offered)
    average_from = first_averaged(average_from, quantity, int(distinct[0]))
    schedule = as_schedule(steps, int(distinct[-1]))

    table = np.array(
        [forms.evaluate(form, each.number, c, schedule, distinct, average_from, risk) for each in theorems]
    )
    with np.errstate(all="ignore"):
        table = nan_to_infinity(table * [[each.factor(c, quantity)] for each in theorems])
    tightest = np.array([each.number for each in theorems])[table.argmin(axis=0)]
    return Curve(
        table.min(axis=0)[order],
        wanted,
        tightest[order],
        form=form,
        quantity=quantity,
        guaranteed=guaranteed,
        confidence=confidence,
        start=starting_error(c, quantity),
        remedy=remedy(c, int(distinct[-1])),
    )


def first_averaged(average_from: int, quantity: str, least_n: int) -> int:
    average_from = count("average_from", average_from, least=0)
    if average_from and not is_averaged(quantity):
        raise InputError(f"average_from has no meaning for {quantity}, which is about the last iterate")
    if average_from >= least_n:
        raise InputError(f"n = {least_n} leaves nothing to average: it must exceed average_from = {average_from}")
    return average_from
