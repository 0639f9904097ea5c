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
            frame = pl.read_ndjson(chunk, infer_schema_length=None)
        except pl.exceptions.PolarsError:
            frame = _parse_carefully(chunk, content.name, first, reading)
        check_names(frame.columns, content.name)
        layout = Layout(encoding=reading.layout.encoding)
        yield Batch(frame, content.name, first, content.done(), layout=layout, ragged=True)
        first += frame.height


def _parse_carefully(chunk: bytes, name: str, first: int, reading: Reading) -> pl.DataFrame:
    """Python's parser is slow, but takes NaN and columns of mixed types, and can name a faulty row."""
    rows: list[dict[str, object]] = []
    for number, line in enumerate(filter(bytes.strip, chunk.splitlines()), first + 1):
        try:
            row = json.loads(line.decode())
        except (json.JSONDecodeError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise InputError(f"row {number} of {name} is not one whole JSON object, as JSON lines need: {line!r:.80}")
        rows.append(row)
    keys = dict.fromkeys(key for row in rows for key in row)
    return to_frame({key: [row.get(key) for row in rows] for key in keys}, reading)
