"""LIBSVM files: on each line a label, then index:value pairs."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from polyak.engine.rows import Sparse, frozen
from polyak.errors import InputError
from polyak.io.arrays import MatrixBatch
from polyak.io.files.content import Content
from polyak.io.reading import Layout, Reading

LARGEST_INDEX = 100_000_000
_SPACES = bytes.maketrans(b"\t\r", b"  ")


def libsvm_batches(chunks: Iterator[bytes], content: Content, reading: Reading) -> Iterator[MatrixBatch]:
    """Yield rows whose columns are the file's own indices, whether those start at 0 or at 1."""
    first = 1
    for chunk in chunks:
        lines = pl.Series([chunk.translate(_SPACES).decode().removesuffix("\n")]).str.split("\n").explode()
        if b"#" in chunk:
            lines = lines.str.replace("#.*", "")
        rows, labels = _parse(lines, first, content.name)
        first += len(lines)
        if len(labels):
            yield MatrixBatch(rows, labels, content.name, content.done(), Layout(encoding=reading.layout.encoding))


def _parse(lines: pl.Series, first: int, name: str) -> tuple[Sparse, np.ndarray]:
    words = pl.LazyFrame({"word": lines.str.split(" ")}).with_row_index("line", first).explode("word")
    halves = pl.col("word").str.splitn(":", 2).struct.rename_fields(["index", "value"]).struct.unnest()
    table = words.filter(pl.col("word") != "").with_columns(halves).collect()

    def refuse(bad: np.ndarray, among: pl.DataFrame, problem: str) -> None:
        if bad.any():
            line, word = among.select("line", "word").row(int(bad.argmax()))
            raise InputError(f"line {line} of {name} has {word!r:.60}, {problem}")

    is_label = np.diff(table["line"].to_numpy(), prepend=0) != 0
    heads, pairs = table.filter(is_label), table.filter(~is_label)
    labels = heads["word"].cast(pl.Float64, strict=False).to_numpy()
    refuse(~np.isfinite(labels), heads, "where one finite number should be, as its label")
    indices = pairs["index"].cast(pl.Int64, strict=False).fill_null(-1).to_numpy()
    values = pairs["value"].cast(pl.Float64, strict=False).to_numpy()
    refuse((indices < 0) | ~np.isfinite(values), pairs, "which is not an index and a finite number, such as 12:0.5")
    refuse(indices > LARGEST_INDEX, pairs, f"but the limit on indices is {LARGEST_INDEX:,}")
    keys = pairs["line"].to_numpy().astype(np.int64) * (LARGEST_INDEX + 1) + indices
    if (keys[1:] <= keys[:-1]).any():
        refuse(~pl.Series(keys).is_first_distinct().to_numpy(), pairs, "which repeats an index")
    starts = np.append(np.flatnonzero(is_label) - np.arange(len(labels)), len(values))
    width = int(indices.max(initial=0)) + 1
    return Sparse(frozen(values), frozen(indices, np.uint32), frozen(starts, np.uint64), width), labels
