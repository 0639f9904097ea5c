"""The columns that are not features: the target, weights, offset, exposure and cluster."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.features.columns import Column, Kind, level_text, recognise, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.levels import as_text, factorise, tidy
from polyak.io.arrays import is_constant
from polyak.io.batch import PAIRED_TARGET, Batch
from polyak.io.block import ABSENT
from polyak.io.frames import to_series

_ROLES = ("target", "weights", "offset", "exposure", "cluster")


class RoleReader:
    """Finds each role's values in successive batches, whether it was given as a column's name or as an array."""

    def __init__(self, roles: Roles, target_kind: Kind | None = None) -> None:
        given = {role: getattr(roles, role) for role in _ROLES if getattr(roles, role) is not None}
        self.names = {role: value if isinstance(value, str) else f"({role})" for role, value in given.items()}
        constants = {role: given.pop(role) for role, value in list(given.items()) if is_constant(role, value)}
        self._constants = [pl.lit(float(value)).alias(f"({role})") for role, value in constants.items()]
        self._arrays = [to_series(value, f"({role})") for role, value in given.items() if not isinstance(value, str)]
        self.target = None if target_kind is None else Column("", target_kind)
        self.rows = 0

    def attach(self, batch: Batch) -> Batch:
        """The next batch, with a column for every role."""
        start, self.rows = self.rows, self.rows + batch.frame.height
        self._check_lengths(finished=False)
        if self._arrays or self._constants:
            shares = [array[start : self.rows] for array in self._arrays]
            batch = replace(batch, frame=batch.frame.with_columns(*shares, *self._constants))
        if PAIRED_TARGET in batch.frame and self.names.setdefault("target", PAIRED_TARGET) != PAIRED_TARGET:
            raise InputError("the batches are (X, y) pairs, so no other target can be given")
        for role, name in self.names.items():
            batch.require([name], f"the {role}")
        return batch

    def finish(self) -> None:
        self._check_lengths(finished=True)

    def values(self, role: str, batch: Batch) -> pl.Series:
        return batch.frame[self.names[role]]

    def read_target(self, batch: Batch) -> pl.Series:
        """Text if the target is a category, and otherwise float64."""
        values = self.values("target", batch)
        if self.target is None and (kind := recognise(values, batch)):
            self.target = Column(values.name, kind)
        if self.target is None:
            return pl.repeat(None, len(values), dtype=pl.Float64, eager=True)
        return as_text(level_text(values)) if self.target.kind == "category" else self.target.numbers(values, batch)

    def raw_target(self, batch: Batch) -> np.ndarray | None:
        """Numbers with NaN for gaps, or labels with None."""
        if "target" not in self.names:
            return None
        target = self.read_target(batch)
        if target.dtype == pl.String:
            codes, distinct = factorise(target)
            labels: Any = np.array([label or None for label in tidy(distinct)], object)
            return labels[codes]
        refuse_infinite(target, batch)
        is_boolean = self.target is not None and self.target.kind == "boolean"
        return (target.fill_nan(None).cast(pl.Boolean) if is_boolean else target).to_numpy()

    def weights(self, batch: Batch) -> np.ndarray:
        if "weights" not in self.names:
            return ABSENT
        weights = self._vector("weights", batch)
        batch.refuse(weights < 0, weights, "but weights must not be negative")
        return frozen(weights.to_numpy())

    def offsets(self, batch: Batch) -> np.ndarray:
        """The offset plus the logarithm of the exposure."""
        parts = [self._vector("offset", batch).to_numpy()] if "offset" in self.names else []
        if "exposure" in self.names:
            exposure = self._vector("exposure", batch)
            batch.refuse(exposure < 0, exposure, "but exposure must not be negative")
            with np.errstate(divide="ignore"):
                parts.append(np.log(exposure.to_numpy()))
        return frozen(sum(parts)) if parts else ABSENT

    def counted(self, batch: Batch, target: pl.Series, weights: np.ndarray) -> np.ndarray:
        """Mark the rows with some weight and some exposure. Those with no exposure may have no events."""
        counted = weights > 0 if len(weights) else np.ones(len(target), bool)
        if "exposure" in self.names:
            unexposed = counted & (self._vector("exposure", batch) == 0).to_numpy()
            batch.refuse(unexposed & (target.to_numpy() != 0), target, "but it must be 0 where the exposure is 0")
            counted &= ~unexposed
        return counted

    def _vector(self, role: str, batch: Batch) -> pl.Series:
        values = self.values(role, batch)
        numbers = Column(values.name, "number", lenient=True).numbers(values, batch)
        batch.refuse(~numbers.is_finite().fill_null(False), values, f"but every row needs a finite number as {role}")
        return numbers

    def _check_lengths(self, finished: bool) -> None:
        for array in self._arrays:
            if len(array) < self.rows or (finished and len(array) > self.rows):
                rows = f"{self.rows}" if finished else f"at least {self.rows}"
                raise InputError(f"{array.name[1:-1]} has {len(array)} values, but the table has {rows} rows")
