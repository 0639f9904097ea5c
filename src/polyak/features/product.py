"""The term that multiplies another by a number."""

from collections.abc import Sequence
from functools import cached_property

from polyak.features.factors import Hashed, OneHot, Pair
from polyak.features.shapes import GapMark, Slope
from polyak.features.terms import Factor, Labels, Number, PolyColumn, Term


class Product(Term):
    """A number times others, or times a category, which gives the number a slope within each level."""

    left: Number | PolyColumn
    right: "Number | PolyColumn | OneHot | Pair | Hashed | Product"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.left.columns + self.right.columns

    @property
    def factor(self) -> Factor | None:
        return self.right.factor

    @property
    def multipliers(self) -> list[str]:
        return self.left.multipliers + self.right.multipliers

    def names(self) -> list[str]:
        return [f"{self.left.names()[0]}:{name}" for name in self.right.names()]

    def label(self, written: Labels) -> str:
        left, right = self.left.label(written), self.right.label(written)
        return f"I({left} ** 2)" if left == right else f"{left}:{right}"  # in a formula, x:x is only x

    @cached_property
    def slopes(self) -> Sequence[Slope | GapMark]:
        return [*self.left.slopes, *self.right.slopes]
