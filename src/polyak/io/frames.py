"""Frames of any library, and streams of them, as Polars batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.io.batch import PAIRED_TARGET, Batch, batch_rows, check_names
from polyak.io.reading import EVERYTHING, Reading


def to_frame(data: Any, reading: Reading = EVERYTHING) -> pl.DataFrame:
    """A Polars frame over the same memory where possible. Columns that are not wanted may be left empty."""
    if isinstance(data, pl.DataFrame):
        check_names(data.columns, "the table")
        return data
    if isinstance(data, np.ndarray):
        pairs = [(name, data[name]) for name in data.dtype.names or ()]
    elif hasattr(data, "column_names"):
        pairs = list(zip(data.column_names, data.columns, strict=True))
    elif isinstance(data, Mapping) or hasattr(data, "iloc"):
        pairs = [(str(name), values) for name, values in data.items()]
    else:
        raise InputError(f"every batch must be a frame, as the first was, but one is a {type(data).__name__}")
    check_names([name for name, _ in pairs], "the table")
    unread = reading.unread(name for name, _ in pairs)
    columns = [
        pl.repeat(None, len(values), eager=True).alias(name) if name in unread else to_series(values, name)
        for name, values in pairs
    ]
    for column in columns:
        if len(column) != len(columns[0]):
            raise InputError(
                f"column {column.name!r} has {len(column)} values, but {columns[0].name!r} has {len(columns[0])}"
            )
    return pl.DataFrame(columns)


def to_series(values: Any, name: str) -> pl.Series:
    if isinstance(values, pl.Series):
        return values.alias(name)
    if hasattr(values, "dictionary"):
        return _categorical(to_series(values.dictionary, name), pl.Series(values.indices))
    if hasattr(values, "num_chunks") or hasattr(values, "__arrow_c_array__"):
        return pl.Series(values).alias(name)
    if hasattr(values, "iloc") and values.ndim == 1:
        return _from_pandas(values, name)
    if np.ma.is_masked(values):
        values = values.tolist()  # which has None for what is masked
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise InputError(f"{name!r} must have one value for each row, but its shape is {array.shape}")
    return _from_numpy(array.reshape(-1), name)


def frame_batches(frames: Iterable[Any], reading: Reading = EVERYTHING) -> Iterator[Batch]:
    """Frames or (frame, y) pairs, regrouped so that the size in which they arrive does not matter."""
    held: list[pl.DataFrame] = []
    rows = first = 0
    for item in frames:
        frame = _joined(*item) if isinstance(item, tuple) else to_frame(item, reading)
        if held and (frame.schema != held[0].schema or rows >= batch_rows(frame.width)):
            yield Batch(pl.concat(held), first=first)
            held, rows, first = [], 0, first + rows
        while frame.height > 2 * (step := batch_rows(frame.width)):
            yield Batch(pl.concat([*held, frame[:step]]), first=first)
            frame, held, rows, first = frame[step:], [], 0, first + rows + step
        if frame.height:
            held.append(frame)
            rows += frame.height
    if held:
        yield Batch(pl.concat(held), first=first)


def lazy_frames(query: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    try:
        yield from query.collect_batches(chunk_size=batch_rows(len(query.collect_schema())))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"the lazy frame cannot be read: {str(error).splitlines()[0]}") from None


def _joined(features: Any, target: Any) -> pl.DataFrame:
    frame, series = to_frame(features), to_series(target, PAIRED_TARGET)
    if len(series) != frame.height:
        raise InputError(f"a batch has {frame.height} rows but {len(series)} values of y")
    return frame.with_columns(series)


def _categorical(levels: pl.Series, codes: pl.Series) -> pl.Series:
    return levels.cast(pl.String).cast(pl.Categorical(pl.Categories.random())).gather(codes)


def _from_pandas(values: Any, name: str) -> pl.Series:
    if values.dtype.name == "category":
        codes = pl.Series(values.cat.codes.to_numpy())
        return _categorical(to_series(values.cat.categories.to_series(), name), codes.set(codes < 0, None))
    if values.dtype.name.startswith("period"):
        values = values.dt.to_timestamp()
    if values.dtype.name.startswith("interval"):
        values = values.astype(str).where(values.notna())
    if isinstance(values.dtype, np.dtype) and values.dtype.kind != "O":
        return _from_numpy(values.to_numpy(), name)
    import pyarrow as pa

    try:
        return pl.Series(pa.array(values, from_pandas=True)).alias(name)
    except (pa.ArrowException, TypeError, OverflowError, pl.exceptions.PolarsError):  # mixed types
        return _from_numpy(values.to_numpy(object, na_value=None), name)


def _from_numpy(array: np.ndarray, name: str) -> pl.Series:
    if array.dtype.kind == "c":
        raise InputError(f"column {name!r} holds complex numbers")
    if array.dtype.kind in "Mm":
        array = array.astype(f"{array.dtype.kind}8[us]")
    if array.dtype.kind not in "OT":
        return pl.Series(name, array)
    plain = (value.item() if isinstance(value, np.generic) else value for value in array.tolist())
    return pl.Series(name, [None if value != value else value for value in plain], strict=False)
