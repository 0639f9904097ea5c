"""Consecutive rows of a table, with enough of their origin to name a row in a message."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.io.reading import Layout, folded, listing, rival_spellings

BATCH_CELLS = 2_000_000  # enough to hide the cost of a call, yet a few tens of megabytes
BATCH_BYTES = 8 * BATCH_CELLS  # so that a batch of long documents is no larger than one of numbers
MOST_COLUMNS = 50_000
PAIRED_TARGET = "(y)"  # the column that carries the second half of an (X, y) pair

T = TypeVar("T")


@dataclass(frozen=True)
class Batch:
    frame: pl.DataFrame
    origin: str = ""  # the file, if there is one
    first: int = 0  # rows of the same origin that came before
    done: float | None = None  # the share of the input read so far
    untyped: bool = False  # from a text file, where digits are numbers whichever way they were parsed
    packed: Collection[str] = ()  # plain text, which only the reader has put in a categorical type
    from_folders: Collection[str] = ()  # columns that the file's path supplied, perhaps by accident
    index: str | None = None  # the column that stands where a saved index would
    index_levels: Collection[str] = ()  # the names in a pandas frame's index, which is not read
    notes: tuple[str, ...] = ()
    omissions: tuple[str, ...] = ()  # those of the notes that tell of what may be data, and was passed over
    blank: np.ndarray | None = None  # marks the rows of a sheet that hold nothing
    kept: np.ndarray | None = None  # where the rows stood before some were left out
    layout: Layout = field(default_factory=Layout)  # those of the reader's options that took effect
    separator: str = ""  # of a delimited file, whether it was stated or found
    ragged: bool = False  # from JSON lines, where a column that is absent is only a run of gaps
    respell: Callable[[list[str]], Any] | None = None  # parses the same rows again, all as text
    former_names: Mapping[str, str] = field(default_factory=dict)  # of the columns that `answering` renamed

    @cached_property
    def columns(self) -> dict[str, pl.Series]:
        """The frame's columns by name, which are slow to take out one at a time."""
        return dict(zip(self.frame.columns, self.frame.get_columns(), strict=True))

    @cached_property
    def dtype(self) -> Callable[[str], pl.DataType]:
        """Give a column's type. Polars copies and checks all the levels of an Enum each time that it is asked."""
        columns = self.columns
        return cache(lambda name: columns[name].dtype)

    def as_written(self, names: Iterable[str]) -> pl.DataFrame:
        """Return these columns as text, spelt as in the file even where the reader has already made numbers of them."""
        frame = self.frame[list(names)]
        parsed = [v for v in frame if v.dtype == pl.Float64 and v.name not in self.from_folders]
        if self.respell is not None and parsed:
            own = [self.former_names.get(values.name, values.name) for values in parsed]
            text = self.respell(own) if self.kept is None else self.respell(own)[self.kept]
            spelt = {v.name: text[name].set(v.is_null(), None) for v, name in zip(parsed, own, strict=True)}
            frame = frame.with_columns(**spelt)
        return frame.cast(pl.String)

    def keep(self, wanted: np.ndarray) -> "Batch":
        positions = np.flatnonzero(wanted) if self.kept is None else self.kept[wanted]
        blank = None if self.blank is None else self.blank[wanted]
        return replace(self, frame=self.frame.filter(pl.Series(wanted)), kept=positions, blank=blank)

    def between(self, start: int, stop: int) -> "Batch":
        positions = np.arange(self.frame.height) if self.kept is None else self.kept
        blank = None if self.blank is None else self.blank[start:stop]
        return replace(self, frame=self.frame[start:stop], kept=positions[start:stop], blank=blank)

    def until_refused(self, use: Callable[["Batch"], T]) -> Iterator[T]:
        """Yield `use(self)`. A pipe's rows cannot come again, so if one is refused, those before it are used first."""
        try:
            result = use(self)
        except InputError as error:
            if not self.origin or self.done is not None:
                raise
            fault = error
        else:
            yield result
            return
        start, stop = 0, self.frame.height
        while stop - start > 1:
            try:
                result = use(self.between(start, middle := (start + stop) // 2))
            except InputError as error:
                stop, fault = middle, error
            else:
                start = middle
                yield result
        raise fault

    def place(self, row: int) -> str:
        """A file's rows are counted from 1, below the header; a frame's from 0, as it is indexed."""
        row = self.first + int(row if self.kept is None else self.kept[row])
        return f"row {row + 1} of {self.origin}" if self.origin else f"row {row}"

    def refuse(self, bad: pl.Series | np.ndarray, values: pl.Series, problem: str) -> None:
        """Raise an error about the first of `values` that is `bad`, if any is."""
        if bad.any():
            row = int(np.argmax(bad.fill_null(False).to_numpy() if isinstance(bad, pl.Series) else bad))
            value = "no value" if values[row] is None else f"{values[row]!r:.60}"
            raise InputError(f"column {values.name!r} has {value} in {self.place(row)}, {problem}")

    def answering(self, names: Iterable[str]) -> "Batch":
        """Give each absent name to the one column that matches it but for letter case and outer spaces."""
        wanted, columns = set(names), self.frame.columns
        if not (absent := wanted.difference(columns)):
            return self
        spare = defaultdict(list)
        for column in set(columns) - wanted:
            spare[folded(column)].append(column)
        renamed = {alike[0]: name for name in sorted(absent) if len(alike := spare[folded(name)]) == 1}
        packed = [renamed.get(name, name) for name in self.packed]
        former = {**self.former_names, **{new: old for old, new in renamed.items()}}
        return replace(self, frame=self.frame.rename(renamed), packed=packed, former_names=former)

    def in_one_spelling(self, known: Collection[str]) -> "Batch":
        """Join columns whose names differ only in letter case, as rows with keys may change a key's spelling midway.

        They stay apart if both are `known`, or if a row has both.
        """
        if not rival_spellings(self.frame.columns):
            return self
        frame, firsts = self.frame, dict[str, str]()
        for name in sorted(frame.columns, key=lambda name: name not in known):
            first = firsts.setdefault(folded(name), name)
            if name != first and name not in known and (frame[first].is_null() | frame[name].is_null()).all():
                frame = frame.with_columns(_joined(frame[first], frame[name])).drop(name)
        return replace(self, frame=frame)

    def require(self, names: Iterable[str], purpose: str) -> None:
        columns = self.frame.columns
        present = set(columns)
        for name in names:
            if name not in present:
                spelt = {folded(column): column for column in columns}
                close = get_close_matches(folded(name), spelt, 1)
                hint = f"did you mean {spelt[close[0]]!r}?" if close else f"it has {listing(columns, 20) or 'none'}"
                if len(columns) == 1 and name in columns[0]:
                    hint = f"its one column is {columns[0]!r:.60}, so see `separator`"
                if name in self.index_levels:
                    hint = "it is in the frame's index, so call reset_index() first"
                raise InputError(f"{self.origin or 'the table'} has no column {name!r} ({purpose}); {hint}")


def _joined(first: pl.Series, second: pl.Series) -> pl.Series:
    try:
        return pl.select(pl.coalesce(first, second)).to_series()
    except pl.exceptions.PolarsError:
        raise InputError(f"keys {first.name!r} and {second.name!r} hold different kinds of value") from None


def is_empty(values: pl.Series) -> np.ndarray:
    if values.dtype == pl.String:
        return (values == "").fill_null(True).to_numpy()
    return (values.is_nan().fill_null(True) if values.dtype.is_float() else values.is_null()).to_numpy()


def blank_rows(frame: pl.DataFrame) -> np.ndarray:
    """Mark the rows that hold nothing. The first column usually shows that there are none."""
    blank = np.ones(frame.height, bool)
    for k in range(frame.width):
        blank &= is_empty(frame.to_series(k))
        if not blank.any():
            break
    return blank


def check_names(names: list[str], origin: str) -> None:
    """Refuse a header that is too wide or that names a column twice."""
    if len(names) > MOST_COLUMNS:
        raise InputError(
            f"{origin} has {len(names):,} columns, and the limit is {MOST_COLUMNS:,}: use a matrix or a LIBSVM file"
        )
    if len(set(names)) < len(names):
        ordered = sorted(names)
        twice = next(name for k, name in enumerate(ordered) if name == ordered[k + 1])
        raise InputError(f"{origin} has two columns named {twice!r}; columns need a header of distinct names")


def batch_rows(columns: int) -> int:
    return max(256, BATCH_CELLS // max(columns, 8))
