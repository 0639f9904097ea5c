"""A parsed formula, and Wilkinson's rules for multiplying it out. With no formula, a fit has the formula `.`."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import NamedTuple

from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.formula.variables import Named, Variable, quoted

MOST_TERMS = 100_000  # which `.^3` passes at 85 columns

Cross = tuple[Variable, ...]  # one term of a formula, such as a:b


class Operation(NamedTuple):
    symbol: str  # one of + - : * /, or ^ with a whole number on its right
    left: "Tree"
    right: "Tree | int"


Tree = Operation | list[Cross] | None  # None is the dot
_ANY_COLUMN = Named("\0")  # stands for the dot until the table's columns are known


@dataclass(frozen=True)
class Formula:
    summands: Sequence[tuple[str, Tree]]  # each with its sign
    response: Variable | None = None
    intercept: bool = True
    mentioned: Sequence[str] = ()  # every column on the right side, even if only to be removed
    is_exact: bool = True  # if not, it is polyak's proposal
    # What stands in for a variable, by its label: for C(x) the column x read as a category, and for a truth, C() of it.
    restated: dict[str, Variable] = field(default_factory=dict)
    groups: Sequence[str] = ()  # the columns that are categories because re() or | takes them
    absorbed: Sequence[str] = ()  # the columns behind the |, which the dot leaves out

    @staticmethod
    def of(roles: Roles) -> "Formula":
        if roles.formula is not None:
            return roles.formula
        crosses: list[Cross] = [tuple(map(Named, pair)) for pair in roles.interactions]
        return Formula([("+", None), ("+", crosses)], is_exact=False)

    @cached_property
    def stated(self) -> list[Variable]:
        """These are the variables that the formula keeps, whatever the dot stands for."""
        return [variable for variable in self._variables if variable.name != _ANY_COLUMN.name]

    @cached_property
    def columns(self) -> list[str]:
        """The right side reads these, and others only through the dot."""
        return list(dict.fromkeys(name for variable in self.stated for name in variable.columns))

    @property
    def removed(self) -> set[str]:
        """These columns are mentioned, and yet no term reads them."""
        read = (name for cross in self.terms(self.mentioned) for variable in cross for name in variable.columns)
        return set(self.mentioned).difference(read)

    @property
    def categorical(self) -> list[str]:
        """These columns are read as categories, whatever they hold."""
        columns = [*self.restated.values(), self.response]
        named = (column for column in columns if isinstance(column, Named))
        return [*(column.name for column in named if column.label != quoted(column.name)), *self.groups]

    @property
    def has_dot(self) -> bool:
        return any(variable.name == _ANY_COLUMN.name for variable in self._variables)  # a pickle holds a copy of it

    def terms(self, names: Iterable[str]) -> list[Cross]:
        """Multiply out, with these columns for the dot. As in R, terms of lower order come first."""
        terms = self._expand([(Named(name),) for name in names if name not in self.absorbed])
        if replaced := {(variable.replaces,) for variable in self.stated if variable.replaces}:
            replaced = replaced.difference(map(_key, self._expand([])))
            terms = [cross for cross in terms if _key(cross) not in replaced]
        if self.restated:  # `. + C(x)` has x once
            by_name = {variable.name: variable for variable in self.restated.values()}
            renamed = ([self.restated.get(v.label) or by_name.get(v.name, v) for v in cross] for cross in terms)
            terms = _distinct(tuple(dict.fromkeys(cross)) for cross in renamed)
        return sorted(terms, key=len)

    def fully_coded(self, names: Iterable[str]) -> list[Variable]:
        """List the variables that stand in a cross without its margin, as a does in `a + a:b`."""
        terms = self.terms(names) if self.is_exact else []
        keys = set(map(_key, terms))
        crosses = (cross for cross in terms if len(cross) > 1)
        return [v for cross in crosses for k, v in enumerate(cross) if _key(cross[:k] + cross[k + 1 :]) not in keys]

    def with_truths(self, names: Iterable[str], booleans: Collection[str]) -> "Formula":
        """A truth is a column of 0 and 1, which cannot be fully coded. Where it must be, it becomes a category."""
        if not (truths := [v for v in self.fully_coded(names) if v.is_truth or v.name in booleans]):
            return self
        from polyak.features.formula.categories import as_category

        return replace(self, restated=self.restated | {truth.label: as_category(truth) for truth in truths})

    @cached_property
    def _variables(self) -> list[Variable]:
        used = (variable for cross in self._expand([(_ANY_COLUMN,)]) for variable in cross)
        return list({variable.label: self.restated.get(variable.label, variable) for variable in used}.values())

    def _expand(self, dot: list[Cross]) -> list[Cross]:
        terms: dict[tuple[str, ...], Cross] = {}
        for sign, tree in self.summands:
            for cross in expanded(tree, dot):
                if sign == "+":
                    terms.setdefault(_key(cross), cross)
                else:
                    terms.pop(_key(cross), None)
        return list(terms.values())


def expanded(tree: Tree, dot: list[Cross]) -> list[Cross]:
    if not isinstance(tree, Operation):
        return dot if tree is None else tree
    left = expanded(tree.left, dot)
    if isinstance(tree.right, int):
        return reduce(_crossed, [left] * min(tree.right, len(left))) if left else []
    right = expanded(tree.right, dot)
    if tree.symbol == "-":
        removed = set(map(_key, right))
        return [cross for cross in left if _key(cross) not in removed]
    if tree.symbol == "/":
        return _distinct(left + _crossed([sum(left, ())], right))
    added = [] if tree.symbol == ":" else left + right
    return _distinct(added + ([] if tree.symbol == "+" else _crossed(left, right)))


def _crossed(left: list[Cross], right: list[Cross]) -> list[Cross]:
    if len(left) * len(right) > 2 * MOST_TERMS:  # most products arise at least twice
        raise InputError(f"the formula multiplies out to over {MOST_TERMS:,} terms")
    return _distinct(tuple({variable.label: variable for variable in a + b}.values()) for a in left for b in right)


def _distinct(crosses: Iterable[Cross]) -> list[Cross]:
    first: dict[tuple[str, ...], Cross] = {}
    for cross in crosses:
        first.setdefault(_key(cross), cross)
    return list(first.values())


def _key(cross: Cross) -> tuple[str, ...]:
    return tuple(sorted(variable.label for variable in cross))
