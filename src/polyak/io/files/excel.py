"""Workbooks, as batches. The format cannot be read in parts, so a sheet is held in memory."""

import logging
from collections.abc import Iterator

import polars as pl

from polyak.errors import InputError, require
from polyak.io.batch import Batch
from polyak.io.files.content import ZIP, Content
from polyak.io.files.sheet import SAMPLE_ROWS, TITLE_ROWS, find_header, table_within
from polyak.io.reading import Reading, listing

WORKBOOKS = (ZIP, b"\xd0\xcf\x11\xe0")  # the second is Excel's format before 2007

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
        sheet = book.load_sheet(chosen, header_row=None, skip_rows=header.start, schema_sample_rows=None)
        frame: pl.DataFrame = sheet.to_polars()
    except (fastexcel.FastExcelError, pl.exceptions.PanicException) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{content.name} is encrypted, damaged or not a workbook: {reason}") from None
    frame.columns = header.names
    others = [name for name in book.sheet_names if name != chosen]
    notes = [f"Only the sheet {chosen!r} of {content.name} was read, and not {listing(others)}."] * bool(others)
    yield from table_within(iter([Batch(frame, content.name, done=1.0, notes=tuple(notes))]), header, reading)
