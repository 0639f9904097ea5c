"""Columns of new data that are passed through beside its predictions, so that the two can be joined."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from polyak.errors import InputError
from polyak.io.arrays import MatrixBatch
from polyak.io.reading import Reading

if TYPE_CHECKING:
    import polars as pl

    from polyak.io.batch import Batch


@dataclass
class Kept:
    """It stands in for `data`, and sets aside the columns in `names` of each batch that is read."""

    data: Any
    names: Sequence[str] = ()
    _waiting: "deque[pl.DataFrame]" = field(default_factory=deque, init=False)

    def reading(self, reading: Reading) -> Reading:
        """Ask for them as they are written, since 007 and 1.50 would not join as numbers."""
        only = None if reading.only is None else [*reading.only, *self.names]
        return replace(reading, text=[*reading.text, *self.names], only=only)

    def set_aside(self, batches: "Iterable[Batch | MatrixBatch]") -> Iterator[Any]:
        for batch in batches:
            if self.names:
                self._waiting.append(kept_columns(batch, self.names))
            yield batch

    def take(self, rows: int) -> "pl.DataFrame":
        """Return the columns of the next rows, which must lie within one batch."""
        frame = self._waiting.popleft()
        while rows and not frame.height:
            frame = self._waiting.popleft()
        if frame.height > rows:
            self._waiting.appendleft(frame[rows:])
        return frame[:rows]


def kept_columns(batch: "Batch | MatrixBatch", names: Sequence[str]) -> "pl.DataFrame":
    from polyak.features.roles import with_columns

    if isinstance(batch, MatrixBatch):
        raise InputError("--keep needs named columns, which a LIBSVM file lacks")
    batch = with_columns(batch, names)
    batch.require(names, "listed under --keep")
    return batch.frame.select(_as_written(batch.columns[name], batch) for name in dict.fromkeys(names))


def _as_written(values: "pl.Series", batch: "Batch") -> "pl.Series":
    """A workbook stores every number as a float and every date as a time, but shows 100234 and 2024-01-31."""
    import polars as pl

    if batch.untyped and values.name not in batch.from_folders:
        if values.dtype == pl.Float64:
            return values.cast(pl.String).str.strip_suffix(".0")
        if values.dtype == pl.Datetime:
            return values.dt.to_string("%F" if (values == values.dt.truncate("1d")).all() else "%F %T%.f")
    return values.cast(pl.String) if values.name in batch.packed else values
