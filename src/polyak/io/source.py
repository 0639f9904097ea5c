"""A repeatable source of row blocks. Sums add across blocks, so one `reduce` gives threads, files and clusters."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from polyak.engine.threads import in_parallel, thread_count, use_threads
from polyak.io.block import Block

T = TypeVar("T")

# Stored values in a block: enough to repay waking a thread, and few enough that Ctrl-C is heard between blocks.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 150_000, 16_000_000
_TOTALS_BYTES = 100 << 20  # for the threads' own totals, so that memory does not grow with the cores
_FEW = 1000  # random numbers that are kept, as seeding a generator is a noticeable part of a small fit
_ROW_WORK = 8  # what a row costs besides its values
_SHUFFLED_VALUES = 1_000_000  # gathered at once, which hides the cost of a call and takes little memory


def add_up(a: Any, b: Any) -> Any:
    """Return a + b, field by field for tuples. Lists are joined and None stays None."""
    if isinstance(a, tuple):
        fields = map(add_up, a, b)
        return type(a)(*fields) if hasattr(a, "_fields") else tuple(fields)
    return None if a is None else a + b


class Source(ABC):
    """Rows that can be read any number of times, always in the same order."""

    size: int  # rows
    width: int  # columns
    stored: int  # values kept, which is what one pass costs
    resident: Block | None = None  # all the rows, if they are in this process's memory
    sequential = True  # whether `blocks` and `shuffled` can bring the rows here

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """Yield every row once, in order."""

    @abstractmethod
    def shuffled(self, rng: np.random.Generator) -> Iterator[Block]:
        """Yield every row once, in a random order, however the rows are sorted."""

    @abstractmethod
    def map(self, change: Callable[[Block], Block]) -> "Source":
        """Return the same rows with a change, such as a recoded target, made to each block."""

    @abstractmethod
    def where(self, keep: Callable[[Block], np.ndarray]) -> "Source":
        """Return a copy of the rows that `keep` marks in each block, numbered afresh. It must mark some row."""

    def reduce(self, task: Callable[[Block], T], combine: Callable[[T, T], T] = add_up) -> T:
        """Combine task(block) over all blocks in one pass. Tasks must pickle, as they may run in another process."""
        return functools.reduce(combine, in_parallel(task, self.blocks()))

    def accumulate(self, new: Callable[[], T], add: Callable[[T, Block], Any], combine: Callable[[T, T], T]) -> T:
        """One pass for a total that is too large to make afresh for each block. Each thread adds to one of its own."""
        totals = {0: new()}
        threads = min(thread_count(), max(2, _TOTALS_BYTES // max(getattr(totals[0], "nbytes", 0), 1)))

        def add_next(numbered: tuple[int, Block]) -> None:
            thread = numbered[0] % threads  # `in_parallel` finishes each round of blocks before it starts the next
            if thread not in totals:
                totals[thread] = new()
            add(totals[thread], numbered[1])

        with use_threads(threads):
            deque(in_parallel(add_next, enumerate(self.blocks())), 0)
        return functools.reduce(combine, (totals[thread] for thread in sorted(totals)))

    def sample(self, size: int, seed: int) -> Block:
        """Return about `size` rows, drawn evenly from the whole source and held in memory."""
        return Block.join(self.reduce(functools.partial(_sample, size / self.size, seed)))

    def close(self) -> None:  # noqa: B027  (most sources hold nothing)
        """Release temporary files."""


class MemorySource(Source):
    """Rows in memory or in a memory-mapped array. Its blocks are views."""

    resident: Block

    def __init__(self, block: Block) -> None:
        self.resident = block
        self.size, self.width = block.rows.shape
        self.stored = block.rows.stored

    def blocks(self) -> Iterator[Block]:
        if (count := self._block_count()) <= 1:
            return iter([self.resident])
        cuts = (self.size * k // count for k in range(count + 1))
        return (self.resident.between(start, stop) for start, stop in pairwise(cuts))

    def reduce(self, task: Callable[[Block], T], combine: Callable[[T, T], T] = add_up) -> T:
        return task(self.resident) if self._block_count() <= 1 else super().reduce(task, combine)

    def shuffled(self, rng: np.random.Generator) -> Iterator[Block]:
        order = rng.permutation(self.size)
        step = max(1, _SHUFFLED_VALUES * self.size // max(self.stored, self.size))
        for start in range(0, self.size, step):
            yield self.resident.take(order[start : start + step])._replace(first=start)

    def map(self, change: Callable[[Block], Block]) -> "MemorySource":
        return MemorySource(change(self.resident))

    def where(self, keep: Callable[[Block], np.ndarray]) -> "MemorySource":
        return MemorySource(self.resident.where(keep))

    def sample(self, size: int, seed: int) -> Block:
        return _sample(size / self.size, seed, self.resident)[0]

    def _block_count(self) -> int:
        work = self.stored + _ROW_WORK * self.size
        threads = min(thread_count(), work // _SMALLEST_BLOCK) if work >= _SMALLEST_BLOCK else 1
        return min(threads * -(-work // (threads * _LARGEST_BLOCK)), self.size)


def _sample(share: float, seed: int, block: Block) -> list[Block]:
    """Return one row at random from each stretch of 1/share rows."""
    if share >= 1:
        return [block]
    cuts = (np.arange(int(share * block.size) + 2) / share).astype(np.int64)
    picks = cuts[:-1] + (_draws(seed, block.first, len(cuts) - 1) * (cuts[1:] - cuts[:-1])).astype(np.int64)
    return [block.take(picks[picks < block.size])]


def _draws(seed: int, first: int, count: int) -> np.ndarray:
    return _few_draws(seed, first)[:count] if count <= _FEW else np.random.default_rng([seed, first]).random(count)


@functools.lru_cache(maxsize=8)
def _few_draws(seed: int, first: int) -> np.ndarray:
    return np.random.default_rng([seed, first]).random(_FEW)
