"""Telling, as rows go by, whether a column of text holds labels, prose or row identifiers."""

import zlib
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from polyak.features.identifiers import is_identifier
from polyak.features.text.prose import FEWEST_DOCUMENTS, SHORTEST_SENTENCE, Sentences, is_sentence

Verdict = Literal["labels", "prose", "identifiers"]

_KEPT_HASHES = 1 << 14  # the relative error of a count is one over the root of this
_READ_VALUES = 1000  # distinct ones, which are enough to show that a column does not hold sentences
# A column that is already in use must show more before it is taken out: 20 values from 100 labels often all differ.
_TO_RETIRE = 32
# Labels also seem to repeat little while they are still being met, so they stay until they have this `bulk`.
_BULK_TO_RETIRE = 0.1
_QUIET_ROWS = 256  # with no new value, after which labels are not worth following row by row


class Watch(Struct, forbid_unknown_fields=True):
    """It counts the distinct values from the hashes that lie below a bound, which halves whenever they are too many."""

    present: int = 0
    hashes: set[int] = set()
    halvings: int = 0
    sentences: Sentences = Sentences()
    sentence_rows: dict[int, int] = {}  # by hash
    quiet: int = 0  # rows since the last new value
    were_labels: bool = False  # if so, they are never taken for identifiers

    @property
    def distinct(self) -> int:
        return len(self.hashes) << self.halvings

    @property
    def may_be_prose(self) -> bool:
        return self.sentences.values < _READ_VALUES or self.sentences.prevail

    @property
    def is_lively(self) -> bool:
        """Say whether new sentences are coming, so that it matters how often they repeat."""
        return self.sentences.prevail and self.quiet < _QUIET_ROWS

    def lacks(self, value: str) -> bool:
        return zlib.crc32(value.encode(errors="replace")) not in self.hashes

    def add(self, counts: Iterable[tuple[str, int]]) -> None:
        """Take values that are not gaps, each with its number of rows."""
        for value, count in counts:
            hashed = zlib.crc32(encoded := value.encode(errors="replace"))
            is_new = hashed < 1 << 32 - self.halvings and hashed not in self.hashes
            self.present += count
            self.quiet = 0 if is_new else self.quiet + count
            if is_new and self.may_be_prose and not self.halvings:
                found = len(encoded) >= SHORTEST_SENTENCE and is_sentence(value)
                self.sentences += Sentences(1, len(encoded), int(found), len(encoded) * found)
                self.sentence_rows |= {hashed: 0} if found else {}
            if hashed in self.sentence_rows:
                self.sentence_rows[hashed] += count
                stock = max(self.sentence_rows[hashed] - 1 - self.sentences.stock_rows, 0)
                self.sentences += Sentences(rows=count, stock_rows=stock)
            if is_new:
                self.hashes.add(hashed)
                if len(self.hashes) > _KEPT_HASHES:
                    self.halvings += 1
                    self.hashes = {own for own in self.hashes if own < 1 << 32 - self.halvings}

    def verdict(self, is_in_use: bool) -> Verdict | None:
        """Return None while the values are too few to tell."""
        if self.present < (_TO_RETIRE if is_in_use else FEWEST_DOCUMENTS):
            return None
        distinct, sentences = self.distinct, self.sentences
        identifies = not self.were_labels and is_identifier(distinct, self.present)
        may_change = identifies or not is_in_use or sentences.bulk(distinct) >= _BULK_TO_RETIRE
        if may_change and distinct >= FEWEST_DOCUMENTS and sentences.are_prose(distinct):
            return "prose"
        return "identifiers" if identifies else "labels"
