"""Where parsed rows wait between passes: in memory while they are few, and then in a private binary file.

The file has no name, so the system reclaims it however the process ends. It is mapped once and its blocks are views,
which makes a pass free of copies. Pages that have been read count towards the process's memory until they are handed
back, so passes hand them back as they go; they stay in the system's file cache.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import IO, Any, NamedTuple

import numpy as np

from polyak.engine.rows import frozen
from polyak.engine.threads import in_parallel
from polyak.errors import PolyakError
from polyak.io.block import Block
from polyak.io.source import MemorySource, Source

MEMORY_BUDGET = 96 << 20  # bytes; joining the pieces needs as much again for a moment
_RESIDENT = 48 << 20  # bytes read between two releases of pages
# A shuffle mixes a buffer of stretches, which are drawn evenly from the whole file.
_STRETCH, _BUFFER = 96 << 10, 32 << 20
_MAPPED_STRETCHES = 16  # read between two releases, since the system maps far more than a stretch at each touch
_ALIGNMENT = 64  # a cache line

Finisher = Callable[[int, Sequence[np.ndarray]], Block]


class _Slot(NamedTuple):
    """Where an array lies in the file."""

    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def view(self, pages: mmap.mmap) -> np.ndarray:
        return frozen(np.ndarray(self.shape, self.dtype, pages, self.offset))


class Spool:
    """Collects pieces, each a list of arrays, and turns them into a source once their meaning is settled."""

    def __init__(self, *, in_memory: bool = False) -> None:
        self._budget = np.inf if in_memory else MEMORY_BUDGET
        self._held: list[Sequence[np.ndarray]] = []
        self._file: IO[bytes] | None = None
        self._slots: list[list[_Slot]] = []
        self._end = 0

    def add(self, arrays: Sequence[np.ndarray]) -> None:
        self._held.append([frozen(array) for array in arrays])
        self._budget -= sum(array.nbytes for array in arrays)
        while self._budget < 0 and self._held:
            self._slots.append([self._write(array) for array in self._held.pop(0)])

    def pieces(self) -> Iterator[Sequence[np.ndarray]]:
        """Go over the pieces as they were added."""
        if self._file is None:
            yield from self._held
            return
        pages = self._map()
        for slots in self._slots:
            yield [slot.view(pages) for slot in slots]
            _release(pages)

    def finish(self, finisher: Finisher) -> Source:
        """Return the blocks that `finisher` makes of each piece, given its number and its arrays."""
        if self._file is None:
            held, self._held = dict(enumerate(self._held)), []  # each is let go as soon as it is finished
            return MemorySource(Block.join(list(in_parallel(lambda k: finisher(k, held.pop(k)), range(len(held))))))
        pages = self._map()
        drafts = [[slot.view(pages) for slot in slots] for slots in self._slots]
        finished: list[tuple[Any, list[Any]]] = []
        for index, block in enumerate(in_parallel(lambda index: finisher(index, drafts[index]), range(len(drafts)))):
            finished.append((type(block.rows), self._rewrite([*block.rows, *block[1:4]], drafts[index], index)))
            _release(pages)
        pages, blocks, first = self._map(), [], 0
        for storage, fields in finished:
            *rows, y, weights, offsets = (f.view(pages) if isinstance(f, _Slot) else f for f in fields)
            blocks.append(Block(storage(*rows), y, weights, offsets, first))
            first += len(y)
        self.close()  # the mapping keeps the file alive
        return CachedSource(_Cache(blocks, pages))

    def close(self) -> None:
        self._held.clear()
        if self._file is not None:
            self._file.close()

    def _rewrite(self, fields: list[Any], draft: list[np.ndarray], index: int) -> list[Any]:
        """Return slots for a finished block's arrays. Most are the draft's own, or fit where a spent one lay."""
        slots = {id(array): slot for array, slot in zip(draft, self._slots[index], strict=True)}
        arrays = [field for field in fields if isinstance(field, np.ndarray)]
        spare = [old for old in draft if not any(np.may_share_memory(old, array) for array in arrays)]

        def store(array: np.ndarray) -> _Slot:
            for old in draft:
                if old.__array_interface__ == array.__array_interface__:
                    return slots[id(old)]
            fitting = [k for k, old in enumerate(spare) if old.nbytes >= array.nbytes > 0]
            best = min(fitting, key=lambda k: spare[k].nbytes, default=None)
            return self._write(array, None if best is None else slots[id(spare.pop(best))].offset)

        return [store(field) if isinstance(field, np.ndarray) else field for field in fields]

    def _write(self, array: np.ndarray, offset: int | None = None) -> _Slot:
        if not array.size:
            return _Slot(0, array.dtype, array.shape)
        if offset is None:
            offset = -(-self._end // _ALIGNMENT) * _ALIGNMENT
            self._end = offset + array.nbytes
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="polyak-", buffering=0)  # noqa: SIM115
            self._file.seek(offset)
            content = array.data.cast("B")
            while content:
                content = content[self._file.write(content) :]
        except OSError as error:
            raise PolyakError(
                f"cannot write the cache of parsed rows in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a folder with more room"
            ) from None
        return _Slot(offset, array.dtype, array.shape)

    def _map(self) -> mmap.mmap:
        assert self._file is not None
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)


class _Cache:
    """The blocks of one file, shared by a source and all that are mapped from it."""

    def __init__(self, blocks: list[Block], pages: mmap.mmap) -> None:
        self.blocks = blocks
        self.pages: mmap.mmap | None = pages
        self.size, self.width = sum(block.size for block in blocks), blocks[0].rows.shape[1]
        self.stored = sum(block.rows.stored for block in blocks)
        self.release()

    def opened(self) -> list[Block]:
        if self.pages is None:
            raise PolyakError("the cache of parsed rows has been closed")
        return self.blocks

    def release(self) -> None:
        if self.pages is not None:
            _release(self.pages)


class CachedSource(Source):
    """Rows replayed from a spool's file."""

    def __init__(self, cache: _Cache, changes: tuple[Callable[[Block], Block], ...] = ()) -> None:
        self._cache, self._changes = cache, changes
        self.size, self.width, self.stored = cache.size, cache.width, cache.stored
        if changes:  # which may alter the columns
            before, after = cache.blocks[0].between(0, 1).rows, self._changed(cache.blocks[0].between(0, 1)).rows
            self.width = after.shape[1]
            self.stored = max(self.stored + self.size * (after.stored - before.stored), self.size)

    def blocks(self) -> Iterator[Block]:
        touched = 0
        for block in self._cache.opened():
            if (touched := touched + _bytes(block)) > _RESIDENT:
                self._cache.release()
                touched = _bytes(block)
            yield self._changed(block)
        self._cache.release()

    def shuffled(self, rng: np.random.Generator) -> Iterator[Block]:
        blocks, first = self._cache.opened(), 0
        for stretches in _deal(blocks, rng):
            gathered = []
            for start in range(0, len(stretches), _MAPPED_STRETCHES):
                group = stretches[start : start + _MAPPED_STRETCHES].tolist()
                gathered.append(Block.join([self._changed(blocks[k].between(a, b)) for k, a, b in group]))
                self._cache.release()
            buffer = MemorySource(Block.join(gathered))
            del gathered
            for block in buffer.shuffled(rng):
                yield block._replace(first=first + block.first)
            first += buffer.size
            del buffer

    def map(self, change: Callable[[Block], Block]) -> "CachedSource":
        return CachedSource(self._cache, (*self._changes, change))

    def where(self, keep: Callable[[Block], np.ndarray]) -> Source:
        forms: list[tuple[Any, list[int]]] = []  # each block's storage, and the width that follows its arrays

        def rebuilt(index: int, arrays: Sequence[np.ndarray]) -> Block:
            (storage, width), (*rows, y, weights, offsets) = forms[index], arrays
            return Block(storage(*rows, *width), y, weights, offsets)

        with closing(Spool()) as spool:
            for block in self.blocks():
                if (kept := block.where(keep)).size:
                    spool.add([field for field in (*kept.rows, *kept[1:4]) if isinstance(field, np.ndarray)])
                    forms.append((type(kept.rows), [field for field in kept.rows if not isinstance(field, np.ndarray)]))
            return spool.finish(rebuilt)

    def close(self) -> None:
        # Dropped rather than closed: the mapping, and the file with it, goes with the last block that views it.
        self._cache.blocks, self._cache.pages = [], None

    def _changed(self, block: Block) -> Block:
        for change in self._changes:
            block = change(block)
        return block


def _deal(blocks: Sequence[Block], rng: np.random.Generator) -> list[np.ndarray]:
    """Deal stretches (block, start, stop) to the buffers, so that each gets one of every consecutive run."""
    parts = []
    for index, block in enumerate(blocks):
        count = min(block.size, -(-_bytes(block) // _STRETCH))
        cuts = np.arange(count + 1) * block.size // count
        parts.append(np.column_stack([np.full(count, index), cuts[:-1], cuts[1:]]))
    stretches = np.concatenate(parts)
    buffers = min(len(stretches), -(-sum(map(_bytes, blocks)) // _BUFFER))
    runs = np.arange(-(-len(stretches) // buffers) * buffers).reshape(-1, buffers)
    return [stretches[hand[hand < len(stretches)]] for hand in rng.permuted(runs, axis=1).T]


def _bytes(block: Block) -> int:
    return sum(field.nbytes for field in (*block.rows, *block[1:4]) if isinstance(field, np.ndarray))


def _release(pages: mmap.mmap) -> None:
    """This is safe at any moment: a page still in use is simply mapped again."""
    if hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED)
