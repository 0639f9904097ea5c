"""What the recursions are made of: one-step maps, the steps to follow, and totals that carry from block to block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Counts, Floats, nan_to_infinity
from polyak.bounds.steps import Strides, shifted

Start = float | Floats


class Maps(Protocol):
    """Carry a bound across a block, giving its value after each stride. The modules `stepwise` and `strided` do."""

    def distance(self, c: Constants, strides: Strides, u: Start) -> Floats:
        """Bound E‖θ − θ*‖² under strong convexity and smoothness."""

    def affine(self, strides: Strides, rate: Floats, term: Floats, u: Start, cap: float) -> Floats:
        """Apply u ↦ min((1 + rate)₊·u + term, cap) at each step, given each stride's worst rate and term."""

    def fourth_moment(self, c: Constants, strides: Strides, u_before: Floats, w: Start) -> Floats:
        """Bound E‖θ − θ*‖⁴ under strong convexity and smoothness."""

    def convex_distance(self, c: Constants, strides: Strides, u: Start) -> tuple[Floats, Floats]:
        """Bound E‖θ − θ*‖² under smoothness alone, and also the noise V in δₖ ≤ δₖ₋₁ − 2γ·gapₖ₋₁ + γ²V."""

    def gap(self, c: Constants, strides: Strides, u_before: Floats, u: Floats, v: Start) -> Floats:
        """Bound E f(θ) − f(θ*) by the descent lemma, with gradients limited by B if it is known, else by sigma."""


@dataclass(frozen=True)
class Course:
    """The recursions follow these steps with these maps, and report at each n."""

    maps: Maps
    blocks: Callable[[], Iterator[Strides]]
    n: Counts  # sorted and distinct
    average_from: int = 0  # the end of a block

    def follow(self, advance: Callable[[Strides, Start], Floats], start: Start) -> Iterator[Floats]:
        """Chain a bound on the last iterate, which needs no sums."""
        for strides in self.blocks():
            u = advance(strides, start)
            start = u[..., -1]
            yield u[..., strides.locate(self.n)]


def joined(pieces: Iterator[Floats]) -> Floats:
    """Put together what a recursion yields for each block."""
    # An empty piece may be a view, which would keep its whole block alive.
    return nan_to_infinity(np.concatenate([piece for piece in pieces if piece.size], axis=-1))


class Chain:
    """This sequence continues from one block into the next."""

    def __init__(self, value: Start) -> None:
        self.value = value

    def extend(self, strides: Strides, values: Floats) -> Floats:
        """Append the values after each stride, and return the largest before any step of each."""
        start, self.value = self.value, values[..., -1]
        return strides.peaks(start, values)

    def changes(self, values: Floats) -> Floats:
        """Append the values, and return how much each differs from the one before."""
        start, self.value = self.value, values[..., -1]
        return values - shifted(start, values)


class Running:
    """This sum, or maximum or minimum, continues from one block into the next."""

    def __init__(self, combine: np.ufunc = np.add, total: Start = 0.0) -> None:
        self.combine, self.total = combine, total

    def add(self, terms: Floats, at: Counts) -> Floats:
        """Take in a block's terms, and return the totals so far at the given positions."""
        before = self.total
        self.total = self.combine(before, self.combine.reduce(terms, axis=-1, keepdims=True))
        return self.combine(before, self.combine.accumulate(terms, axis=-1)[..., at] if at.size else terms[..., :0])
