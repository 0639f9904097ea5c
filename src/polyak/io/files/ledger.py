"""How far each file has been read, so that a run that is started again does not count a row twice."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from polyak.errors import InputError
from polyak.io.batch import Batch
from polyak.io.files.paths import STDIN
from polyak.io.read import read_batches
from polyak.io.reading import Reading

_DIGESTED = 1 << 16  # bytes at either end, which tell a log that has grown from another file under its name


class Mark(Struct, frozen=True, forbid_unknown_fields=True):
    """So many rows have been read of a file that began with these bytes."""

    size: int
    digest: str
    rows: int = 0


class Unread(NamedTuple):
    batch: Batch
    name: str  # the file's key in the ledger; empty for a pipe, whose rows never come again
    mark: Mark  # as it stands before these rows

    def split(self, count: int) -> tuple["Unread", "Unread"]:
        """Return the first so many rows, and the rest."""
        batch, size = self.batch, self.batch.frame.height
        places, count = np.arange(size) if batch.kept is None else batch.kept, min(count, size)
        head, rest = (
            replace(batch, frame=batch.frame[own], kept=places[own]) for own in (slice(count), slice(count, size))
        )
        later = Mark(self.mark.size, self.mark.digest, self.mark.rows + count)
        return self._replace(batch=head), Unread(rest, self.name, later)


def place_in(path: str, ledger: dict[str, Mark]) -> tuple[str, Mark]:
    """Return a file's key, and a mark of it as it is now with the rows that have been read."""
    if path == STDIN or not Path(path).is_file():
        return "", Mark(0, "")
    file = Path(path).resolve()
    size, earlier = file.stat().st_size, ledger.get(str(file))
    is_same = earlier is not None and earlier.size <= size and earlier.digest == _digest(file, earlier.size)
    return str(file), Mark(size, _digest(file, size), earlier.rows if earlier and is_same else 0)


def unread_rows(paths: list[str], reading: Reading, ledger: dict[str, Mark]) -> Iterator[Unread]:
    for path in paths:
        (name, mark), rows = place_in(path, ledger), 0
        for batch in read_batches([path], reading):
            if not isinstance(batch, Batch):
                raise InputError(f"{batch.origin} is LIBSVM data, but a stream of files must have named columns")
            part = Unread(batch, name, Mark(mark.size, mark.digest, rows))
            part, rows = part.split(mark.rows - rows)[1] if rows < mark.rows else part, rows + batch.frame.height
            if part.batch.frame.height:
                yield part


def _digest(path: Path, size: int) -> str:
    with path.open("rb") as file:
        head = file.read(min(size, _DIGESTED))
        file.seek(max(size - _DIGESTED, 0))
        return hashlib.sha256(head + file.read(min(size, _DIGESTED))).hexdigest()
