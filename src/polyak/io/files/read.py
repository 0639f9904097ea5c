"""Batches from a list of files, each read according to what it holds rather than what it is called."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from polyak.errors import InputError
from polyak.io.ahead import read_ahead
from polyak.io.arrays import MatrixBatch
from polyak.io.batch import Batch
from polyak.io.files.columnar import ARROW_FILE, ARROW_STREAM, PARQUET, columnar_batches, delta_batches
from polyak.io.files.content import opened, size_of
from polyak.io.files.delimited import delimited_batches
from polyak.io.files.excel import WORKBOOKS, excel_batches
from polyak.io.files.json_lines import json_batches
from polyak.io.files.libsvm import libsvm_batches
from polyak.io.files.paths import STDIN, find_files
from polyak.io.reading import Reading, answering

# After any comments and lines that have only a label, a label followed by a pair.
_LIBSVM = re.compile(rb"(?:\s|#.*+|[-+.\d]++[ \t\r]*+\n)*+[-+.,\deE]++[ \t]++(?:qid|\d+):[-+.\d]")
_JSON = re.compile(rb'\s*+\{\s*+["}]')
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def file_batches(names: Iterable[object], reading: Reading) -> Iterator[Batch | MatrixBatch]:
    return read_ahead(_all_batches(*find_files(names), reading))


def _all_batches(
    paths: list[str], notes: list[str], omissions: list[str], reading: Reading
) -> Iterator[Batch | MatrixBatch]:
    sizes = list(map(size_of, paths))
    before, total = 0, sum(sizes) if all(sizes) else 0
    kinds = set()
    for path, size in zip(paths, sizes, strict=True):
        for batch in _batches(path, reading):
            kinds.add(type(batch))
            if len(kinds) > 1:
                raise InputError(f"{batch.origin} cannot join the files before it: LIBSVM and tables do not mix")
            whole = _with_folder_columns(batch, path, reading) if isinstance(batch, Batch) else batch
            done = (before + size * (batch.done or 0)) / total if total else None
            yield replace(whole, done=done, notes=(*notes, *batch.notes), omissions=(*omissions, *batch.omissions))
            notes, omissions = [], []
        before += size


def _batches(path: str, reading: Reading) -> Iterator[Batch | MatrixBatch]:
    if path != STDIN and Path(path).is_dir():
        yield from delta_batches(path, reading)
        return
    with opened(path, reading.prompt) as content:
        if content.start.startswith((PARQUET + b"\x15", ARROW_FILE + b"\0", ARROW_STREAM)):
            yield from columnar_batches(content, reading)
        elif content.start.startswith(WORKBOOKS):
            yield from excel_batches(content, reading)
        else:
            lines = content.whole_lines(reading.layout.encoding or reading.fitted.encoding)
            start = next(lines, b"")
            is_libsvm = _LIBSVM.match(start) or {".svm", ".libsvm"} & set(Path(path.lower()).suffixes[-2:])
            read = libsvm_batches if is_libsvm else json_batches if _JSON.match(start) else delimited_batches
            chunks = chain(iter([start]), lines)
            del start
            yield from (delimited_batches if reading.layout.separator else read)(chunks, content, reading)


def _with_folder_columns(batch: Batch, path: str, reading: Reading) -> Batch:
    """Add the columns that folders such as year=2024 stand for, unless the file has its own of that name."""
    pairs = [folder.partition("=") for folder in Path(path).parent.parts if "=" in folder[1:]]
    found = {unquote(key): unquote(value) for key, _, value in pairs}
    found = {name: value for name, value in found.items() if not answering([name], batch.frame.columns)}
    if not found:
        return batch
    text = answering(reading.text, found)
    columns = {name: _literal(value, name in text) for name, value in found.items()}
    return replace(batch, frame=batch.frame.with_columns(**columns), from_folders=tuple(found))


def _literal(value: str, is_text: bool) -> pl.Expr:
    is_code = re.fullmatch(r"0[0-9]+|[0-9]{19,}", value)  # which as a number would lose its zeros or its last digits
    for dtype in () if is_text or is_code else (pl.Int64, pl.Float64):
        if (number := pl.Series([value]).cast(dtype, strict=False).item()) is not None:
            return pl.lit(number, dtype)
    return pl.lit(None if value == _NO_VALUE else value, pl.String)
