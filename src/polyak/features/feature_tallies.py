"""The tallies that a formula needs of a table, from which its terms are made."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl

from polyak.engine.threads import in_parallel
from polyak.features.clues import Sign
from polyak.features.columns import Column, Schema, Values
from polyak.features.dataset import Roles
from polyak.features.factors import Hashed, OneHot, crossed
from polyak.features.formula.algebra import Cross, Formula
from polyak.features.formula.categories import Bins, Groups
from polyak.features.formula.variables import CallTally, TermFunction, Variable
from polyak.features.identifiers import may_count_rows
from polyak.features.schema import SchemaReader
from polyak.features.tallies import LevelTally, NumberTally
from polyak.features.text.call import Text
from polyak.features.text.prose import ProseWatch
from polyak.features.text.tokens import Bags
from polyak.io.batch import Batch, listing

_PARALLEL_ROWS = 500_000  # more than a file's batch has, beside which another thread is already reading

Key = tuple[str, ...]  # one category, or several that are crossed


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
        self.extents: dict[str, tuple[float, float]] = {}  # of the columns that tallied numbers and bands come from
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
                self._widen(first, _ends(series[first]))
        for binned in (own.arguments[0].name for name in names if isinstance(own := self.tallied[name], Bins)):
            self._widen(binned, _ends(series[binned]))
        keys = dict.fromkeys([*((name,) for name in names if name not in self.numbers), *self._cells(schema)])
        table = defaultdict(lambda: pl.repeat(None, batch.frame.height, dtype=pl.String, eager=True), series)
        schema = {name: Column(name, "category") for key in keys for name in key if name not in schema} | dict(schema)
        tallies = [(tally := self._level_tally(key), tally.term.keys(table)) for key in keys]
        each = in_parallel if batch.frame.height >= _PARALLEL_ROWS else map
        codes = dict(zip(keys, each(lambda pair: pair[0].add(pair[1], schema), tallies), strict=True))
        complete = self._complete_rows(numbers, len(names), batch.frame.height) if self.calls else None
        drafted = {label: call.add(series, schema, weights, complete) for label, call in self.calls.items()}
        drafted |= self.prose.add(self._open_to_doubt(schema), series, schema, weights)
        bags = {label: own for label, own in drafted.items() if own is not None}
        return numbers, {key: own for key, own in codes.items() if own is not None}, bags

    def _complete_rows(self, numbers: list[pl.Series], read: int, size: int) -> np.ndarray | None:
        """Mark the rows with no gap in a number, unless all are so. A column that has yet to be `read` is all gaps."""
        complete = np.full(size, read == len(self.tallied))
        for values in numbers:
            if self.numbers[values.name].present < self.rows:
                complete &= ~np.isnan(values.to_numpy())
        return None if complete.all() else complete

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
        self.levels[key].finish(self.rows)
        return self.levels[key]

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
            variables = cross[0].arguments if isinstance(cross[0], Groups) else cross
            names = [v.name for v in variables if not isinstance(v, TermFunction) and v.name not in self.numbers]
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


def _ends(numbers: pl.Series) -> Sequence[Any]:
    finite = numbers.filter(numbers.is_finite())
    return (finite.min(), finite.max()) if len(finite) else ()
