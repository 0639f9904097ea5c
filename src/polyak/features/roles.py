"""The columns that are not features: the target, weights, offset, exposure and cluster."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import polars as pl

from polyak.engine.rows import frozen
from polyak.errors import InputError, formula_hint
from polyak.features.columns import Schema, Values, refuse_infinite
from polyak.features.dataset import VECTORS, Roles
from polyak.features.formula.variables import Variable
from polyak.features.levels import factorise
from polyak.io.arrays import is_constant
from polyak.io.batch import PAIRED_TARGET, Batch
from polyak.io.block import ABSENT
from polyak.io.frames import to_series

ATTACHED = frozenset(f"({role})" for role in VECTORS)  # the columns that hold roles given as arrays


class RoleColumns:
    """Gives successive batches a column for each role, whether it was given as a column's name or as an array."""

    def __init__(self, roles: Roles, response: Variable | None = None) -> None:
        """The target may be named by the call that derives it, which is then the `response`."""
        self.response = (
            response if response and isinstance(roles.target, str) and response.name == roles.target else None
        )
        given = {role: getattr(roles, role) for role in VECTORS if getattr(roles, role) is not None}
        self.names = {role: value if isinstance(value, str) else f"({role})" for role, value in given.items()}
        constants = {role: given.pop(role) for role, value in list(given.items()) if is_constant(role, value)}
        self._constants = [pl.lit(float(value)).alias(f"({role})") for role, value in constants.items()]
        self._arrays = [to_series(value, f"({role})") for role, value in given.items() if not isinstance(value, str)]
        self.rows = 0

    @property
    def columns(self) -> dict[str, str]:
        """These are the table's own columns that the roles need, each with its role."""
        derived = dict.fromkeys(self.response.columns, "target") if self.response else {}
        named = {name: role for role, name in self.names.items() if not (derived and role == "target")}
        return derived | {name: role for name, role in named.items() if name not in ATTACHED}

    def attach(self, batch: Batch) -> Batch:
        start, self.rows = self.rows, self.rows + batch.frame.height
        self._check_lengths(finished=False)
        if self._arrays or self._constants:
            shares = [array[start : self.rows] for array in self._arrays]
            batch = replace(batch, frame=batch.frame.with_columns(*shares, *self._constants))
        if PAIRED_TARGET in batch.frame and self.names.setdefault("target", PAIRED_TARGET) != PAIRED_TARGET:
            raise InputError("the batches are (X, y) pairs, so no other target can be given")
        for name, role in self.columns.items():
            if role == "target" and name not in batch.frame and (hint := formula_hint(name)):
                raise InputError(f"the target must be a column{hint}")
            if role.endswith("cluster") and name not in batch.frame:
                _refuse_combined(name, batch)
            batch.require([name], f"the {role.replace('_', ' ')}")
        return batch

    def finish(self) -> None:
        self._check_lengths(finished=True)

    def _check_lengths(self, finished: bool) -> None:
        for array in self._arrays:
            if len(array) < self.rows or (finished and len(array) > self.rows):
                rows = f"{self.rows}" if finished else f"at least {self.rows}"
                raise InputError(f"{array.name[1:-1]} has {len(array)} values, but the table has {rows} rows")


def _refuse_combined(cluster: str, batch: Batch) -> None:
    """Other programs take a formula of clusters, such as ~a + b or a^b."""
    parts = [part.strip() for part in re.split(r"[:^+*,#]", cluster.lstrip("~"))]
    if parts[1:] and all(part in batch.frame for part in parts):
        raise InputError(
            f"a cluster is a column, so it cannot be {cluster!r}: for two-way clustering write cluster={parts[:2]}, "
            "and for a cluster of each combination, add a column that joins their values"
        )


def with_columns(batch: Batch, names: Collection[str], others: Collection[str] = ()) -> Batch:
    """Match columns to these names and any `others`. In JSON lines, a name that no row has is only a run of gaps."""
    known = {*names, *others}
    batch = (batch.in_one_spelling(known) if batch.ragged else batch).answering(known)
    if batch.ragged and (absent := [name for name in dict.fromkeys(names) if name not in batch.frame]):
        return replace(batch, frame=batch.frame.with_columns(pl.lit(None).alias(name) for name in absent))
    return batch


# In what follows, `roles` gives every role as the name of a column.


def numeric_roles(roles: Roles) -> list[str]:
    return [name for name in (roles.weights, roles.offset, roles.exposure) if name is not None]


def given_target(target: pl.Series, batch: Batch, schema: Schema) -> np.ndarray:
    """Turn a target that has been read into numbers with NaN for gaps, or labels with None."""
    if (column := schema[target.name]).kind != "category":
        refuse_infinite(target, batch)
        return target.to_numpy()
    codes, keys = factorise(target)
    return np.array([label or None for label in column.levels(keys)], object)[codes]


def read_weights(roles: Roles, series: Values, batch: Batch) -> np.ndarray:
    return ABSENT if roles.weights is None else frozen(_vector("weights", roles.weights, series, batch))


def read_offsets(roles: Roles, series: Values, batch: Batch) -> np.ndarray:
    """Add the offset to the logarithm of the exposure, which is −∞ for a row that has none."""
    parts = [] if roles.offset is None else [_vector("offset", roles.offset, series, batch)]
    if roles.exposure is not None:
        with np.errstate(divide="ignore"):
            parts.append(np.log(_vector("exposure", roles.exposure, series, batch)))
    return frozen(sum(parts)) if parts else ABSENT


def weightless(roles: Roles, series: Values, batch: Batch) -> np.ndarray:
    """Mark the rows of weight zero. A formula's left side need have no value there, as `amount / claims` has none."""
    if roles.weights not in series:
        return np.zeros(batch.frame.height, bool)
    return np.asarray(series[roles.weights].to_numpy() == 0)


def counted(roles: Roles, series: Values, batch: Batch) -> np.ndarray:
    """Mark the rows with some weight and some exposure. Those with no exposure may have no events."""
    weights, target = read_weights(roles, series, batch), series[roles.target]
    wanted = weights > 0 if len(weights) else np.ones(len(target), bool)
    if roles.exposure is not None:
        unexposed = wanted & (_vector("exposure", roles.exposure, series, batch) == 0)
        batch.refuse(unexposed & (target.to_numpy() != 0), target, "but it must be 0 where the exposure is 0")
        wanted &= ~unexposed
    return wanted


def _vector(role: str, name: str, series: Values, batch: Batch) -> np.ndarray:
    numbers = series[name].to_numpy()
    batch.refuse(~np.isfinite(numbers), batch.frame[name], f"but every row needs a finite number as {role}")
    if role != "offset":
        batch.refuse(numbers < 0, series[name], f"but {role} must not be negative")
    return numbers
