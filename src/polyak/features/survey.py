"""Learning a table's columns from its batches.

Levels, means and gaps are known only at the end, yet the data is read once. So `add` returns each batch as a `Draft`
that needs no more parsing, and `conclude` gives the encoding with which drafts become rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import Column, level_text, recognise
from polyak.features.dataset import Roles
from polyak.features.encoding import Factor, Measure, TableEncoding, number_matrix
from polyak.features.levels import GAP, in_order, paired
from polyak.features.numbers import parse_numbers
from polyak.features.tallies import LevelTally, NumberTally
from polyak.io.batch import Batch, listing

MOST_LEVELS = 1_000_000
# An identifier has nine distinct values in ten rows. Fewer rows than the first bound cannot show that, and at the
# second the matter is settled early, so that its values do not fill the memory.
_FEWEST_IDENTIFIERS, _ENOUGH_IDENTIFIERS = 20, 250_000

Key = tuple[str, ...]  # one category, or a pair


class Draft(NamedTuple):
    """A batch in which gaps are still NaN and levels still have their tallies' codes."""

    measured: list[str]
    coded: list[Key]
    numbers: np.ndarray  # rows × measured
    codes: np.ndarray  # coded × rows


class Survey:
    def __init__(self, names: Sequence[str], roles: Roles) -> None:
        self.names = list(names)
        self.interactions = [(a, b) for a, b in roles.interactions]
        self.hash_bits = None if roles.hash_bits is None else int(roles.hash_bits)
        self.categorical, self.numeric = set(roles.categorical), set(roles.numeric)
        self.asked_for = self.categorical.union(self.numeric, *self.interactions)
        self.rows = 0
        self.columns: dict[str, Column] = {}  # a column joins when it first has a value
        self.numbers: dict[str, NumberTally] = {}
        self.levels: dict[Key, LevelTally] = {}
        self.identifiers: set[str] = set()
        self.incidental: set[str] = set()  # named by a folder, and no feature unless it varies
        self.declared = set(roles.categorical)  # categories by the user's word, as an option or as a type

    def add(self, batch: Batch, weights: np.ndarray) -> Draft:
        size = batch.frame.height
        self.incidental |= set(batch.from_folders) - self.asked_for
        numbers: list[pl.Series] = []
        texts: dict[Key, pl.Series] = {}
        for name in self.names:
            values = batch.frame[name]
            if name in self.identifiers or not (column := self.columns.get(name) or self._admit(values, batch)):
                continue
            if column.kind == "category":
                texts[name,] = level_text(values)
            else:
                numbers.append(column.numbers(values, batch))
                self.numbers[name].add(numbers[-1], weights, batch)
        for a, b in self.interactions:
            if a not in self.numbers and b not in self.numbers:  # one with no values yet may prove a category
                gaps = pl.repeat(GAP, size, eager=True)
                texts[a, b] = paired(texts.get((a,), gaps), texts.get((b,), gaps))
        self.rows += size
        codes = np.empty((len(texts), size), np.uint32)
        for k, (key, text) in enumerate(texts.items()):
            if key not in self.levels:
                self.levels[key] = LevelTally(self.hash_bits, pairs=len(key) == 2)
            codes[k] = self.levels[key].add(text)
            self._limit_levels(key)
        return Draft([series.name for series in numbers], list(texts), number_matrix(numbers, size), codes)

    def merge(self, other: "Survey") -> None:
        """Take over what a survey of other rows of the same table has learnt. This one's drafts stay valid."""
        for name, column in other.columns.items():
            own = self.columns.setdefault(name, column)
            if own.kind != column.kind or {own.day_first, column.day_first} == {True, False}:
                raise InputError(f"column {name!r} is not written the same way in all parts of the table")
            own.day_first = column.day_first if own.day_first is None else own.day_first
        for name, numbers in other.numbers.items():
            self.numbers.setdefault(name, NumberTally(name)).merge(numbers)
        for key, levels in other.levels.items():
            self.levels.setdefault(key, LevelTally(self.hash_bits, pairs=len(key) == 2)).merge(levels)
        self.rows += other.rows
        self.declared |= other.declared
        self.incidental |= other.incidental
        self.identifiers |= other.identifiers
        self.levels = {key: tally for key, tally in self.levels.items() if key[0] not in self.identifiers}
        for key in list(self.levels):
            self._limit_levels(key)

    def conclude(self) -> tuple[TableEncoding, dict[Key, np.ndarray], list[str]]:
        """The encoding, the position among its factor's levels of every code in the drafts, and notes."""
        notes: list[str] = []
        identifiers, idle = set(self.identifiers), set(filter(self._is_constant, self.incidental))
        names = [name for name in self.names if name not in idle]
        measures, positions = [], {}
        factors: dict[Key, Factor] = {}
        for name in filter(self.numbers.__contains__, names):
            numbers = self.numbers[name]
            if self._is_identifier((name,), numbers.distinct(), numbers.present):
                identifiers.add(name)
            elif numbers.present:
                measures.append(Measure(replace(self.columns[name]), numbers.mean(), numbers.present < self.rows))
        for key in filter(self.levels.__contains__, [*((name,) for name in names), *self.interactions]):
            tally = self.levels[key]
            if len(key) == 2 and not {key[:1], key[1:]} <= factors.keys():
                continue
            pooled = len(key) == 2 and self.hash_bits is None
            factor = Factor(key, (), self.hash_bits, tuple(factors[n,].levels[0] for n in key) if pooled else ())
            levels = factor.pool(tally.levels())
            present = int(tally.counts[(levels != GAP).to_numpy()].sum())
            real = levels.filter((levels != GAP) & pl.Series(tally.counts > 0)).unique()
            if self._is_identifier(key, tally.unhashed.count() or len(real), present):
                identifiers.add(key[0])
            elif present:
                ordered = in_order(real)
                gap = [GAP] if present < self.rows else []
                factors[key] = replace(factor, levels=tuple(gap + ordered if pooled else ordered + gap))
                positions[key] = factors[key].positions(levels)
                notes += self._remarks(key, real)
        kept = {measure.column.name for measure in measures} | {key[0] for key in factors}
        empty = [name for name in names if name not in kept and name not in identifiers]
        pairs = tuple(pair for pair in self.interactions if kept.issuperset(pair))
        encoding = TableEncoding(tuple(measures), tuple(factors.values()), pairs)
        return encoding, positions, _summary(encoding, sorted(identifiers), empty) + notes

    def _admit(self, values: pl.Series, batch: Batch) -> Column | None:
        name = values.name
        kind = "category" if name in self.categorical else recognise(values, batch)
        if name in self.numeric and kind in (None, "category"):
            kind = "number"
        if kind is None:
            return None
        self.columns[name] = Column(name, kind, lenient=name in self.numeric)
        if isinstance(values.dtype, pl.Categorical | pl.Enum) and name not in batch.packed:
            self.declared.add(name)
        if kind != "category":
            self.numbers[name] = NumberTally(name)
        return self.columns[name]

    def _is_constant(self, name: str) -> bool:
        if numbers := self.numbers.get(name):
            return numbers.least == numbers.most and numbers.present == self.rows
        return (name,) in self.levels and self.levels[name,].counts.max() == self.rows

    def _is_identifier(self, key: Key, distinct: int, present: int) -> bool:
        return distinct >= max(_FEWEST_IDENTIFIERS, 0.9 * present) and key[0] not in self.asked_for

    def _limit_levels(self, key: Key) -> None:
        tally = self.levels[key]
        distinct = tally.unhashed.count() or int(np.count_nonzero(tally.counts[1:]))
        if distinct >= _ENOUGH_IDENTIFIERS and self._is_identifier(key, distinct, int(tally.counts[1:].sum())):
            self.identifiers.add(key[0])
            del self.levels[key]
        elif distinct > MOST_LEVELS and self.hash_bits is None:
            raise InputError(
                f"column {':'.join(key)!r} has more than {MOST_LEVELS:,} levels, which is the limit: "
                "set `hash_bits`, or list it under `drop`"
            )

    def _remarks(self, key: Key, levels: pl.Series) -> list[str]:
        """What hashing did to a category, or what suggests that it is not the category it seems."""
        name, unhashed = ":".join(key), self.levels[key].unhashed
        if self.hash_bits is not None:
            about, count = "" if unhashed.is_exact else "about ", max(unhashed.count(), len(levels))
            return [
                f"Hashing put {about}{count:,} levels of {name!r} in {len(levels):,} columns: "
                f"{about}{count - len(levels):,} collisions."
            ]
        if len(key) == 2:
            return []
        remarks = []
        twins = levels.filter(levels.str.to_lowercase().is_duplicated()).sort()
        if len(twins) >= max(2, 0.01 * len(levels)):
            twins = twins.filter(twins.str.to_lowercase() == twins[0].lower())
            remarks.append(f"Levels of {name!r} that differ only in case are kept apart, such as {listing(twins)}.")
        digits = levels.filter(levels.str.contains(r"^[^\pL]+$"))
        if name not in self.declared and len(digits) > len(levels) / 2:
            unread = parse_numbers(digits, ".")[1]
            if len(digits) - unread.sum() > len(levels) / 2:
                remarks.append(f"{name!r} is text, so a category, though most levels are numbers (see `numeric`).")
        return remarks


def _summary(encoding: TableEncoding, identifiers: list[str], empty: list[str]) -> list[str]:
    gaps = [measure.column.name for measure in encoding.measures if measure.flagged]
    dates = [measure.column.name for measure in encoding.measures if measure.column.kind == "date"]
    statements = [
        ("Left out as row identifiers, unless listed under `categorical` or `numeric`", identifiers),
        ("Left out for having no values", empty),
        ("Missing numbers are filled with the mean and flagged by a column of their own", gaps),
        ("Dates are counted in days since 1970", dates),
    ]
    return [f"{statement}: {listing(names)}." for statement, names in statements if names]
