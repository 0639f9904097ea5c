"""One row at a time, as a mapping, in the columns of a growing encoder. It needs no frame."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from polyak.errors import InputError, UnusualValueWarning
from polyak.features.columns import Cells, key_of
from polyak.features.encoding import storage_order
from polyak.features.growing.blueprint import Blueprint
from polyak.features.growing.encoder import LARGEST, GrowingEncoder, RunningNumber
from polyak.features.growing.kinds import column_for, is_blank, is_doubtful, with_unit
from polyak.features.growing.spellings import by_folding, respelt_row
from polyak.features.growing.terms import most_words, with_terms
from polyak.features.identifiers import is_named_index
from polyak.features.levels import GAP
from polyak.features.one_row import Row, RowEncoder, find
from polyak.features.tallies import MOST_LEVELS
from polyak.features.terms import Factor, GapFlag
from polyak.features.text.prose import SHORTEST_SENTENCE
from polyak.features.text.term import Words
from polyak.features.text.tokens import tokenise_one
from polyak.features.units import PERCENT, PLAIN, refuse_mixed, units_of
from polyak.io.arrays import plain_value
from polyak.io.reading import listing

Entries = tuple[list[int], list[float]]


class DictRows:
    """It keeps what each row needs of the encoder's terms, and renews that whenever they change."""

    def __init__(self, encoder: GrowingEncoder) -> None:
        self.encoder = encoder
        self._misses = 0  # how many gaps, and levels with no column, have been met
        # The row that was last predicted is usually the next to be learnt: itself, a copy, its cells and its entries.
        self._latest: tuple[Row | None, Row, Cells, Entries | None]
        self._cells: Cells  # of the row whose levels are being added
        self._floating: list[tuple[str, RunningNumber]]
        self._met: set[str] | None
        self._names: dict[str, str]
        self._numbers: list[tuple[str, RunningNumber]]
        self._origins: list[tuple[int, float]]
        self._late: list[tuple[str, Any]]
        self._texts: list[tuple[int, Words, int]]
        self._renew()

    def entries(self, row: Row) -> Entries:
        """Encode a row, and change nothing that was learnt. What has no column yet has no effect."""
        if self._encoding is not self.encoder.encoding:
            self._renew()
        misses = self._misses
        cells = filled = self._reader.read(row)
        if misses != self._misses:
            filled = cells | {name: number.stand_in for name, number in self._floating if math.isnan(cells[name])}
        entries = self._stored(filled, *self._reader.entries(filled))
        self._latest = row, dict(row), cells, entries if misses == self._misses and not self._texts else None
        return entries

    def grow(self, row: Row, played: Callable[..., list[str]], roles: tuple[Any, ...]) -> Entries:
        """Give columns to what is new in a row, and encode it. If this raises InputError, nothing has changed.

        `played(*roles)` names the keys that have a role.
        """
        encoder = self.encoder
        if self._encoding is not encoder.encoding or self._blueprint is not encoder.blueprint:
            self._renew()
        if not (has_no_news := self._met is None or self._met.issuperset(row)):
            row, has_no_news = self._meet(row, played(*roles))
        latest, copy, cells, entries = self._latest
        if row is not latest or row != copy:
            cells, entries = self._reader.read(row), None
        is_usual = encoder.is_begun and has_no_news
        if is_usual and self._waiting:
            is_usual = all(row.get(name) is None for name in self._waiting)
        if is_usual and self._blueprint.doubtful:
            is_usual = all(is_doubtful(row.get(name)) for name in self._blueprint.doubtful)
        blueprint = self._blueprint if is_usual else self._proposal(row, played(*roles))
        if self._percentages or self._reader.signed:
            blueprint = self._with_units(row, cells, blueprint)
            is_usual = is_usual and blueprint is self._blueprint
        extremes = [name for name, number in self._numbers if not number.least <= cells[name] <= number.most]
        if extremes or encoder.watched or not is_usual or encoder.width >= MOST_LEVELS:
            cells, entries = self._follow(row, cells, blueprint, extremes), None
        for name, number in self._floating:
            number.count += 1
            number.total += cells[name]
        if entries is None:
            for k, words, most in self._texts:
                document = tokenise_one(cells[words.column], self._schema[words.column], words.ngrams)
                encoder.allot(k, len(words.grow(document, most)))
            self._cells = cells
            entries = self._stored(cells, *self._grower.entries(cells))
        for name in encoder.reference_rows:
            level: Any = cells[name] or None
            place = (main := self._mains[name]).places.get(level)
            if place == 0 or (place is None and main.level(cells, self._schema) == main.levels[0]):
                encoder.count_reference(name, 1)
        return entries

    def _meet(self, row: Row, played: list[str]) -> tuple[Row, bool]:
        """Return a row that has unknown keys with its columns' own names, and whether none of them is then news."""
        met = self._met or set()
        if unmet := [name for name in played if name not in met]:
            row = respelt_row(row, met, by_folding(unmet))
        row = respelt_row(row, met.union(unmet) if unmet else met, self._names)
        if not self._blueprint.looks_for_columns(True) or met.issuperset(row):
            return row, True
        self._take_plain_numbers(row, played)
        return row, self._met is None or self._met.issuperset(row)

    def _take_plain_numbers(self, row: Row, played: list[str]) -> None:
        """Take new keys the short way if all hold numbers. Rows of word counts go on bringing those."""
        encoder, blueprint, met = self.encoder, self._blueprint, self._met or set()
        is_bare = encoder.is_begun and not (blueprint.formula or blueprint.interactions or self._encoding.hidden)
        is_bare = is_bare and blueprint.ignored is None
        if not (is_bare and met.issuperset(played) and all(row.get(name) is None for name in blueprint.unsettled)):
            return
        new = {name: value for name, value in row.items() if name not in met}
        if not all(isinstance(name, str) and _is_plain_number(x) for name, x in new.items()):
            return
        found = (column_for(name, x, blueprint.roles, False) for name, x in new.items() if not is_named_index(name))
        columns = {own.name: own for own in found if own and own.kind in ("number", "boolean") and not own.na_values}
        if len(columns) < len(new) or any(name in played for name in new):
            return
        # Nothing may change if the row is refused, so the rest of it is read first.
        reader = self._reader
        cells = reader.read(rest := {name: value for name, value in row.items() if name in met})
        self._check(cells, [name for name in rest if name in encoder.numbers])
        if not (self._percentages or reader.signed):
            firsts = {name: float(x) for name, x in new.items()}
            self._extend(encoder.add_plain_numbers(blueprint.with_plain_numbers(columns), firsts))
            self._latest = row, dict(row), cells | firsts, None

    def _extend(self, added: GrowingEncoder) -> None:
        """Do what `_renew` would, once the encoder has gained these numbers and flags."""
        self._encoding, self._blueprint = self.encoder.encoding, self.encoder.blueprint
        self._reader.extend(RowEncoder(added.encoding, added.columns))
        self._grower = self._reader.telling(self._add_level)
        self._met = {*(self._met or ()), *added.numbers}
        self._names = by_folding(added.numbers) | self._names
        self._numbers += added.numbers.items()
        self._flagged.update(added.numbers)
        self._origins += enumerate(added.origins()[: len(added.numbers)], len(self._origins))
        self._late += zip(added.late_flags, added.columns[len(added.numbers) :], strict=False)
        self._texts = [(k + len(added.columns), term, most) for k, term, most in self._texts]

    def _follow(self, row: Row, cells: Cells, blueprint: Blueprint, extremes: list[str]) -> Cells:
        """Make whatever change to the terms a row calls for, and return its cells for the terms as they then are."""
        encoder = self.encoder
        self._check(cells, extremes)
        self._adopt(row, blueprint)
        if self._encoding is not encoder.encoding:
            self._renew()
            cells, extremes = self._reader.read(row), list(encoder.numbers)
        self._note_extremes(extremes, cells)
        if self._encoding is not encoder.encoding:
            self._renew()
        return cells

    def _renew(self) -> None:
        encoder = self.encoder
        self._encoding, self._blueprint = encoding, blueprint = encoder.encoding, encoder.blueprint
        self._reader = RowEncoder(encoding, encoder.columns, self._count_miss, self._count_miss)
        self._grower = self._reader.telling(self._add_level)
        self._latest = None, {}, {}, None
        self._schema, self._waiting = self._reader.schema, blueprint.waiting
        self._met = blueprint.met if blueprint.looks_for_columns(True) else None
        if self._met is None and blueprint.unsettled:  # whose first value may come under another spelling
            self._met = blueprint.names()
        self._names = {} if self._met is None else by_folding(blueprint.names())
        self._percentages = [column.name for column in encoding.columns if column.unit == PERCENT]
        self._numbers = list(encoder.numbers.items())
        self._flagged = {term.column for term in encoding.terms if isinstance(term, GapFlag)}
        self._floating = [(n, own) for n, own in self._numbers if own.fill is None and n not in self._flagged]
        self._origins = list(enumerate(encoder.origins()[: len(encoding.numbers) - len(encoding.hidden)]))
        terms, late_flags = list(enumerate(encoding.terms)), set(encoder.late_flags)
        late = ((k, term) for k, term in terms if isinstance(term, GapFlag) and term.column in late_flags)
        self._late = [(term.column, encoder.columns[k]) for k, term in late]
        self._texts = [(k, term, most_words(term)) for k, term in terms if isinstance(term, Words)]
        self._mains = {term.columns[0]: term for _, term in terms if isinstance(term, Factor) and not term.columns[1:]}

    def _count_miss(self, *_: Any) -> None:
        self._misses += 1

    def _proposal(self, row: Row, played: list[str]) -> Blueprint:
        """Return the blueprint that has what this row brings, once the row has been seen to fit it."""
        before = self._blueprint
        if odd := [key for key in row if not isinstance(key, str)]:
            raise InputError(f"the keys of a row must be the names of columns, but one is {odd[0]!r:.60}")
        if not self.encoder.is_begun and (absent := [name for name in before.parsed.columns if name not in row]):
            warnings.warn(
                f"the first row has no key {listing(absent)}, so that counts as a gap", UnusualValueWarning, 5
            )
        indexes = (name for name in row if is_named_index(name) and name not in before.stated)
        blueprint = before.meeting(row, [*played, *indexes], True)
        is_untyped = all(isinstance(value, str) or is_blank(value) for name, value in row.items() if name not in played)
        shown = (name for name in blueprint.unsettled if row.get(name) is not None or not self.encoder.is_begun)
        columns = (column_for(name, row.get(name), blueprint.roles, is_untyped) for name in shown)
        blueprint = blueprint.settling(filter(None, columns), lambda name: is_doubtful(row.get(name)))
        if blueprint is not before:
            settled = (term for term in self._encoding.terms if {*term.columns}.isdisjoint(before.doubtful))
            terms = sorted((term for _, term in blueprint.missing_terms(settled)), key=storage_order)
            trial = with_terms(replace(self._encoding, hidden=()), terms, blueprint.schema)
            self._check(RowEncoder(trial).read(row), [number.column for number in trial.numbers])
        return blueprint

    def _with_units(self, row: Row, cells: Cells, blueprint: Blueprint) -> Blueprint:
        """Refuse a plain number among percentages, and return the blueprint that has the units new in this row."""
        schema = blueprint.schema
        for name in self._percentages:
            value = find(row, name, schema)
            if abs(cells[name]) > 0 and not (isinstance(value, str) and units_of(value)):
                refuse_mixed(name, "%", {PLAIN: f"{value!r:.60}"}, True)
        shown = [with_unit(schema[name], find(row, name, schema)) for name in self._reader.signed & schema.keys()]
        for column in shown:
            self.encoder.refuse_late_percentages(column)
        return blueprint.knowing(shown) if shown else blueprint

    def _adopt(self, row: Row, blueprint: Blueprint) -> None:
        schema, counts = blueprint.schema, {}
        for name in self.encoder.watched if blueprint is self._blueprint else schema:
            key = key_of(row.get(name), name) if schema[name].kind == "category" else None
            counts[name] = [] if key is None or schema[name].level(key) == GAP else [(key, 1)]
        self.encoder.adopt(blueprint, counts.__getitem__)

    def _check(self, cells: Cells, numbers: list[str]) -> None:
        for name in numbers:
            if abs(cells[name]) > LARGEST:
                raise InputError(f"column {name!r} has {cells[name]:g}, and values above {LARGEST:g} are too large")
        for factor in self._encoding.factors:
            if len(factor.levels) >= MOST_LEVELS and cells.keys() >= set(factor.columns):
                self.encoder.refuse_more_levels(factor, [factor.level(cells, self._schema)])

    def _note_extremes(self, names: list[str], cells: Cells) -> None:
        """Take gaps, and values outside the ranges so far."""
        encoder, values = self.encoder, {name: x for name in names if (x := cells[name]) == x}
        for name, x in values.items():
            number = encoder.numbers[name]
            number.least, number.most = min(number.least, x), max(number.most, x)
        encoder.take_firsts(values, self._flagged)
        for k in encoder.add_flags([name for name in names if name not in values and name not in self._flagged]):
            encoder.allot(k)

    def _add_level(self, k: int, factor: Any, level: str) -> None:
        name = factor.columns[0]
        if factor is self._encoding.terms[k].factor:  # the groups of a smooth stay as they were fitted
            self.encoder.add_level(k, level)
            if name in self.encoder.dormant:
                value: Any = self._cells[name]
                if value and len(value) >= SHORTEST_SENTENCE:
                    self.encoder.notice(name, value)

    def _stored(self, cells: Cells, columns: list[int], values: list[float]) -> Entries:
        for k, origin in self._origins:
            values[k] -= origin
        gaps = set()
        for name, (column,) in self._late:
            if cells[name] == cells[name]:
                columns.append(column)
                values.append(-1.0)
            else:
                gaps.add(column)
        if gaps:
            values = [x for column, x in zip(columns, values, strict=True) if column not in gaps]
            columns = [column for column in columns if column not in gaps]
        return columns, values


def _is_plain_number(value: Any) -> bool:
    return isinstance(value := plain_value(value), int | float) and abs(value) <= LARGEST
