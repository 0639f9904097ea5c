"""The columns of a stream that are not features: the target, which a formula may derive, the weights and offsets."""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polyak.features.columns import Column, key_of
from polyak.features.dataset import Roles
from polyak.features.formula.variables import Deriver, Variable, derive, derivers
from polyak.features.growing.encoder import GrowingEncoder
from polyak.features.growing.kinds import column_for
from polyak.features.growing.remarks import Remarks, remarks_of
from polyak.features.one_row import Row, find
from polyak.features.roles import given_target
from polyak.features.schema import SchemaReader
from polyak.io.batch import Batch


class RoleValues(NamedTuple):
    values: np.ndarray
    numbers: tuple[Column, ...] = ()  # how its columns of numbers were read, which holds for later rows
    remarks: Remarks = ()


def role_values(
    batch: Batch, name: str, encoder: GrowingEncoder, response: Variable | None, are_labels: bool, is_text: bool
) -> RoleValues:
    """Read a column, or derive the `response`. A file's column, or numbers written as text, are read as in a fit."""
    names, options = response.columns if response else [name], encoder.blueprint.roles
    if are_labels and not response:
        known = {name: Column(name, "category")} if is_text else {}
    else:
        known = {own: encoder.role_numbers[own] for own in names if own in encoder.role_numbers}
    na_values = number_for(name, encoder).na_values
    if response is None and not batch.untyped:
        has_codes = na_values and batch.dtype(name).is_numeric()
        if not has_codes and (are_labels or batch.dtype(name) != pl.String):
            return RoleValues(batch.frame[name].to_numpy())
    reader = SchemaReader(Roles(target=name, decimal=options.decimal, na_values=na_values), known, learns=True)
    batch = reader.observe(batch, names)
    series, schema = reader.read(batch, names, reader.schema()), reader.settle()
    numbers = tuple(own for own in schema.values() if own.kind == "number")
    derive([response] if response else [], series, schema, batch)
    if name not in series:
        return RoleValues(np.full(batch.frame.height, np.nan))
    values = given_target(series[name], batch, schema)
    if schema[name].kind == "boolean":
        values = np.where(np.isnan(values), None, values > 0)  # type: ignore[call-overload]
    return RoleValues(values, numbers, remarks_of(reader, schema))


def number_for(name: str, encoder: GrowingEncoder) -> Column:
    """Say how a column of numbers that has a role is read: as in earlier rows, or else as the options say."""
    options = encoder.blueprint
    return encoder.role_numbers.get(name) or Column(name, "number", options.decimal, na_values=options.na_values)


class RowResponse:
    """Derives a formula's left side from one row at a time."""

    def __init__(self, response: Variable, encoder: GrowingEncoder) -> None:
        self.response, self._encoder, self._inputs = response, encoder, dict[str, Column]()
        self._derivers: dict[str, Deriver] = {}

    def value(self, row: Row) -> Any:
        """Return None if an input is missing."""
        given = {name: find(row, name, ()) for name in self.response.columns}
        if not self._derivers:
            known, options = self._encoder.role_numbers, self._encoder.blueprint
            roles = Roles(decimal=options.decimal, na_values=options.na_values)
            found = {name: known.get(name) or column_for(name, value, roles, True) for name, value in given.items()}
            if len(inputs := {name: column for name, column in found.items() if column}) < len(found):
                return None
            self._derivers, self._inputs = derivers([self.response], dict(inputs)), inputs
        cells = {
            name: key_of(given[name], name) if column.kind == "category" else column.number(given[name])
            for name, column in self._inputs.items()
        }
        for name, deriver in self._derivers.items():
            cells[name] = deriver(cells)
        value = cells[self.response.name]
        return (
            None if isinstance(value, float) and math.isnan(value) else bool(value) if self.response.is_truth else value
        )
