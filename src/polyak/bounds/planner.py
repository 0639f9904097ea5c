"""Choose the steps C·k^−α that minimise a bound, or the number of steps that brings it down to a target.

The search runs on the strided form, so its work does not depend on the budget. Coarse strides find a good C for
each alpha; fine strides then choose among those and give the bound that is reported. Both are true bounds.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polyak.bounds.assumptions import Assumptions, Constants
from polyak.bounds.checks import LARGEST_COUNT, Counts, Floats, count, nan_to_infinity, positive, risk_of
from polyak.bounds.evaluate import Bound, bound, first_averaged
from polyak.bounds.forms import STRIDES, side_by_side
from polyak.bounds.regimes import step_warnings
from polyak.bounds.steps import PowerLaw
from polyak.bounds.theorems import Theorem, select
from polyak.errors import InputError

ALPHAS = np.sort(np.append(np.arange(21) / 20, 2 / 3))
SEARCH_STRIDES = 150  # coarse, but enough to rank values of C
GRID = np.linspace(-1, 1, 15)  # where ln C is tried, in units of the window's half-width
# One round of the search each: the factor by which it looks for a smaller n than the round before found.
ROUNDS = (LARGEST_COUNT, 1000, 10, 2)
SEARCH_RUNGS, FINAL_RUNGS = 24, 200  # values of n tried at once; two final ladders settle n to a part in a thousand
ZOOM = 1.25 * (GRID[1] - GRID[0])  # keeps a little more than the neighbouring grid points, as the best C moves with n
WINDOW_MARGIN = 4.0  # in ln C, beyond the step sizes that the constants suggest
LARGEST_LOG = 700  # exp overflows soon after
NEARLY_ONE = 0.995  # rounding C to three digits cannot then carry it past a limit


@dataclass(frozen=True)
class Plan:
    """Take `n` steps of size C·k^−alpha, and the error is at most `bound`."""

    C: float
    alpha: float
    bound: Bound
    warnings: tuple[str, ...]

    @property
    def n(self) -> int:
        return self.bound.n

    @property
    def steps(self) -> PowerLaw:
        return PowerLaw(self.C, self.alpha)

    def __str__(self) -> str:
        return f"C = {self.C:.6g}, alpha = {self.alpha:.6g}, n = {self.n:,}\n{self.bound}"


def plan(
    assumptions: Assumptions,
    *,
    n: float | None = None,
    target: float | None = None,
    C: float | None = None,
    alpha: float | None = None,
    theorem: int | None = None,
    quantity: str | None = None,
    batch: int = 1,
    average_from: int = 0,
    confidence: float | None = None,
) -> Plan:
    """Find the C and alpha with the least bound after `n` steps, or with the fewest steps to a bound of `target`.

    Give `C`, `alpha` or both to hold them fixed. The other arguments are those of `bound`.

    Raises:
        InputError: as `bound` does, and if no run of up to 10¹⁵ steps is guaranteed to meet the target.
    """
    if (n is None) == (target is None):
        raise InputError("give either n, a budget of steps, or target, an error to reach")
    c = assumptions.constants(batch)
    theorems, quantity = select(c, theorem, quantity)
    if C is None and c.delta0 == 0:
        raise InputError("delta0 = 0 says that the start is the optimum, so there is no step size to choose")
    given = PowerLaw(1.0 if C is None else C, 0.0 if alpha is None else alpha)
    alphas = ALPHAS if alpha is None else np.array([given.alpha])
    budget = LARGEST_COUNT if n is None else count("n", n)
    target = None if target is None else positive("target", target)
    goal = _Request(c, quantity, target, first_averaged(average_from, quantity, budget), risk_of(confidence))

    drafts = [_search(goal, each, budget, alphas, None if C is None else given.C) for each in theorems]
    best = _settle(goal, min(drafts, key=lambda draft: (draft.n, draft.values.min())))
    choice = int(best.values.argmin())
    C, alpha, value = float(best.C[choice]), float(best.alphas[choice]), float(best.values[choice])
    warnings = step_warnings(assumptions, C, alpha)
    if target is not None and value > target:
        reason = f"no run of up to {LARGEST_COUNT:.0e} steps is guaranteed to reach {target:g}"
        raise InputError("; ".join((f"{reason}: the bound there is {value:.3g}", *warnings)))
    setting: dict[str, Any] = {
        "quantity": quantity,
        "batch": batch,
        "average_from": average_from,
        "confidence": confidence,
    }
    result = bound(assumptions, (C, alpha), best.n, theorem=best.theorem.number, form="strided", **setting)
    result = replace(result, value=value)  # a ladder of n shortens the strides, so the search's bound is the tighter
    return Plan(C, alpha, result, warnings + result.warnings)


class _Draft(NamedTuple):
    """For one theorem and one n, a draft holds a C and its bound for each alpha."""

    theorem: Theorem
    n: int
    alphas: Floats
    C: Floats
    values: Floats


class _Request(NamedTuple):
    c: Constants
    quantity: str
    target: float | None
    average_from: int
    risk: float | None

    def ladder(self, low: float, high: int, rungs: int) -> Counts:
        """Return the n to try. With a fixed budget there is only one."""
        if self.target is None:
            return np.array([high])
        return np.unique(np.geomspace(max(low, self.average_from + 1), high, rungs).round().astype(np.int64))

    @np.errstate(all="ignore")
    def climb(self, theorem: Theorem, C: Floats, alphas: Floats, ladder: Counts, strides: int) -> tuple[int, Floats]:
        """Return the first rung at which some schedule meets the target, or else the last, and every bound there."""
        table = side_by_side(theorem.number, self.c, C, alphas, ladder, self.average_from, strides, self.risk)
        table = nan_to_infinity(table * theorem.factor(self.c, self.quantity))
        met = np.flatnonzero(table.min(axis=0) <= (self.target or 0.0))
        rung = int(met[0]) if met.size else ladder.size - 1
        return rung, table[:, rung]


def _search(goal: _Request, theorem: Theorem, n: int, alphas: Floats, fixed_C: float | None) -> _Draft:
    """Zoom in on the best C for every alpha at once and, given a target, on the least n."""
    centre, half_width = _window(goal.c, alphas, n)
    each = np.arange(alphas.size)
    for reach in ROUNDS:
        C = np.exp(np.clip(centre[:, None] + half_width[:, None] * GRID, -LARGEST_LOG, LARGEST_LOG))
        if theorem.needs_quadratic:
            C = np.minimum(C, NEARLY_ONE / goal.c.L)
        if fixed_C is not None:
            C = np.full((alphas.size, 1), fixed_C)
        ladder = goal.ladder(n / reach, n, SEARCH_RUNGS)
        rung, values = goal.climb(theorem, C.ravel(), np.repeat(alphas, C.shape[1]), ladder, SEARCH_STRIDES)
        n, values = int(ladder[rung]), values.reshape(C.shape)
        best = values.argmin(axis=1)
        centre, half_width = np.log(C[each, best]), half_width * ZOOM
    chosen = C[each, best]
    if fixed_C is None:  # rounded before the final bound is taken, so that it holds for C as printed
        chosen = np.array([float(f"{value:.3g}") for value in chosen])
    return _Draft(theorem, n, alphas, chosen, values[each, best])


def _window(c: Constants, alphas: Floats, n: int) -> tuple[Floats, Floats]:
    """Return the centre and half-width of a range of ln C that spans every step size the constants suggest."""
    scales = [-math.log(curvature) for curvature in (c.mu, c.L) if 0 < curvature < math.inf]
    scales += [math.log(c.delta0 or 1) / 2 - math.log(size) for size in (c.sigma, c.B) if 0 < size < math.inf]
    # Steps that decay slowly add up to more, so they may have to start smaller.
    low = min(scales, default=0.0) - WINDOW_MARGIN - (1 - alphas) * math.log(n)
    high = max(scales, default=0.0) + WINDOW_MARGIN
    return (high + low) / 2, (high - low) / 2


def _settle(goal: _Request, draft: _Draft) -> _Draft:
    """Bound the draft's schedules with fine strides and, given a target, narrow n down."""

    def within(low: int, high: int) -> tuple[_Draft, int]:
        ladder = goal.ladder(low, high, FINAL_RUNGS)
        rung, values = goal.climb(draft.theorem, draft.C, draft.alphas, ladder, STRIDES)
        return draft._replace(n=int(ladder[rung]), values=values), int(ladder[max(rung - 1, 0)])

    if goal.target is None:
        return within(draft.n, draft.n)[0]
    rough, too_few = within(1, min(2 * draft.n, LARGEST_COUNT))
    if rough.n - too_few <= 1:
        return rough
    # A new ladder moves the strides, so a target that was only just met can be missed.
    narrow, _ = within(too_few, rough.n)
    return narrow if narrow.values.min() <= goal.target else rough
