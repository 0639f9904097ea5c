"""A key that is new to a stream is a known column in another letter case, unless that column is in the same row."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from polyak.features.one_row import Row
from polyak.io.batch import Batch
from polyak.io.frames import to_series
from polyak.io.reading import folded


def by_folding(names: Iterable[str]) -> dict[str, str]:
    """Of several spellings, the first in order stands for all."""
    return {folded(name): name for name in sorted(names, reverse=True)}


def respelt_row(row: Row, known: Collection[str], names: dict[str, str]) -> Row:
    """Rename the keys that are not `known`, but answer to one of these `names`, which are listed `by_folding`."""
    answers: dict[str, list[str]] = {}
    for key in row:
        if key not in known and (name := names.get(folded(key))) is not None and name not in row:
            answers.setdefault(name, []).append(key)
    renamed = {keys[0]: name for name, keys in answers.items() if len(keys) == 1}
    return {renamed.get(key, key): value for key, value in row.items()} if renamed else row


def has_rival_spellings(names: Collection[str]) -> bool:
    return len(set(map(folded, names))) < len(names)


def respelt_batch(batch: Batch, known: Collection[str]) -> Batch:
    """Give columns their known names. Ragged rows may change a key's spelling midway, which first made two columns."""
    if batch.ragged and has_rival_spellings((frame := batch.frame).columns):
        firsts: dict[str, str] = {}
        for name in sorted(frame.columns, key=lambda name: name not in known):
            first = firsts.setdefault(folded(name), name)
            if name != first and name not in known and (frame[first].is_null() | frame[name].is_null()).all():
                values = [b if a is None else a for a, b in frame.select(frame[first], frame[name]).iter_rows()]
                frame = frame.drop(name).with_columns(to_series(values, first))
        batch = replace(batch, frame=frame)
    return batch.answering(known)
