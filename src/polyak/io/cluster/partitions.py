"""From what the user passed to partitions, each with its share of the targets, weights and so on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from dask import is_dask_collection
from distributed import Client

from polyak.errors import InputError
from polyak.io.files.paths import STDIN, expand
from polyak.io.read import is_path


def partitions(data: Any, vectors: dict[str, Any], client: Client) -> list[Sequence[Any]]:
    """A list of the partitions of `data`, then a matching one for each vector. They hold paths or futures."""
    if not is_dask_collection(data):
        return [_files(data, vectors)]
    if hasattr(data, "chunks"):
        if data.ndim != 2:
            raise InputError(f"X must have two dimensions, rows by columns, but its shape is {data.shape}")
        data = data.rechunk({1: -1})
    elif not hasattr(type(data), "columns"):
        raise InputError(f"a cluster reads Dask arrays, Dask frames and files, not a {type(data).__name__}")
    collections = [data, *(_aligned(role, vector, data) for role, vector in vectors.items())]
    # Optimised apart, X and y would each rerun what they share. After a shuffle their rows might then not match.
    pieces = [piece for whole in collections for piece in np.ravel(whole.to_delayed(optimize_graph=not vectors))]
    futures, count = client.compute(pieces, optimize_graph=False), data.npartitions
    return [futures[start : start + count] for start in range(0, len(futures), count)]


def _files(data: Any, vectors: dict[str, Any]) -> list[str]:
    names = [data] if is_path(data) else data
    if not (isinstance(names, list | tuple) and names and all(map(is_path, names))):
        raise InputError(
            f"with `client`, the data must be a Dask array, a Dask frame or files, not a {type(data).__name__}: "
            "rows that are already in this process are fitted sooner without a cluster"
        )
    for role in vectors:
        raise InputError(f"the workers read the files, so `{role}` must be the name of a column in them")
    if STDIN in (files := expand(names)[0]):
        raise InputError("the workers of a cluster cannot read this process's standard input")
    return [str(Path(file).absolute()) for file in files]  # a worker has a working folder of its own


def _aligned(role: str, vector: Any, data: Any) -> Any:
    """The vector as a Dask collection with the partitions of `data`."""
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
