"""What is remembered of one column as its batches go by. Tallies of separate parts of a table can be merged."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.clues import Sign
from polyak.features.columns import Column, Schema, Values, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.formula.algebra import Cross, Formula
from polyak.features.formula.variables import CallTally, TermFunction, Variable
from polyak.features.hashing import DistinctCount
from polyak.features.levels import GAP, Vocabulary, factorise
from polyak.features.schema import SchemaReader
from polyak.features.terms import Factor, Hashed, OneHot, crossed
from polyak.features.text.call import Text
from polyak.features.text.prose import ProseWatch, Sentences
from polyak.features.text.tokens import Bags
from polyak.io.batch import Batch, listing

MOST_LEVELS = 1_000_000
# An identifier has nine distinct values in ten rows. Fewer rows than the first bound cannot show that, and at the
# second its values are no longer kept, so that they do not fill the memory.
_FEWEST_IDENTIFIERS, _ENOUGH_IDENTIFIERS, _IDENTIFIER_SHARE = 20, 250_000, 0.9

# The names that pandas, readr and Arrow give to a saved index, and those that may as well belong to real data.
_INDEX = r"(?i)unnamed: [0-9.]+|\.\.\.1|__index_level_0__|"
is_named_index = re.compile(_INDEX).fullmatch
may_count_rows = re.compile(_INDEX + "|index|idx|level_0|_c0|column_1|row_?(id|names?|num|number)?").fullmatch

Key = tuple[str, ...]  # one category, or several that are crossed


def is_identifier(distinct: int, present: int, is_named: bool = False) -> bool:
    """Under the name of an identifier, two rows are enough to show that it is one."""
    return distinct >= max(2 if is_named else _FEWEST_IDENTIFIERS, _IDENTIFIER_SHARE * present)


class NumberTally:
    def __init__(self, is_suspect: bool) -> None:
        self.present = 0
        self.weight = self.total = 0.0
        self.least, self.most = math.inf, -math.inf
        # Kept only while the column could be a row number: a measurement is often distinct in every row too.
        self.distinct = DistinctCount() if is_suspect else None

    def add(self, numbers: pl.Series, weights: np.ndarray, batch: Batch) -> None:
        values = numbers.to_numpy()
        least, most = values.min(), values.max()
        if not (math.isfinite(least) and math.isfinite(most)):
            known = ~np.isnan(values)
            values, weights = values[known], weights[known] if len(weights) else weights
            least, most = values.min(initial=math.inf), values.max(initial=-math.inf)
            if least == -math.inf or most == math.inf:
                refuse_infinite(numbers, batch)
        self.present += len(values)
        self.weight += float(weights.sum()) if len(weights) else len(values)
        self.total += float((values * weights if len(weights) else values).sum())
        self.least, self.most = min(self.least, float(least)), max(self.most, float(most))
        if self.distinct is not None and (values == np.rint(values)).all():
            self.distinct.add(pl.Series(values), seed=zlib.crc32(ascii(batch.origin).encode()))  # files count afresh
        else:
            self.distinct = None

    def merge(self, other: "NumberTally") -> None:
        self.present += other.present
        self.weight += other.weight
        self.total += other.total
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        if self.distinct is not None and other.distinct is not None:
            self.distinct.merge(other.distinct.smallest)
        else:
            self.distinct = None

    def mean(self) -> float:
        """It is rounded at a billionth of the range, so that the order of summation leaves no trace."""
        if self.least == self.most:
            return self.least
        return round(self.total / self.weight, 9 - math.floor(math.log10(self.most - self.least)))


class LevelTally:
    """Counts the rows of each key of a term, under codes that stand until its levels are all known.

    The keys of a hashed term become buckets at once. Keys that are too many to keep are abandoned, and only counted.
    """

    def __init__(self, term: Factor, may_identify: bool = False) -> None:
        self.term, self.may_identify = term, may_identify
        self.vocabulary = Vocabulary()
        self.counts = np.zeros(1, np.int64)
        self.present = 0
        self.is_abandoned = False
        self.unkept = DistinctCount()  # the keys that are not in the vocabulary
        self.unkept_sentences = Sentences()

    def add(self, keys: pl.Series, schema: Schema) -> np.ndarray | None:
        """Return the code of each row, unless the keys have been abandoned."""
        on_trial = self.may_identify and not self.present and keys.dtype.is_integer()  # quick to count, slow to keep
        self.present += keys.count()
        if self.is_abandoned or on_trial:
            self._pass_over(keys)
            self.is_abandoned = self.is_abandoned or is_identifier(self.unkept.count(), self.present)
        if self.is_abandoned:
            return None
        if isinstance(self.term, Hashed):
            positions, distinct = factorise(keys)
            self._pass_over(distinct, np.bincount(positions, minlength=len(distinct)))
            codes = self.vocabulary.code(self.term.spell(distinct, schema))[positions]
        else:
            codes = self.vocabulary.code(keys)
        counts = np.bincount(codes, minlength=len(self.counts))
        counts[: len(self.counts)] += self.counts
        self.counts = counts
        self._limit()
        return codes

    def merge(self, other: "LevelTally") -> None:
        codes = self.vocabulary.code(other.keys())
        self.counts = np.pad(self.counts, (0, max(0, int(codes.max()) + 1 - len(self.counts))))
        np.add.at(self.counts, codes, other.counts)
        self.present += other.present
        self.is_abandoned |= other.is_abandoned
        self.unkept.merge(other.unkept.smallest)
        self.unkept_sentences += other.unkept_sentences
        self._limit()

    def keys(self) -> pl.Series:
        """Return the key of each code, or its bucket."""
        return self.vocabulary.values()[: len(self.counts)]

    def distinct(self) -> int:
        """Count the keys. Beyond 65,536, the count is an estimate if they were hashed or abandoned."""
        is_kept = not (self.is_abandoned or isinstance(self.term, Hashed))
        return int(np.count_nonzero(self.counts[1:])) if is_kept else self.unkept.count()

    def count_values(self, column: Column) -> tuple[int, int]:
        """Count the distinct values and the rows that have one, leaving out gaps however they are spelt."""
        if self.is_abandoned:
            return self.distinct(), self.present
        is_hashed = isinstance(self.term, Hashed)
        counts = self.counts[
            ((self.keys() if is_hashed else column.levels(self.keys())).fill_null(GAP) != GAP).to_numpy()
        ]
        return self.distinct() if is_hashed else int(np.count_nonzero(counts)), int(counts.sum())

    @property
    def gave_up_early(self) -> bool:
        """This is true if the keys were abandoned as identifiers, though they would have fitted in memory."""
        fits = isinstance(self.term, Hashed) or self.distinct() <= MOST_LEVELS
        return self.is_abandoned and self.may_identify and fits

    def levels(self, term: Factor, schema: Schema) -> pl.Series:
        """Spell the key of each code as a level of the finished term."""
        return self.keys().fill_null(GAP) if isinstance(term, Hashed) else term.spell(self.keys(), schema)

    def positions(self, term: Factor, schema: Schema) -> np.ndarray:
        is_hashed = isinstance(term, Hashed)
        return term.positions(self.levels(term, schema).to_list()) if is_hashed else term.locate(self.keys(), schema)

    def holds_prose(self) -> bool:
        kept = Sentences() if isinstance(self.term, Hashed) else Sentences.among(self.keys(), self.counts)
        return (kept + self.unkept_sentences).are_prose(self.distinct())

    def abandon(self) -> None:
        if not isinstance(self.term, Hashed):
            self._pass_over(self.keys(), self.counts)
        self.vocabulary, self.counts, self.is_abandoned = Vocabulary(), np.zeros(1, np.int64), True

    def _limit(self) -> None:
        distinct, is_hashed = self.distinct(), isinstance(self.term, Hashed)
        identifies = self.may_identify and distinct >= _ENOUGH_IDENTIFIERS and is_identifier(distinct, self.present)
        if self.is_abandoned or identifies or (distinct > MOST_LEVELS and not is_hashed):
            self.abandon()

    def _pass_over(self, keys: pl.Series, counts: np.ndarray | None = None) -> None:
        """Count keys that will not be kept. Each stands for one row, or for its count of them."""
        self.unkept.add(keys if counts is None else keys.filter(counts > 0))
        if self.may_identify:
            self.unkept_sentences += Sentences.among(keys, counts)


class FeatureTallies:
    """Holds a tally for each column that may be a feature, each cross of categories, and each call that wants one."""

    def __init__(self, names: Sequence[str], roles: Roles, formula: Formula) -> None:
        """`names` are the columns that the formula's dot stands for."""
        booleans = [name for name, clues in (roles.hindsight or {}).items() if clues.kind == "boolean"]
        self.dot, self.formula = list(names), formula.with_truths(names, booleans)
        self.hash_bits = None if roles.hash_bits is None else int(roles.hash_bits)
        self.wanted = {*roles.categorical, *roles.numeric}  # kept whatever they look like
        self.wanted |= {own.name for variable in self.formula.stated for own in variable.tallied}
        self.wanted |= {name for name, clues in (roles.hindsight or {}).items() if clues.has(Sign.REPEATS)}
        self.rows = 0
        self.numbers: dict[str, NumberTally] = {}
        self.levels: dict[Key, LevelTally] = {}
        calls = {variable.label: variable.tally() for variable in formula.stated if isinstance(variable, TermFunction)}
        self.calls: dict[str, CallTally] = {label: tally for label, tally in calls.items() if tally is not None}
        self.extents: dict[str, tuple[float, float]] = {}  # of the columns that tallied numbers are derived from
        self.indexes: set[str] = set()  # saved with no name
        self.incidental: set[str] = set()  # named by a folder, and no feature unless it varies
        self.prose = ProseWatch(name for name, clues in (roles.hindsight or {}).items() if clues.has(Sign.PROSE))

    @cached_property
    def terms(self) -> list[Cross]:
        texts = {call.x.name for call in self.formula.stated if isinstance(call, Text)}
        return self.formula.terms(name for name in self.dot if name not in texts)

    @cached_property
    def tallied(self) -> dict[str, Variable]:
        return {own.name: own for cross in self.terms for variable in cross for own in variable.tallied}

    @cached_property
    def needed(self) -> list[Variable]:
        """The terms read these from each batch."""
        return list({own.name: own for cross in self.terms for variable in cross for own in variable.needs}.values())

    @cached_property
    def names(self) -> list[str]:
        """These are the columns of the table that are read, in its order. Any that also has a role comes last."""
        read = dict.fromkeys(name for variable in self.needed for name in variable.columns)
        return list(dict.fromkeys([*filter(read.__contains__, self.dot), *read]))

    def admit(self, names: list[str]) -> None:
        """Let the dot stand for these columns too."""
        if names:
            self.dot += names
            for cached in ("terms", "tallied", "needed", "names"):
                vars(self).pop(cached, None)

    def add(
        self, series: Values, schema: Schema, weights: np.ndarray, batch: Batch
    ) -> tuple[list[pl.Series], dict[Key, np.ndarray], dict[str, Bags]]:
        """Tally columns that have been read. Returns the numbers, the codes of each category and cross, and bags."""
        self.rows += batch.frame.height
        self.indexes |= {batch.index} if batch.index else set()
        self.incidental |= set(batch.from_folders) - self.wanted
        names = [name for name in self.tallied if name in series]
        numbers = [series[name] for name in names if schema[name].kind != "category"]
        for values in numbers:
            self._number_tally(values.name).add(values, weights, batch)
            first, *others = self.tallied[values.name].columns
            if first != values.name and not others and schema[first].kind == "number":
                raw = series[first].filter(series[first].is_finite())
                self._widen(first, (raw.min(), raw.max()) if len(raw) else ())
        keys = dict.fromkeys([*((name,) for name in names if name not in self.numbers), *self._cells(schema)])
        table = defaultdict(lambda: pl.repeat(None, batch.frame.height, dtype=pl.String, eager=True), series)
        schema = {name: Column(name, "category") for key in keys for name in key if name not in schema} | dict(schema)
        codes = {key: (tally := self._level_tally(key)).add(tally.term.keys(table), schema) for key in keys}
        drafted = {label: call.add(series, schema, weights) for label, call in self.calls.items()}
        drafted |= self.prose.add(self._open_to_doubt(schema), series, schema, weights)
        bags = {label: own for label, own in drafted.items() if own is not None}
        return numbers, {key: own for key, own in codes.items() if own is not None}, bags

    def merge(self, other: "FeatureTallies") -> None:
        self.indexes |= other.indexes
        for name, numbers in other.numbers.items():
            self._number_tally(name).merge(numbers)
        for key, levels in other.levels.items():
            self._level_tally(key).merge(levels)
        for label, tally in other.calls.items():
            self.calls[label].merge(tally)
        self.prose.merge(other.prose)
        self.rows += other.rows
        for name, ends in other.extents.items():
            self._widen(name, ends)
        self.incidental |= other.incidental

    def finished(self, key: Key) -> LevelTally:
        """Return a tally of all the rows. Those that came before the column had any value are gaps."""
        if (tally := self.levels[key]).is_abandoned:
            problem = f"column {':'.join(key)!r} has more than {MOST_LEVELS:,} levels, which is the limit"
            raise InputError(f"{problem}: set `hash_bits`, or list it under `drop`")
        tally.counts[0] += self.rows - tally.counts.sum()
        return tally

    def settle_prose(self, schema: Schema, reader: SchemaReader, notes: list[str]) -> None:
        """Put text() in place of each column of the dot that is prose, and leave it out of the dot's crosses."""
        if found := self.prose.settle(self._open_to_doubt(schema), reader):
            terms = [
                (Text.of(cross[0].name),) if not cross[1:] and cross[0].name in found else cross for cross in self.terms
            ]
            self.terms = [cross for cross in terms if not any(variable.name in found for variable in cross)]
            self.calls |= {Text.of(name).label: self.prose.tallies[name] for name in found}
            del self.tallied, self.needed
            notes.append(f"Read as prose, unless listed under `categorical` or `drop`: {listing(found)}.")

    def _open_to_doubt(self, schema: Schema) -> dict[str, LevelTally]:
        """Return the tallies of the columns that neither the user nor their type has made categories."""
        doubtful = ((key[0], tally) for key, tally in self.levels.items() if tally.may_identify)
        return {name: tally for name, tally in doubtful if name in schema and not schema[name].declared}

    def _cells(self, schema: Schema) -> Iterator[Key]:
        """List the categories that each term crosses. A column with no values yet may prove one or not."""
        for cross in self.terms:
            names = [v.name for v in cross if not isinstance(v, TermFunction) and v.name not in self.numbers]
            unknown = [name for name in names if name not in schema] if len(names) > 1 else []
            for count in range(len(unknown) + 1):
                for numbers in combinations(unknown, count):
                    if len(key := tuple(name for name in names if name not in numbers)) > 1:
                        yield key

    def _widen(self, name: str, ends: Sequence[Any]) -> None:
        if ends := [*ends, *self.extents.get(name, ())]:
            self.extents[name] = min(ends), max(ends)

    def _number_tally(self, name: str) -> NumberTally:
        if name not in self.numbers:
            is_suspect = name in self.indexes or bool(may_count_rows(name))
            self.numbers[name] = NumberTally(is_suspect and name not in self.wanted)
        return self.numbers[name]

    def _level_tally(self, key: Key) -> LevelTally:
        if key not in self.levels:
            plain = crossed(list(map(OneHot, key)))
            term = plain if self.hash_bits is None else Hashed(plain, self.hash_bits)
            self.levels[key] = LevelTally(term, may_identify=len(key) == 1 and key[0] not in self.wanted)
        return self.levels[key]
