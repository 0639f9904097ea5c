"""Telling, as rows go by, whether a column of text holds labels, prose or row identifiers."""

import zlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from polyak.features.identifiers import is_identifier
from polyak.features.text.prose import FEWEST_DOCUMENTS, Sentences, is_sentence

Verdict = Literal["labels", "prose", "identifiers"]

_KEPT_HASHES = 1 << 14  # the relative error of a count is one over the root of this
_READ_VALUES = 1000  # the first values are enough to show whether they are sentences
# A column that is already in use must show more before it is taken out: 20 values from 100 labels often all differ.
_TO_RETIRE = 32


class Watch(Struct, forbid_unknown_fields=True):
    """It counts the distinct values from the hashes that lie below a bound, which halves whenever they are too many."""

    present: int = 0
    hashes: set[int] = set()
    halvings: int = 0
    sentences: Sentences = Sentences()

    @property
    def distinct(self) -> int:
        return len(self.hashes) << self.halvings

    def add(self, counts: Iterable[tuple[str, int]]) -> None:
        """Take values that are not gaps, each with its number of rows."""
        for value, count in counts:
            encoded = value.encode(errors="replace")
            if self.present < _READ_VALUES:
                size, found = count * len(encoded), is_sentence(value)
                self.sentences += Sentences(count * found, size * found, size)
            self.present += count
            if (hashed := zlib.crc32(encoded)) < 1 << 32 - self.halvings:
                self.hashes.add(hashed)
                if len(self.hashes) > _KEPT_HASHES:
                    self.halvings += 1
                    self.hashes = {own for own in self.hashes if own < 1 << 32 - self.halvings}

    def verdict(self, is_in_use: bool) -> Verdict | None:
        """Return None while the values are too few to tell."""
        if self.present < (_TO_RETIRE if is_in_use else FEWEST_DOCUMENTS):
            return None
        if self.distinct >= FEWEST_DOCUMENTS and self.sentences.are_prose(self.distinct):
            return "prose"
        return "identifiers" if is_identifier(self.distinct, self.present) else "labels"
