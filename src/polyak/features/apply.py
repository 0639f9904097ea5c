"""New batches in the columns of a fitted model, for prediction and scoring."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from msgspec import structs

from polyak.engine.jit import kernel
from polyak.engine.rows import Dense, Rows, frozen
from polyak.errors import InputError, UnseenLevelWarning, UnusualValueWarning
from polyak.features.clues import count_kinds
from polyak.features.columns import Column, Schema, Values, is_text, key_of, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.dates import MICROSECONDS_A_DAY
from polyak.features.encoding import TableEncoding
from polyak.features.formula.variables import Variable, derive
from polyak.features.levels import JOINT
from polyak.features.one_row import check_row, find
from polyak.features.roles import (
    ATTACHED,
    RoleColumns,
    given_target,
    numeric_roles,
    read_offsets,
    read_weights,
    weightless,
    with_columns,
)
from polyak.features.schema import SchemaReader
from polyak.features.smooth.terms import Smooth
from polyak.features.table_rows import encoded_rows, number_matrix
from polyak.features.terms import UNSEEN
from polyak.io.arrays import plain_value
from polyak.io.batch import Batch, blank_rows, listing
from polyak.io.block import Block
from polyak.io.reading import answering

Encoded = Iterator[tuple[Block, np.ndarray | None]]

SURPRISES = {
    "unseen": ("levels not seen in the fit have no effect, so they count as any reference level", UnseenLevelWarning),
    "gaps": ("gaps in columns that had none in the fit are filled with the mean", UnusualValueWarning),
    "far": ("some values lie far outside the range of the fit", UnusualValueWarning),
}


def encode_by_name(encoding: TableEncoding, batches: Iterable[Batch], roles: Roles) -> Encoded:
    role_columns, surprises, reader = RoleColumns(roles, encoding.derived_target), _Surprises(encoding), None

    def encoded(batch: Batch) -> tuple[Block, np.ndarray | None]:
        nonlocal reader
        # A reader remembers what it has refused, so it is kept only if it takes these rows.
        own, reader = reader or _reader(role_columns, [*encoding.roles, *encoding.columns], encoding.target), None
        batch, series, schema = _read(own, batch, list(encoding.schema), role_columns.response)
        reader = own
        derive(encoding.variables.values(), series, schema, batch)
        positions = [factor.locate_rows(series, schema) for factor in encoding.factors]
        numbers = number_matrix([series[term.column] for term in encoding.numbers], batch.frame.height)
        complete = surprises.count(numbers, positions, series, batch)
        bags = [term.bags(series[term.column], schema[term.column]) for term in encoding.texts]
        rows = encoded_rows(encoding, numbers, positions, bags, complete=complete)
        return _with_roles(rows, own.roles, series, schema, batch, role_columns.rows)

    for batch in batches:
        batch = role_columns.attach(with_columns(batch, [*encoding.schema, *role_columns.columns]))
        batch.require(encoding.schema, "which the model uses")
        if batch.frame.height:
            yield from batch.until_refused(partial(_around_blanks, encoded, encoding.width, role_columns))
    role_columns.finish()
    surprises.warn()


def encode_by_position(width: int, batches: Iterable[Batch], roles: Roles, kept: Sequence[str]) -> Encoded:
    """Serve a model fitted on a matrix, whose columns have no names to match. The table may have the `kept` as well."""
    role_columns, reader, names = RoleColumns(roles), None, list[str]()
    for batch in map(role_columns.attach, batches):
        if reader is None:
            others = {*role_columns.names.values(), *batch.from_folders}
            names = [name for name in batch.frame.columns if name not in others]
            names = names if len(names) == width else [name for name in names if name not in answering(kept, names)]
            if len(names) != width:
                fitted = f"the model was fitted on a matrix of {width} columns"
                raise InputError(f"{fitted}, but the table has {len(names)}: {listing(names)}")
            words = {v.name for v in batch.frame[names] if is_text(v) and count_kinds(v, roles)["boolean"]}
            columns = [Column(name, "boolean" if name in words else "number") for name in names]
            reader = _reader(role_columns, columns, None)
        batch.require(names, "which earlier rows have")
        if not batch.frame.height:
            continue
        batch, series, schema = _read(reader, batch, names)
        numbers = number_matrix([series[name] for name in names], batch.frame.height)
        for name, values in zip(names, numbers.T, strict=True) if not np.isfinite(numbers).all() else ():
            refuse_infinite(series[name], batch)
            batch.refuse(np.isnan(values), batch.frame[name], "but a model fitted on a matrix cannot fill gaps")
        yield _with_roles(Dense(numbers), reader.roles, series, schema, batch, role_columns.rows)
    role_columns.finish()


def name_columns(encoding: TableEncoding, matrix: np.ndarray) -> pl.DataFrame:
    """Take a matrix for the all-numeric table on which the model was fitted."""
    names = list(encoding.schema)
    if any(column.kind == "category" for column in encoding.columns):
        raise InputError(f"the model has categories, so it needs a table with the columns {listing(names, 20)}")
    if matrix.ndim != 2 or matrix.shape[1] != len(names):
        raise InputError(f"X has shape {matrix.shape}, but the model uses {len(names)} columns: {listing(names, 20)}")
    # A smooth is listed last wherever the formula has it, so its place suggests nothing.
    plain = (term for term in encoding.terms if not isinstance(term, Smooth))
    listed = list(dict.fromkeys(name for term in plain for name in encoding.inputs(term.columns)))
    if listed != sorted(listed, key={name: k for k, name in enumerate(names)}.__getitem__):
        raise InputError(
            f"the fit's table had the columns {listing(names, 20)}, but the model lists them as {listing(listed, 20)}, "
            "so a matrix could be in either order: pass a frame or a dict of columns"
        )
    return pl.DataFrame(dict(zip(names, matrix.T, strict=True)))


def record_columns(encoding: TableEncoding, rows: Sequence[Any]) -> dict[Any, Any]:
    """Gather rows that are each a dict. An absent key is a gap, and no row's types change how another row is read."""
    rows = list(map(check_row, rows))
    table: dict[Any, Any] = {}
    for name, column in encoding.schema.items():
        table[name] = values = [plain_value(find(row, name, encoding.schema)) for row in rows]
        if len({type(value) for value in values} - {type(None)}) > 1 or any(isinstance(v, datetime) for v in values):
            if column.kind == "category":
                table[name] = [key_of(value, name) for value in values]
            else:
                numbers = np.array(list(map(column.number, values)))
                table[name] = (
                    np.rint(numbers * MICROSECONDS_A_DAY).astype("M8[us]") if column.kind == "date" else numbers
                )
    others = dict.fromkeys(key for row in rows for key in row if str(key) not in table)
    return table | {key: [row.get(key) for row in rows] for key in others}


def watched_factors(encoding: TableEncoding) -> dict[tuple[str, ...], str]:
    """Name, by their columns, the factors whose new levels are news.

    A new cell of known categories is news unless the cross has a prior, as its prediction then rests on the references.
    """
    watched, covered = {}, set[str]()
    for term in encoding.terms:
        for factor in term.factors:
            if not (covered.issuperset(factor.columns) and (factor.shrunk or isinstance(term, Smooth))):
                watched[factor.columns] = ":".join(factor.columns)
            covered.update(factor.columns)
    return watched


def unflagged_numbers(encoding: TableEncoding) -> set[str]:
    """Name the numbers that had no gaps in the fit."""
    flagged = [{*encoding.inputs(encoding.numbers[gap.column].columns)} for gap in encoding.gaps]
    names = (term.column for term in encoding.numbers)
    return {name for name in names if not any(own.issubset(encoding.inputs([name])) for own in flagged)}


class _Surprises:
    """Counts the values in new data that are unlike any in the fit."""

    def __init__(self, encoding: TableEncoding) -> None:
        self.encoding, self.bounds = encoding, encoding.usual_ranges
        self.watched, self.unflagged = watched_factors(encoding), unflagged_numbers(encoding)
        self.rows: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.examples: dict[tuple[str, str], Any] = {}

    def count(self, numbers: np.ndarray, positions: list[np.ndarray], series: Values, batch: Batch) -> bool:
        """Returns whether the numbers are all usual, and so free of gaps."""
        encoding, watched = self.encoding, dict(self.watched)

        def given(name: str) -> pl.Series:
            return batch.frame[name] if name in encoding.schema else series[name]

        for factor, own in zip(encoding.factors, positions, strict=True):
            if (label := watched.pop(factor.columns, None)) and own.min() == UNSEEN:
                keys = factor.keys({name: given(name) for name in factor.columns}).alias(label)
                self._add("unseen", own == UNSEEN, keys.str.replace_all(JOINT, ":") if factor.columns[1:] else keys)
        for name, (lower, upper) in encoding.binned_ranges.items():
            values = series[name].to_numpy()
            self._add("far", (values <= lower) | (values >= upper), given(name))
        is_unusual = np.zeros(len(self.bounds), bool)
        _mark_unusual(numbers, self.bounds, is_unusual)
        for j in np.flatnonzero(is_unusual):
            name, values, (lower, upper) = encoding.numbers[j].column, numbers[:, j], self.bounds[j]
            if (outside := (values <= lower) | (values >= upper)).any():
                refuse_infinite(series[name], batch)
                self._add("far", outside, given(name))
            if name in self.unflagged:
                self._add("gaps", np.isnan(values), given(name))
        return not is_unusual.any()

    def warn(self) -> None:
        for kind, counts in self.rows.items():
            problem, warning = SURPRISES[kind]
            cases = [
                f"{name!r} in {rows:,} of the rows" + f", such as {self.examples[kind, name]!r:.60}" * (kind != "gaps")
                for name, rows in counts.most_common()
            ]
            warnings.warn(f"{problem}: {'; '.join(cases)}", warning, 3)

    def _add(self, kind: str, marked: np.ndarray, values: pl.Series) -> None:
        if marked.any():
            self.rows[kind][values.name] += int(marked.sum())
            self.examples.setdefault((kind, values.name), values[int(marked.argmax())])


@kernel
def _mark_unusual(numbers: np.ndarray, bounds: np.ndarray, marks: np.ndarray) -> None:
    """Mark each column that has a gap, or a value that is not strictly within its bounds."""
    for i in range(len(numbers)):
        for j in range(len(marks)):
            if not bounds[j, 0] < numbers[i, j] < bounds[j, 1]:
                marks[j] = True


def _reader(role_columns: RoleColumns, columns: list[Column], target: Column | None) -> SchemaReader:
    """The target is read as in the fit, whatever it is called now."""
    names: dict[str, Any] = role_columns.names
    roles, known = Roles(**names), {column.name: column for column in columns}
    if target and roles.target is not None and not role_columns.response:
        known.setdefault(roles.target, structs.replace(target, name=roles.target))
    return SchemaReader(roles, known)


def _read(
    reader: SchemaReader, batch: Batch, names: list[str], response: Variable | None = None
) -> tuple[Batch, Values, dict[str, Column]]:
    """Predictions go out batch by batch, so each must be beyond doubt."""
    targets = response.columns if response else [reader.roles.target] * (reader.roles.target is not None)
    names = list(dict.fromkeys([*names, *numeric_roles(reader.roles), *targets]))
    batch = reader.observe(batch, names)
    series = reader.read(batch, names, reader.schema())
    schema = reader.settle()
    if response:
        unwanted, inputs = pl.Series(weightless(reader.roles, series, batch)), dict(series)
        for name in (name for name in targets if name in series and schema[name].kind != "category"):
            inputs[name] = series[name].set(unwanted, np.nan)
        derive([response], inputs, schema, batch)
        series |= {name: inputs[name] for name in [response.name] if name in inputs}
    return batch, series, schema


def _around_blanks(
    encode: Callable[[Batch], tuple[Block, np.ndarray | None]], width: int, role_columns: RoleColumns, batch: Batch
) -> tuple[Block, np.ndarray | None]:
    """A blank row keeps its place. It has no weight, and an offset of NaN, so it gets no prediction and no score."""
    size = batch.frame.height
    if {"weights", "offset", "exposure"}.intersection(role_columns.columns.values()):  # which no real row may lack
        blank = blank_rows(batch.frame.drop(ATTACHED, strict=False))
    elif batch.blank is not None:
        blank = batch.blank
    else:
        return encode(batch)
    if not blank.any():
        return encode(batch)
    if blank.all():
        block = Block(Dense(frozen(np.zeros((size, width)))), frozen(np.zeros(size)))
        target = np.full(size, np.nan) if "target" in role_columns.names else None
    else:
        block, target = encode(batch.keep(~blank))
        nearest = np.maximum(np.cumsum(~blank) - 1, 0)
        block, target = block.take(nearest), None if target is None else target[nearest]
    weights = np.where(blank, 0.0, block.full_weights())
    offsets = np.where(blank, np.nan, block.offsets if len(block.offsets) else 0.0)
    return block._replace(weights=frozen(weights), offsets=frozen(offsets), first=role_columns.rows - size), target


def _with_roles(
    rows: Rows, roles: Roles, series: Values, schema: Schema, batch: Batch, stop: int
) -> tuple[Block, np.ndarray | None]:
    size, target = batch.frame.height, None
    if roles.target is not None:
        target = given_target(series[roles.target], batch, schema) if roles.target in series else np.full(size, np.nan)
    weights, offsets = read_weights(roles, series, batch), read_offsets(roles, series, batch)
    return Block(rows, frozen(np.zeros(size)), weights, offsets, stop - size), target
