"""JSON lines, as batches: on each line an object, whose keys are the columns."""

import json
from collections.abc import Iterator

import polars as pl

from polyak.errors import InputError
from polyak.io.batch import Batch, check_names
from polyak.io.files.content import Content
from polyak.io.frames import to_frame
from polyak.io.reading import Layout, Reading


def json_batches(chunks: Iterator[bytes], content: Content, reading: Reading) -> Iterator[Batch]:
    """An absent key is a gap, since many writers leave out nulls."""
    first = 0
    for chunk in filter(bytes.strip, chunks):
        try:
            frame, fault = pl.read_ndjson(chunk, infer_schema_length=None), None
        except pl.exceptions.PolarsError:
            frame, fault = _parse_carefully(chunk, content.name, first, reading)
        check_names(frame.columns, content.name)
        layout = Layout(encoding=reading.layout.encoding)
        if not fault or (reading.prompt and frame.height):
            yield Batch(frame, content.name, first, content.done(), layout=layout, ragged=True)
        if fault:
            raise InputError(fault)
        first += frame.height


def _parse_carefully(chunk: bytes, name: str, first: int, reading: Reading) -> tuple[pl.DataFrame, str | None]:
    """Python's parser is slow, but takes NaN and columns of mixed types, and can stop at a faulty row."""
    rows: list[dict[str, object]] = []
    fault = None
    for number, line in enumerate(filter(bytes.strip, chunk.splitlines()), first + 1):
        try:
            row = json.loads(line.decode())
        except UnicodeError:
            fault = f"row {number} of {name} is not UTF-8 text: name its `encoding`, such as 'cp1252' or 'utf-16'"
            break
        except (json.JSONDecodeError, RecursionError):
            row = None
        if not isinstance(row, dict):
            text = line.decode(errors="replace")
            fault = f"row {number} of {name} is not one whole JSON object, as JSON lines need: {text!r:.80}"
            break
        rows.append(row)
    return to_frame(rows, reading), fault
