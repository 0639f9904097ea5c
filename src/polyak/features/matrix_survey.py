"""Learning about a matrix from its batches, in the way that `Survey` learns about a table."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from polyak.engine.rows import Dense, Rows, Sparse, frozen
from polyak.errors import InputError
from polyak.features.dataset import Findings, Roles, cluster_labels
from polyak.features.matrix import LibsvmEncoding, MatrixEncoding, attached, number_groups, refuse_named_options
from polyak.io.arrays import MatrixBatch, code_target, counted_rows, one_per_row
from polyak.io.block import Block
from polyak.io.reading import Layout
from polyak.io.spool import Finisher

_PIECE_VALUES = 1_000_000  # small batches are joined into drafts of this size, which hides the cost of a call


class MatrixSurvey:
    """It holds no rows, and surveys of separate parts of a matrix can be merged."""

    def __init__(
        self, batches: Iterable[MatrixBatch], roles: Roles, keep: Callable[[Sequence[np.ndarray]], None]
    ) -> None:
        """Pass the drafts to `keep`: the arrays of the rows, then the target, the weights and the offsets."""
        refuse_named_options(roles)
        self.forms: set[tuple[bool, int | None, bool]] = set()  # sparse or not, the width unless LIBSVM, numeric or not
        self.labels: dict[Any, int] = {}  # in order of arrival
        self.rows = self.stored = self.width = 0
        self.first_index, self.layout = 1, Layout()
        self.notes: list[str] = []
        counted: list[np.ndarray] = []
        held: list[Block] = []
        waiting = 0
        for batch, block, target in attached(batches, roles):
            if target is None:
                raise InputError("there is no target: make each batch a pair (X, y)")
            wanted = counted_rows(block, target)
            counted += [wanted] * (roles.cluster is not None)
            self._notice(batch)
            if wanted.any():
                block = block if wanted.all() else block.take(np.flatnonzero(wanted))
                held.append(self._labelled(block, target[wanted], bool(batch.origin)))
                waiting += block.rows.stored + block.size
            if waiting >= _PIECE_VALUES:
                keep(_draft(held))
                held, waiting = [], 0
        if held:
            keep(_draft(held))
        masks = [np.concatenate(counted)] if counted else []
        self.groups = [[one_per_row(way, "cluster", len(mask))[mask] for way in roles.clusters] for mask in masks]

    def merge(self, other: "MatrixSurvey") -> None:
        """Take over what a survey of the rows that follow has learnt."""
        self._agree(other.forms)
        self.labels |= {label: len(self.labels) + k for k, label in enumerate(other.labels.keys() - self.labels.keys())}
        self.rows, self.stored = self.rows + other.rows, self.stored + other.stored
        self.width, self.first_index = max(self.width, other.width), min(self.first_index, other.first_index)
        self.groups += other.groups
        self.notes += other.notes

    def conclude(self) -> Findings:
        if not self.rows:
            raise InputError("there are no rows, or none with a positive weight")
        ((_, width, _),) = self.forms
        encoding = (
            LibsvmEncoding(self.width - self.first_index, self.first_index) if width is None else MatrixEncoding(width)
        )
        labels = code_target(np.array(list(self.labels)))[1] if self.labels else None
        clusters = cluster_labels([number_groups(np.concatenate(way)) for way in zip(*self.groups, strict=True)])
        notes = self.notes + ["The indices start at 0."] * (self.first_index == 0)
        return Findings(encoding, labels, clusters, 0, notes, self.rows)

    def finisher(self, found: Findings) -> Finisher:
        """Make blocks of this survey's drafts. `found` may come from a merger."""
        shift = getattr(found.encoding, "first_index", 0)
        recode = None if found.labels is None else np.searchsorted(found.labels, list(self.labels)).astype(np.float64)

        def finished(index: int, arrays: Sequence[np.ndarray]) -> Block:
            values, *places, y, weights, offsets = arrays
            rows: Rows = Dense(values)
            if places:
                rows = Sparse(
                    values, frozen(places[0] - shift) if shift else places[0], places[1], found.encoding.width
                )
            return Block(rows, y if recode is None else frozen(recode[y.astype(np.intp)]), weights, offsets)

        return finished

    def storage(self, found: Findings) -> tuple[int, Rows]:
        """Count the values that the rows keep, and make a blank row that is stored as they are."""
        ((is_sparse, _, _),) = self.forms
        if not is_sparse:
            return self.stored, Dense(frozen(np.zeros((1, self.width))))
        starts = frozen([0, 0], np.uint64)
        return self.stored, Sparse(frozen([], np.float64), frozen([], np.uint32), starts, found.encoding.width)

    def _notice(self, batch: MatrixBatch) -> None:
        """Rows of no weight still show how the columns are numbered."""
        self.width, self.layout = max(self.width, batch.rows.shape[1]), batch.layout
        self.notes += batch.notes
        if batch.origin and isinstance(batch.rows, Sparse) and not batch.rows.columns.all():
            self.first_index = 0

    def _labelled(self, block: Block, target: np.ndarray, is_libsvm: bool) -> Block:
        y, names = code_target(target)
        if names is not None:
            codes = [self.labels.setdefault(name, len(self.labels)) for name in names.tolist()]
            y = np.array(codes, np.float64)[y.astype(np.intp)]
        self._agree({(isinstance(block.rows, Sparse), None if is_libsvm else block.rows.shape[1], names is None)})
        self.rows, self.stored = self.rows + block.size, self.stored + block.rows.stored
        return block._replace(y=y)

    def _agree(self, forms: set[tuple[bool, int | None, bool]]) -> None:
        self.forms |= forms
        if len(self.forms) > 1:
            raise InputError("every batch must match the first in its width, its storage and the type of its y")


def _draft(blocks: list[Block]) -> list[np.ndarray]:
    block = Block.join(blocks)
    return [*block.rows[:3], block.y, block.weights, block.offsets]
