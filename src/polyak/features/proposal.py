"""The terms that polyak proposes for a table: one for each column that can be a feature, and the crosses asked for."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from msgspec import structs

from polyak.errors import InputError
from polyak.features import tallies
from polyak.features.columns import Column, Schema
from polyak.features.dataset import Roles
from polyak.features.encoding import TableEncoding
from polyak.features.levels import GAP, halves, in_order, one_spelling
from polyak.features.schema import SchemaReader, is_named_id
from polyak.features.tallies import LevelTally, NumberTally, is_identifier
from polyak.features.terms import Factor, GapFlag, Hashed, Number, OneHot, Pair, Product
from polyak.io.batch import Batch, listing

Key = tuple[str, ...]  # one category, or a pair

# The names that pandas, readr and Arrow give to a saved index, and those that may as well belong to real data.
_INDEX = r"(unnamed: [0-9.]+|\.\.\.1|__index_level_0__|)"
is_named_index = re.compile(_INDEX, re.IGNORECASE).fullmatch
may_count_rows = re.compile(_INDEX + "|index|idx|level_0|_c0|column_1|row_?(id|names?|num|number)?", re.I).fullmatch


class FeatureTallies:
    def __init__(self, names: Sequence[str], roles: Roles) -> None:
        self.names, self.interactions = list(names), [(a, b) for a, b in roles.interactions]
        self.hash_bits = None if roles.hash_bits is None else int(roles.hash_bits)
        self.asked_for = {*roles.categorical, *roles.numeric}.union(*self.interactions)
        self.repeating = {name for name, clues in (roles.hindsight or {}).items() if "repeats" in clues.signs}
        self.rows = 0
        self.numbers: dict[str, NumberTally] = {}
        self.levels: dict[Key, LevelTally] = {}
        self.incidental: set[str] = set()  # named by a folder, and no feature unless it varies

    def add(
        self, series: Mapping[str, pl.Series], schema: Schema, weights: np.ndarray, batch: Batch
    ) -> tuple[list[pl.Series], dict[Key, np.ndarray]]:
        """Tally columns that have been read. Returns the numbers, and the codes of each category and pair."""
        self.rows += batch.frame.height
        self.incidental |= set(batch.from_folders) - self.asked_for
        names = [name for name in self.names if name in series]
        numbers = [series[name] for name in names if schema[name].kind != "category"]
        for values in numbers:
            self._number_tally(values.name).add(values, weights, batch)
        keys: list[Key] = [(name,) for name in names if name not in self.numbers]
        # A column with no values yet may prove a category.
        keys += [pair for pair in self.interactions if not self.numbers.keys() & set(pair)]
        table = defaultdict(lambda: pl.repeat(None, batch.frame.height, dtype=pl.String, eager=True), series)
        schema = {name: Column(name, "category") for pair in self.interactions for name in pair} | dict(schema)
        codes = {key: (tally := self._level_tally(key)).add(tally.term.keys(table), schema) for key in keys}
        return numbers, {key: own for key, own in codes.items() if own is not None}

    def merge(self, other: "FeatureTallies") -> None:
        for name, numbers in other.numbers.items():
            self._number_tally(name).merge(numbers)
        for key, levels in other.levels.items():
            self._level_tally(key).merge(levels)
        self.rows += other.rows
        self.incidental |= other.incidental

    def propose(self, schema: Schema, reader: SchemaReader, notes: list[str]) -> TableEncoding:
        """Choose the terms, and add to the notes whatever they do to the data."""
        left_out: defaultdict[str, list[str]] = defaultdict(list)
        mains: dict[str, Any] = {}
        columns, remarks = [], list[str]()
        reasons = {name: self._why_left_out(name, schema) for name in self.names}
        if repeating := [name for name, reason in reasons.items() if not reason and self._was_given_up(name)]:
            for name in repeating:
                reader.clues[name].signs["repeats"] = ""
            raise reader.read_again(repeating[0], "it is no row identifier, so list it under `categorical` or `drop`")
        for name, reason in reasons.items():
            if reason:
                left_out[reason].append(name)
                continue
            column = schema[name]
            if column.kind != "category":
                tally = self.numbers[name]
                mains[name] = Number(name, tally.mean(), (tally.least, tally.most))
            else:
                if self.hash_bits is not None:  # a bucket cannot be respelt, so all data must reach it alike
                    column = structs.replace(column, na_values=column.na_values or (() if column.typed else None))
                mains[name] = self._factor((name,), {name: column}, {}, remarks, reader.clues[name].declared_order())
                if mains[name].levels == [GAP]:
                    left_out["for having no values"].append(mains.pop(name).columns[0])
                    continue
            columns.append(column)
        statements = [f"Left out {reason}: {listing(names)}." for reason, names in left_out.items()]
        if not mains and set(self.names) - self.incidental and reader.roles.target is not None:
            raise InputError(f"no column is left to fit. {' '.join(statements)}")
        numbers = [term for term in mains.values() if isinstance(term, Number)]
        flags = [GapFlag(term.column) for term in numbers if self.numbers[term.column].present < self.rows]
        terms: list[Any] = [*numbers, *flags, *(term for term in mains.values() if isinstance(term, Factor))]
        crosses = [self._cross(mains[a], mains[b], schema, remarks) for a, b in self.interactions if {a, b} <= {*mains}]
        terms += sorted(crosses, key=lambda term: isinstance(term, Product))
        terms.sort(key=lambda term: term.factor is not None)
        if self.hash_bits is not None and not any(term.factor for term in terms):
            raise InputError("`hash_bits` applies to categories, and the table has none")
        if filled := listing(flag.column for flag in flags):
            statements.append(
                f"Missing numbers are filled with the mean and flagged by a column of their own: {filled}."
            )
        notes += statements + remarks
        return TableEncoding(tuple(columns), tuple(terms))

    def _why_left_out(self, name: str, schema: Schema) -> str | None:
        numbers, levels = self.numbers.get(name), self.levels.get((name,))
        identifies = False
        if numbers and numbers.present:
            is_constant = numbers.least == numbers.most and numbers.present == self.rows
            if numbers.distinct is not None:
                identifies = bool(is_named_index(name)) or is_identifier(numbers.distinct.count(), numbers.present)
        elif levels:
            is_constant = levels.counts.max() == self.rows
            identifies = levels.may_identify and levels.identifies(schema[name], bool(is_named_id(name)))
        else:
            return "for having no values"
        if identifies:
            return "as row identifiers, unless listed under `categorical` or `numeric`"
        return "as folder names that never vary" if is_constant and name in self.incidental else None

    def _was_given_up(self, name: str) -> bool:
        """Say whether a category that would fit in memory was abandoned, as it looked like an identifier at first."""
        tally = self.levels.get((name,))
        is_within_limit = tally and (self.hash_bits or tally.distinct() <= tallies.MOST_LEVELS)
        return bool(tally and tally.is_abandoned and tally.may_identify and is_within_limit)

    def _cross(self, left: Any, right: Any, schema: Schema, notes: list[str]) -> Any:
        if isinstance(left, Number) or isinstance(right, Number):
            return Product(left, right) if isinstance(left, Number) else Product(right, left)
        return self._factor(left.columns + right.columns, schema, {"left": left, "right": right}, notes)

    def _factor(
        self, key: Key, schema: Schema, parts: dict[str, OneHot], notes: list[str], order: Sequence[str] = ()
    ) -> Factor:
        """Give the term that was tallied its levels. A gap comes last."""
        tally, name = self.levels[key], ":".join(key)
        if tally.is_abandoned:
            limit = f"more than {tallies.MOST_LEVELS:,} levels, which is the limit"
            raise InputError(f"column {name!r} has {limit}: set `hash_bits`, or list it under `drop`")
        term, keys = tally.term, tally.keys().filter(tally.counts > 0)
        if isinstance(term, Pair):
            term = structs.replace(term, **parts)
            pairs = term.spell(keys, schema).unique()
            left, right = (
                part.positions(half.to_list()) for part, half in zip(parts.values(), halves(pairs), strict=True)
            )
            return structs.replace(term, levels=pairs.gather(np.lexsort([right, left])).to_list())
        if isinstance(term, Hashed):
            levels = in_order(keys.filter(keys != GAP)).to_list()
            count = max(tally.distinct(), len(levels))
            about = "" if tally.unkept.is_exact else "about "
            notes.append(
                f"Hashing put {about}{count:,} levels of {name!r} in {len(levels):,} columns: "
                f"{about}{count - len(levels):,} collisions."
            )
            levels += [GAP] * bool((keys == GAP).any())
        else:
            levels = found_levels(tally, schema[name], notes, order, in_order)
        is_late = tally.counts.sum() < self.rows and GAP not in levels[-1:]  # it had only gaps in the first batches
        return structs.replace(term, levels=levels + [GAP] * bool(is_late))

    def _number_tally(self, name: str) -> NumberTally:
        if name not in self.numbers:
            self.numbers[name] = NumberTally(bool(may_count_rows(name)) and name not in self.asked_for)
        return self.numbers[name]

    def _level_tally(self, key: Key) -> LevelTally:
        if key not in self.levels:
            term: Any = OneHot(key[0]) if len(key) == 1 else Pair(OneHot(key[0]), OneHot(key[1]))
            may_identify = key[0] not in self.asked_for | self.repeating
            self.levels[key] = LevelTally(
                term if self.hash_bits is None else Hashed(term, self.hash_bits), may_identify
            )
        return self.levels[key]


def found_levels(
    tally: LevelTally, column: Column, notes: list[str], declared: Sequence[str], sort: Callable[[pl.Series], pl.Series]
) -> list[str]:
    """List a category's levels, in the order declared if that has them all, and note any value that was respelt."""
    is_used = tally.counts > 0
    keys = tally.keys().filter(is_used)
    levels = column.levels(keys)
    levels = levels if column.declared else one_spelling(levels, tally.counts[is_used])
    is_gap = levels == GAP
    real = levels.filter(~is_gap).unique()
    if len(words := keys.filter(is_gap & (keys.str.strip_chars() != "")).sort()):
        notes.append(f"Read as gaps in {column.name!r} (see `na_values`): {listing(words)}.")
    if len(real) < len(levels) - is_gap.sum():
        merged = pl.DataFrame({"key": keys, "level": levels}).filter(
            ~is_gap & levels.is_duplicated() & (keys != levels)
        )
        cases = [f"{key!r:.60} as {level!r:.60}" for key, level in merged.sort("key").head(3).rows()]
        notes.append(f"Spellings merged in {column.name!r}: {merged.height:,}, such as {', '.join(cases)}.")
    order = column.levels(pl.Series(declared, dtype=pl.String)).unique(maintain_order=True) if declared else real[:0]
    order = order.filter(order.is_in(real.implode()))
    return (order if len(order) == len(real) else sort(real)).to_list() + [GAP] * bool(is_gap.any())
