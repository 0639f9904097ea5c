"""Any kind of data as batches. Polars and Arrow are imported only once the data is seen to need them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from polyak.errors import InputError
from polyak.io.arrays import MatrixBatch, matrix_batches, matrix_rows
from polyak.io.files.paths import expand
from polyak.io.fork import require_polars_threads
from polyak.io.reading import EVERYTHING, Reading

_QUERIES = ("to_delayed", "collect_batches", "to_batches")  # of Dask, of a lazy Polars frame and of an Arrow dataset


def read_batches(data: Any, reading: Reading = EVERYTHING) -> Any:
    """Yield table batches or matrix batches, as the data is one or the other."""
    if names := paths_in(data):
        from polyak.io.files.read import file_batches

        require_polars_threads()
        yield from file_batches(names, reading)
    elif is_frame(data):
        from polyak.io.files.totals import noting_total
        from polyak.io.frames import to_batch

        batch = noting_total(to_batch(data, reading), reading)
        yield batch.in_one_spelling(reading.names) if is_records(data) else batch
    elif is_matrix(data):  # a chunk of a Dask array, which may be from the `sparse` package
        if data.shape[0]:
            yield MatrixBatch(matrix_rows(data.to_scipy_sparse() if hasattr(data, "to_scipy_sparse") else data))
    else:
        first, items = peek(_items(data, reading))
        if isinstance(first, tuple) and len(first) != 2:
            raise InputError(f"a batch must be a frame, a matrix or a pair (X, y), not a tuple of {len(first)}")
        features = first[0] if isinstance(first, tuple) else first
        if is_path(first):
            yield from read_batches(list(items), reading)
        elif is_frame(features):
            from polyak.io.frames import frame_batches

            yield from frame_batches(items, reading, not (can_reread(data) or hasattr(data, "__arrow_c_stream__")))
        else:
            yield from matrix_batches(items)


def can_reread(data: Any) -> bool:
    """Say whether `read_batches` can be called again for the same rows, which a pipe or an iterator gives only once."""
    if names := paths_in(data):
        return all(Path(file).is_file() for file in expand(names)[0])
    return is_frame(data) or isinstance(data, list | tuple) or any(hasattr(data, way) for way in _QUERIES)


def paths_in(data: Any) -> Sequence[Any]:
    """Return the paths that `data` consists of, or none if it is anything else."""
    names = data if isinstance(data, list | tuple) else [data]
    return names if all(map(is_path, names)) else []


def _items(data: Any, reading: Reading) -> Iterator[Any]:
    """Yield the batches of a stream, in whatever form it gives them."""
    if is_dask(data):
        from polyak.io.cluster.partitions import one_by_one

        return (part for (part,) in one_by_one(data, {}))
    if _library(data.__class__) == "polars" and hasattr(data, "collect_batches"):
        from polyak.io.frames import lazy_frames

        return lazy_frames(data, reading)
    if hasattr(data, "__arrow_c_stream__"):
        import pyarrow as pa

        return iter(pa.RecordBatchReader.from_stream(data))
    if hasattr(data, "to_batches"):  # an Arrow dataset
        return iter(data.to_batches())
    if isinstance(data, Iterable) and not hasattr(data, "readline"):
        return iter(data)
    raise InputError(
        f"cannot read data from a {type(data).__name__}: pass a matrix, a frame, a path or an iterator of batches"
    )


def is_matrix(data: Any) -> bool:
    if isinstance(data, list | tuple):  # of rows, unless it holds paths or batches
        first = data[0] if data else 0
        if isinstance(first, tuple) and first and not is_path(first[0]):
            first = first[0]
        return not (is_path(first) or is_frame(first) or len(getattr(first, "shape", ())) > 1)
    if is_frame(data) or is_path(data) or hasattr(data, "collect_batches") or is_dask(data):
        return False
    is_stream = hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype")
    return hasattr(data, "tocsr") or (hasattr(data, "__array__") and not is_stream)


def is_frame(data: Any) -> bool:
    """Say whether this is a table held in memory."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, list | tuple):
        return is_records(data)
    if _library(data.__class__):
        return hasattr(type(data), "columns") and isinstance(data, Sized)
    return isinstance(data, Mapping) and not hasattr(data, "tocsr")


def is_records(data: Any) -> bool:
    """Say whether this is a list of rows that are each a dict. A batch may be a dict too, but holds only columns."""
    if not (isinstance(data, list | tuple) and data and isinstance(data[0], Mapping)):
        return False
    values = data[0].values()
    return not values or any(isinstance(value, str | bytes) or not isinstance(value, Sized) for value in values)


def is_dask(data: Any) -> bool:
    return hasattr(type(data), "to_delayed")


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


@lru_cache
def _library(kind: type) -> str:
    """Return the frame library that a class comes from or extends, if any."""
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return next((package for package in packages if package in ("pandas", "polars", "pyarrow")), "")


def peek(items: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    first = next(items, None)
    if first is None:
        raise InputError("the data has no rows")
    return first, chain([first], items)
