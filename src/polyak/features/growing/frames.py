"""The rows of a frame in the columns of a growing encoder."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polyak.engine.rows import Sparse, frozen
from polyak.errors import InputError
from polyak.features.columns import Column, Schema, Values, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.encoding import TableEncoding
from polyak.features.formula.variables import derive
from polyak.features.growing.blueprint import Blueprint
from polyak.features.growing.encoder import HELD, LARGEST, GrowingEncoder
from polyak.features.growing.kinds import is_doubtful
from polyak.features.growing.remarks import Remarks, remarks_of
from polyak.features.growing.terms import most_words, with_numbers
from polyak.features.growing.watch import Watch
from polyak.features.identifiers import is_identifier, is_named_index, may_count_rows
from polyak.features.levels import GAP, as_text, factorise
from polyak.features.roles import with_columns
from polyak.features.schema import SchemaReader
from polyak.features.table_rows import compressed, entries, number_matrix
from polyak.features.tallies import MOST_LEVELS
from polyak.features.terms import UNSEEN, GapFlag, Number
from polyak.features.text.prose import SHORTEST_SENTENCE
from polyak.features.text.term import Words, side_by_side
from polyak.features.text.tokens import Bags, tokenise
from polyak.io.batch import Batch

Arrival = tuple[int, int, Any]  # a row, the place of a term, and its new level or None


class Parsed(NamedTuple):
    """A frame that has passed every check."""

    blueprint: Blueprint  # with whatever its values have settled
    series: Values
    size: int
    remarks: Remarks = ()
    role_numbers: tuple[Column, ...] = ()

    def take(self, picks: np.ndarray) -> "Parsed":
        return Parsed(self.blueprint, {name: values[picks] for name, values in self.series.items()}, len(picks))

    def numbers(self, names: Iterable[str]) -> np.ndarray:
        """Put these columns side by side, with NaN for gaps."""
        return number_matrix([self.series[name] for name in names], self.size)


def parse(encoder: GrowingEncoder, batch: Batch, played: list[str], learns: bool = True) -> Parsed:
    """Read a batch, changing nothing. `played` names the columns that have a role."""
    (blueprint, remarks), encoding = _proposal(encoder, batch, played, learns), encoder.encoding
    wanted = (name for variable in blueprint.needed for name in variable.columns if name in blueprint.schema)
    names = list(dict.fromkeys([*encoding.schema, *wanted]))
    batch = with_columns(batch, [*names, *encoder.watched], blueprint.names(played))
    batch.require(names, "which earlier rows have")
    names += [name for name in encoder.watched if name in batch.frame and name not in names]
    reader = SchemaReader(Roles(), {name: blueprint.schema[name] for name in names}, learns)
    batch = reader.observe(batch, names)
    series, schema = reader.read(batch, names, reader.schema()), reader.settle()
    for column in schema.values() if learns else ():
        encoder.refuse_late_percentages(column)
    blueprint = blueprint.knowing(column for column in schema.values() if column.kind != "category")
    derive([*encoding.variables.values(), *blueprint.needed], series, schema, batch)
    for values in (values for name, values in series.items() if schema[name].kind != "category"):
        if (is_large := np.abs(values.to_numpy()) > LARGEST).any():
            refuse_infinite(values, batch)
            batch.refuse(is_large, values, f"but values above {LARGEST:g} are too large")
    if encoder.width + batch.frame.height > MOST_LEVELS:
        new = (term for _, term in blueprint.missing_terms(encoding.terms) if {*term.columns} <= blueprint.stated)
        for factor in filter(None, (term.factor for term in (*encoding.terms, *new))):
            encoder.refuse_more_levels(factor, factor.spell(factorise(factor.keys(series))[1], schema))
    return Parsed(blueprint, series, batch.frame.height, remarks + remarks_of(reader, schema))


def grow(encoder: GrowingEncoder, parsed: Parsed) -> tuple[Sparse, np.ndarray]:
    """Give columns to what is new in these rows. Return the rows, and the first that has each new column."""
    before = encoder.width
    for name in [name for name, watch in encoder.dormant.items() if _has_news(parsed.series[name], watch)]:
        encoder.watched[name] = encoder.dormant.pop(name)
    encoder.adopt(parsed.blueprint, lambda name: _counts(parsed, name))
    rows = [0] * (encoder.width - before)
    numbers = parsed.numbers(names := [number.column for number in encoder.encoding.numbers])
    first_gaps = _note_numbers(encoder, dict(zip(names, numbers.T, strict=True)))

    encoding, arrivals, coded, bags = encoder.encoding, list[Arrival](), [], []
    schema = encoding.whole_schema
    for k, term in enumerate(encoding.terms):
        if isinstance(term, GapFlag) and not encoder.columns[k]:
            arrivals.append((first_gaps[term.column], k, None))
        for factor in term.factors:
            codes, keys = factorise(factor.keys(parsed.series))
            coded.append((factor, codes, keys))
            if factor is term.factor:  # the groups of a smooth stay as they were fitted
                arrivals += _new_levels(k, factor, codes, keys, schema)
        if isinstance(term, Words):
            chunks, first = list(tokenise(parsed.series[term.column], schema[term.column], term.ngrams)), 0
            for chunk in chunks:
                arrivals += [(first + row, k, None) for row in term.grow(chunk, most_words(term)).tolist()]
                first += len(chunk.bags.starts) - 1
            bags.append(Bags.join([chunk.bags for chunk in chunks]))
    for row, k, level in sorted(arrivals, key=lambda arrival: arrival[:2]):
        encoder.allot(k) if level is None else encoder.add_level(k, level)
        rows += [row] * (encoder.width - before - len(rows))

    positions = [factor.locate(keys, schema).take(codes) for factor, codes, keys in coded]
    for (factor, _, _), own in zip(coded, positions, strict=True):
        if (name := factor.columns[0]) in encoder.reference_rows and any(factor is term for term in encoding.terms):
            encoder.count_reference(name, 0 if factor.columns[1:] else int(np.count_nonzero(own == 0)))
    return _stored(encoder, replace(encoding), numbers, positions, bags), np.array(rows, int)


def encode(encoder: GrowingEncoder, parsed: Parsed) -> Sparse:
    """Change nothing. What has no column yet has no effect, and a gap that has no flag yet is filled with the mean."""
    fills = {name: Number(name, own.stand_in) for name, own in encoder.numbers.items()}
    encoding = with_numbers(encoder.encoding, fills)
    schema = encoding.whole_schema
    positions = [factor.locate_rows(parsed.series, schema) for factor in encoding.factors]
    bags = [term.bags(parsed.series[term.column], schema[term.column]) for term in encoding.texts]
    numbers = parsed.numbers(number.column for number in encoding.numbers)
    return _stored(encoder, encoding, numbers, positions, bags)


def _proposal(encoder: GrowingEncoder, batch: Batch, played: list[str], learns: bool) -> tuple[Blueprint, Remarks]:
    """Return the blueprint that has the columns which this batch brings, or is the first to give a value.

    The remarks are on those columns, whose decimal marks are not looked for again once they are settled.
    """
    blueprint, frame = encoder.blueprint, batch.frame
    for option in () if batch.ragged or encoder.is_begun else ("drop", "categorical", "numeric"):
        batch.answering(names := getattr(blueprint, option)).require(names, f"listed under `{option}`")
    if learns and blueprint.looks_for_columns(batch.ragged):
        known = blueprint.met | blueprint.stated
        fresh = [name for name in frame.columns if name not in known]
        counters = [name for name in fresh if name not in played and _counts_rows(frame[name], batch)]
        blueprint = blueprint.meeting(frame.columns, [*played, *counters], batch.ragged)
        if counters and not (blueprint.dot or encoder.is_begun):
            raise InputError("no column is left to fit but row numbers: list them under `numeric` to keep them")
    elif learns and blueprint.looks_for_columns(is_ragged=True):
        blueprint = blueprint.passing_over(frame.columns, played)
    batch = batch.answering(blueprint.unsettled)
    if not batch.ragged:
        batch.require(blueprint.stated.intersection(blueprint.waiting), "which the formula uses")
    if not (names := [name for name in blueprint.unsettled if name in batch.frame]):
        return blueprint, ()
    reader = SchemaReader(blueprint.roles)
    reader.observe(batch, names)
    schema = reader.schema()
    # A column of gaps shows its kind by its type, unless the type is one that a reader gives to any empty column.
    for values in (batch.frame[name] for name in names if name not in schema and not batch.untyped):
        if values.dtype != pl.Null and values.name not in blueprint.schema:
            schema[values.name] = Column(values.name, "number" if values.dtype.is_numeric() else "category", typed=True)
    shown = (schema[name] for name in names if name in schema)
    return blueprint.settling(shown, lambda name: _is_doubtful(batch.frame[name])), remarks_of(reader, schema)


def _is_doubtful(values: pl.Series) -> bool:
    return values.dtype == pl.String and all(map(is_doubtful, values.unique()))


def _counts_rows(values: pl.Series, batch: Batch) -> bool:
    if not (values.dtype.is_numeric() and may_count_rows(values.name)) and values.name != batch.index:
        return False
    is_whole = not values.dtype.is_float() or (batch.untyped and (values % 1 == 0).all())
    is_named = is_named_index(values.name) or values.name == batch.index
    return bool(is_whole and (is_named or is_identifier(values.n_unique(), values.count())))


def _has_news(values: pl.Series, watch: Watch) -> bool:
    """Say whether a value is new, and long enough to be a sentence."""
    texts = () if values.dtype.is_numeric() else values.unique().to_list()
    return any(isinstance(text, str) and len(text) >= SHORTEST_SENTENCE and watch.lacks(text) for text in texts)


def _counts(parsed: Parsed, name: str) -> Iterable[tuple[str, int]]:
    if name not in parsed.series:
        return ()
    table = as_text(parsed.series[name]).drop_nulls().alias("key").to_frame().group_by("key", maintain_order=True).len()
    return table.filter(parsed.blueprint.schema[name].levels(table["key"]) != GAP).iter_rows()


def _note_numbers(encoder: GrowingEncoder, columns: dict[str, np.ndarray]) -> dict[str, int]:
    """Tally the columns, add a flag for each that has its first gap, and return the rows of those gaps."""
    flagged = {term.column for term in encoder.encoding.terms if isinstance(term, GapFlag)}
    first_gaps, firsts = {}, {}
    for name, values in columns.items():
        number, gaps = encoder.numbers[name], np.isnan(values)
        stop = int(gaps.argmax()) if gaps.any() else len(values)
        if number.fill is None and name not in flagged:
            number.count, number.total = number.count + stop, number.total + float(values[:stop].sum())
        first_gaps[name] = stop
        if len(present := values[~gaps] if stop < len(values) else values):
            number.least = min(number.least, float(present.min()))
            number.most, firsts[name] = max(number.most, float(present.max())), float(present[0])
    gappy = [name for name, stop in first_gaps.items() if stop < len(columns[name]) and name not in flagged]
    encoder.add_flags(gappy)
    encoder.take_firsts(firsts, flagged.union(gappy))
    return first_gaps


def _new_levels(k: int, factor: Any, codes: np.ndarray, keys: pl.Series, schema: Schema) -> list[Arrival]:
    if not (rows := np.flatnonzero((factor.locate(keys, schema) == UNSEEN).take(codes))).size:
        return []
    new, firsts = np.unique(codes[rows], return_index=True)
    levels = factor.spell(keys.gather(new), schema).to_list()
    return [(row, k, level) for row, level in zip(rows[firsts].tolist(), levels, strict=True)]


def _stored(
    encoder: GrowingEncoder, encoding: TableEncoding, numbers: np.ndarray, positions: list[np.ndarray], bags: list[Bags]
) -> Sparse:
    """Return the rows in the solver's columns, with no entry for what is held or, past the numbers, is zero."""
    plain, order = encoding.without_text if encoding.texts else encoding, encoder.order()
    columns, values = entries(plain, numbers, positions)
    values[:, : plain.singles] -= encoder.origins()
    leading = len(plain.numbers) - len(plain.hidden)
    columns[:, leading:][(values[:, leading:] == 0) | (order[columns[:, leading:]] == HELD)] = UNSEEN
    parts = [
        compressed(plain, columns, values),
        *(term.rows(own) for term, own in zip(encoding.texts, bags, strict=True)),
    ]
    rows = side_by_side(parts) if any(part.width for part in parts) else parts[0]
    return rows._replace(columns=frozen(order[rows.columns], np.uint32), width=encoder.width)
