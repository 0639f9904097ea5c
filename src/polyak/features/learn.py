"""From the batches of a table to its survey."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.formula.algebra import Formula
from polyak.features.hashing import MOST_HASH_BITS
from polyak.features.roles import RoleColumns, with_columns
from polyak.features.survey import Survey
from polyak.io.batch import Batch, listing


def survey_table(batches: Iterable[Batch], roles: Roles, keep: Callable[[list[np.ndarray]], None]) -> Survey:
    """Pass each batch's draft to `keep`."""
    loader = TableLoader(roles)
    for batch in batches:
        if (draft := loader.add(batch)) is not None:
            keep(draft)
    return loader.finish()


class TableLoader:
    """Checks that batches have the columns that the roles name, and the same ones each time, and surveys them."""

    def __init__(self, roles: Roles, *, needs_target: bool = True) -> None:
        check_options(roles)
        self.roles, self.needs_target = roles, needs_target
        self.formula = Formula.of(roles)
        self.role_columns = RoleColumns(roles, self.formula.response)
        self.survey: Survey | None = None
        self._header: set[str] = set()
        self._unmet: set[str] = set()  # named by an option, and in no batch so far

    def add(self, batch: Batch) -> list[np.ndarray] | None:
        """Return the batch's draft, unless it has no usable rows."""
        roles, own = self.roles, [*self.role_columns.columns, *self.formula.mentioned]
        named = [*own, *roles.drop, *roles.categorical, *roles.numeric, *chain(*roles.interactions)]
        self._unmet = set(named if self.survey is None else self._unmet) - {*batch.answering(named).frame.columns}
        batch = self.role_columns.attach(with_columns(batch, [*named, *self._header]))
        survey = self.survey = self.survey or self._first_survey(batch)
        batch.require(survey.features.names, "which earlier rows have")
        survey.admit([name for name in batch.frame.columns if name not in self._header], batch)
        self._header.update(batch.frame.columns)
        return survey.add(batch)

    def finish(self) -> Survey:
        self.role_columns.finish()
        if self.survey is None:
            raise InputError("the table has no rows")
        if self._unmet:
            raise InputError(f"no row has a column {min(self._unmet)!r}")
        return self.survey

    def _first_survey(self, batch: Batch) -> Survey:
        roles, columns = self.roles, batch.frame.columns
        names: dict[str, Any] = self.role_columns.names
        if self.needs_target and "target" not in names:
            raise InputError(f"there is no target: name one of the columns {listing(columns, 20)}")
        for variable in self.formula.stated if self.formula.is_exact else ():
            batch.require(variable.columns, f"in the formula's term {variable.label}")
        batch.require(self.formula.mentioned, "which the formula removes")
        for option in ("drop", "categorical", "numeric"):
            batch.require(getattr(roles, option), f"listed under `{option}`")
        interacting = [name for pair in roles.interactions for name in pair]
        batch.require(interacting, "listed under `interactions`")
        asked_for = {*roles.categorical, *roles.numeric, *interacting}
        roles_taken = self.role_columns.columns | {name: role for role, name in names.items()}
        taken = {name for name, role in roles_taken.items() if not role.endswith("cluster") or name not in asked_for}
        targets = {name for name, role in roles_taken.items() if role == "target"}
        if clash := (taken & asked_for) - (targets - set(interacting)):
            raise InputError(f"column {min(clash)!r} already has a role, so it cannot also be a feature")
        if names.get("target") in self.formula.columns and not self.formula.response:
            raise InputError(f"column {names['target']!r} is the target, so it cannot also be a feature")
        self._header, unused = {*columns, *roles.drop}, taken.union(roles.drop)
        return Survey([name for name in columns if name not in unused], replace(roles, **names), self.formula)


def check_options(roles: Roles) -> None:
    bits = roles.hash_bits
    if bits is not None and (
        isinstance(bits, bool) or not isinstance(bits, Integral) or not 0 < bits <= MOST_HASH_BITS
    ):
        raise InputError(f"`hash_bits` must be a whole number from 1 to {MOST_HASH_BITS}, not {bits!r}")
    if any(isinstance(pair, str) or len(pair) != 2 for pair in roles.interactions):
        raise InputError("`interactions` must be a list of pairs of column names, such as [('age', 'region')]")
    if len({frozenset(pair) for pair in roles.interactions}) < len(roles.interactions):
        raise InputError("`interactions` lists a pair twice")
    if both := set(roles.categorical) & set(roles.numeric):
        raise InputError(f"column {min(both)!r} is listed under both `categorical` and `numeric`")
    if both := set(roles.drop) & set(roles.categorical).union(roles.numeric, *roles.interactions):
        raise InputError(f"column {min(both)!r} is listed under `drop` and also as a feature")
