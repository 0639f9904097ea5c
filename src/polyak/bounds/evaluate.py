"""`bound` and `curve`: from assumptions and steps to the tightest bound that applies."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from polyak.bounds import forms
from polyak.bounds.assumptions import Assumptions
from polyak.bounds.checks import Counts, Floats, count, counts, nan_to_infinity
from polyak.bounds.steps import Steps, as_schedule
from polyak.bounds.theorems import QUANTITIES, is_averaged, select
from polyak.errors import InputError


@dataclass(frozen=True)
class Bound:
    """This is an upper bound on an expected error after n steps, unless `guaranteed` is false."""

    value: float
    n: int
    theorem: int
    form: str
    quantity: str
    guaranteed: bool

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        error, value = QUANTITIES[self.quantity], f"{self.value:.6g} at n = {self.n:,}"
        source = f"Theorem {self.theorem}{' for projected iterates' if self.theorem == 2 else ''}, {self.form}"
        if self.guaranteed:
            return f"{error} ≤ {value} ({source})"
        return f"{value} ({source}): for comparison only, {error} may be larger"


@dataclass(frozen=True, eq=False)
class Curve:
    """A curve holds the bounds at many n, and the theorem that gave each. `curve[i]` is a `Bound`."""

    values: Floats
    n: Counts
    theorems: Counts
    form: str
    quantity: str
    guaranteed: bool

    def __len__(self) -> int:
        return len(self.n)

    def __getitem__(self, i: int) -> Bound:
        value, n, theorem = float(self.values[i]), int(self.n[i]), int(self.theorems[i])
        return Bound(value, n, theorem, self.form, self.quantity, self.guaranteed)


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
) -> Bound:
    """Bound the expected error of θₖ = θₖ₋₁ − γₖ·gₖ after n steps, for independent, unbiased gradients gₖ.

    Args:
        steps: a tuple (C, alpha) for γₖ = C·k^−alpha, an array or list γ₁, γ₂, …, or a function of k ≥ 1.
        theorem: 1 to 7. By default, whichever applies and gives the least bound.
        form: "recursion" is the tightest and visits every step. "strided" is slightly looser, at a fixed cost.
            "closed" is a formula. "printed" is the paper's formula, which is not a guarantee.
        quantity: "dist2_last", "dist2_avg", "gap_last" or "gap_avg": the squared distance to θ* or the gap in f, at
            θₙ or at the average of θ₀, …, θₙ₋₁. By default the theorem's own; with no theorem, "dist2_last" if mu
            is known and "gap_last" otherwise.
        batch: each gₖ is the mean of this many independent gradients.
        average_from: the first iterate in the average.

    Raises:
        InputError: for an invalid number, or a missing assumption, which it names.
    """
    at = [count("n", n)]
    return curve(
        assumptions, steps, at, theorem=theorem, form=form, quantity=quantity, batch=batch, average_from=average_from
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
) -> Curve:
    """Evaluate `bound` at each of many n, in any order, in one pass over the steps.

    Theorems 4 and 5 also need a sum of n terms for each n, so space the n logarithmically for those.
    """
    if np.ndim(n) != 1:
        raise InputError("n must be a one-dimensional list of step numbers")
    wanted = counts("n", n)
    distinct, order = np.unique(wanted, return_inverse=True)
    c = assumptions.constants(batch)
    offered, guaranteed = forms.form_named(form, theorem)
    theorems, quantity = select(c, theorem, quantity, among=offered)
    average_from = _first_averaged(average_from, quantity, int(distinct[0]))
    schedule = as_schedule(steps, int(distinct[-1]))

    table = np.array([forms.evaluate(form, each.number, c, schedule, distinct, average_from) for each in theorems])
    with np.errstate(all="ignore"):
        table = nan_to_infinity(table * [[each.factor(c, quantity)] for each in theorems])
    tightest = np.array([each.number for each in theorems])[table.argmin(axis=0)]
    return Curve(table.min(axis=0)[order], wanted, tightest[order], form, quantity, guaranteed)


def _first_averaged(average_from: int, quantity: str, least_n: int) -> int:
    average_from = count("average_from", average_from, least=0)
    if average_from and not is_averaged(quantity):
        raise InputError(f"average_from has no meaning for {quantity}, which is about the last iterate")
    if average_from >= least_n:
        raise InputError(f"n = {least_n} leaves nothing to average: it must exceed average_from = {average_from}")
    return average_from
