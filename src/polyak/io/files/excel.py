"""Workbooks, as batches. The format cannot be read in parts, so a sheet is held in memory."""

from collections.abc import Iterator

import polars as pl

from polyak.errors import InputError, require
from polyak.io.batch import Batch
from polyak.io.files.content import ZIP, Content
from polyak.io.files.sheet import SAMPLE_ROWS, Row, find_header, table_within
from polyak.io.reading import Reading, listing

WORKBOOKS = (ZIP, b"\xd0\xcf\x11\xe0")  # the second is Excel's format before 2007


def excel_batches(content: Content, reading: Reading) -> Iterator[Batch]:
    """The first sheet that is visible and has any cells."""
    fastexcel = require("fastexcel", "excel")
    try:
        book = fastexcel.read_excel(content.seekable().read())
        options = {"header_row": None, "skip_rows": 0, "n_rows": SAMPLE_ROWS, "dtypes": "string"}
        tops = (book.load_sheet(sheet, **options) for sheet in book.sheet_names)
        if (top := next((top for top in tops if top.visible == "visible" and top.width), None)) is None:
            raise InputError(f"{content.name} is empty")
        rows: list[Row] = [*top.to_polars().fill_null("").rows()]
        header = find_header(rows, top.width, content.name, reading)
        sheet = book.load_sheet(top.name, header_row=None, skip_rows=header.start, schema_sample_rows=None)
        frame: pl.DataFrame = sheet.to_polars()
    except (fastexcel.FastExcelError, pl.exceptions.PanicException) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{content.name} is encrypted, damaged or not a workbook: {reason}") from None
    frame.columns = header.names
    others = [name for name in book.sheet_names if name != top.name]
    notes = [f"Only the sheet {top.name!r} of {content.name} was read, and not {listing(others)}."] * bool(others)
    yield from table_within(iter([Batch(frame, content.name, done=1.0, notes=tuple(notes))]), header, reading)
