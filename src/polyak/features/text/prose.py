"""Telling prose from labels and identifiers, by sums that do not depend on the order of the rows."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from polyak.features.clues import Sign
from polyak.features.columns import Schema, Values
from polyak.features.levels import as_text
from polyak.features.schema import SchemaReader
from polyak.features.text.call import Text
from polyak.features.text.tokens import UNSPACED, Bags
from polyak.features.text.vocabulary import WordTally

# A sentence has four words in lower case, eight in any, or twelve characters of a script without spaces. Names and
# addresses have fewer. Here a word starts with two letters, which few codes do four times over.
_SENTENCE = r"(?s)((^|\s)\p{Ll}{2}.*){4}|((^|\s)\p{L}[\p{L}\p{M}].*){8}|" + f"([{UNSPACED}].*){{12}}"
_SHORTEST_SENTENCE = 12  # bytes
# Values that are all but distinct are prose from the first bound. Beyond the second they are too many to read as
# labels, however often each is repeated.
FEWEST_DOCUMENTS, _MOST_LABELS = 20, 1000
_DISTINCT_SHARE = 0.5


def is_sentence(value: str) -> bool:
    """Do for one value what `Sentences.among` does for many."""
    words = [word for word in value.split() if word[:2].isalpha() and word[1:]]
    is_long = sum(word[:2].islower() and word[0].islower() for word in words) >= 4 or len(words) >= 8
    return is_long or len(re.findall(f"[{UNSPACED}]", value)) >= _SHORTEST_SENTENCE


@dataclass(frozen=True)
class Sentences:
    """Counts the rows of a column that hold a sentence or more, and their share of its bytes."""

    rows: int = 0
    size: int = 0
    whole_size: int = 0

    @staticmethod
    def among(values: pl.Series, counts: np.ndarray | None = None) -> "Sentences":
        """Each value stands for one row, or for its count of them."""
        if values.dtype.is_numeric():
            return Sentences()
        text = as_text(values).fill_null("")
        counts = np.ones(len(text), np.int64) if counts is None else counts
        sizes = text.str.len_bytes().to_numpy().astype(np.int64)
        found = np.flatnonzero(sizes >= _SHORTEST_SENTENCE)
        for pattern in ("[^!-~]", _SENTENCE):  # the first rules out most codes, and spares compiling the second
            found = found[text.gather(found).str.contains(pattern).to_numpy()] if len(found) else found
        return Sentences(int(counts[found].sum()), int(counts[found] @ sizes[found]), int(counts @ sizes))

    def __add__(self, other: "Sentences") -> "Sentences":
        return Sentences(self.rows + other.rows, self.size + other.size, self.whole_size + other.whole_size)

    def are_prose(self, distinct: int) -> bool:
        """Going by bytes, a column of comments is prose even if most rows say only "none"."""
        return 2 * self.size > self.whole_size and (distinct > _MOST_LABELS or distinct >= _DISTINCT_SHARE * self.rows)


class Levels(Protocol):
    """The tally that a column has while it is taken for a category."""

    present: int

    def distinct(self) -> int: ...

    def holds_prose(self) -> bool: ...

    def abandon(self) -> None: ...


class ProseWatch:
    """Tallies the words of each column that seems to be prose so far. All the rows then settle which are."""

    def __init__(self, known: Iterable[str]) -> None:
        self.tallies = {name: Text.of(name).tally() for name in known}
        self._next_look: dict[str, int] = {}  # a column is looked at again once its levels have doubled

    def add(
        self, columns: Mapping[str, Levels], series: Values, schema: Schema, weights: np.ndarray
    ) -> dict[str, Bags | None]:
        """Follow up a batch whose levels have been tallied. Returns its bags, by the label of their call."""
        for name, levels in columns.items():
            distinct = levels.distinct()
            is_varied = distinct >= min(FEWEST_DOCUMENTS, _DISTINCT_SHARE * levels.present)
            if name not in self.tallies and is_varied and distinct >= self._next_look.get(name, 1):
                self._next_look[name] = 2 * distinct
                if levels.holds_prose():
                    self.tallies[name] = Text.of(name).tally()
            if name in self.tallies and distinct > _MOST_LABELS:
                levels.abandon()  # or the documents themselves would fill the memory
        return {Text.of(name).label: tally.add(series, schema, weights) for name, tally in self.tallies.items()}

    def merge(self, other: "ProseWatch") -> None:
        for name, tally in other.tallies.items():
            self._tally(name).merge(tally)

    def settle(self, columns: Mapping[str, Levels], reader: SchemaReader) -> list[str]:
        """List the columns that are prose and have words that recur. Raises ReadAgain if one was noticed late."""
        prose = [name for name, own in columns.items() if own.distinct() >= FEWEST_DOCUMENTS and own.holds_prose()]
        if missed := [name for name in prose if self._tally(name).values < columns[name].present]:
            for name in missed:
                reader.clues[name].note(Sign.PROSE)
            remedy = f"it is prose, so write {Text.of(missed[0]).label} in a formula, or list it under `drop`"
            raise reader.read_again(missed[0], remedy)
        return sorted(name for name in prose if len(self.tallies[name].eligible(Text.of(name).min_rows)))

    def _tally(self, name: str) -> WordTally:
        return self.tallies.setdefault(name, Text.of(name).tally())
