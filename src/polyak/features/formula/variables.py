"""What a formula adds and crosses: a column, a column that is derived from others, or a call that makes terms."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol, Self

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import Cells, Column, Schema, Values
from polyak.io.batch import Batch

BARE_NAME = r"\.?[^\W\d][\w.]*"  # as in R, it may hold dots
KEYWORDS = {"and": "and", "or": "or", "not": "not", "True": "True", "False": "False", "TRUE": "True", "FALSE": "False"}
_REMEMBERED_NAMES = 4096  # as a stream names all its columns again whenever a row brings a new one
_is_bare = re.compile(BARE_NAME).fullmatch

Deriver = Callable[[Cells], Any]


@lru_cache(maxsize=_REMEMBERED_NAMES)
def quoted(name: str) -> str:
    """Write a column's name as a formula must."""
    return name if _is_bare(name) and name not in KEYWORDS else "`" + re.sub(r"([`\\])", r"\\\1", name) + "`"


class WrongKind(InputError):
    """A function was given a column of a kind that it cannot take."""


class Variable:
    """The signature of a subclass's `__init__` is that of its call in a formula. The parser sets these three."""

    label: str  # how a formula writes it
    name: str  # its key among the columns that have been read
    arguments: tuple["Variable", ...] = ()

    levels: Sequence[str] = ()  # their order, if it is a category that has one
    reference: str | None = None
    is_truth = False  # whether it is sure to be true or false, whatever the table holds
    has_prior = False  # whether the fit chooses how far to shrink its terms
    replaces: str | None = None  # the label of a term that the dot does not bring beside it

    @property
    def columns(self) -> tuple[str, ...]:
        """These are the columns of the table that it reads."""
        return tuple(dict.fromkeys(name for argument in self.arguments for name in argument.columns))

    @property
    def tallied(self) -> tuple["Variable", ...]:
        """These get a tally of their numbers or levels, a place in each draft, and a flag if they have gaps."""
        return (self,)

    @property
    def needs(self) -> tuple["Variable", ...]:
        """Its terms read these from each batch."""
        return (self,)


class Named(Variable):
    """A column of the table."""

    def __init__(self, name: str, label: str | None = None, reference: str | None = None) -> None:
        self.name, self.label, self.reference = name, label or quoted(name), reference

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.name,)


class Derived(Variable):
    """A column that is worked out row by row. From then on it is treated as if the table had held it."""

    def derive(self, series: Values, schema: Schema, batch: Batch) -> tuple[Column, pl.Series]:
        """Return how the new column is read, and its values: float64 with NaN for gaps, or the keys of a category."""
        raise NotImplementedError

    def deriver(self, schema: Schema) -> tuple[Column, Deriver]:
        """Return how the new column is read, and a function that does for one row what `derive` does for many."""
        raise NotImplementedError


class CallTally(Protocol):
    """What a call remembers of the rows. It must not depend on their order, nor grow with their number."""

    def add(self, series: Values, schema: Schema, weights: np.ndarray, complete: np.ndarray | None) -> Any:
        """Count a batch, and return what the draft must keep, if anything. `series` lacks what has had no value.

        If some rows have a gap in a number, `complete` marks the others.
        """

    def merge(self, other: Self) -> None: ...


class TermFunction(Variable):
    """A call that makes terms of its own, with what it has learnt from all the rows."""

    crosses = False  # whether its terms, which must then have one column each, may be crossed with others

    @property
    def tallied(self) -> tuple[Variable, ...]:
        return self.arguments

    @property
    def needs(self) -> tuple[Variable, ...]:
        return self.arguments

    def tally(self) -> CallTally | None:
        return None

    def terms(self, mains: Mapping[str, Any], tally: Any, notes: list[str]) -> list[Any]:
        """Make its terms. `mains` has a finished `Number` or category under the name of each of `tallied`."""
        raise NotImplementedError


def derive(variables: Iterable[Variable], series: Values, schema: dict[str, Column], batch: Batch) -> None:
    """Add the derived ones among these to `series` and `schema`, but for any whose input has had no value yet."""
    for variable in variables:
        if isinstance(variable, Derived) and variable.name not in series:
            derive(variable.arguments, series, schema, batch)
            if all(argument.name in series for argument in variable.arguments):
                schema[variable.name], values = variable.derive(series, schema, batch)
                series[variable.name] = values.alias(variable.name)


def derivers(variables: Iterable[Variable], schema: dict[str, Column]) -> dict[str, Deriver]:
    """Add the derived columns to `schema`, and return their functions of one row in the order in which to call them."""
    found: dict[str, Deriver] = {}
    for variable in variables:
        if isinstance(variable, Derived):
            found |= derivers(variable.arguments, schema)
            if all(argument.name in schema for argument in variable.arguments):
                schema[variable.name], found[variable.name] = variable.deriver(schema)
    return found


def derived_schema(variables: Iterable[Variable], schema: Schema) -> dict[str, Column]:
    """Add the derived columns to a schema, or raise WrongKind."""
    derivers(variables, whole := dict(schema))
    return whole
