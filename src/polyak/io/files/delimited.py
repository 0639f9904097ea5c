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

from polyak.engine.jit import kernel
from polyak.errors import InputError
from polyak.io.ahead import read_ahead
from polyak.io.batch import Batch
from polyak.io.files.content import LONGEST_LINE, Content
from polyak.io.files.dialect import Dialect, records, sniff
from polyak.io.files.sheet import Header, table_within
from polyak.io.reading import Reading, answering

_QUOTE, _DASH, _ZERO, _COLON = np.frombuffer(b'"-0:', np.uint8)
_STRAY_QUOTE = re.compile(rb'"(?<![^\t\n]")(?!(?:[^"\t\n]++|"")*+" *+(?:[\t\r\n]|\Z))[^\t\r\n]*+')
_PYTHON_CELLS = 100_000  # held at once as Python's strings, which take many times the room of Polars'


def delimited_batches(chunks: Iterator[bytes], content: Content, reading: Reading) -> Iterator[Batch]:
    start = next(chunks)
    dialect = sniff(start, content.name, reading)
    body = _whole_records(chain(iter([start[dialect.data_start :]]), chunks), dialect)
    names = dialect.header.names
    numeric = dialect.plain - answering(reading.text, names) - reading.unread(names)
    return table_within(_parsed(body, dialect, numeric, content, reading), dialect.header, reading)


def _parsed(
    body: Iterator[tuple[bytes, np.ndarray | None]],
    dialect: Dialect,
    numeric: set[str],
    content: Content,
    reading: Reading,
) -> Iterator[Batch]:
    """Columns in `numeric` are parsed as numbers, which is quickest, until they show something else."""
    first, layout, fault = 0, reading.layout, None
    for chunk, quotes, done in read_ahead((chunk, quotes, content.done()) for chunk, quotes in body):
        if len(dialect.header.names) > 1 and chunk.endswith((b"\n\n", b"\n\r\n")):
            chunk = chunk.rstrip(b"\r\n") + b"\n"
        frame = None if quotes is None else _parse_quickly(chunk, quotes, dialect, numeric)
        if frame is None:
            frame, fault = _parse_carefully(chunk, dialect, content.name, first)
            numeric -= _not_numbers(frame, numeric)
        respell = None if fault else partial(_as_text, chunk, dialect, numeric)
        notes: tuple[str, ...] = ()
        if (repeats := _repeated_headers(frame, dialect.header)) is not None:
            frame, respell = frame.filter(~repeats), None
            notes = (f"Lines that repeat the header of {content.name} were skipped.",)
        if not fault or (reading.prompt and frame.height):
            yield Batch(
                frame,
                content.name,
                first,
                done,
                layout=layout,
                separator=dialect.separator,
                respell=respell,
                notes=notes,
            )
        if fault:
            raise InputError(fault)
        first += frame.height


def _repeated_headers(frame: pl.DataFrame, header: Header) -> pl.Series | None:
    """Mark the headers of files that were joined end to end, if there are any. Numbers or one word may be data."""
    if frame.width < 2 or pl.Float64 in frame.dtypes or not any(map(str.isalpha, "".join(header.names))):
        return None
    marks = pl.repeat(header.is_written, frame.height, eager=True)
    for k, values in enumerate(frame, 1):
        spellings = [values.name, ""] if values.name == f"column_{k}" else [values.name]
        marks &= values.fill_null("").str.strip_chars(' \ufeff"').is_in(spellings)
        if not marks.any():
            return None
    return marks


def _whole_records(chunks: Iterator[bytes], dialect: Dialect) -> Iterator[tuple[bytes, np.ndarray | None]]:
    """Yield chunks that do not end inside a quoted value, each with the places of its quotes if all are regular."""
    rest, separator = b"", dialect.separator
    for chunk in chunks:
        chunk = rest + chunk
        quotes = _regular_quotes(chunk, separator)
        if separator == "\t" and _has_stray_quotes(chunk, quotes, len(dialect.header.names)):
            chunk = _STRAY_QUOTE.sub(lambda field: b'"' + field[0].replace(b'"', b'""') + b'"', chunk)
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


def _has_stray_quotes(chunk: bytes, quotes: np.ndarray | None, width: int) -> bool:
    """Many writers of TSV quote nothing. Where each line is a whole row, a quote left open is an ordinary character."""
    if quotes is not None and (not len(quotes) or not (np.searchsorted(quotes, _places(chunk, "\n")) % 2).any()):
        return False
    return width > 1 and all(line.count(b"\t") == width - 1 for line in chunk.splitlines() if line)


def _places(chunk: bytes, character: str) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord(character))


def _regular_quotes(chunk: bytes, separator: str) -> np.ndarray | None:
    """Find where the quotes are, or None unless each one opens a field, closes a field or is doubled."""
    if b'"' not in chunk:
        return np.empty(0, np.intp)
    content, quotes = np.frombuffer(chunk, np.uint8), _places(chunk, '"')
    is_edge = np.zeros(256, bool)
    is_edge[list(f'{separator}\r\n"'.encode())] = True
    return quotes if _stand_at_edges(content, quotes, is_edge) else None


@kernel
def _stand_at_edges(content: np.ndarray, quotes: np.ndarray, is_edge: np.ndarray) -> bool:
    """Look before each opening quote, and after each closing one."""
    for k in range(len(quotes)):
        neighbour = quotes[k] + (1 if k % 2 else -1)
        if 0 <= neighbour < len(content) and not is_edge[content[neighbour]]:
            return False
    return True


def _end_of_records(chunk: bytes, separator: str) -> int:
    """Return the end of the last complete record, when a quote may be an ordinary character, as in 5" disk."""
    mark = re.escape(separator)
    quoted = rf' *+"(?:[^"\n]++|"")*+"[^{mark}\n]*+'
    # Text after the last quote of several lines means that a quote was left open and has swallowed whole rows.
    several_lines = r' *+"(?:[^"]++|"")*+"[ \r]*+'
    field = rf'(?:{quoted}|{several_lines}|(?! *")[^{mark}\n]*+)'
    complete = re.match(rf"(?:{field}(?:{mark}{field})*+(?:\n|\Z))*+".encode(), chunk)
    return complete.end() if complete else 0


def _parse(chunk: bytes, dialect: Dialect, numeric: set[str]) -> pl.DataFrame | None:
    schema = {name: pl.Float64 if name in numeric else pl.String for name in dialect.header.names}
    try:
        return pl.read_csv(chunk, has_header=False, separator=dialect.separator, schema=schema)
    except (pl.exceptions.PolarsError, OSError):  # the second when a row starts like an archive
        return None


def _as_text(chunk: bytes, dialect: Dialect, numeric: set[str], names: list[str]) -> pl.DataFrame | None:
    """Return the chunk as it is written. Later ones keep these columns' spelling, to be parsed only once."""
    numeric.difference_update(names)
    return _parse(chunk, dialect, set())


def _parse_quickly(chunk: bytes, quotes: np.ndarray, dialect: Dialect, numeric: set[str]) -> pl.DataFrame | None:
    """Return none unless every row is whole. Columns that prove not to be plain numbers are taken out of `numeric`."""
    names, separators = dialect.header.names, partial(_separators, chunk, quotes, dialect.separator)
    if numeric & dialect.whole and len(padded := _code_places(chunk, dialect.separator)):
        # Each row has one separator fewer than it has fields, so its first field and its last are counted alike.
        _count_before(padded, separators(), fields := np.empty_like(padded))
        columns = set(np.flatnonzero(np.bincount(fields % max(1, len(names) - 1))).tolist())
        numeric -= {names[j] for j in columns | ({-1} if 0 in columns else set())}
    frame = _parse(chunk, dialect, numeric)
    if frame is None and (frame := _parse(chunk, dialect, set())) is not None:
        numeric -= _not_numbers(frame, numeric)
    if frame is None or not frame.to_series(-1).has_nulls():  # a short or blank row leaves a null there
        return frame
    return frame if np.count_nonzero(separators()) == frame.height * (frame.width - 1) else None


def _separators(chunk: bytes, quotes: np.ndarray, separator: str) -> np.ndarray:
    """Mark the separators that are not within quotes."""
    marks = np.frombuffer(chunk, np.uint8) == ord(separator)
    _unmark_between(quotes, marks)
    return marks


@kernel
def _unmark_between(quotes: np.ndarray, marks: np.ndarray) -> None:
    for k in range(1, len(quotes), 2):
        for place in range(quotes[k - 1], quotes[k]):
            marks[place] = False


@kernel
def _count_before(places: np.ndarray, marks: np.ndarray, counts: np.ndarray) -> None:
    start = count = 0
    for k in range(len(places)):
        between = marks[start : places[k]]
        for j in range(len(between)):
            count += between[j]
        start, counts[k] = places[k], count


def _code_places(chunk: bytes, separator: str) -> np.ndarray:
    """Find where fields start like the code 007, which would lose its zeros as a number, and not like 01/02."""
    content, mark = np.frombuffer(chunk, np.uint8), np.uint8(ord(separator))
    leads = re.match(rb"0\d", chunk) is not None
    if not (leads or _mark_codes(content, mark, np.empty(0, bool))):  # most have none, and looking is quicker
        return np.empty(0, np.intp)
    marks = np.zeros(len(chunk), bool)
    marks[0] = leads
    _mark_codes(content, mark, marks[1:])
    return np.flatnonzero(marks)


@kernel
def _mark_codes(content: np.ndarray, separator: np.uint8, marks: np.ndarray) -> bool:
    found = False
    for k in range(len(content) - 3):
        before, zero, digit, after = content[k], content[k + 1], content[k + 2], content[k + 3]
        opens_field = (before == separator) | (before <= _QUOTE)  # which includes spaces and line ends
        is_date = ((after >= _DASH) & (after < _ZERO)) | (after == _COLON)  # a dash, a point or a slash
        is_code = opens_field & (zero == _ZERO) & (digit >= _ZERO) & (digit < _COLON) & ~is_date
        found |= is_code
        if len(marks):
            marks[k] = is_code
    return found


def _parse_carefully(chunk: bytes, dialect: Dialect, name: str, first: int) -> tuple[pl.DataFrame, str | None]:
    """Return the rows up to the first fault, and what that is."""
    width = len(dialect.header.names)
    unfinished = _end_of_records(chunk, dialect.separator) < len(chunk)
    frames, rows, fault = [], [], None
    try:
        for row in records(io.StringIO(chunk.decode(), ""), dialect.separator, width):
            if unfinished:
                fault = f"row {first + 1} of {name} opens a quote that is not closed"
                break
            if len(row) != width and not any(row):
                continue
            first += 1
            if len(row) < width or any(row[width:]):
                line = dialect.separator.join(row)
                fault = f"row {first} of {name} has {len(row)} fields, but the header has {width}: {line!r:.80}"
                break
            rows.append(row[:width])
            if len(rows) * width > _PYTHON_CELLS:
                frames.append(_text_frame(rows, dialect))
                rows = []
    except csv.Error as error:
        fault = f"row {first + 1} of {name} cannot be read: {error}"
    return pl.concat([*frames, _text_frame(rows, dialect)], rechunk=True), fault


def _text_frame(rows: list[list[str]], dialect: Dialect) -> pl.DataFrame:
    return pl.DataFrame(rows, dict.fromkeys(dialect.header.names, pl.String), orient="row")


def _not_numbers(text: pl.DataFrame, names: set[str]) -> set[str]:
    """Return those of these columns that hold anything but plain numbers."""
    stripped = (text[name].str.strip_chars_start() for name in names.copy())
    return {v.name for v in stripped if (v.cast(pl.Float64, strict=False).is_null() & (v != "")).any()}
