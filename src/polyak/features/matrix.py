"""Columns known only by position: a matrix in memory, LIBSVM files, or an iterator of (X, y) pairs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyak.engine.rows import Rows, Sparse, frozen
from polyak.errors import InputError
from polyak.features.dataset import VECTORS, Dataset, Encoding, Roles, cluster_labels
from polyak.io.arrays import (
    MatrixBatch,
    check_finite,
    code_target,
    counted_rows,
    for_each_row,
    gaps_in,
    is_constant,
    matrix_rows,
    one_per_row,
    refuse_rows,
    row_vector,
)
from polyak.io.block import ABSENT, Block
from polyak.io.source import MemorySource

_SPARSEST_IDS = 4  # possible ids a row, up to which a table of them all is cheap
_FOR_TABLES = (
    "formula",
    "drop",
    "categorical",
    "numeric",
    "interactions",
    "hash_bits",
    "decimal",
    "na_values",
    "date_format",
)


@dataclass(frozen=True)
class MatrixEncoding(Encoding):
    """Columns known only by position."""

    width: int

    def names(self) -> list[str]:
        return [f"x{j}" for j in range(self.width)]

    def encode(self, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
        rows = matrix_rows(data)
        if rows.shape[1] != self.width:
            raise InputError(f"X has {rows.shape[1]} columns, but the model was fitted on {self.width}")
        yield attach(rows, roles)

    def to_state(self) -> dict[str, Any]:
        return {"kind": "matrix", "width": self.width}


@dataclass(frozen=True)
class LibsvmEncoding(MatrixEncoding):
    """Remembers whether indices started at 0 or 1, which a file of new rows may not show."""

    first_index: int = 1

    def to_state(self) -> dict[str, Any]:
        return {"kind": "libsvm", "width": self.width, "first_index": self.first_index}


def load_matrix(data: Any, roles: Roles) -> Dataset:
    """Make a dataset over the caller's own memory. Only leaving out rows of no weight or exposure forces a copy."""
    refuse_named_options(roles)
    if roles.target is None:
        raise InputError("there is no target: pass y")
    block, target = attach(matrix_rows(data), roles)
    assert target is not None
    groups = [one_per_row(way, "cluster", block.size) for way in roles.clusters]
    if (len(block.weights) or len(block.offsets)) and not (counted := counted_rows(block, target)).all():
        kept = np.flatnonzero(counted)
        if not len(kept):
            raise InputError("all weights are zero" if roles.exposure is None else "no row has weight and exposure")
        check_finite(block)
        block, target, groups = block.take(kept), target[kept], [own[kept] for own in groups]
    y, labels = code_target(target)
    if labels is not None and (declared := _declared_levels(roles.target)):
        ranks = np.argsort(np.argsort([declared.index(label) for label in labels.tolist()]))
        y, labels = frozen(ranks[y.astype(np.intp)], np.float64), labels[np.argsort(ranks)]
    clusters = cluster_labels(list(map(number_groups, groups)))
    return Dataset(MemorySource(block._replace(y=y)), MatrixEncoding(block.rows.shape[1]), labels, clusters)


def _declared_levels(target: Any) -> list[str]:
    """Return the levels of a pandas category or a Polars Enum of text, whose order says which class is the event."""
    levels: Any = getattr(getattr(target, "dtype", None), "categories", None)
    return list(levels) if hasattr(levels, "to_list") and all(isinstance(level, str) for level in levels) else []


def refuse_named_options(roles: Roles) -> None:
    for option in _FOR_TABLES:
        if getattr(roles, option) not in (None, (), []):
            raise InputError(f"`{option}` needs named columns, which a matrix or a LIBSVM file lacks: pass a table")


def number_groups(groups: np.ndarray) -> np.ndarray:
    """Number the clusters from 0."""
    refuse_rows(gaps_in(groups), groups, "every row needs a cluster")
    if groups.dtype.kind == "i" and len(groups) and groups.min() >= 0 and groups.max() < _SPARSEST_IDS * len(groups):
        return (np.cumsum(np.bincount(groups) > 0) - 1)[groups]  # which needs no sort
    return np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1]


def attach(rows: Rows, roles: Roles) -> tuple[Block, np.ndarray | None]:
    """Join rows to the weights and offsets that `roles` holds as arrays. The target is returned as given."""
    size = rows.shape[0]
    weights = offsets = ABSENT
    if roles.weights is not None:
        weights = row_vector(roles.weights, "weights", size)
        refuse_rows(weights < 0, weights, "weights must not be negative")
    if roles.offset is not None:
        offsets = row_vector(for_each_row(roles.offset, size), "offset", size)
    if roles.exposure is not None:
        exposure = row_vector(for_each_row(roles.exposure, size), "exposure", size)
        refuse_rows(exposure < 0, exposure, "exposure must not be negative")
        with np.errstate(divide="ignore"):
            offsets = frozen(np.log(exposure) + (offsets if len(offsets) else 0))
    target = None if roles.target is None else one_per_row(roles.target, "y", size)
    return Block(rows, frozen(np.zeros(size)), weights, offsets), target


def encode_matrices(
    encoding: Encoding, batches: Iterable[MatrixBatch], roles: Roles
) -> Iterator[tuple[Block, np.ndarray | None]]:
    first_index = getattr(encoding, "first_index", None)
    for batch, block, target in attached(batches, roles):
        rows = block.rows
        if batch.origin and isinstance(rows, Sparse):
            first_index = _shown_base(rows, batch.origin, encoding.width) if first_index is None else first_index
            if rows.columns.min(initial=1) < first_index:
                raise InputError(f"{batch.origin} has the index 0, but the indices of earlier rows started at 1")
            block = _cropped(block, rows, first_index, encoding.width)
        elif rows.shape[1] != encoding.width:
            raise InputError(f"a batch has {rows.shape[1]} columns, but the model was fitted on {encoding.width}")
        yield block, target


def attached(batches: Iterable[MatrixBatch], roles: Roles) -> Iterator[tuple[MatrixBatch, Block, np.ndarray | None]]:
    """Yield each batch with its share of the arrays in `roles`."""
    given = {role: getattr(roles, role) for role in VECTORS if getattr(roles, role) is not None}
    for role, value in given.items():
        if isinstance(value, str):
            raise InputError(f"`{role}` names the column {value!r}, but matrices and LIBSVM files have no names")
    arrays = {role: np.atleast_1d(value) for role, value in given.items() if not is_constant(role, value)}
    stop = 0
    for batch in batches:
        start, stop = stop, stop + batch.rows.shape[0]
        if batch.target is not None and "target" in arrays:
            raise InputError("the rows come with their own labels, so no other target can be given")
        if any(len(array) < stop for array in arrays.values()):
            break
        share: dict[str, Any] = {"target": batch.target, **{role: a[start:stop] for role, a in arrays.items()}}
        block, target = attach(batch.rows, replace(roles, **share))
        yield batch, block._replace(first=start), target
    for role, array in arrays.items():
        if len(array) != stop:
            raise InputError(
                f"{role} has {len(array)} values, but there are {'more' if len(array) < stop else stop} rows"
            )


def _shown_base(rows: Sparse, origin: str, width: int) -> int:
    """A fit on a matrix settles no first index, so the file must prove its own."""
    if rows.columns.all() and rows.columns.max(initial=0) != width:
        raise InputError(
            f"the indices of {origin} may start at 0 or at 1, and the model was not fitted on a LIBSVM file: "
            "pass a matrix, such as scikit-learn's load_svmlight_file gives with `zero_based` and `n_features`"
        )
    return int(rows.columns.all())


def _cropped(block: Block, rows: Sparse, first_index: int, width: int) -> Block:
    """Turn indices into columns. Those beyond the model's width were never fitted, so they contribute nothing."""
    columns = rows.columns - np.uint32(first_index)
    known = columns < width
    starts = np.concatenate([[0], np.cumsum(known)])[rows.starts]
    kept = Sparse(frozen(rows.values[known]), frozen(columns[known]), frozen(starts, np.uint64), width)
    lost = np.flatnonzero(~known & (rows.values != 0)).astype(np.uint64)
    return block._replace(rows=kept, cropped=np.searchsorted(rows.starts, lost, "right") - 1)
