"""Batches from a list of files, each read according to what it holds rather than what it is called."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from polyak.errors import InputError
from polyak.io.ahead import read_ahead
from polyak.io.arrays import MatrixBatch
from polyak.io.batch import Batch
from polyak.io.files.columnar import ARROW_FILE, ARROW_STREAM, PARQUET, columnar_batches
from polyak.io.files.delimited import delimited_batches
from polyak.io.files.folders import with_folder_columns
from polyak.io.files.libsvm import libsvm_batches
from polyak.io.files.paths import STDIN, Content, expand, opened
from polyak.io.reading import Reading

# After any comments and lines that have only a label, a label followed by a pair.
_LIBSVM = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#.*+|[-+.\d]++[ \t\r]*+\n)*+[-+.,\deE]++[ \t]++(?:qid|\d+):[-+.\d]")


def file_batches(names: Iterable[object], reading: Reading) -> Iterator[Batch | MatrixBatch]:
    return read_ahead(_all_batches(expand(names), {*reading.text, *reading.drop}))


def _all_batches(paths: list[str], text: set[str]) -> Iterator[Batch | MatrixBatch]:
    sizes = [Path(path).stat().st_size if path != STDIN and Path(path).is_file() else 0 for path in paths]
    before, total = 0, sum(sizes) if all(sizes) else 0
    kinds = set()
    for path, size in zip(paths, sizes, strict=True):
        with opened(path) as content:
            for batch in _batches(content, text):
                kinds.add(type(batch))
                if len(kinds) > 1:
                    raise InputError(f"{content.name} cannot join the files before it: LIBSVM and tables do not mix")
                whole = with_folder_columns(batch, path, text) if isinstance(batch, Batch) else batch
                yield replace(whole, done=(before + size * (batch.done or 0)) / total if total else None)
        before += size


def _batches(content: Content, text: set[str]) -> Iterator[Batch | MatrixBatch]:
    if content.start.startswith((PARQUET + b"\x15", ARROW_FILE + b"\0", ARROW_STREAM)):
        return columnar_batches(content)
    if _LIBSVM.match(content.start) or {".svm", ".libsvm"} & set(Path(content.name.lower()).suffixes[-2:]):
        return libsvm_batches(content)
    return delimited_batches(content, text)
