"""Parquet and Arrow files and Delta tables, as batches."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import polars as pl

from polyak.engine.threads import thread_count
from polyak.errors import InputError, require
from polyak.io.batch import BATCH_BYTES, Batch, batch_rows
from polyak.io.files.content import CHUNK_BYTES, Content
from polyak.io.frames import frame_batches, stored_index, to_frame
from polyak.io.reading import Reading, listing

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_DOCUMENT_BYTES = 64  # stored for each row, which is more than any label or code takes


def columnar_batches(content: Content, reading: Reading) -> Iterator[Batch]:
    import pyarrow as pa

    kind, read = ("Parquet", _parquet) if content.start.startswith(PARQUET) else ("Arrow", _arrow)
    try:
        yield from read(content.seekable(), content, reading)
    except pa.ArrowException as error:
        raise InputError(f"{content.name} is a damaged or truncated {kind} file: {error}") from None


def delta_batches(folder: str, reading: Reading) -> Iterator[Batch]:
    """Yield the rows of the table's latest version, with its partitions as columns."""
    deltalake = require("deltalake", "delta")
    import pyarrow as pa

    try:
        table = deltalake.DeltaTable(folder)
        names = [field.name for field in table.schema().fields]
        in_order = {"datafusion.execution.target_partitions": "1"}  # several would interleave their rows by chance
        scan = table.scan(columns=_wanted(names, reading), session_config=in_order)
        for batch in frame_batches(pa.RecordBatchReader.from_stream(scan), reading):
            yield replace(batch, frame=_padded(batch.frame, names), origin=folder)
    except (deltalake.exceptions.DeltaError, pa.ArrowException, OSError, pl.exceptions.PanicException) as error:
        raise InputError(f"the Delta table {folder} cannot be read: {str(error).splitlines()[0]}") from None


def _parquet(file: IO[bytes], content: Content, reading: Reading) -> Iterator[Batch]:
    """Arrow's reader holds a page of each column at a time, where Polars' holds many row groups."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    plain = ParquetFile(file)
    _refuse_joined(file, _end_of_rows(plain.metadata), PARQUET, content.name)
    schema = plain.schema_arrow
    index = stored_index(schema, reading)
    names = [name for name in schema.names if name not in index]
    wanted = _wanted(names, reading)
    # Text is usually stored as a dictionary. Leaving it so saves spelling out, and then hashing, every value.
    text = [field.name for field in schema if field.type in (pa.string(), pa.large_string(), pa.string_view())]
    documents = _long_text(plain.metadata, {*text} & {*wanted})
    text = [name for name in text if name not in documents]  # whose dictionary would grow to the whole row group
    options = {"buffer_size": 1 << 16, "pre_buffer": False}
    # Spark's timestamps would be read as nanoseconds, which wrap round in the year 2262.
    reader = ParquetFile(
        file, metadata=plain.metadata, read_dictionary=text, coerce_int96_timestamp_unit="us", **options
    )
    first, size, notes = 0, batch_rows(len(wanted)), _index_notes(index)
    for group in range(reader.num_row_groups):  # a reader of several keeps all that it has read
        rows = reader.metadata.row_group(group).num_rows
        count = max(round(rows / size), sum(sizes[group] for sizes in documents.values()) // BATCH_BYTES + 1)
        even = rows // count + 1  # a short remainder would leave a thread idle in every pass
        for record in reader.iter_batches(even, [group], wanted, use_threads=thread_count() > 1):
            frame = _padded(to_frame(record.replace_schema_metadata(schema.metadata), reading, text), names)
            done = (first + frame.height) / reader.metadata.num_rows
            yield Batch(frame, content.name, first, done, packed=text, notes=() if first else notes)
            first += frame.height


def _end_of_rows(metadata: Any) -> int:
    if not (metadata.num_row_groups and metadata.num_columns):
        return 0
    last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
    return int((last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size)


def _refuse_joined(file: IO[bytes], end_of_rows: int, magic: bytes, name: str) -> None:
    """After `cat`, the last file's index may fit the first file's rows. Its closing mark then meets an opening one."""
    file.seek(end_of_rows)
    seam, rest = magic * 2, b""
    while block := file.read(CHUNK_BYTES):
        if seam in (rest := rest[-len(seam) :] + block):
            raise InputError(f"{name} is several files joined end to end, which their format forbids: pass the files")


def _long_text(metadata: Any, text: set[str]) -> dict[str, list[int]]:
    """Find the columns of text that hold documents, and give their bytes in each row group."""
    leaves = {name: k for k in range(metadata.num_columns) if (name := metadata.schema.column(k).path) in text}
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    sizes = {name: [group.column(k).total_uncompressed_size for group in groups] for name, k in leaves.items()}
    return {name: own for name, own in sizes.items() if sum(own) > _DOCUMENT_BYTES * metadata.num_rows}


def _arrow(file: IO[bytes], content: Content, reading: Reading) -> Iterator[Batch]:
    import pyarrow as pa

    if content.start.startswith(ARROW_FILE):
        reader = pa.ipc.open_file(file)
        records = _file_records(reader, file, content.name)
    else:
        reader = pa.ipc.open_stream(file)
        records = _stream_records(reader, file, content.name)
    notes = _index_notes(stored_index(reader.schema, reading))
    for batch in frame_batches(map(_validated, records), reading):
        yield replace(batch, origin=content.name, done=content.done(), notes=() if batch.first else notes)


def _file_records(reader: Any, file: IO[bytes], name: str) -> Iterator[Any]:
    yield from map(reader.get_batch, range(reader.num_record_batches))
    _refuse_joined(file, file.tell(), ARROW_FILE, name)


def _stream_records(first: Any, file: IO[bytes], name: str) -> Iterator[Any]:
    """Arrow's reader stops at the end of a stream, though another may follow, as after `cat`."""
    import pyarrow as pa

    yield from first
    while file.read(1):
        file.seek(-1, os.SEEK_CUR)
        if (reader := pa.ipc.open_stream(file)).schema != first.schema:
            raise InputError(f"{name} joins Arrow streams whose columns or types differ: pass them as separate files")
        yield from reader


def _wanted(names: list[str], reading: Reading) -> list[str]:
    """Return the columns to fetch. There is always one, by which the rows can be counted."""
    unread = reading.unread(names)
    return [name for name in names if name not in unread] or names[:1]


def _padded(frame: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Return the frame with an empty column in the place of each that was not fetched."""
    fetched, empty = frame.to_dict(), pl.repeat(None, frame.height, eager=True)
    return frame if frame.columns == names else pl.DataFrame({name: fetched.get(name, empty) for name in names})


def _index_notes(index: list[str]) -> tuple[str, ...]:
    named = [name for name in index if not name.startswith("__")]
    return (f"Left out as pandas' index, unless listed under `categorical` or `numeric`: {listing(named)}.",) * bool(
        named
    )


def _validated(record: Any) -> Any:
    """Arrow's reader trusts the offsets in a file, and so does Polars."""
    record.validate(full=True)
    return record
