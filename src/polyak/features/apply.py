"""New batches in the columns of a fitted model, for prediction and scoring."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from polyak.engine.rows import Dense, Rows, frozen
from polyak.errors import InputError
from polyak.features.columns import Column, level_text, recognise, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.encoding import UNSEEN, TableEncoding, number_matrix
from polyak.features.levels import factorise, paired
from polyak.features.roles import RoleReader
from polyak.io.batch import Batch, listing
from polyak.io.block import Block

Encoded = Iterator[tuple[Block, np.ndarray | None]]


class UnseenLevelWarning(UserWarning):
    """New data has levels that the fit never saw."""


def encode_by_name(encoding: TableEncoding, batches: Iterable[Batch], roles: Roles) -> Encoded:
    reader = RoleReader(roles, "category" if encoding.text_target else None)
    columns = [replace(measure.column) for measure in encoding.measures]  # reading dates may change them
    unseen: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for batch in batches:
        batch = reader.attach(batch.answering([*encoding.inputs, *reader.names.values()]))
        batch.require(encoding.inputs, "which the model uses")
        if not batch.frame.height:
            continue
        positions = []
        for factor in encoding.factors:
            texts = [level_text(batch.frame[name]) for name in factor.columns]
            codes, distinct = factorise(texts[0] if len(texts) == 1 else paired(*texts))
            positions.append(factor.positions(factor.levels_of(distinct)).take(codes))
            if len(texts) == 1 and len(rows := np.flatnonzero(positions[-1] == UNSEEN)):
                unseen[factor.columns[0]] += len(rows)
                examples.setdefault(factor.columns[0], texts[0][int(rows[0])])
        numbers, complete = _numbers(columns, batch)
        yield _with_roles(encoding.rows(numbers, positions, complete=complete), reader, batch)
    reader.finish()
    if unseen:
        cases = (f"{name!r} in {rows:,} of the rows, such as {examples[name]!r}" for name, rows in unseen.items())
        warnings.warn(f"levels not seen in the fit have no effect: {'; '.join(cases)}", UnseenLevelWarning, 2)


def encode_by_position(width: int, batches: Iterable[Batch], roles: Roles) -> Encoded:
    """For a model fitted on a matrix, whose columns have no names to match."""
    reader = RoleReader(roles)
    columns: list[Column] = []
    for batch in map(reader.attach, batches):
        if not columns:
            others = {*reader.names.values(), *batch.from_folders}
            features = [values for values in batch.frame if values.name not in others]
            if len(features) != width:
                raise InputError(
                    f"the model was fitted on a matrix of {width} columns, "
                    f"but the table has {len(features)}: {listing(values.name for values in features)}"
                )
            columns = [Column(v.name, "boolean" if recognise(v, batch) == "boolean" else "number") for v in features]
        batch.require((column.name for column in columns), "which earlier rows have")
        if not batch.frame.height:
            continue
        numbers, complete = _numbers(columns, batch)
        for column, gaps in zip(columns, () if complete else np.isnan(numbers).T, strict=False):
            batch.refuse(gaps, batch.frame[column.name], "but a model fitted on a matrix cannot fill gaps")
        yield _with_roles(Dense(numbers), reader, batch)
    reader.finish()


def name_columns(encoding: TableEncoding, matrix: np.ndarray) -> pl.DataFrame:
    """A matrix as the all-numeric table on which the model was fitted."""
    names = encoding.inputs
    if encoding.factors:
        raise InputError(f"the model has categories, so it needs a table with the columns {listing(names, 20)}")
    if matrix.ndim != 2 or matrix.shape[1] != len(names):
        raise InputError(f"X has shape {matrix.shape}, but the model uses {len(names)} columns: {listing(names, 20)}")
    return pl.DataFrame(dict(zip(names, matrix.T, strict=True)))


def _numbers(columns: list[Column], batch: Batch) -> tuple[np.ndarray, bool]:
    """The columns as a matrix, and whether it is free of gaps."""
    series = [column.numbers(batch.frame[column.name], batch) for column in columns]
    matrix = number_matrix(series, batch.frame.height)
    complete = bool(np.isfinite(matrix).all())
    for numbers in () if complete else series:
        refuse_infinite(numbers, batch)
    return matrix, complete


def _with_roles(rows: Rows, reader: RoleReader, batch: Batch) -> tuple[Block, np.ndarray | None]:
    size = batch.frame.height
    block = Block(rows, frozen(np.zeros(size)), reader.weights(batch), reader.offsets(batch), reader.rows - size)
    return block, reader.raw_target(batch)
