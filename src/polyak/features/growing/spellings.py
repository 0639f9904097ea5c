"""A key that is new to a stream is a known column in another letter case, unless that column is in the same row."""

from collections.abc import Collection, Iterable

from polyak.features.one_row import Row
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
