"""Partitions that are tables. Each is read once, and gets its columns when the surveys of all have been merged."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from polyak.engine.rows import Dense, frozen
from polyak.errors import InputError
from polyak.features.columns import Kind
from polyak.features.dataset import Dataset, Roles
from polyak.features.encoding import Factor, TableEncoding
from polyak.features.learn import TableLoader, check_options, encoded_rows
from polyak.features.load import split_roles
from polyak.features.survey import Survey
from polyak.features.tallies import LevelTally
from polyak.io.batch import Batch, listing
from polyak.io.block import Block
from polyak.io.source import MemorySource, Source
from polyak.io.spool import Finisher, Spool


class _Pieces(Spool):
    """Keeps its pieces for the caller. Dask moves them to disk if memory runs short."""

    def __init__(self) -> None:
        self.pieces: list[Sequence[np.ndarray]] = []

    def add(self, arrays: Sequence[np.ndarray]) -> None:
        self.pieces.append([frozen(array) for array in arrays])

    def finish(self, finisher: Finisher) -> Source:
        return MemorySource(Block(Dense(np.empty((0, 0))), np.empty(0)))


class TableOutline:
    """What was learnt of the columns, without the rows. It merges across partitions."""

    def __init__(self, loader: TableLoader) -> None:
        assert loader.survey is not None
        roles, _ = split_roles(loader.roles)
        self.learnt = TableLoader(roles, _Pieces())
        self.learnt.survey = Survey(loader.survey.names, roles)
        self.kinds: dict[str, Kind] = {name: column.kind for name, column in loader.survey.columns.items()}
        if loader.reader.target is not None:
            self.kinds[loader.reader.names["target"]] = loader.reader.target.kind
        self.disputed: set[str] = set()  # columns whose kind in some partition is not their kind in the first
        self._absorb(loader)

    def merge(self, other: "TableOutline") -> "TableOutline":
        assert self.learnt.survey is not None and other.learnt.survey is not None
        if odd := set(self.learnt.survey.names) ^ set(other.learnt.survey.names):
            raise InputError(f"some partitions have columns that others lack: {listing(sorted(odd))}; see `drop`")
        self.disputed |= other.disputed
        self.disputed |= {name for name, kind in other.kinds.items() if self.kinds.setdefault(name, kind) != kind}
        if not self.disputed:
            self._absorb(other.learnt)
        return self

    def conclude(self) -> tuple[Dataset, int, Callable[["TableDraft"], Block]]:
        """The dataset with one blank row as its source, the values stored, and what turns a draft into a block."""
        if self.disputed:
            raise InputError(
                f"column {min(self.disputed)!r} is not written the same way in all partitions: "
                "list it under `categorical` or `numeric`"
            )
        dataset = self.learnt.finish()
        encoding = dataset.encoding
        assert isinstance(encoding, TableEncoding) and self.learnt.survey is not None
        positions = [np.array([len(factor.levels) - 1]) for factor in encoding.factors]
        blank = encoding.rows(np.zeros((1, len(encoding.measures))), positions, complete=True)
        dataset.source = MemorySource(Block(blank, frozen([0.0])))
        return dataset, blank.stored * self.learnt.survey.rows, partial(_finished, encoding, dataset.labels)

    def _absorb(self, other: TableLoader) -> None:
        own = self.learnt
        assert own.survey is not None and other.survey is not None
        own.survey.merge(other.survey)
        own.labels.merge(other.labels)
        if other.clusters:
            own.clusters.append(own.groups.code(other.groups.values())[np.concatenate(other.clusters)])
        own.reader.target = own.reader.target or other.reader.target
        own.reader.rows += other.reader.rows
        own.dropped += other.dropped
        own.notes += other.notes


class TableDraft:
    """A partition that needs no more parsing, with levels and labels still numbered in its own way."""

    def __init__(self, batches: Iterable[Batch], roles: Roles) -> None:
        check_options(roles)
        self.spool = _Pieces()
        self.loader = TableLoader(roles, self.spool)
        for batch in batches:
            self.loader.add(batch)
        self.loader.reader.finish()
        self.size = sum(len(numbers) for numbers, *_ in self.spool.pieces)

    @property
    def outline(self) -> TableOutline:
        return TableOutline(self.loader)

    def __sizeof__(self) -> int:
        return sum(array.nbytes for piece in self.spool.pieces for array in piece)


def _finished(encoding: TableEncoding, labels: np.ndarray | None, draft: TableDraft) -> Block:
    """Levels are matched by their text, since a draft that Dask recomputes may number them differently."""
    loader, blocks = draft.loader, []
    assert loader.survey is not None
    positions = {}
    for factor in encoding.factors:
        tally = loader.survey.levels.get(factor.columns) or LevelTally(factor.hash_bits, pairs=len(factor.columns) == 2)
        levels = factor.levels_of(tally.vocabulary.values()) if factor.hash_bits is None else tally.levels()
        positions[factor.columns] = factor.positions(levels)
    recode = None
    if encoding.text_target and labels is not None:
        classes = Factor(("",), tuple(labels.tolist()))
        recode = classes.positions(classes.levels_of(loader.labels.vocabulary.values())).astype(np.float64)
    for layout, (numbers, codes, y, weights, offsets) in zip(loader.layouts, draft.spool.pieces, strict=True):
        rows = encoded_rows(encoding, positions, *layout, numbers, codes)
        blocks.append(Block(rows, y if recode is None else frozen(recode[y.astype(np.intp)]), weights, offsets))
    return Block.join(blocks)
