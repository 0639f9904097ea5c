"""A source whose blocks lie on Dask workers."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from distributed import Client, Future

from polyak.engine.rows import Rows, frozen
from polyak.errors import InputError, PolyakError
from polyak.io.block import Block
from polyak.io.cluster.rounds import on_each, one_round
from polyak.io.source import MemorySource, Source, add_up

T = TypeVar("T")
Change = Callable[[Block], Block]


class ClusterSource(Source):
    """Each future is a block with at least one row. Tasks go to the rows, and only their results come back."""

    sequential = False

    def __init__(self, client: Client, held: list[Future], size: int, stored: int, example: Rows) -> None:
        """`example` is any one row stored as the blocks' are. It shows what a change does to the columns."""
        self.size, self.width, self.stored = size, example.shape[1], stored
        self._client, self._held = client, held
        self._example = Block(example, frozen(np.zeros(1)))
        self._changes: tuple[Change, ...] = ()

    def reduce(self, task: Callable[[Block], T], combine: Callable[[T, T], T] = add_up) -> T:
        return self._round(partial(_on_partition, self._changes, task, combine), combine)

    def accumulate(self, new: Callable[[], T], add: Callable[[T, Block], Any], combine: Callable[[T, T], T]) -> T:
        return self._round(partial(_total_of_partition, self._changes, new, add), combine)

    def map(self, change: Change) -> "ClusterSource":
        changed = copy(self)
        changed._changes, changed._example = (*self._changes, change), change(self._example)
        changed.width = changed._example.rows.shape[1]
        changed.stored += self.size * (changed._example.rows.stored - self._example.rows.stored)
        return changed

    def where(self, keep: Callable[[Block], np.ndarray]) -> "ClusterSource":
        kept = on_each(self._client, "where", partial(_kept_rows, self._changes, keep), self._held)
        sizes, stored = one_round(self._client, kept, lambda block: ([block.size], block.rows.stored), add_up)
        places = zip(kept, accumulate(sizes, initial=0), sizes, strict=False)
        filled = zip(*((block, first) for block, first, size in places if size), strict=True)
        held = on_each(self._client, "rows", lambda block, first: block._replace(first=first), *filled)
        return ClusterSource(self._client, held, sum(sizes), stored, self._example.rows)

    def blocks(self) -> Iterator[Block]:
        # Steps in sequence would keep one worker busy at a time, and averaging the workers' own models is wrong
        # whenever their partitions differ.
        raise InputError(
            "this fit would visit the rows one after another, which the workers of a cluster cannot share: "
            "leave `method` and `inference` at their defaults, or drop `client`"
        )

    def shuffled(self, rng: np.random.Generator) -> Iterator[Block]:
        return self.blocks()

    def close(self) -> None:
        self._held.clear()  # shared with every source mapped from this one

    def _round(self, task: Callable[[Block], T], combine: Callable[[T, T], T]) -> T:
        if not self._held:
            raise PolyakError("the rows on the cluster have been released")
        return one_round(self._client, self._held, task, combine)


def _on_partition(
    changes: tuple[Change, ...], task: Callable[[Block], T], combine: Callable[[T, T], T], whole: Block
) -> T:
    """Work block by block, so that a task's temporary arrays stay small however large the partition."""

    def changed_task(block: Block) -> T:
        for change in changes:
            block = change(block)
        return task(block)

    return MemorySource(whole).reduce(changed_task, combine)


def _total_of_partition(
    changes: tuple[Change, ...], new: Callable[[], T], add: Callable[[T, Block], Any], whole: Block
) -> T:
    total = new()
    _on_partition(changes, partial(add, total), lambda first, _: first, whole)  # a worker's task has one thread
    return total


def _kept_rows(changes: tuple[Change, ...], keep: Callable[[Block], np.ndarray], whole: Block) -> Block:
    return Block.join(_on_partition(changes, lambda block: [block.where(keep)], add_up, whole))
