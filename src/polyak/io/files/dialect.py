"""The separator and header of a delimited file, from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from polyak.errors import InputError
from polyak.io.files.content import LONGEST_LINE
from polyak.io.files.sheet import SAMPLE_ROWS, TITLE_ROWS, Header, Row, find_header
from polyak.io.reading import Reading

_SEPARATORS = "\t;|,"  # ties go to the one least likely to occur within values
_NO_SEPARATOR = "\x1f"  # stands in for the separator of a single column
_MAY_BE_GROUPED = re.compile(r"(?=.*\.)(?:(?:-?[1-9]\d{0,2}\.\d{3}|-?\d{0,3});)++")
_SAMPLE_BYTES = 1 << 17  # or more, so that it holds several lines however long they are
_has_hex_code = re.compile(r";[0-9]+e[0-9]+;").search  # programs write an exponent with a sign or after a point
_has_decimal_comma = re.compile(r"-?[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})").fullmatch


@dataclass(frozen=True)
class Dialect:
    separator: str
    header: Header
    data_start: int  # in bytes
    plain: set[str]  # columns that start with nothing but numbers as a program writes them, and are parsed as such
    whole: set[str]  # those of them that start with nothing but digits


def records(lines: io.StringIO, separator: str, width: int = 0) -> Iterator[list[str]]:
    """Yield rows of fields. A blank line is no row, except in a single column, where it is a gap."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return (row or [""] for row in rows if width == 1 or len(row) > 1 or (row and row[0].strip()))


def sniff(chunk: bytes, name: str, reading: Reading) -> Dialect:
    """Choose the separator that shows an expected name, or else under which most rows have the same width.

    `csv.Sniffer` is misled by title rows.
    """
    lines = re.match(rb"(?:.*+\n){%d}" % TITLE_ROWS, chunk)
    end = max(chunk.find(b"\n", _SAMPLE_BYTES) + 1 or len(chunk), lines.end() if lines else len(chunk))
    text = chunk[:end].decode()
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text, Parquet, Arrow or a workbook: if it is text, name its `encoding`")
    if re.match(r"\s*(?:\[\s*[{\[]|<\?xml|<!|<html)", text):
        raise InputError(f"{name} looks like a JSON document or markup: save the table as CSV, JSON lines or Parquet")
    usual = [mark for mark in (reading.fitted.separator or "") + _SEPARATORS if mark in text]
    samples = {
        mark: list(islice(records(io.StringIO(text, ""), mark), SAMPLE_ROWS))
        for mark in reading.layout.separator or [*usual, _NO_SEPARATOR]
    }

    def merit(mark: str) -> tuple[bool, int]:
        width, agreeing = _usual_width(samples[mark])
        top = {field.strip() for row in samples[mark][:TITLE_ROWS] if len(row) == width for field in row}
        return bool(reading.expected(top)), agreeing

    separator = max(samples, key=merit)
    width, stream = _usual_width(samples[separator])[0], io.StringIO(text, "")
    separator = separator if width > 1 or reading.layout.separator else _NO_SEPARATOR
    rows, ends = [], [0]
    for row in islice(records(stream, separator, width), SAMPLE_ROWS):
        rows.append(row)
        ends.append(stream.tell())
    header = find_header([*rows], width, name, reading)
    sample = [row for row in rows[header.start :] if len(row) == width]
    columns = dict(zip(header.names, zip(*sample, strict=True), strict=False))
    plain = {column for column, values in columns.items() if _are_plain(values)}
    if any(_has_decimal_comma(field) for row in sample[:TITLE_ROWS] for field in row):
        plain = set()  # their spelling will be asked for, as 150.000 may have no fraction
    if separator == ";":  # which goes with decimal commas, so the schema must see 250.000 as it is written
        plain -= {column for column in plain if _MAY_BE_GROUPED.fullmatch(";".join(columns[column]) + ";")}
    whole = {column for column in plain if "".join(columns[column]).isdigit()}
    return Dialect(separator, header, len(text[: ends[header.start]].encode()), plain, whole)


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the commonest number of fields above one, and how many rows have it. One odd row does not make columns."""
    width, agreeing = next(iter(Counter(len(row) for row in rows if len(row) > 1).most_common(1)), (1, 0))
    return (1, 0) if agreeing == 1 and len(rows) > 2 else (width, agreeing)


def _are_plain(values: Row) -> bool:
    if "e" in (joined := ";".join(values).lower()) and _has_hex_code(f";{joined};"):
        return False
    try:
        return bool([float(value) for value in values if value])
    except ValueError:
        return False
