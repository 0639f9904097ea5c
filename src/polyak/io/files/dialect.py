"""The separator and header of a delimited file, from its first rows."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from polyak.errors import InputError
from polyak.io.batch import check_names
from polyak.io.files.paths import LONGEST_LINE

_SEPARATORS = "\t;|,"  # ties go to the one least likely to occur within values
_SAMPLE_BYTES, _SAMPLE_ROWS = 1 << 17, 300


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]
    header_end: int  # in bytes
    title_rows: int
    plain: set[str]  # columns that start with nothing but numbers as a program writes them


def records(lines: io.StringIO, separator: str) -> Iterator[list[str]]:
    """Rows of fields, without blank lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return (row for row in rows if len(row) > 1 or (row and row[0].strip()))


def sniff(chunk: bytes, name: str) -> Dialect:
    """Choose the separator under which most rows have the same width. `csv.Sniffer` is misled by title rows."""
    end = max(chunk.find(b"\n", _SAMPLE_BYTES), *_line_ends(chunk, 12)) + 1
    text = (chunk[:end] if len(chunk) > end > _SAMPLE_BYTES else chunk).decode()
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text, Parquet or Arrow")
    if text.lstrip().startswith(("{", "[{", "<?xml", "<!")):
        raise InputError(f"{name} looks like JSON or markup: save the table as CSV or Parquet")
    readings = {s: list(islice(records(io.StringIO(text, ""), s), _SAMPLE_ROWS)) for s in _SEPARATORS if s in text}
    separator = max(readings, key=lambda s: _usual_width(readings[s])[1], default=",")
    width, agreeing = _usual_width(readings.get(separator, []))
    lines = io.StringIO(text, "")
    rows = records(lines, separator)
    if 2 * agreeing < len(readings.get(separator, [])) and agreeing < 2:
        width = 1
    titles: list[list[str]] = []
    for header in rows:
        if _is_header(header, width):
            break
        titles.append(header)
    else:
        raise InputError(f"{name} has no header row" if titles else f"{name} is empty")
    if titles and len(titles[-1]) > max(1, width / 2) and all(titles[-1]) and any(_are_plain((f,)) for f in header):
        raise InputError(f"the header of {name} has {len(titles[-1])} fields, but its rows have {width}")
    names = [field.strip() or f"column_{k}" for k, field in enumerate(header, 1)]
    check_names(names, name)
    header_end = len(text[: lines.tell()].encode())
    sample = [row for row in islice(rows, _SAMPLE_ROWS) if len(row) == len(names)]
    columns = dict(zip(names, zip(*sample, strict=True), strict=False))
    plain = {column for column, values in columns.items() if _are_plain(values)}
    return Dialect(separator, names, header_end, sum(map(any, titles)), plain)


def _line_ends(chunk: bytes, count: int) -> Iterator[int]:
    """Where the first lines end, so that a sample holds several however long they are."""
    end = -1
    for _ in range(count):
        end = chunk.find(b"\n", end + 1)
        yield end if end >= 0 else len(chunk)


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of fields above one, and how many rows have it."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _is_header(row: list[str], width: int) -> bool:
    """Spreadsheets pad a title with empty cells to the width of the table."""
    is_padded = not row[-1].strip() and sum(map(bool, row)) <= max(1, width / 2)
    return len(row) == width and not is_padded


def _are_plain(values: tuple[str, ...]) -> bool:
    try:
        return bool([float(value) for value in values if value])
    except ValueError:
        return False
