"""Parquet and Arrow files, as batches."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import polars as pl

from polyak.data.files.paths import Content
from polyak.data.tables.batch import Batch
from polyak.data.tables.frames import frame_batches, lazy_frames
from polyak.errors import InputError

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def columnar_batches(content: Content) -> Iterator[Batch]:
    with ExitStack() as stack:
        file: Any = content.stream
        if not content.is_plain_file:  # these formats keep their index at the end
            file = stack.enter_context(tempfile.TemporaryFile(prefix="polyak-"))
            file.write(content.start)
            shutil.copyfileobj(content.stream, file)
        file.seek(0)
        yield from (_parquet if content.start.startswith(PARQUET) else _arrow)(file, content)


def _parquet(file: Any, content: Content) -> Iterator[Batch]:
    try:
        query = pl.scan_parquet(file)
        rows, first = query.select(pl.len()).collect().item(), 0
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{content.name} is a damaged or truncated Parquet file: {error}") from None
    for frame in lazy_frames(query, content.name):
        yield Batch(frame, content.name, first, (first + frame.height) / max(1, rows))
        first += frame.height


def _arrow(file: Any, content: Content) -> Iterator[Batch]:
    import pyarrow as pa

    try:
        if content.start.startswith(ARROW_FILE):
            reader = pa.ipc.open_file(file)
            records = map(reader.get_batch, range(reader.num_record_batches))
        else:
            records = pa.ipc.open_stream(file)
        for batch in frame_batches(map(_validated, records)):
            yield replace(batch, origin=content.name, done=content.done())
    except pa.ArrowException as error:
        raise InputError(f"{content.name} is a damaged or truncated Arrow file: {error}") from None


def _validated(record: Any) -> Any:
    """Arrow's reader trusts the offsets in a file, and so does Polars."""
    record.validate(full=True)
    return record
