"""The way in for every kind of data. Polars and Arrow are imported only once the data is seen to need them."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from polyak.errors import InputError
from polyak.features.dataset import Dataset, Encoding, Roles
from polyak.io.arrays import MatrixEncoding, load_matrix
from polyak.io.block import Block
from polyak.io.files.matrices import LibsvmEncoding, MatrixBatch, encode_matrices, load_matrices, matrix_batches
from polyak.io.spool import Spool

Progress = Callable[[int, float | None], None]


def load(data: Any, roles: Roles, *, on_progress: Progress | None = None) -> Dataset:
    """Read `data` once. Files and streams call `on_progress(rows read, share done if known)` after each batch."""
    if _is_matrix(data):
        return load_matrix(data, roles)
    roles = with_lists(roles)
    text = [*roles.categorical, *roles.drop, *([roles.cluster] if isinstance(roles.cluster, str) else [])]
    unread = set(roles.drop) - {value for value in vars(roles).values() if isinstance(value, str)}
    in_memory = is_frame(data)
    with closing(read_batches(data, text, unread)) as stream, closing(Spool(in_memory=in_memory)) as spool:
        first, batches = _peek(stream if in_memory or on_progress is None else _reported(stream, on_progress))
        if isinstance(first, MatrixBatch):
            return load_matrices(batches, roles, spool)
        from polyak.features.learn import load_table

        return load_table(batches, roles, spool)


def encode(encoding: Encoding, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
    """Every row of `data` in the model's columns, in order, with its target as given.

    A gap in the target is NaN among numbers and None among labels. LIBSVM files and (X, y) pairs bring their own
    target, which is returned whatever `roles` says.
    """
    if isinstance(encoding, MatrixEncoding) and _is_matrix(data):
        yield from encoding.encode(data, roles)
    elif isinstance(encoding, MatrixEncoding):
        yield from _encode_for_matrix(encoding, data, roles)
    else:
        yield from _encode_for_table(encoding, data, roles)


def restore_encoding(state: Any) -> Encoding:
    """The inverse of `Encoding.to_state`."""
    try:
        if state["kind"] == "table":
            from polyak.features.restore import restore_table

            return restore_table(state)
        if state["kind"] not in ("matrix", "libsvm"):
            raise ValueError(f"its kind is {state['kind']!r}")
        width, first_index = state["width"], state["first_index"] if state["kind"] == "libsvm" else 0
        if type(width) is not int or width < 0 or type(first_index) is not int or first_index not in (0, 1):
            raise ValueError("its width or first index is impossible")
        return LibsvmEncoding(width, first_index=first_index) if state["kind"] == "libsvm" else MatrixEncoding(width)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"the description of the model's columns is damaged: {reason}") from None


def _encode_for_matrix(encoding: Encoding, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
    with closing(read_batches(data)) as stream:
        first, batches = _peek(stream)
        if isinstance(first, MatrixBatch):
            yield from encode_matrices(encoding, batches, roles)
        else:
            from polyak.features.apply import encode_by_position

            yield from encode_by_position(encoding.width, batches, roles)


def _encode_for_table(encoding: Any, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
    from polyak.features.apply import encode_by_name, name_columns
    from polyak.io.batch import folded

    if _is_matrix(data):
        data = name_columns(encoding, data.toarray() if hasattr(data, "tocsr") else np.asarray(data))
    text = [name for factor in encoding.factors for name in factor.columns]
    text += [roles.target] if encoding.text_target and isinstance(roles.target, str) else []
    used = set(map(folded, [*encoding.inputs, *(value for value in vars(roles).values() if isinstance(value, str))]))
    unread = {str(name) for name in data.columns if folded(name) not in used} if hasattr(data, "iloc") else set()
    with closing(read_batches(data, text, unread)) as stream:
        first, batches = _peek(stream)
        if isinstance(first, MatrixBatch):
            raise InputError("the model was fitted on a table, so files and batches must have named columns")
        yield from encode_by_name(encoding, batches, roles)


def read_batches(data: Any, text: Collection[str] = (), unread: Collection[str] = ()) -> Any:
    """A generator of table batches or of matrix batches."""
    if is_path(data) or (isinstance(data, list | tuple) and data and all(map(is_path, data))):
        from polyak.io.files.read import file_batches

        yield from file_batches([data] if is_path(data) else data, text)
    elif is_frame(data):
        from polyak.io.batch import Batch
        from polyak.io.frames import to_frame

        yield Batch(to_frame(data, unread))
    else:
        first, items = _peek(_items(data))
        if isinstance(first, tuple) and len(first) != 2:
            raise InputError(f"a batch must be a frame, a matrix or a pair (X, y), not a tuple of {len(first)}")
        features = first[0] if isinstance(first, tuple) else first
        if is_path(first):
            yield from read_batches(list(items), text)
        elif is_frame(features):
            from polyak.io.frames import frame_batches

            yield from frame_batches(items)
        else:
            yield from matrix_batches(items)


def _items(data: Any) -> Iterator[Any]:
    """The batches of a stream, in whatever form it gives them."""
    if hasattr(data, "to_delayed"):  # a Dask array or frame, one partition at a time
        whole_rows = data.rechunk({1: -1}) if hasattr(type(data), "chunks") and data.ndim == 2 else data
        return (part.compute() for part in np.ravel(whole_rows.to_delayed()))
    if _library(data) == "polars" and hasattr(data, "collect_batches"):
        from polyak.io.frames import lazy_frames

        return lazy_frames(data)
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


def _is_matrix(data: Any) -> bool:
    if isinstance(data, list | tuple):  # of rows, unless it holds paths or batches
        first = data[0] if data else 0
        if isinstance(first, tuple) and first and not is_path(first[0]):
            first = first[0]
        return not (is_path(first) or is_frame(first) or len(getattr(first, "shape", ())) > 1)
    if is_frame(data) or is_path(data) or hasattr(data, "collect_batches") or hasattr(data, "to_delayed"):
        return False
    is_stream = hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype")
    return hasattr(data, "tocsr") or (hasattr(data, "__array__") and not is_stream)


def is_frame(data: Any) -> bool:
    """Whether this is a table held in memory."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if _library(data):
        return hasattr(type(data), "columns") and isinstance(data, Sized)
    return isinstance(data, Mapping) and not hasattr(data, "tocsr")


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _library(data: Any) -> str:
    """The frame library that the object's class comes from or extends, if any."""
    packages = [kind.__module__.partition(".")[0] for kind in type(data).__mro__]
    return next((package for package in packages if package in ("pandas", "polars", "pyarrow")), "")


def _peek(items: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    first = next(items, None)
    if first is None:
        raise InputError("the data has no rows")
    return first, chain([first], items)


def _reported(batches: Iterator[Any], on_progress: Progress) -> Iterator[Any]:
    rows = 0
    for batch in batches:
        yield batch
        rows += (batch.rows if isinstance(batch, MatrixBatch) else batch.frame).shape[0]
        on_progress(rows, batch.done)


def with_lists(roles: Roles) -> Roles:
    """One name may stand for a list of one."""
    options = {option: getattr(roles, option) for option in ("drop", "categorical", "numeric")}
    lists: dict[str, Any] = {k: [v] if isinstance(v, str) else list(map(str, v)) for k, v in options.items()}
    return replace(roles, **lists)
