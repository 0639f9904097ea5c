"""The columns of a stream that are not features: the target, which a formula may derive, the weights and offsets."""

import math
from typing import Any

import numpy as np
import polars as pl

from polyak.features.columns import Column, key_of
from polyak.features.dataset import Roles
from polyak.features.formula.variables import Deriver, Variable, derive, derivers
from polyak.features.growing.kinds import column_for
from polyak.features.growing.remarks import Remarks, remarks_of
from polyak.features.one_row import Row, find
from polyak.features.roles import given_target
from polyak.features.schema import SchemaReader
from polyak.io.batch import Batch


def role_values(
    batch: Batch, name: str, options: Roles, response: Variable | None, are_labels: bool, is_text: bool
) -> tuple[np.ndarray, Remarks]:
    """Read a column, or derive the `response`. A file's column, or numbers written as text, are read as in a fit."""
    has_codes = bool(options.na_values) and batch.dtype(name).is_numeric() if response is None else False
    if response is None and not (batch.untyped or has_codes) and (are_labels or batch.dtype(name) != pl.String):
        return batch.frame[name].to_numpy(), ()
    names = response.columns if response else [name]
    roles = Roles(target=name, decimal=options.decimal, na_values=options.na_values)
    reader = SchemaReader(roles, {name: Column(name, "category")} if is_text and not response else {})
    batch = reader.observe(batch, names)
    series, schema = reader.read(batch, names, reader.schema()), reader.settle()
    derive([response] if response else [], series, schema, batch)
    if name not in series:
        return np.full(batch.frame.height, np.nan), ()
    values = given_target(series[name], batch, schema)
    if schema[name].kind == "boolean":
        values = np.where(np.isnan(values), None, values > 0)  # type: ignore[call-overload]
    return values, remarks_of(reader, schema)


class RowResponse:
    """Derives a formula's left side from one row at a time."""

    def __init__(self, response: Variable) -> None:
        self.response, self._inputs = response, dict[str, Column]()
        self._derivers: dict[str, Deriver] = {}

    def value(self, row: Row) -> Any:
        """Return None if an input is missing."""
        given = {name: find(row, name, ()) for name in self.response.columns}
        if not self._derivers:
            found = {name: column_for(name, value, Roles(), True) for name, value in given.items()}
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
