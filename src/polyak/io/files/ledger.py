"""How far each file has been read, so that a run that is started again does not count a row twice."""

import hashlib
import itertools
import re
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct, structs

from polyak.errors import InputError
from polyak.io.batch import Batch
from polyak.io.files.content import opened
from polyak.io.files.paths import STDIN
from polyak.io.files.traces import LogTrace, Sighting, Trail, row_checksums
from polyak.io.read import read_batches
from polyak.io.reading import Reading, answering, folded

_DIGESTED = 1 << 16  # bytes at either end, which tell a log that has grown from another file under its name
_OPENING = 1 << 9  # bytes, whose checksum rules out most other files at little cost
_TELLING_ROWS = 10  # with fewer, a file of another name may begin in the same way by chance
_PACKED = re.compile(r"(?i)\.(gz|zstd?|bz2|xz|zip)$")


class Mark(Struct, frozen=True, forbid_unknown_fields=True):
    """So many rows have been read of a file that began with these bytes."""

    size: int
    opening: int
    digest: str
    rows: int = 0
    witnesses: tuple[tuple[int, int], ...] = ()  # the place and the checksum of the first rows that had a target
    log: int = 0  # from 1, and the same under all the names that a file has had; files with equal contents differ in it
    trace: LogTrace | None = None  # by which these rows are found in a file that begins otherwise

    def advanced(self, rows: int, trail: Trail) -> "Mark":
        return structs.replace(self, rows=rows, trace=trail.trace(rows)) if rows > self.rows else self


class Unread(NamedTuple):
    batch: Batch
    name: str  # the file's key in the ledger; empty for a pipe, whose rows never come again
    mark: Mark  # as it stands before these rows
    trail: Trail

    def split(self, count: int) -> tuple["Unread", "Unread"]:
        """Return the first so many rows, and the rest."""
        batch, count = self.batch, min(count, self.batch.frame.height)
        later = self.mark.advanced(self.mark.rows + count, self.trail)
        rest = Unread(batch.between(count, batch.frame.height), self.name, later, self.trail)
        return self._replace(batch=batch.between(0, count)), rest


class Claims:
    """Tells which file of a run has the rows of each log that was learnt.

    A file is known by its content, since a log that is rotated gets another name and may be compressed. But each log
    was learnt once, so it answers for one file of a run, and any others with the same content are new rows.
    """

    def __init__(self, paths: list[str], ledger: dict[str, Mark]) -> None:
        self._numbers = itertools.count(1 + max((mark.log for mark in ledger.values()), default=0))
        self._holders: dict[int, tuple[str, int]] = {}  # the name and inode of the file that has each log
        self.ledger = {name: structs.replace(m, log=m.log or next(self._numbers)) for name, m in ledger.items()}
        named = filter(ledger.__contains__, map(_key, paths))
        for name in sorted(named, key=lambda name: -ledger[name].rows):  # those that kept their names choose first
            if own := self._furthest_free(name, [self.ledger[name]]):
                self.hold(own.log, name)

    def place(self, path: str) -> tuple[str, Mark]:
        """Return a file's key, and a mark of it as it is now with the rows that have been read."""
        if not (name := _key(path)):
            return "", Mark(0, 0, "")
        whole, marks = _mark_of_bytes(name, Path(name).stat().st_size), self.ledger.values()
        own = self.ledger.get(name)
        known = self._furthest_free(name, (mark for mark in marks if own and mark.log == own.log))
        known = known or self._furthest_free(name, (mark for mark in marks if mark.rows >= _TELLING_ROWS))
        known = known or structs.replace(whole, log=next(self._numbers))
        self.hold(known.log, name)
        return name, structs.replace(known, size=whole.size, opening=whole.opening, digest=whole.digest)

    def hold(self, log: int, name: str) -> None:
        self._holders[log] = name, Path(name).stat().st_ino

    def _furthest_free(self, name: str, marks: Iterable[Mark]) -> Mark | None:
        return next((mark for mark in _within(name, marks) if not self.is_held_by_another(mark.log, name)), None)

    def is_held_by_another(self, log: int, name: str) -> bool:
        """`log.gz` is no other than `log`, and a file that is rotated during the run takes its rows with it."""
        holder, inode = self._holders.get(log, (name, 0))
        with suppress(OSError):
            return _PACKED.sub("", holder) != _PACKED.sub("", name) and Path(holder).stat().st_ino == inode
        return False


def refuse_rewritten(path: str, reading: Reading, old: Mark) -> None:
    """If a file's bytes are not those of its mark, tell one that was edited from another under its name."""
    wanted, rows = {place: checksum for place, checksum in old.witnesses if place < old.rows}, 0
    if len(wanted) < _TELLING_ROWS or _within(path, [old]):
        return
    with closing(_tables(path, reading)) as batches:
        for batch in batches:
            for place in [place for place in wanted if place < rows + batch.frame.height]:
                if wanted.pop(place) != row_checksums(batch.frame[place - rows])[0]:
                    return
            if not wanted:
                raise _rewritten(path, old)
            rows += batch.frame.height


def cut_back(part: Unread) -> Mark:
    """Return a mark of only the lines before these rows, which still holds once a faulty row has been mended."""
    lines = part.mark.rows + (part.batch.untyped and part.batch.layout.width is None)  # and a header, if there is one
    size = 0
    with opened(part.name) as content:
        for block in content.blocks():
            if (count := block.count(b"\n")) >= lines:
                size += len(block) - len(block.split(b"\n", lines)[-1])
                break
            size, lines = size + len(block), lines - count
    start = _mark_of_text(part.name, size)
    return structs.replace(part.mark, size=start.size, opening=start.opening, digest=start.digest)


def unread_rows(
    paths: list[str],
    reading: Reading,
    claims: Claims,
    targets: Collection[str],
    tell: Callable[[str], None],
    predicts: bool,
) -> Iterator[Unread]:
    """Yield the stretches of each batch that have not been read, or an empty one. The target is made of `targets`.

    Each file is entered in the ledger of the `claims` as it ends, since a later one may be the same log. Unless the
    run `predicts`, JSON lines in which no row has the target's key are refused, as a table without the column is.
    """
    ledger = claims.ledger
    for path in paths:
        (name, mark), rows, trail = claims.place(path), 0, Trail()
        if _was_only_predicted(path, reading, mark, targets):
            mark = structs.replace(mark, rows=0, trace=None)
        if mark.rows:
            tell(f"Passing over the {mark.rows:,} rows already read of {name}.")
        is_sound, batch = predicts, None
        overlaps, mark = _Overlaps(name, mark, reading, claims, tell), structs.replace(mark, witnesses=())
        for batch in _tables(path, reading):
            if name and len(mark.witnesses) < _TELLING_ROWS:
                witnesses = mark.witnesses + _witnesses(batch, rows, targets)
                mark = structs.replace(mark, witnesses=witnesses[:_TELLING_ROWS])
            stop = rows + batch.frame.height
            is_sound = is_sound or _has_columns(batch, targets)
            if name and not is_sound and stop > mark.rows:  # look ahead, so that no row of a refused file is marked
                with closing(_tables(path, reading)) as batches:
                    if not (is_sound := any(_has_columns(other, targets) for other in batches)):
                        batch.answering(targets).require(targets, "the target")
            if name:
                trail = Trail(row_checksums(batch.frame), trail)
                overlaps.look(trail, rows, stop, mark)
            for start, end in overlaps.unread(rows, stop) or [(stop, stop)]:
                unread = batch if (start, end) == (rows, stop) else batch.between(start - rows, end - rows)
                yield Unread(unread, name, mark.advanced(start, trail), trail)
            rows = stop
        if name:
            ledger[name] = mark.advanced(rows, trail)
        elif batch and rows and not is_sound:
            batch.answering(targets).require(targets, "the target")


def _has_columns(batch: Batch, names: Collection[str]) -> bool:
    """Only ragged rows are in doubt. A table that lacks a column is refused where it is used."""
    return not batch.ragged or all(answering([name], batch.frame.columns) for name in names)


def _was_only_predicted(path: str, reading: Reading, mark: Mark, targets: Collection[str]) -> bool:
    """Say whether none of the rows read had a target, though some have the one that is now named."""
    if not mark.rows or any(place < mark.rows for place, _ in mark.witnesses):
        return False
    rows = 0
    with suppress(InputError), closing(_tables(path, reading)) as batches:
        for batch in batches:
            if labelled := _witnesses(batch, rows, targets):
                return labelled[0][0] < mark.rows
            if (rows := rows + batch.frame.height) >= mark.rows:
                break
    return False


class _Overlaps:
    """The rows of one file that have been learnt: its own first rows, and any that it has taken from other logs."""

    def __init__(self, name: str, mark: Mark, reading: Reading, claims: Claims, tell: Callable[[str], None]) -> None:
        self._name, self._known, self._reading, self._claims, self._tell = name, mark.rows, reading, claims, tell
        self._learnt = [(0, mark.rows)]
        self._is_searched = self._has_warned = False
        others = (old for old in claims.ledger.values() if old.witnesses and old.log != mark.log)
        self._logs = {old.log: old for old in sorted(others, key=lambda old: old.rows)}  # the furthest mark of each
        former = claims.ledger.get(name)
        self._former = former.log if former and not claims.is_held_by_another(former.log, name) else None
        if self._former in self._logs:  # the end of a trimmed log may come many batches in
            trails = itertools.accumulate(self._checksums(), lambda before, rows: Trail(rows, before), initial=Trail())
            if any(map(self._sightings, trails)):
                self._search(0)

    def look(self, trail: Trail, start: int, stop: int, mark: Mark) -> None:
        """Take in the next batch. Only a sign of another log's rows is worth a second reading of the file."""
        if stop > self._known and not self._is_searched and self._sightings(trail):
            self._search(start)
        is_new = not any(end for first, end in self._learnt if not first)
        if is_new and _is_witnessed(mark, self._claims.ledger.values()):
            self._warn(f"begins with the same {_TELLING_ROWS} rows as")

    def unread(self, start: int, stop: int) -> list[tuple[int, int]]:
        stretches = []
        for first, end in [*sorted(self._learnt), (stop, stop)]:
            if start < min(first, stop):
                stretches.append((start, min(first, stop)))
            start = max(start, end)
        return stretches

    def _search(self, given: int) -> None:
        """Find the other logs in the whole file, whose first `given` rows can no longer be held back."""
        self._is_searched, name = True, self._name
        found = self._sightings(Trail(np.concatenate(list(self._checksums()))))
        for old, seen in found:
            is_free = not self._claims.is_held_by_another(old.log, name)
            unread = self.unread(seen.start, seen.stop)
            if seen.is_certain and seen.is_whole and is_free and unread and unread[0][0] >= given:
                self._learnt.append((seen.start, seen.stop))
                self._claims.hold(old.log, name)
                self._tell(f"Passing over rows {seen.start + 1:,} to {seen.stop:,} of {name}, as already read.")
        for old, seen in found:
            if self.unread(seen.start, seen.stop):
                if seen.is_certain and old.log == self._former:
                    raise _rewritten(name, old, f" (the last of them are its rows up to {seen.stop:,})")
                self._warn(f"has the same rows {seen.start + 1:,} to {seen.stop:,} as")

    def _sightings(self, trail: Trail) -> list[tuple[Mark, Sighting]]:
        traced = [(old, old.trace) for old in self._logs.values() if old.trace]
        runs = trail.among([run for _, trace in traced for run in (trace.first, *trace.endings[:1])]) if traced else ()
        likely = ((old, trace) for old, trace in traced if trace.first in runs or trace.endings[0] in runs)
        found = ((old, seen) for old, trace in likely for seen in trail.sightings(trace, old.rows))
        return [(old, seen) for old, seen in found if seen.stop > self._known]

    def _checksums(self) -> Iterator[np.ndarray]:
        """A faulty row ends the search, and is reported once the rows before it have been learnt."""
        with suppress(InputError), closing(_tables(self._name, self._reading)) as batches:
            yield from (row_checksums(batch.frame) for batch in batches)

    def _warn(self, likeness: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._tell(
                f"warning: {self._name} {likeness} a file that has been learnt, "
                "but is taken for another file, so any rows that they share count twice"
            )


def _rewritten(path: str, old: Mark, where: str = "") -> InputError:
    return InputError(
        f"{path} has been rewritten since {old.rows:,} of its rows were read{where}, and those that were learnt "
        "would count twice: put the others in a file under another name, or remove the output to start again"
    )


def _key(path: str) -> str:
    return str(Path(path).resolve()) if path != STDIN and Path(path).is_file() else ""


def _tables(path: str, reading: Reading) -> Generator[Batch, None, None]:
    for batch in read_batches([path], reading):
        if not isinstance(batch, Batch):
            raise InputError(f"{batch.origin} is LIBSVM data, but a stream of files must have named columns")
        yield batch


def _witnesses(batch: Batch, first: int, targets: Collection[str]) -> tuple[tuple[int, int], ...]:
    frame = batch.frame
    keys = set(map(folded, targets))  # whose letter case may change midway
    if not (names := [name for name in frame.columns if folded(name) in keys]):
        return ()
    alike = ([frame[name].is_not_null() for name in names if folded(name) == key] for key in set(map(folded, names)))
    labelled = frame.select(pl.all_horizontal(map(pl.any_horizontal, alike))).to_series().arg_true()
    places = labelled.head(_TELLING_ROWS)
    return tuple(zip((first + places).to_list(), row_checksums(frame[places]).tolist(), strict=True))


def _is_witnessed(mark: Mark, others: Iterable[Mark]) -> bool:
    """Say whether its first rows are another file's, as in an earlier backup or a copy in another format."""
    return len(mark.witnesses) == _TELLING_ROWS and any(old.rows and old.witnesses == mark.witnesses for old in others)


def _within(name: str, marks: Iterable[Mark]) -> list[Mark]:
    """List, with the most rows first, the marks with whose bytes the file begins, or else its unpacked text does."""
    with Path(name).open("rb") as file, opened(name) as content:
        readings = [(file.read(_OPENING), cache(_mark_of_bytes))]
        readings += [(content.start, cache(_mark_of_text))] * content.is_packed
    found = (
        mark
        for mark in marks
        for start, measure in readings
        if mark.rows
        and zlib.crc32(start[: min(mark.size, _OPENING)]) == mark.opening
        and measure(name, mark.size).digest == mark.digest
    )
    return sorted(found, key=lambda mark: -mark.rows)


def _mark_of_bytes(name: str, size: int) -> Mark:
    with Path(name).open("rb") as file:
        head = file.read(min(size, _DIGESTED))
        file.seek(max(size - _DIGESTED, 0))
        return _mark(size, head, file.read(min(size, _DIGESTED)))


def _mark_of_text(name: str, size: int) -> Mark:
    """The same for the first bytes of a file's text, which must be read through if it is compressed."""
    with opened(name) as content:
        tail, left = b"", size
        for block in content.blocks():
            tail, left = (tail + block[:left])[-_DIGESTED:], left - len(block)
            if left <= 0:
                break
        return _mark(size, content.start[: min(size, _DIGESTED)], tail if left <= 0 else b"")


def _mark(size: int, head: bytes, tail: bytes) -> Mark:
    return Mark(size, zlib.crc32(head[:_OPENING]), hashlib.sha256(head + tail).hexdigest())
