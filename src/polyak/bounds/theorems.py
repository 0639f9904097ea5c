"""What each theorem bounds and assumes, and so which of them apply to a problem."""

from collections.abc import Collection
from dataclasses import dataclass

from polyak.bounds.assumptions import MEANINGS, Constants
from polyak.errors import InputError

QUANTITIES = {
    "dist2_last": "‖θ_n − θ*‖²",
    "dist2_avg": "‖θ̄_n − θ*‖²",
    "gap_last": "f(θ_n) − f(θ*)",
    "gap_avg": "f(θ̄_n) − f(θ*)",
}


@dataclass(frozen=True)
class Theorem:
    number: int
    quantity: str
    needs: tuple[str, ...]
    needs_smooth_samples: bool = False
    allows_projection: bool = False
    needs_quadratic: bool = False  # and then also steps of at most 1/L

    def factor(self, c: Constants, quantity: str) -> float:
        """Return what turns this theorem's bound into one on `quantity`, by mu·distance²/2 ≤ gap ≤ L·distance²/2."""
        if quantity == self.quantity:
            return 1.0
        return c.L / 2 if is_gap(quantity) else 2 / c.mu

    def missing(self, c: Constants, quantity: str) -> list[str]:
        """List the assumptions that this theorem lacks for a bound on `quantity`."""
        needs = list(self.needs)
        if "M" in needs and c.knows("M") and c.M > 0:
            needs.append("tau")
        if self.needs_quadratic and not (c.knows("mu") and c.knows("sigma")):
            needs += ["residual", "dimension"]
        if quantity != self.quantity:
            needs.append("L" if is_gap(quantity) else "mu")
        lacking = [f"{name} ({MEANINGS[name]})" for name in dict.fromkeys(needs) if not c.knows(name)]
        if self.needs_smooth_samples and not c.smooth_samples:
            lacking.append("smoothness of every sample, not only in mean square")
        if self.needs_quadratic and c.M != 0:
            lacking.append("M = 0, as for least squares")
        if c.projected and not self.allows_projection:
            lacking.append("iterates that are not projected")
        return lacking


THEOREMS = {
    theorem.number: theorem
    for theorem in (
        Theorem(1, "dist2_last", ("mu", "L", "sigma"), allows_projection=True),
        Theorem(2, "dist2_last", ("mu", "B"), allows_projection=True),
        Theorem(3, "dist2_avg", ("mu", "L", "sigma", "M"), needs_smooth_samples=True),
        Theorem(4, "gap_last", ("L", "sigma"), needs_smooth_samples=True),
        Theorem(5, "gap_last", ("B",)),
        Theorem(6, "gap_avg", ("L", "sigma"), needs_smooth_samples=True),
        Theorem(7, "gap_avg", ("B",)),
        Theorem(8, "gap_avg", ("L",), needs_smooth_samples=True, needs_quadratic=True),  # Bach and Moulines (2013)
    )
}


def is_gap(quantity: str) -> bool:
    return quantity.startswith("gap")


def is_averaged(quantity: str) -> bool:
    return quantity.endswith("avg")


def select(
    c: Constants, number: int | None, quantity: str | None, among: Collection[int] = THEOREMS
) -> tuple[list[Theorem], str]:
    """Return the theorem asked for, or all that apply, and the quantity. Raise if an assumption is missing."""
    if number is None:
        quantity = quantity or c.quantity
    if quantity is not None and quantity not in QUANTITIES:
        raise InputError(f"unknown quantity {quantity!r}: choose from {', '.join(QUANTITIES)}")
    if number is not None:
        return _named(c, number, quantity)
    quantity = quantity or ("dist2_last" if c.knows("mu") else "gap_last")
    lacking = {
        theorem: theorem.missing(c, quantity) + _unstated(theorem, c)
        for theorem in map(THEOREMS.__getitem__, among)
        if is_averaged(theorem.quantity) == is_averaged(quantity)
    }
    if all(lacking.values()):
        nearest_first = sorted(lacking, key=lambda theorem: len(lacking[theorem]))
        reasons = "; ".join(_describe(theorem, lacking[theorem]) for theorem in nearest_first)
        raise InputError(f"no theorem bounds {quantity} under these assumptions: {reasons}")
    return [theorem for theorem in lacking if not lacking[theorem]], quantity


def theorem_numbered(number: int) -> Theorem:
    if number not in THEOREMS:
        raise InputError(f"theorem must be a number from 1 to 8, got {number!r}")
    return THEOREMS[number]


def _named(c: Constants, number: int, quantity: str | None) -> tuple[list[Theorem], str]:
    theorem = theorem_numbered(number)
    quantity = quantity or theorem.quantity
    if is_averaged(quantity) != is_averaged(theorem.quantity):
        iterate = "the average of the iterates" if is_averaged(theorem.quantity) else "the last iterate"
        raise InputError(f"Theorem {number} is about {iterate}, so it cannot bound {quantity}")
    if lacking := theorem.missing(c, quantity):
        raise InputError(_describe(theorem, lacking))
    return [theorem], quantity


def _unstated(theorem: Theorem, c: Constants) -> list[str]:
    """List what a caller vouches for by naming a theorem, but an automatic choice must not take for granted."""
    if theorem.number == 2 and not c.projected:
        return ["projected iterates"]
    if theorem.number in (5, 7) and c.knows("mu") and c.knows("B") and not c.projected:
        return ["B to hold everywhere, which it cannot if mu does"]
    return []


def _describe(theorem: Theorem, lacking: list[str]) -> str:
    return f"Theorem {theorem.number} needs {' and '.join(lacking)}"
