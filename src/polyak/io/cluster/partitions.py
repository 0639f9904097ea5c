"""From what the user passed to partitions, each with its share of the targets, weights and so on."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dask import compute, is_dask_collection

from polyak.errors import InputError
from polyak.io.files.paths import STDIN, expand


def on_workers(data: Any, vectors: dict[str, Any], client: Any) -> tuple[list[Sequence[Any]], list[str]]:
    """Return a list of paths or futures for `data` and a matching one for each vector, with notes on skipped files."""
    if not is_dask_collection(data):
        files, notes = _files(data, vectors)
        return [files], notes
    lists = _delayed(data, vectors)
    futures, count = (
        client.compute([piece for pieces in lists for piece in pieces], optimize_graph=False),
        len(lists[0]),
    )
    return [futures[start : start + count] for start in range(0, len(futures), count)], []


def one_by_one(data: Any, vectors: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Yield each partition of a Dask collection, followed by its share of each vector, computed in this process."""
    return (compute(*pieces, optimize_graph=not vectors) for pieces in zip(*_delayed(data, vectors), strict=True))


def _delayed(data: Any, vectors: dict[str, Any]) -> list[list[Any]]:
    if hasattr(data, "chunks"):
        if data.ndim != 2:
            raise InputError(f"X must have two dimensions, rows by columns, but its shape is {data.shape}")
        data = data.rechunk({1: -1})
    elif not hasattr(type(data), "columns"):
        raise InputError(f"data from Dask must be an array or a frame, not a {type(data).__name__}")
    collections = [data, *(_aligned(role, vector, data) for role, vector in vectors.items())]
    # Optimised apart, X and y would each rerun what they share. After a shuffle their rows might then not match.
    lists = [list(np.ravel(whole.to_delayed(optimize_graph=not vectors))) for whole in collections]
    for role, pieces in zip(vectors, lists[1:], strict=True):
        ours, theirs = _shuffles(lists[0][0]), _shuffles(pieces[0])
        if ours - theirs and theirs - ours:
            raise InputError(
                f"Dask would shuffle the rows of X and of the {role} apart, and they would not match: "
                "pass the frame and name its columns, or call persist() on it before taking arrays from it"
            )
    return lists


def _shuffles(piece: Any) -> set[str]:
    """Return the steps behind a partition that give its rows in another order each time they run."""
    names = (str(key[0]) for key in piece.__dask_graph__() if isinstance(key, tuple))
    return {name for name in names if name.startswith(("diskshuffle", "p2pshuffle", "hashjoinp2p"))}


def _files(data: Any, vectors: dict[str, Any]) -> tuple[list[str], list[str]]:
    names = data if isinstance(data, list | tuple) and data else [data]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise InputError(
            f"with `client`, the data must be a Dask array, a Dask frame or files, not a {type(data).__name__}: "
            "rows that are already in this process are fitted sooner without a cluster"
        )
    for role in vectors:
        raise InputError(f"the workers read the files, so `{role}` must be the name of a column in them")
    files, notes = expand(names)
    if STDIN in files:
        raise InputError("the workers of a cluster cannot read this process's standard input")
    return [str(Path(file).absolute()) for file in files], notes  # a worker has a working folder of its own


def _aligned(role: str, vector: Any, data: Any) -> Any:
    """Return the vector as a Dask collection with the partitions of `data`."""
    sizes = getattr(data, "chunks", [(np.nan,)])[0]
    if not is_dask_collection(vector):
        if np.isnan(sizes).any():
            raise InputError(
                f"the partitions have unknown lengths, so `{role}` must be a column's name or a Dask collection"
            )
        from dask.array import from_array

        vector = from_array(np.atleast_1d(vector), chunks=-1, name=False)
    if hasattr(vector, "chunks") and not np.isnan([*sizes, *vector.shape]).any():
        if vector.shape not in ((sum(sizes),), (sum(sizes), 1)):
            raise InputError(
                f"{role} must have one value for each of the {sum(sizes)} rows, but its shape is {vector.shape}"
            )
        return vector.rechunk({0: sizes})
    if vector.npartitions != data.npartitions:
        raise InputError(f"`{role}` has {vector.npartitions} partitions, but the data has {data.npartitions}")
    return vector
