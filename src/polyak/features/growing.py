"""An encoding that grows with a stream. A level or a flag for gaps gets the next column when it first appears."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from msgspec import convert, to_builtins

from polyak.engine.rows import Sparse, frozen
from polyak.errors import InputError
from polyak.features.columns import Column, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.encoding import TableEncoding
from polyak.features.factors import Hashed, OneHot
from polyak.features.formula.variables import quoted
from polyak.features.hashing import DistinctCount
from polyak.features.identifiers import is_identifier, is_named_index, may_count_rows
from polyak.features.levels import factorise
from polyak.features.schema import SchemaReader
from polyak.features.table_rows import compressed, entries, number_matrix
from polyak.features.tallies import MOST_LEVELS
from polyak.features.terms import UNSEEN, GapFlag, Number
from polyak.io.batch import Batch
from polyak.io.frames import to_frame
from polyak.io.reading import Reading


class Parsed(NamedTuple):
    """A frame that has passed every check."""

    schema: dict[str, Column]  # as its values call for, which may settle what the stream had left open
    numbers: np.ndarray  # with NaN for gaps
    factors: list[tuple[np.ndarray, list[str]]]  # codes, and the level that each stands for
    suspects: dict[str, pl.Series]

    def take(self, picks: np.ndarray) -> "Parsed":
        factors = [(codes[picks], levels) for codes, levels in self.factors]
        return Parsed(self.schema, self.numbers[picks], factors, {k: v[picks] for k, v in self.suspects.items()})


@dataclass(eq=False)
class GrowingEncoder:
    """The solver's columns are only ever added at the end, so `order` gives the one for each of the encoding's."""

    encoding: TableEncoding  # whose factors are this object's own, and grow in place
    order: np.ndarray
    origin: np.ndarray  # subtracted from each number: its first value, or NaN until it has one
    tallies: np.ndarray  # for each number: its count, sum, least value and greatest
    reference_rows: np.ndarray  # how many rows had each factor's first level
    # Columns that look like row identifiers so far. Each has its count of values and the hashes that count the
    # distinct ones, and becomes a category as soon as its values are seen to repeat.
    suspects: dict[str, tuple[Column, int, np.ndarray]] = field(default_factory=dict)
    hash_bits: int | None = None
    _frozen: TableEncoding | None = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, data: Any, roles: Roles, given: dict[str, Any], intercept: bool) -> "GrowingEncoder":
        """The first frame settles which columns there are, and of what kind. Those that `given` names play roles."""
        batch, reader = Batch(to_frame(data, Reading(drop=roles.drop))), SchemaReader(roles)
        for option in ("drop", "categorical", "numeric"):
            batch.require(getattr(roles, option), f"listed under `{option}`")
        unused = {*roles.drop, *(name for name in given.values() if isinstance(name, str))}
        names = [name for name in batch.frame.columns if name not in unused]
        reader.observe(batch, names)
        schema, columns, suspects = reader.schema(), [], {}
        for values in batch.frame[names]:
            name = values.name
            if name not in schema and values.dtype == pl.Null:
                raise InputError(f"column {name!r} starts with gaps only: list it under `categorical` or `numeric`")
            column = schema.get(name) or Column(name, "number" if values.dtype.is_numeric() else "category", typed=True)
            counts_rows = values.dtype.is_integer() and may_count_rows(name)
            is_unique = (column.kind == "category" or counts_rows) and is_identifier(values.n_unique(), values.count())
            if name in (*roles.categorical, *roles.numeric) or not (
                is_unique or (counts_rows and is_named_index(name))
            ):
                columns.append(column)
            elif column.kind == "category":
                suspects[name] = (column, 0, DistinctCount().smallest)
        if names and not (columns or suspects):
            raise InputError("no column is left to fit but row numbers: list them under `numeric` to keep them")
        numbers = [Number(column.name, 0.0) for column in columns if column.kind != "category"]
        factors = [_category(column.name, roles.hash_bits) for column in columns if column.kind == "category"]
        written = {name: f"C({quoted(name)})" for name in roles.categorical}
        encoder = cls.after(TableEncoding(tuple(columns), (*numbers, *factors), written=written), rows=0)
        encoder.suspects, encoder.hash_bits = suspects, roles.hash_bits
        encoder.origin[:] = np.nan if intercept else 0
        return encoder

    @classmethod
    def after(cls, encoding: TableEncoding, rows: int = 1) -> "GrowingEncoder":
        """Go on from an encoding that was fitted on so many rows. Its columns are the solver's first, unshifted."""
        if encoding.derived or encoding.hidden or encoding.response or encoding.texts or encoding.priors:
            raise InputError("a stream cannot go on from text, a formula's functions, or numbers only in crosses")
        unknown = (-np.inf, np.inf) if rows else (np.inf, -np.inf)
        tallies = np.array([(rows, rows * term.fill, *(term.extent or unknown)) for term in encoding.numbers], float)
        own, origin = TableEncoding.from_state(encoding.to_state()), np.zeros(len(tallies))
        return cls(own, np.arange(own.width), origin, tallies.reshape(-1, 4).T.copy(), np.full(len(own.factors), rows))

    @property
    def width(self) -> int:
        return len(self.order)

    @property
    def means(self) -> np.ndarray:
        return self.tallies[1] / np.maximum(self.tallies[0], 1)

    def parse(self, data: Any, given: dict[str, Any]) -> tuple[Parsed, dict[str, Any]]:
        """Read a frame, changing nothing. `given` comes back with the values of each column that it names."""
        known = {**self.encoding.schema, **{name: suspect[0] for name, suspect in self.suspects.items()}}
        named = {role: name for role, name in given.items() if isinstance(name, str)}
        batch, reader = Batch(to_frame(data, Reading(only=[*known, *named.values()]))), SchemaReader(Roles(), known)
        batch = batch.answering(known)
        batch.require(self.encoding.schema, "which earlier rows have")
        for role, name in named.items():
            batch.require([name], f"the {role}")
        names = [name for name in known if name in batch.frame]
        series = reader.read(reader.observe(batch, names), names, reader.schema())
        schema = reader.settle()
        numbers = number_matrix([series[term.column] for term in self.encoding.numbers], batch.frame.height)
        for term in self.encoding.numbers if np.isinf(numbers).any() else ():
            refuse_infinite(series[term.column], batch)
        factors = []
        for factor in self.encoding.factors:
            codes, keys = factorise(factor.keys(series))
            levels = factor.spell(keys, schema).to_list()
            if factor.width + len(levels) > MOST_LEVELS and len(factor.places.keys() | levels) > MOST_LEVELS:
                raise InputError(
                    f"column {factor.columns[0]!r} has over {MOST_LEVELS:,} levels: see `drop` and `hash_bits`"
                )
            factors.append((codes, levels))
        parsed = Parsed(schema, numbers, factors, {name: series[name] for name in self.suspects if name in series})
        return parsed, given | {role: batch.frame[name].to_numpy() for role, name in named.items()}

    def grow(self, parsed: Parsed) -> np.ndarray:
        """Give columns to what is new in these rows. Returns the row in which each new column first appears."""
        before, starts, gaps = self.encoding, self.encoding.starts, np.isnan(parsed.numbers)
        (counts, totals), fills = self.tallies[:2].copy(), {}
        columns, count = self._tally(parsed, gaps), len(before.terms) - len(before.factors)
        dense, keyed = list(self.encoding.terms[:count]), [*before.terms[count:], *self._admit(parsed, columns)]
        arrivals = []  # for each: its first row, its rank within that row, and the place in `order` that it takes
        for j in sorted(set(np.flatnonzero(gaps.any(axis=0)).tolist()) - {gap.column for gap in before.gaps}):
            arrivals.append((row := int(gaps[:, j].argmax()), len(keyed) + j, count))
            if seen := counts[j] + row:  # the fill stays at the mean of the values before the first gap
                fills[before.numbers[j].column] = float((totals[j] + parsed.numbers[:row, j].sum()) / seen)
            dense.append(GapFlag(before.numbers[j].column))
        for k, term in enumerate(keyed):
            end = starts[min(count + k + 1, len(before.terms))]
            arrivals += [(row, k, end) for row in self._grow_factor(k, term.factor, parsed)]
        if arrivals or columns != list(before.columns):
            rows, ranks, places = np.array(arrivals, np.intp).reshape(-1, 3).T
            self.order = np.insert(self.order, places, self.width + np.lexsort([ranks, rows]).argsort())
            self.encoding, self._frozen = replace(before, columns=tuple(columns), terms=(*dense, *keyed)), None
            self.encoding = self.encoding.with_fills(fills) if fills else self.encoding
        return np.sort(np.array([row for row, _, _ in arrivals], int))

    def rows(self, parsed: Parsed) -> Sparse:
        """A level that has no column yet has no effect, and a gap that has no flag yet is filled with the mean."""
        encoding = self.encoding
        positions = [
            f.positions(levels).take(codes) for f, (codes, levels) in zip(encoding.factors, parsed.factors, strict=True)
        ]
        columns, values = entries(encoding, parsed.numbers, positions)
        count, unflagged = len(self.origin), np.isnan(parsed.numbers)
        unflagged[:, [gap.column for gap in encoding.gaps]] = False
        np.copyto(values[:, :count], self.means, where=unflagged)
        values[:, :count] = np.nan_to_num(values[:, :count] - self.origin)
        columns[:, count:][values[:, count:] == 0] = UNSEEN
        rows = compressed(encoding, columns, values)
        return rows._replace(columns=frozen(self.order[rows.columns], np.uint32))

    def layout(self) -> tuple[TableEncoding, np.ndarray, np.ndarray]:
        """Return an encoding that will not change and, for each of its columns, the solver's and what was subtracted.

        A number that has had no gaps is filled with its mean so far.
        """
        self._frozen = encoding = self._frozen or TableEncoding.from_state(self.encoding.to_state())
        flagged, means = {gap.column for gap in encoding.gaps}, self.means.tolist()
        extents = [(least, most) if np.isfinite(most - least) else None for least, most in self.tallies[2:].T.tolist()]
        numbers = [
            Number(term.column, term.fill if j in flagged else means[j], extents[j])
            for j, term in enumerate(encoding.numbers)
        ]
        origin = np.pad(np.nan_to_num(self.origin), (0, self.width - len(numbers)))
        return replace(encoding, terms=(*numbers, *encoding.terms[len(numbers) :])), self.order, origin

    def to_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_frozen"}
        suspects = {name: (to_builtins(column), *counts) for name, (column, *counts) in self.suspects.items()}
        return state | {"encoding": self.encoding.to_state(), "suspects": suspects}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "GrowingEncoder":
        suspects = {name: (convert(column, Column), *counts) for name, (column, *counts) in state["suspects"].items()}
        state = state | {"encoding": TableEncoding.from_state(state["encoding"]), "suspects": suspects}
        own = cls(**state)
        count, shapes = len(own.encoding.numbers), (own.origin.shape, own.tallies.shape, own.reference_rows.shape)
        if shapes != ((count,), (4, count), (len(own.encoding.factors),)) or own.order.dtype.kind != "i":
            raise ValueError("the table's sizes disagree")
        if not np.array_equal(np.sort(own.order), np.arange(own.encoding.width)):
            raise ValueError("the table's columns are not numbered in sequence")
        return own

    def _tally(self, parsed: Parsed, gaps: np.ndarray) -> list[Column]:
        """Count the numbers, and return the columns with any convention that these rows have settled."""
        numbers, (count, total, least, most) = parsed.numbers, self.tallies
        count += len(numbers) - gaps.sum(axis=0)
        total += np.nansum(numbers, axis=0)
        np.fmin(least, np.fmin.reduce(numbers), out=least)
        np.fmax(most, np.fmax.reduce(numbers), out=most)
        if len(new := np.flatnonzero(np.isnan(self.origin) & (count > 0))):
            self.origin[new] = numbers[gaps.argmin(axis=0)[new], new]
            fills = {self.encoding.numbers[j].column: float(self.origin[j]) for j in new}
            self.encoding, self._frozen = self.encoding.with_fills(fills), None
        return [column if column.kind == "category" else parsed.schema[column.name] for column in self.encoding.columns]

    def _grow_factor(self, k: int, factor: Any, parsed: Parsed) -> list[int]:
        """Add its new levels in order of arrival, and return the first row of each."""
        (codes, levels), firsts = parsed.factors[k], []
        used, rows, counts = np.unique(codes, return_index=True, return_counts=True)
        for row, code in sorted(zip(rows.tolist(), used.tolist(), strict=True)):
            if levels[code] not in factor.places:  # it may yet prove another spelling of one that has just come
                width, levels[code] = factor.width, factor.grow(levels[code], parsed.schema)
                firsts += [row] * (factor.width - width)
        self.reference_rows[k] += counts[[levels[code] == factor.levels[0] for code in used.tolist()]].sum()
        return firsts

    def _admit(self, parsed: Parsed, columns: list[Column]) -> list[Any]:
        """Make a category of each suspect whose values now repeat, and add it to `parsed` and to `columns`."""
        terms = []
        for name, keys in parsed.suspects.items():
            (column, present, hashes), distinct = self.suspects.pop(name), DistinctCount()
            distinct.smallest, present = hashes, present + keys.count()
            distinct.add(keys)
            if is_identifier(distinct.count(), present):
                self.suspects[name] = (column, present, distinct.smallest)
                continue
            terms.append(_category(name, self.hash_bits))
            codes, keys = factorise(keys)
            parsed.factors.append((codes, terms[-1].spell(keys, parsed.schema).to_list()))
            columns.append(column)
            self.reference_rows = np.append(self.reference_rows, 0)
        return terms


def _category(name: str, hash_bits: int | None) -> OneHot | Hashed:
    return OneHot(name) if hash_bits is None else Hashed(OneHot(name), int(hash_bits))
