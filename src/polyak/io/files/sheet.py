"""What people put around a table, in a workbook or a text file: titles, a header or none, blank columns, a total."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.io.batch import Batch, blank_rows, check_names
from polyak.io.files.subtotals import labelled_totals
from polyak.io.files.totals import LAST_ROWS, ColumnSums, Totals, ends_in_sums, footer_rows, total_label
from polyak.io.reading import Reading, listing

SAMPLE_ROWS = 300  # enough to get past any titles and see what each column holds
TITLE_ROWS = 12  # a header is looked for by its names only among so many
_is_number = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?\s*").fullmatch
_is_gap = re.compile(r"(?i)\s*(?:\?|n/?a|nan|null|\\n)?\s*").fullmatch

Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    names: list[str]
    start: int  # how many rows come before the data
    is_written: bool = True
    spare: Sequence[str] = ()  # columns with no name that start empty, which are only the margin of a sheet
    notes: Sequence[str] = ()
    index: str | None = None  # a first column with no name, which is how pandas and R save their row numbers


def find_header(rows: list[Row], width: int, name: str, reading: Reading) -> Header:
    """Return the names of a table of this width, from its first rows."""
    if not any(map(any, rows)):
        raise InputError(f"{name} is empty")
    if reading.layout.header not in (None, True) or (reading.fitted.width and not _is_named(rows, reading)):
        return Header(_numbered(width, name, reading), 0, is_written=False)
    whole = {k: row for k, row in enumerate(rows) if len(row) == width}
    filled = [j for j, column in enumerate(zip(*whole.values(), strict=True)) if any(map(str.strip, column))]
    starts = [k for k, row in whole.items() if filled and not _is_title([row[j] for j in filled])]
    if not starts:
        raise InputError(f"{name} has no header row: if its first row is data, set `header` to False")
    comments = len(list(takewhile(lambda k: rows[k][0].startswith("#"), starts)))  # NumPy's header is one of them
    at = next((k for k in starts[: comments + 1] if reading.expected([*map(str.strip, rows[k])])), starts[0])
    header, below = rows[at], [row for k, row in whole.items() if k > at]
    if at and len(above := rows[at - 1]) > max(1, width / 2) and all(above) and any(map(_is_number, header)):
        raise InputError(f"the header of {name} has {len(above)} fields, but its rows have {width}")
    if not _is_named([header], reading) and _is_data(header, below, name):
        start = next(k for k, row in whole.items() if any(map(_is_number, row)))
        notes = [f"The first row of {name} is data, so its columns are called column_1 and so on (see `header`)."]
        return Header(_numbered(width, name, reading), start, False, notes=notes + _titles(rows[:start], name))
    names = [field.strip() or f"column_{k}" for k, field in enumerate(header, 1)]
    check_names(names, name)
    spare = [names[j] for j in set(range(width)).difference(filled)]
    index = None if header[filled[0]].strip() else names[filled[0]]
    return Header(names, at + 1, spare=spare, notes=_titles(rows[:at], name), index=index)


def table_within(batches: Iterator[Batch], header: Header, reading: Reading) -> Iterator[Batch]:
    """Yield the batches of one sheet without its margin, and with its totals made blank."""
    unread = [pl.lit(None).alias(name) for name in reading.unread(header.names)]
    width = None if header.is_written else len(header.names)
    notes, peeked, sums = list(header.notes), next(batches, None), ColumnSums()
    while batch := peeked:
        frame, peeked = batch.frame.drop(header.spare), None
        if written_in := [name for name in header.spare if (batch.frame[name].cast(pl.String) != "").any()]:
            notes.append(f"Left out of {batch.origin} for having no name: {listing(sorted(written_in))}.")
        sheet, blank, omissions = frame, blank_rows(frame), []
        table = frame[: frame.height - footer_rows(frame, reading)]
        filled = np.flatnonzero(~blank)
        body = int(np.searchsorted(filled, table.height))
        labelled = labelled_totals(frame, filled[:body], reading)
        totals = labelled if labelled.rows else sums.summary_rows(frame, filled[max(0, body - LAST_ROWS) :])
        label = None if totals.rows else total_label(table, reading)
        # Look past a batch only when it matters: on a pipe, that holds back rows that are ready.
        peeked = next(batches, None) if totals.rows or label else None
        if labelled.rows and (batch.first or peeked):
            totals = labelled._replace(is_whole=False)
        elif peeked:
            totals = Totals()
        elif label and ends_in_sums(table, label, is_whole=not batch.first):
            totals = Totals(range(table.height - 1, frame.height))
        elif label:
            row = batch.first + table.height
            notes.append(f"Row {row} of {batch.origin} looks like a total, but was read as data.")
        if totals.rows:  # blanked, so that predictions match the rows
            omissions.append(_left_out(totals, batch, blank))
            blank[totals.rows] = True
            frame = frame.select(pl.when(pl.Series(~blank)).then(pl.all()).name.keep())
        frame = frame.with_columns(unread).drop(header.spare, strict=False) if unread else frame
        yield replace(
            batch,
            frame=frame,
            untyped=True,
            notes=(*batch.notes, *notes, *omissions),
            omissions=(*batch.omissions, *omissions),
            blank=blank if sheet.width > 1 else None,  # a single column has no other way to write a gap
            layout=replace(batch.layout, header=reading.layout.header, width=width),
            index=header.index,
        )
        notes = []
        if peeked := peeked or next(batches, None):  # most files are one batch, and need no sums
            sums.add(sheet)


def _left_out(totals: Totals, batch: Batch, blank: np.ndarray) -> str:
    """Return the note that these rows were left out, or refuse the table if that would leave other totals in it."""
    first, below = batch.first + totals.rows[0] + 1, np.count_nonzero(~blank[totals.rows[1:]])
    if not totals.is_whole:
        raise InputError(f"{batch.origin} has subtotals that cannot all be checked, as row {first} shows: remove them")
    fate = "was left out" + f" with {below} of the rows below it" * bool(below)
    return f"Row {first} of {batch.origin} is a total, and {fate}."


def _is_named(rows: list[Row], reading: Reading) -> bool:
    """Say whether the user says that there is a header, or one of these rows has a name that the caller expects."""
    return bool(reading.layout.header or reading.expected({field.strip() for row in rows for field in row}))


def _is_title(row: Row) -> bool:
    """Spreadsheets pad a title with empty cells to the width of the table."""
    return not row[-1].strip() and sum(map(bool, row)) <= max(1, len(row) / 2)


def _titles(rows: list[Row], name: str) -> list[str]:
    return [f"Rows skipped above the table in {name}: {count}."] if (count := sum(map(any, rows))) else []


def _is_data(row: Row, below: list[Row], name: str) -> bool:
    """Say whether a first row has numbers, and has no word above a column of numbers."""
    numeric = [j for j in range(len(row)) if any(_is_number(other[j]) for other in below)]
    if not any(map(_is_number, row)) or not all(_is_number(row[j]) or _is_gap(row[j]) for j in numeric):
        return False
    # Rising whole numbers over fractions are names, such as years or the 0, 1, 2 that pandas writes.
    names = [int(row[j]) if row[j].isdecimal() else -1 for j in numeric if row[j]]
    if names and names == sorted(set(names) - {-1}):
        if len(names) > 1 and all(any(re.search("[.,]", other[j]) for other in below) for j in numeric if row[j]):
            return False
        if names == list(range(len(row))):
            raise InputError(f"the first row of {name} may be names or data: say which with `header`")
    return True


def _numbered(width: int, name: str, reading: Reading) -> list[str]:
    """Return names for columns that have none. New rows have the columns of the fit, with or without its target."""
    names = [f"column_{k}" for k in range(1, (reading.fitted.width or width) + 1)]
    names = [column for column in names if width == len(names) or column != reading.fitted.target]
    if len(names) != width:
        raise InputError(f"{name} has {width} columns and no header, but the fit's files had {reading.fitted.width}")
    check_names(names, name)
    return names
