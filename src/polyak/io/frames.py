"""Frames of any library, and streams of them, as Polars batches."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.io.arrays import plain_value, require_same_order
from polyak.io.batch import BATCH_BYTES, PAIRED_TARGET, Batch, batch_rows, check_names
from polyak.io.fork import require_polars_threads
from polyak.io.reading import EVERYTHING, Reading, rival_spellings


def to_frame(data: Any, reading: Reading = EVERYTHING, packed: Collection[str] = ()) -> pl.DataFrame:
    """Return a Polars frame over the same memory where possible. Columns that are not wanted may be left empty.

    A declared category becomes an Enum, which keeps its order. Arrow dictionaries in `packed` declare nothing.
    """
    require_polars_threads()
    if isinstance(data, pl.DataFrame):
        check_names(data.columns, "the table")
        return data
    rivals: set[str] = set()  # are all read, since only their values show whether they are one column
    if isinstance(data, np.ndarray):
        pairs = [(name, data[name]) for name in data.dtype.names or ()]
    elif isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        pairs = [(str(key), [row.get(key) for row in data]) for key in keys]  # an absent key is a gap
        rivals = rival_spellings([name for name, _ in pairs])
    elif hasattr(data, "column_names"):
        pairs = list(_arrow_columns(data, reading, packed))
    elif isinstance(data, Mapping) or hasattr(data, "iloc"):
        pairs = [(str(name), values) for name, values in data.items()]
    else:
        raise InputError(f"every batch must be a frame, as the first was, but one is a {type(data).__name__}")
    check_names(names := [name for name, _ in pairs], "the table")
    unread = reading.unread(names) - rivals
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


def to_batch(data: Any, reading: Reading = EVERYTHING, ragged: bool = False) -> Batch:
    levels = list(map(str, filter(None, data.index.names))) if hasattr(data, "iloc") else []
    return Batch(to_frame(data, reading), index_levels=levels, ragged=ragged)


def to_series(values: Any, name: str) -> pl.Series:
    if isinstance(values, pl.Series):
        return values.alias(name)
    if hasattr(values, "null_count") and hasattr(values, "type"):
        return _from_arrow(values, name)
    if hasattr(values, "__arrow_c_array__"):
        return pl.Series(values).alias(name)
    if hasattr(values, "categories"):
        return _from_pandas_category(values, name)
    if hasattr(values, "iloc") and values.ndim == 1:
        return _from_pandas(values, name)
    if np.ma.is_masked(values):
        values = values.tolist()  # which has None for what is masked
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise InputError(f"{name!r} must have one value for each row, but its shape is {array.shape}")
    return _from_numpy(array.reshape(-1), name)


def frame_batches(frames: Iterable[Any], reading: Reading = EVERYTHING, copy: bool = False) -> Iterator[Batch]:
    """Yield frames or (frame, y) pairs, regrouped so that the size in which they arrive does not matter.

    A frame may be a view of NumPy's arrays, so it needs a `copy` if its source might fill those again.
    """
    held: list[pl.DataFrame] = []
    rows = first = size = 0
    for item in frames:
        frame = _joined(item[0], item[1], reading) if isinstance(item, tuple) else to_frame(item, reading)
        if copy:
            frame = frame[np.arange(frame.height)]
        if held and (frame.schema != held[0].schema or rows >= batch_rows(frame.width) or size >= BATCH_BYTES):
            yield Batch(pl.concat(held), first=first)
            held, rows, first = [], 0, first + rows
        while frame.height > 2 * (step := batch_rows(frame.width)):
            yield Batch(pl.concat([*held, frame[:step]]), first=first)
            frame, held, rows, first = frame[step:], [], 0, first + rows + step
        if frame.height:
            size = size * bool(held) + int(frame.estimated_size())
            held.append(frame)
            rows += frame.height
    if held:
        yield Batch(pl.concat(held), first=first)


def lazy_frames(query: pl.LazyFrame, reading: Reading) -> Iterator[pl.DataFrame]:
    require_polars_threads()
    try:
        names = query.collect_schema().names()
        unread = [pl.lit(None).alias(name) for name in reading.unread(names)]
        yield from query.with_columns(unread).collect_batches(chunk_size=batch_rows(len(names)))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"the lazy frame cannot be read: {str(error).splitlines()[0]}") from None


def stored_index(schema: Any, reading: Reading) -> list[str]:
    """Return the columns in which pandas has stored a frame's index. They are no data, unless the caller names them."""
    index = [name for name in _pandas_says(schema, "index_columns") if name in schema.names]
    return [name for name in index if name not in reading.expected(index)]


def _pandas_says(schema: Any, part: str) -> list[Any]:
    try:
        return (schema.pandas_metadata or {}).get(part, [])
    except ValueError:  # the columns are sound even if this description of them is not
        return []


def _joined(features: Any, target: Any, reading: Reading) -> pl.DataFrame:
    require_same_order({"X": features, "y": target})
    frame, series = to_frame(features, reading), to_series(target, PAIRED_TARGET)
    if len(series) != frame.height:
        raise InputError(f"a batch has {frame.height} rows but {len(series)} values of y")
    return frame.with_columns(series)


def _arrow_columns(table: Any, reading: Reading, packed: Collection[str]) -> Iterator[tuple[str, Any]]:
    index, unread = stored_index(table.schema, reading), reading.unread(table.column_names)
    described = _pandas_says(table.schema, "columns")
    declared = {column.get("name") for column in described if column.get("pandas_type") == "categorical"}
    for field, values in zip(table.schema, table.columns, strict=True):
        name, is_dictionary = field.name, hasattr(field.type, "ordered")
        if name in index:
            continue
        if name not in unread and name in declared and not is_dictionary:  # Parquet keeps only those of text as such
            values = _from_arrow(values, name).cast(pl.String).cast(pl.Categorical(pl.Categories.random()))
        elif name not in unread and is_dictionary:  # one from a Polars Categorical is in order of first appearance
            values = _from_arrow(values, name, name not in packed and b"_PL_CATEGORICAL2" not in (field.metadata or {}))
        yield name, values


def _from_arrow(values: Any, name: str, in_order: bool = True) -> pl.Series:
    import pyarrow as pa

    if pa.types.is_dictionary(values.type):
        values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        return _category(_from_arrow(values.dictionary, name), pl.Series(values.indices), in_order)
    if pa.types.is_decimal256(values.type):  # Polars has neither these nor zones such as +05:30
        values = values.cast(pa.float64())
    elif (getattr(values.type, "tz", None) or "").startswith(("+", "-")):
        values = values.cast(pa.timestamp(values.type.unit, "UTC"))
    try:
        return pl.Series(values).alias(name)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise InputError(f"column {name!r} holds {values.type} values, which cannot be fitted: see `drop`") from None


def _category(levels: pl.Series, codes: pl.Series, in_order: bool = True) -> pl.Series:
    try:
        text = levels.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise InputError(f"column {levels.name!r} has {levels.dtype} levels, which are not text: see `drop`") from None
    dtype = (
        pl.Enum(text.drop_nulls().unique(maintain_order=True)) if in_order else pl.Categorical(pl.Categories.random())
    )
    return text.cast(dtype).gather(codes)


def _from_pandas_category(values: Any, name: str) -> pl.Series:
    codes = pl.Series(np.asarray(values.codes))
    return _category(_from_pandas(values.categories.to_series(), name), codes.set(codes < 0, None))


def _from_pandas(values: Any, name: str) -> pl.Series:
    if values.dtype.name == "category":
        return _from_pandas_category(values.array, name)
    if values.dtype.name.startswith("period"):
        values = values.dt.to_timestamp()
    if values.dtype.name.startswith("interval"):
        values = values.astype(str).where(values.notna())
    if isinstance(values.dtype, np.dtype) and values.dtype.kind != "O":
        return _from_numpy(values.to_numpy(), name)
    import pyarrow as pa

    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):  # mixed types
        return _from_numpy(values.to_numpy(object), name)
    # Arrow goes by the first of mixed times: after a date, a timestamp would lose its time and 5 would be a day.
    if values.dtype == object and pa.types.is_temporal(array.type) and len({*map(type, values.dropna())}) > 1:
        return _from_numpy(values.to_numpy(object), name)
    return _from_arrow(array, name)


def _from_numpy(array: np.ndarray, name: str) -> pl.Series:
    if array.dtype.kind == "c":
        raise InputError(f"column {name!r} holds complex numbers")
    if array.dtype.kind in "Mm":
        array = array.astype(f"{array.dtype.kind}8[us]")
    if array.dtype.kind not in "OT":
        return pl.Series(name, array)
    values = list(map(plain_value, array.tolist()))
    try:
        return pl.Series(name, values, strict=True)
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):  # mixed types, which only text can hold
        if all(isinstance(value, Real | None) for value in values):
            return pl.Series(name, [None if value is None else float(value) for value in values])
        return pl.Series(name, [None if value is None else str(value) for value in values])
