"""How steps go wrong: too timid to arrive, so bold that the error first explodes, or too few to show any gain."""

import math

from polyak.bounds.assumptions import Assumptions, Constants
from polyak.bounds.steps import PowerLaw
from polyak.bounds.theorems import is_gap


def starting_error(c: Constants, quantity: str) -> float:
    """Return the error of not moving at all, or the least that the constants prove of it."""
    if not is_gap(quantity) or c.delta0 == 0:
        return c.delta0
    return min(c.gap0, c.L * c.delta0 / 2, c.B * math.sqrt(c.delta0))


def remedy(c: Constants, n: int) -> str:
    """Say what to change if a bound shows no progress."""
    if c.knows("mu") and c.knows("L") and c.L / c.mu > n:
        return f'L/mu = {c.L / c.mu:.3g} exceeds n: take more steps, or precondition the columns with method="sgd".'
    return 'Take more steps, let `plan` choose their sizes, or precondition raw columns with method="sgd".'


def step_warnings(assumptions: Assumptions, C: float, alpha: float) -> tuple[str, ...]:
    """Return a sentence for each bad regime that these steps are in. It starts with "slow" or "explosive"."""
    c, steps = assumptions.constants(), PowerLaw(C, alpha)
    return tuple(warning for warning in (_slow(c, steps), _explosive(c, steps)) if warning)


def _slow(c: Constants, steps: PowerLaw) -> str | None:
    exponent = 2 * c.mu * steps.C  # the exact rate on a quadratic of curvature mu, while it is below 1
    if steps.alpha < 1 or exponent > 1:
        return None
    if not c.knows("mu"):
        return "slow regime: with alpha = 1 and no strong convexity, the error may fall only like 1/ln n. Lower alpha."
    rate = "(ln n)/n" if exponent == 1 else f"n^-{exponent:.3g}"
    return (
        f"slow regime: with alpha = 1 and mu·C = {c.mu * steps.C:.3g}, the error may fall only like {rate}, not 1/n. "
        f"Raise C above {0.5 / c.mu:.3g} or lower alpha."
    )


def _explosive(c: Constants, steps: PowerLaw) -> str | None:
    if not c.knows("L") or c.knows("B") or c.projected:  # either of the last two rules out geometric growth
        return None
    if c.smooth_samples or not c.knows("mu"):
        limit, name = 2 / c.L, "2/L"
    else:
        limit, name = 2 * (c.mu / c.L) / c.L, "2·mu/L²"
    if limit >= steps.C:
        return None
    return (
        f"explosive regime: C = {steps.C:.3g} exceeds {name} = {limit:.3g}, so the error may grow geometrically "
        f"{'until the steps fall below that' if steps.alpha else 'without end'}."
    )
