"""Partitions that are matrices: chunks of a Dask array, or LIBSVM files."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from polyak.engine.rows import Dense, Rows, Sparse, frozen
from polyak.errors import InputError
from polyak.features.dataset import Dataset, Encoding, Roles
from polyak.features.matrix import LibsvmEncoding, attach, load_matrices, load_matrix
from polyak.io.arrays import MatrixBatch, counted_rows, one_per_row
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.io.spool import Spool


@dataclass(frozen=True)
class MatrixOutline:
    """What the partitions must agree on. It merges across them."""

    encoding: Encoding
    sparse: bool
    labels: np.ndarray | None
    stored: int
    groups: list[np.ndarray]  # each row's cluster as given, if there are clusters

    def merge(self, other: "MatrixOutline") -> "MatrixOutline":
        encoding, labels = self.encoding, self.labels
        if self.sparse != other.sparse:
            raise InputError("some chunks of X are dense and some are sparse; make them all one or the other")
        if (labels is None) != (other.labels is None):
            raise InputError("y holds numbers in some partitions and text in others")
        if labels is not None and other.labels is not None:
            labels = np.union1d(labels, other.labels)
        if isinstance(encoding, LibsvmEncoding) and isinstance(other.encoding, LibsvmEncoding):
            first = min(encoding.first_index, other.encoding.first_index)
            stop = max(own.first_index + own.width for own in (encoding, other.encoding))
            encoding = LibsvmEncoding(stop - first, first_index=first)
        elif encoding != other.encoding:
            raise InputError(f"some chunks of X have {encoding.width} columns and some have {other.encoding.width}")
        return MatrixOutline(encoding, self.sparse, labels, self.stored + other.stored, self.groups + other.groups)

    def conclude(self) -> tuple[Dataset, int, Callable[["MatrixDraft"], Block]]:
        """The dataset with one blank row as its source, the values stored, and what turns a draft into a block."""
        width = self.encoding.width
        blank: Rows = Dense(frozen(np.zeros((1, 0 if self.sparse else width))))
        if self.sparse:
            blank = Sparse(frozen([], np.float64), frozen([], np.uint32), frozen([0, 0], np.uint64), width)
        clusters = np.unique(np.concatenate(self.groups), return_inverse=True)[1] if self.groups else None
        notes = ["The indices start at 0."] if getattr(self.encoding, "first_index", 1) == 0 else []
        dataset = Dataset(MemorySource(Block(blank, frozen([0.0]))), self.encoding, self.labels, clusters, notes=notes)
        return dataset, self.stored, partial(_finished, self.encoding, self.labels)


class MatrixDraft:
    """A partition loaded as though it were all the data."""

    def __init__(self, dataset: Dataset, groups: list[np.ndarray]) -> None:
        assert dataset.source.resident is not None
        self.block, self.size = dataset.source.resident, dataset.source.size
        rows = self.block.rows
        self.outline = MatrixOutline(dataset.encoding, isinstance(rows, Sparse), dataset.labels, rows.stored, groups)

    def __sizeof__(self) -> int:
        return sizeof(self.block)


def draft_chunk(chunk: Any, roles: Roles) -> MatrixDraft | None:
    """None for a chunk that has no rows, or none with any weight."""
    size = chunk.shape[0]
    block, target = attach(Dense(np.empty((size, 0))), roles)
    kept: Any = slice(None) if target is None else counted_rows(block, target)
    if not size or not np.any(kept):
        return None
    groups = [] if roles.cluster is None else [one_per_row(roles.cluster, "cluster", size)[kept]]
    matrix = chunk.to_scipy_sparse() if hasattr(chunk, "to_scipy_sparse") else chunk  # from the `sparse` package
    return MatrixDraft(load_matrix(matrix, replace(roles, cluster=None)), groups)


def draft_libsvm(batches: Iterable[MatrixBatch], roles: Roles) -> MatrixDraft:
    return MatrixDraft(load_matrices(batches, roles, Spool(in_memory=True)), [])


def _finished(encoding: Encoding, labels: np.ndarray | None, draft: MatrixDraft) -> Block:
    block, own = draft.block, draft.outline
    if labels is not None and own.labels is not None and len(labels) != len(own.labels):
        block = block._replace(y=frozen(np.searchsorted(labels, own.labels)[block.y.astype(np.intp)], np.float64))
    if isinstance(own.encoding, LibsvmEncoding) and isinstance(encoding, LibsvmEncoding):
        assert isinstance(block.rows, Sparse)
        shift = own.encoding.first_index - encoding.first_index
        columns = frozen(block.rows.columns + shift) if shift else block.rows.columns
        block = block._replace(rows=block.rows._replace(columns=columns, width=encoding.width))
    return block
