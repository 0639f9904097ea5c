"""Parquet and Arrow files, as batches."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from polyak.engine.threads import thread_count
from polyak.errors import InputError
from polyak.io.batch import Batch, batch_rows
from polyak.io.files.paths import Content
from polyak.io.frames import frame_batches, to_frame

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


def columnar_batches(content: Content) -> Iterator[Batch]:
    import pyarrow as pa

    kind, read = ("Parquet", _parquet) if content.start.startswith(PARQUET) else ("Arrow", _arrow)
    with ExitStack() as stack:
        file: Any = content.stream
        if not content.is_plain_file:  # these formats keep their index at the end
            file = stack.enter_context(tempfile.TemporaryFile(prefix="polyak-"))
            file.write(content.start)
            shutil.copyfileobj(content.stream, file)
        file.seek(0)
        try:
            yield from read(file, content)
        except pa.ArrowException as error:
            raise InputError(f"{content.name} is a damaged or truncated {kind} file: {error}") from None


def _parquet(file: Any, content: Content) -> Iterator[Batch]:
    """Arrow's reader holds a page of each column at a time, where Polars' holds many row groups."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    plain = ParquetFile(file)
    # Text is usually stored as a dictionary. Leaving it so saves spelling out, and then hashing, every value.
    text = [
        field.name for field in plain.schema_arrow if field.type in (pa.string(), pa.large_string(), pa.string_view())
    ]
    reader = ParquetFile(file, metadata=plain.metadata, read_dictionary=text, buffer_size=1 << 16, pre_buffer=False)
    first, size = 0, batch_rows(len(reader.schema_arrow))
    for group in range(reader.num_row_groups):  # a reader of several keeps all that it has read
        rows = reader.metadata.row_group(group).num_rows
        even = rows // max(1, round(rows / size)) + 1  # a short remainder would leave a thread idle in every pass
        for record in reader.iter_batches(even, [group], use_threads=thread_count() > 1):
            done = (first + record.num_rows) / reader.metadata.num_rows
            yield Batch(to_frame(record), content.name, first, done, packed=text)
            first += record.num_rows


def _arrow(file: Any, content: Content) -> Iterator[Batch]:
    import pyarrow as pa

    if content.start.startswith(ARROW_FILE):
        reader = pa.ipc.open_file(file)
        records = map(reader.get_batch, range(reader.num_record_batches))
    else:
        records = pa.ipc.open_stream(file)
    for batch in frame_batches(map(_validated, records)):
        yield replace(batch, origin=content.name, done=content.done())


def _validated(record: Any) -> Any:
    """Arrow's reader trusts the offsets in a file, and so does Polars."""
    record.validate(full=True)
    return record
