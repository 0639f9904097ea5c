"""Tables of predictions, written as they are made: as CSV, or as Parquet if the file's name says so."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from polyak.atomic import atomic_write
from polyak.cli.output import for_spreadsheets, with_text
from polyak.errors import InputError
from polyak.model.text import distinct_names, printable

if TYPE_CHECKING:
    import numpy as np
    import polars as pl

    from polyak.engine.loss import Loss

_PARQUET = (".parquet", ".pq")
_GROUP_ROWS, _GROUP_PARTS = 100_000, 1000  # a slow pipe gives a row at a time, and Parquet is poor in small groups

Write = Callable[["pl.DataFrame", "pl.DataFrame | None"], None]


def prediction_table(
    loss: "Loss", classes: "np.ndarray | None", margins: "np.ndarray", bounds: "np.ndarray | None" = None
) -> "pl.DataFrame":
    """Lay out the predictions for some margins, with the bounds of their intervals if there are any."""
    import polars as pl

    from polyak.model.prediction import blank_margins, class_codes

    results = {"prediction": loss.mean(margins)}
    if bounds is not None:
        results |= {"lower": bounds[..., 0], "upper": bounds[..., 1]}
    if classes is None:
        return pl.DataFrame(results)
    labels = pl.Series("label", classes.tolist())
    if margins.ndim == 2:
        named = enumerate(labels.cast(pl.String))
        results = {f"{name}_{label}": results[name][:, k] for k, label in named for name in results}
    codes = pl.Series(class_codes(margins)).set(pl.Series(blank_margins(margins)), None)
    return pl.DataFrame(results).with_columns(labels.gather(codes))


@contextmanager
def table_writer(path: Path | None) -> Iterator[Write]:
    """Yield a function that writes some results after the columns kept from their input, if any, and flushes them.

    A file appears only once it is whole. With no path, the rows go to standard output.
    """
    kind = _Parquet if path and is_parquet(path) else CsvWriter
    with atomic_write(path) if path else nullcontext(sys.stdout.buffer) as file, closing(kind(file)) as writer:
        yield writer.write


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET


class CsvWriter:
    def __init__(self, file: BinaryIO, has_header: bool = False) -> None:
        self.file, self.has_header = file, has_header

    def write(self, results: "pl.DataFrame", kept: "pl.DataFrame | None") -> None:
        """What is kept stays as the user wrote it, or it would not join. Only a terminal is shielded from it."""
        import polars as pl

        if kept is not None and self.file.isatty():
            kept = with_text(kept, printable)
        try:
            text = _beside(kept, for_spreadsheets(results)).write_csv(include_header=not self.has_header)
        except pl.exceptions.PolarsError as error:
            raise InputError(f"a kept column needs Parquet output: {str(error).splitlines()[0]}") from None
        self.file.write(text.encode())
        self.file.flush()
        self.has_header = True

    def close(self) -> None:
        pass


class _Parquet:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.rows = file, 0
        self.parts: list[pl.DataFrame] = []
        self.writer: Any = None

    def write(self, results: "pl.DataFrame", kept: "pl.DataFrame | None") -> None:
        self.parts.append(_beside(kept, results))
        self.rows += results.height
        if self.rows >= _GROUP_ROWS or len(self.parts) >= _GROUP_PARTS:
            self._write_group()

    def close(self) -> None:
        try:
            self._write_group()
        finally:
            if self.writer:
                self.writer.close()

    def _write_group(self) -> None:
        """The first group settles the types. A kept column with no value in it is taken for text."""
        import polars as pl
        import pyarrow as pa
        import pyarrow.parquet as pq

        parts, self.parts, self.rows = self.parts, [], 0
        if not parts:
            return
        try:
            frame = pl.concat(parts, how="vertical_relaxed")
            frame = frame.cast({pl.Null: pl.String, pl.Int128: pl.Decimal(38, 0)})  # Parquet has no such integers
            table = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
            self.writer = self.writer or pq.ParquetWriter(self.file, table.schema)
            self.writer.write_table(table.cast(self.writer.schema))
        except (pl.exceptions.PolarsError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(f"a kept column changes its type, which Parquet cannot hold: {error}") from None


def _beside(kept: "pl.DataFrame | None", results: "pl.DataFrame") -> "pl.DataFrame":
    """A kept column holds on to its name, so one of ours that clashes gets a prime."""
    if kept is None:
        return results
    names = distinct_names(results.columns, kept.columns)
    return kept.hstack([values.alias(name) for values, name in zip(results, names, strict=True)])
