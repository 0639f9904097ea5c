"""CSV and TSV files, as batches.

Polars parses each chunk. It pads short rows and assumes strict quoting, so a chunk that gives any sign of either goes
to Python's `csv` instead, which is slow but reads it as spreadsheets do and can name the faulty row.
"""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.io.ahead import read_ahead
from polyak.io.batch import Batch
from polyak.io.files.dialect import Dialect, records, sniff
from polyak.io.files.paths import LONGEST_LINE, Content
from polyak.io.reading import folded

_QUOTE = ord('"')
_TOTALS = ("total", "totals", "grand total", "sum")


def delimited_batches(content: Content, text: set[str]) -> Iterator[Batch]:
    """Columns in `text` are not parsed as numbers. It grows, so that later files read a column as earlier ones did."""
    chunks = content.whole_lines()
    start = next(chunks, b"")
    dialect = sniff(start, content.name)
    alike = set(map(folded, text))
    text |= {
        name for name in dialect.names if name not in dialect.plain or (name not in text and folded(name) in alike)
    }
    notes = [f"Rows skipped above the header of {content.name}: {dialect.title_rows}."] * bool(dialect.title_rows)
    body = _whole_records(chain([start[dialect.header_end :]], chunks), dialect.separator)
    del start
    parts = read_ahead((chunk, quotes, content.done()) for chunk, quotes in body)
    first, peeked = 0, None
    while part := peeked or next(parts, None):
        (chunk, quotes, done), peeked = part, None
        frame = None if quotes is None else _parse_quickly(chunk, quotes, dialect, text)
        if frame is None:
            frame = _parse_carefully(chunk, dialect, content.name, first)
            _note_text(frame, text)
        # Look past a chunk only when it matters: on a pipe, that holds back rows that are ready.
        labelled = frame.height and str(frame[-1, 0]).strip(" :").lower() in _TOTALS
        if labelled and not (peeked := next(parts, None)):
            fate = "looks like a total, but was read as data"
            if _ends_in_sums(frame):  # blanked and not removed, so that predictions still match the rows
                frame, fate = pl.concat([frame[:-1], frame.clear(1)], rechunk=True), "is a total, and was left out"
            notes.append(f"Row {first + frame.height} of {content.name} {fate}.")
        respell = partial(_as_written, chunk, dialect, content.name, first)
        yield Batch(frame, content.name, first, done, untyped=True, notes=tuple(notes), respell=respell)
        first, notes = first + frame.height, []


def _as_written(chunk: bytes, dialect: Dialect, name: str, first: int, columns: list[str]) -> pl.DataFrame:
    schema = dict.fromkeys(dialect.names, pl.String)
    return pl.read_csv(chunk.rstrip(b"\r\n"), has_header=False, separator=dialect.separator, schema=schema)[columns]


def _ends_in_sums(frame: pl.DataFrame) -> bool:
    """Whether the last row has a label of its own, and an empty cell or a number as large as all above it together."""
    if (frame.to_series()[:-1] == frame[-1, 0]).any():
        return False
    numbers = frame.cast(pl.Float64, strict=False)
    pairs = zip(numbers.row(-1), numbers[:-1].sum().row(0), strict=True)
    return bool({None, ""} & set(frame.row(-1))) or any(last and last >= 0.999 * above > 0 for last, above in pairs)


def _whole_records(chunks: Iterator[bytes], separator: str) -> Iterator[tuple[bytes, np.ndarray | None]]:
    """Chunks that do not end inside a quoted value, each with the places of its quotes if they are all regular."""
    rest = b""
    for chunk in chunks:
        chunk = rest + chunk
        quotes = _regular_quotes(chunk, separator)
        end = len(chunk)
        if quotes is None:
            end = _end_of_records(chunk, separator)
        else:
            while len(quotes) % 2:
                end = chunk.rfind(b"\n", 0, quotes[-1]) + 1
                quotes = quotes[: np.searchsorted(quotes, end)]
        chunk, rest = chunk[:end], chunk[end:]
        yield chunk, quotes
        if len(rest) > LONGEST_LINE:
            break
    if rest:
        yield rest, None


def _regular_quotes(chunk: bytes, separator: str) -> np.ndarray | None:
    """Where the quotes are, or None unless each one opens a field, closes a field or is doubled."""
    if b'"' not in chunk:
        return np.empty(0, np.intp)
    content = np.frombuffer(chunk, np.uint8)
    quotes = np.flatnonzero(content == _QUOTE)
    is_edge = np.zeros(256, bool)
    is_edge[list(f'{separator}\r\n"'.encode())] = True
    neighbours = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
    return quotes if is_edge[content.take(neighbours, mode="clip")].all() else None


def _end_of_records(chunk: bytes, separator: str) -> int:
    """The end of the last complete record, when a quote may be an ordinary character, as in 5" disk."""
    mark = re.escape(separator)
    quoted = rf' *+"(?:[^"\n]++|"")*+"[^{mark}\n]*+'
    # Text after the last quote of several lines means that a quote was left open and has swallowed whole rows.
    several_lines = r' *+"(?:[^"]++|"")*+"[ \r]*+'
    field = rf'(?:{quoted}|{several_lines}|(?! *")[^{mark}\n]*+)'
    complete = re.match(rf"(?:{field}(?:{mark}{field})*+(?:\n|\Z))*+".encode(), chunk)
    return complete.end() if complete else 0


def _parse_quickly(chunk: bytes, quotes: np.ndarray, dialect: Dialect, text: set[str]) -> pl.DataFrame | None:
    if chunk.endswith((b"\n\n", b"\n\r\n")):
        chunk = chunk.rstrip(b"\r\n")

    def parse(numeric: set[str]) -> pl.DataFrame | None:
        schema = {name: pl.Float64 if name in numeric else pl.String for name in dialect.names}
        try:
            return pl.read_csv(chunk, has_header=False, separator=dialect.separator, schema=schema)
        except (pl.exceptions.PolarsError, OSError):  # the second when a row starts like an archive
            return None

    frame = parse(dialect.plain - text)
    if frame is None and (frame := parse(set())) is not None:
        _note_text(frame, text)
    if frame is None or not frame.to_series(-1).has_nulls():  # a short or blank row leaves a null there
        return frame
    is_separator = np.frombuffer(chunk, np.uint8) == ord(dialect.separator)
    if len(quotes):
        count = np.count_nonzero(np.searchsorted(quotes, np.flatnonzero(is_separator)) % 2 == 0)
    else:
        count = np.count_nonzero(is_separator)
    return frame if count == frame.height * (frame.width - 1) and count else None


def _parse_carefully(chunk: bytes, dialect: Dialect, name: str, first: int) -> pl.DataFrame:
    width = len(dialect.names)
    unfinished = _end_of_records(chunk, dialect.separator) < len(chunk)
    frames, rows = [], []
    try:
        for row in records(io.StringIO(chunk.decode(), ""), dialect.separator):
            if unfinished:
                raise InputError(f"row {first + 1} of {name} opens a quote that is not closed")
            if len(row) != width and not any(row):
                continue
            first += 1
            if len(row) < width or any(row[width:]):
                raise InputError(
                    f"row {first} of {name} has {len(row)} fields, but the header has {width}: "
                    f"{dialect.separator.join(row)!r:.80}"
                )
            rows.append(row[:width])
            if len(rows) * width > 100_000:  # Python's strings take many times the room of Polars'
                frames.append(_text_frame(rows, dialect))
                rows = []
    except csv.Error as error:
        raise InputError(f"row {first + 1} of {name} cannot be read: {error}") from None
    return pl.concat([*frames, _text_frame(rows, dialect)], rechunk=True)


def _text_frame(rows: list[list[str]], dialect: Dialect) -> pl.DataFrame:
    return pl.DataFrame(rows, dict.fromkeys(dialect.names, pl.String), orient="row")


def _note_text(frame: pl.DataFrame, text: set[str]) -> None:
    """Stop expecting plain numbers of the columns that have shown something else."""
    for values in frame:
        if values.name not in text:
            stripped = values.str.strip_chars_start()
            if (stripped.cast(pl.Float64, strict=False).is_null() & (stripped != "")).any():
                text.add(values.name)
