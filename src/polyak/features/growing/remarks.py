"""What a stream keeps of the clues in its tables' numbers, so that it can state how they were read as a fit does."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from polyak.features.clues import MARKS, Clues, Sign
from polyak.features.columns import Column, Schema
from polyak.features.dataset import Roles
from polyak.features.schema import SchemaReader

_TELLING = (*MARKS, Sign.DOUBTFUL_POINT, Sign.DOUBTFUL_COMMA)


class Remark(Struct, frozen=True, forbid_unknown_fields=True):
    """Those of a column's clues that its statements rest on. They add up over batches."""

    decimal: Literal[".", ","] | None = None
    signs: frozenset[str] = frozenset()  # by name, as they are saved
    unread: int = 0
    dashes: int = 0

    def __add__(self, later: "Remark") -> "Remark":
        counts = self.unread + later.unread, self.dashes + later.dashes
        return Remark(self.decimal or later.decimal, self.signs | later.signs, *counts)


Remarks = tuple[tuple[str, Remark], ...]  # each with the name of its column, which may come more than once


def remarks_of(reader: SchemaReader, schema: Schema) -> Remarks:
    return tuple(_found(reader, schema))


def _found(reader: SchemaReader, schema: Schema) -> Iterator[tuple[str, Remark]]:
    for name, clues in reader.clues.items():
        is_number = name in schema and schema[name].kind == "number"
        if is_number and (clues.unread or clues.dashes or clues.has(*_TELLING)):
            signs = frozenset(sign.name for sign in _TELLING if clues.has(sign))
            yield name, Remark(schema[name].decimal, signs, clues.unread, clues.dashes)


def add_remarks(kept: dict[str, Remark], new: Iterable[tuple[str, Remark]]) -> None:
    for name, remark in new:
        kept[name] = kept.get(name, Remark()) + remark


def notes_on(kept: dict[str, Remark]) -> list[str]:
    reader = SchemaReader(Roles())
    for name, remark in kept.items():
        signs = {sign: "" for sign in _TELLING if sign.name in remark.signs}
        reader.clues[name] = Clues(signs=signs, unread=remark.unread, dashes=remark.dashes)
    return reader.notes({name: Column(name, "number", kept[name].decimal) for name in sorted(kept)})
