"""Workbooks, as batches. The format cannot be read in parts, so a sheet is held in memory."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import polars as pl

from polyak.errors import InputError, require
from polyak.io.batch import Batch
from polyak.io.files.content import ZIP, Content
from polyak.io.files.sheet import SAMPLE_ROWS, TITLE_ROWS, find_header, table_within
from polyak.io.reading import Reading, answering, listing

WORKBOOKS = (ZIP, b"\xd0\xcf\x11\xe0")  # the second is Excel's format before 2007
_UNNAMED = "__UNNAMED__"  # and its place in the table, is what the reader calls a column
_DAY = 86_400_000  # milliseconds
_LONGEST_TIME = 366 * _DAY  # a cell holds days since 1900, so any less is a time or a duration, and not a date
_STAMP = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"  # how the reader spells either in a column of mixed cells

logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # or it would print a warning of each empty column


def excel_batches(content: Content, reading: Reading) -> Iterator[Batch]:
    """Read the visible sheet whose header has most of the expected names, or else the first."""
    fastexcel = require("fastexcel", "excel")
    try:
        book = fastexcel.read_excel(content.seekable().read())
        options = {"header_row": None, "skip_rows": 0, "n_rows": SAMPLE_ROWS, "dtypes": "string"}
        loaded = (book.load_sheet(sheet, **options) for sheet in book.sheet_names)
        tops = {
            top.name: top.to_polars().fill_null("").rows() for top in loaded if top.visible == "visible" and top.width
        }
        if not tops:
            raise InputError(f"{content.name} is empty")
        chosen = max(tops, key=lambda sheet: max(len(reading.expected(row)) for row in tops[sheet][:TITLE_ROWS]))
        header = find_header(tops[chosen], len(tops[chosen][0]), content.name, reading)
        options = {"header_row": None, "skip_rows": header.start, "schema_sample_rows": None}

        def load(dtypes: Any) -> pl.DataFrame:
            frame: pl.DataFrame = book.load_sheet(chosen, dtypes=dtypes, **options).to_polars()
            return frame.rename(dict(zip(frame.columns, header.names, strict=True)))

        read_as = cache(load)
        unread, spelt = reading.unread(header.names) | {*header.spare}, answering(reading.text, header.names)
        # Any cell can be read as text, so none can fail in a column that is not used.
        as_text = {f"{_UNNAMED}{k}": "string" for k, name in enumerate(header.names) if name in unread}
        try:
            try:
                frame = load(as_text or None)
            except fastexcel.UnsupportedColumnTypeCombinationError:  # such as durations among times of day
                timed = (k for k, spans in enumerate(read_as("duration")) if spans.count())
                frame = load(as_text | {f"{_UNNAMED}{k}": "string" for k in timed})
        except fastexcel.CalamineCellError as error:
            raise _failed_formula(str(error), header.names, content.name) from None
        batch = Batch(frame, content.name, done=1.0)
        columns = [_mended(v, read_as, batch, v.name in spelt) for v in frame if v.name not in unread]
    except (fastexcel.FastExcelError, pl.exceptions.PanicException) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{content.name} is encrypted, damaged or not a workbook: {reason}") from None
    others = [name for name in book.sheet_names if name != chosen]
    notes = [f"Only the sheet {chosen!r} of {content.name} was read, and not {listing(others)}."] * bool(others)
    omissions = notes if len(tops) > 1 else []  # a sheet that is hidden or empty is no loss
    batch = replace(batch, frame=frame.with_columns(columns), notes=tuple(notes), omissions=tuple(omissions))
    yield from table_within(iter([batch]), header, reading)


def _failed_formula(report: str, names: list[str], origin: str) -> InputError:
    """The reader takes most failed formulas for gaps. Its report of any other gives the column, but not the row."""
    place = re.search(rf"{_UNNAMED}(\d+)", report)
    column = f"column {names[int(place[1])]!r}" if place else "a column"
    shown = report.splitlines()[0].rpartition(": ")[2]
    return InputError(f"{column} of {origin} has a formula that failed with {shown}: mend that cell, or see `drop`")


def _mended(values: pl.Series, read_as: Callable[[str], pl.DataFrame], batch: Batch, is_spelt: bool) -> pl.Series:
    """The reader takes times for dates in 1899, and rounds the numbers of a column that also has text."""
    if values.dtype == pl.Datetime and (values.dt.year() <= 1904).all():  # old Macs count from 1904
        spans = read_as("duration")[values.name]
        if (ticks := spans.to_physical()).is_between(0, _DAY, "left").all():
            return (ticks * 1_000_000).cast(pl.Time)
        return spans if (ticks < _LONGEST_TIME).all() else values
    if values.dtype != pl.String:
        return values
    numbers = values.cast(pl.Float64, strict=False)
    if values.str.contains(_STAMP).any() and (ticks := read_as("duration")[values.name].to_physical()).count():
        is_time = bool((ticks < _LONGEST_TIME).all())
        if not is_spelt and 2 * (ticks.count() + numbers.count()) > values.count():
            kind = "times" if is_time else "dates"
            problem = f"a plain number among cells formatted as {kind}: give the whole column one format, or `drop` it"
            batch.refuse(numbers != 0 if is_time else numbers.is_not_null(), values, problem)
        if is_time:
            values = (ticks / 1000).cast(pl.String).fill_null(values).alias(values.name)
    if numbers.count():
        exact = read_as("float")[values.name]
        values = exact.cast(pl.String).zip_with((exact != numbers).fill_null(False), values)
    return values
