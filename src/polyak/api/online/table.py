"""The columns of a stream of frames. A level or a flag for gaps gets the next column when it first appears."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polyak.engine.rows import Sparse, frozen
from polyak.errors import InputError
from polyak.features.columns import Column, level_text, recognise, refuse_infinite
from polyak.features.dataset import Roles
from polyak.features.encoding import UNSEEN, Factor, Measure, TableEncoding, number_matrix
from polyak.features.levels import factorise
from polyak.features.restore import restore_table
from polyak.features.survey import MOST_LEVELS
from polyak.io.batch import Batch
from polyak.io.frames import to_frame
from polyak.io.reading import Reading


class Parsed(NamedTuple):
    """A frame that has passed every check."""

    measures: list[Column]  # reading dates may have settled their form
    numbers: np.ndarray  # with NaN for gaps
    factors: list[tuple[np.ndarray, list[str]]]  # codes, and the level that each stands for

    def take(self, picks: np.ndarray) -> "Parsed":
        return Parsed(self.measures, self.numbers[picks], [(codes[picks], levels) for codes, levels in self.factors])


@dataclass(eq=False)
class GrowingTable:
    """The solver's columns: each measure less its fill, then flags and levels in order of arrival."""

    measures: list[Column]
    fills: np.ndarray  # each measure's first value, which stands in for its gaps; NaN until there is one
    flags: np.ndarray  # each measure's flag, or UNSEEN
    levels: dict[str, dict[str, int]]  # for each category, the column of each level
    reference_rows: np.ndarray  # how many rows had each category's first level
    hash_bits: int | None
    width: int
    _layout: Any = field(default=None, init=False, repr=False)

    @classmethod
    def of(cls, data: Any, roles: Roles, given: dict[str, Any], intercept: bool) -> "GrowingTable":
        """The first frame settles which columns there are, and of what kind. Those that `given` names play roles."""
        batch, taken = (
            Batch(to_frame(data, Reading(drop=roles.drop))),
            [name for name in given.values() if isinstance(name, str)],
        )
        for option in ("drop", "categorical", "numeric"):
            batch.require(getattr(roles, option), f"listed under `{option}`")
        measures, categories = [], []
        for values in batch.frame:
            name = values.name
            if name in taken or name in roles.drop:
                continue
            kind = "category" if name in roles.categorical else "number" if name in roles.numeric else None
            kind = kind or recognise(values, batch) or ("number" if values.dtype.is_numeric() else None)
            if kind is None and values.dtype == pl.Null:
                raise InputError(f"column {name!r} starts with gaps only: list it under `categorical` or `numeric`")
            if kind in (None, "category"):
                categories.append(name)
            else:
                measures.append(Column(name, kind, name in roles.numeric))  # type: ignore[arg-type]
        fills, flags = np.full(len(measures), np.nan if intercept else 0.0), np.full(len(measures), UNSEEN)
        levels: dict[str, dict[str, int]] = {name: {} for name in categories}
        return cls(measures, fills, flags, levels, np.zeros(len(levels), int), roles.hash_bits, len(measures))

    def parse(self, data: Any, given: dict[str, Any]) -> tuple[Parsed, dict[str, Any]]:
        """The frame's features, and `given` with the values of each column that it names."""
        inputs = [*(column.name for column in self.measures), *self.levels]
        named = {role: name for role, name in given.items() if isinstance(name, str)}
        unread = set(map(str, data.columns)) - {*inputs, *named.values()} if hasattr(data, "iloc") else ()
        batch = Batch(to_frame(data, Reading(drop=unread)))
        batch.require(inputs, "which earlier rows have")
        for role, name in named.items():
            batch.require([name], f"the {role}")
        measures = [replace(column) for column in self.measures]
        series = [column.numbers(batch.frame[column.name], batch) for column in measures]
        numbers = number_matrix(series, batch.frame.height)
        for values in series if np.isinf(numbers).any() else ():
            refuse_infinite(values, batch)
        factors = []
        for name, known in self.levels.items():
            codes, distinct = factorise(level_text(batch.frame[name]))
            levels = Factor((name,), (), self.hash_bits).levels_of(distinct).to_list()
            if len(known) + len(levels) > MOST_LEVELS and len(known.keys() | levels) > MOST_LEVELS:
                raise InputError(f"column {name!r} has over {MOST_LEVELS:,} levels: see `drop` and `hash_bits`")
            factors.append((codes, levels))
        roles = {role: batch.frame[name].to_numpy() for role, name in named.items()}
        return Parsed(measures, numbers, factors), given | roles

    def grow(self, parsed: Parsed) -> np.ndarray:
        """Give columns to what is new in these rows. Returns the row in which each new column first appears."""
        gaps, width = np.isnan(parsed.numbers), self.width
        if self.measures != parsed.measures or np.isnan(self.fills).any():
            firsts = parsed.numbers[gaps.argmin(axis=0), np.arange(len(self.fills))]
            self.measures, self.fills = parsed.measures, np.where(np.isnan(self.fills), firsts, self.fills)
            self._layout = None
        unflagged = np.flatnonzero(gaps.any(axis=0) & (self.flags == UNSEEN))
        arrivals: list[Any] = [(gaps[:, j].argmax(), len(self.levels) + j, self.flags, j) for j in unflagged]
        for k, (known, (codes, levels)) in enumerate(zip(self.levels.values(), parsed.factors, strict=True)):
            used, rows, counts = np.unique(codes, return_index=True, return_counts=True)
            reference = next(iter(known), levels[codes[0]])
            self.reference_rows[k] += counts[[levels[code] == reference for code in used.tolist()]].sum()
            # Several spellings may give one level, of which the earliest counts.
            latest_first = sorted(zip(rows.tolist(), used.tolist(), strict=True), reverse=True)
            fresh = {levels[code]: row for row, code in latest_first if levels[code] not in known}
            arrivals += [(row, k, known, level) for level, row in fresh.items()]
        arrivals.sort(key=lambda arrival: arrival[:2])
        for column, (_, _, places, key) in enumerate(arrivals, width):
            places[key], self.width, self._layout = column, column + 1, None
        return np.array([arrival[0] for arrival in arrivals], int)

    def rows(self, parsed: Parsed) -> Sparse:
        """A level or a gap that has no column yet has no effect."""
        (size, count), gaps = parsed.numbers.shape, np.isnan(parsed.numbers)
        parts = [np.broadcast_to(np.arange(count), (size, count))]
        for known, (codes, levels) in zip(self.levels.values(), parsed.factors, strict=True):
            parts.append(np.array([known.get(level, UNSEEN) for level in levels])[codes, None])
        if gaps.any():
            parts.append(np.where(gaps, self.flags, UNSEEN))
        columns = np.hstack(parts)
        values, stored = np.ones(columns.shape), columns != UNSEEN
        values[:, :count] = np.nan_to_num(parsed.numbers - self.fills)
        starts = np.concatenate([[0], np.cumsum(stored.sum(axis=1))])
        return Sparse(frozen(values[stored]), frozen(columns[stored], np.uint32), frozen(starts, np.uint64), self.width)

    def layout(self) -> tuple[TableEncoding, np.ndarray, np.ndarray]:
        """The model's encoding and, for each of its columns, the solver's column and what was subtracted from it."""
        if self._layout is None:
            fills, flagged = np.nan_to_num(self.fills), self.flags != UNSEEN
            measures = tuple(map(Measure, self.measures, fills.tolist(), flagged.tolist()))
            factors = tuple(Factor((name,), tuple(known), self.hash_bits) for name, known in self.levels.items())
            order = [np.arange(len(fills)), self.flags[flagged]]
            order += [np.fromiter(known.values(), int, len(known)) for known in self.levels.values()]
            origin = np.pad(fills, (0, self.width - len(fills)))
            self._layout = TableEncoding(measures, factors), np.concatenate(order), origin
        return self._layout

    def to_state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_layout"}
        return state | {"measures": list(map(asdict, self.measures))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "GrowingTable":
        table = cls(**state)
        table.measures = [Column(**column) for column in state["measures"]]
        sizes = table.fills.shape, table.flags.shape, table.reference_rows.shape
        if (
            sizes != ((len(table.measures),), (len(table.measures),), (len(table.levels),))
            or table.flags.dtype.kind != "i"
        ):
            raise ValueError("the table's sizes disagree")
        restore_table(table.layout()[0].to_state())
        if not np.array_equal(np.sort(table.layout()[1]), np.arange(table.width)):
            raise ValueError("the table's columns are not numbered in sequence")
        return table
