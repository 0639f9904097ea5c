"""Partitions that are tables. Each is read once, and gets its columns when the surveys of all have been merged."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial

import numpy as np

from polyak.engine.rows import frozen
from polyak.features.dataset import Dataset, Roles
from polyak.features.learn import TableLoader
from polyak.features.survey import Findings, Survey
from polyak.io.batch import Batch
from polyak.io.block import Block
from polyak.io.source import MemorySource


class TableOutline:
    """What was learnt of the columns, without the rows. It merges across partitions."""

    def __init__(self, survey: Survey) -> None:
        self.survey = deepcopy(survey)

    def merge(self, other: "TableOutline") -> "TableOutline":
        self.survey.merge(other.survey)
        return self

    def conclude(self) -> tuple[Dataset, int, Callable[["TableDraft"], Block]]:
        """The dataset with one blank row as its source, the values stored, and what turns a draft into a block."""
        encoding, labels, clusters, dropped, notes, rows = found = self.survey.conclude()
        positions = [np.zeros(1, np.int32)] * len(encoding.factors)
        blank = encoding.rows(np.zeros((1, len(encoding.numbers))), positions, complete=True)
        dataset = Dataset(MemorySource(Block(blank, frozen([0.0]))), encoding, labels, clusters, dropped, notes)
        return dataset, blank.stored * rows, partial(_finished, found._replace(clusters=None))


class TableDraft:
    """A partition that needs no more parsing, with levels and labels still numbered in its own way."""

    def __init__(self, batches: Iterable[Batch], roles: Roles) -> None:
        loader = TableLoader(roles)
        self.pieces = [list(map(frozen, draft)) for draft in map(loader.add, batches) if draft is not None]
        self.survey = loader.finish()
        self.size = sum(len(numbers) for numbers, *_ in self.pieces)

    @property
    def outline(self) -> TableOutline:
        return TableOutline(self.survey)

    def __sizeof__(self) -> int:
        return sum(array.nbytes for piece in self.pieces for array in piece)


def _finished(found: Findings, draft: TableDraft) -> Block:
    finish = draft.survey.finisher(found)
    return Block.join([finish(index, piece) for index, piece in enumerate(draft.pieces)])
