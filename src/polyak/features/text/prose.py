"""Telling prose from labels and identifiers, by sums that do not depend on the order of the rows."""

import math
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
SHORTEST_SENTENCE = 12  # bytes
FEWEST_DOCUMENTS = 20
# Prose has one distinct sentence in two rows. That share falls to nothing as the distinct sentences come to fill so
# many bytes, as some 1,500 product names or 100 news stories do, since labels that recur are short or few.
_DISTINCT_SHARE, _MOST_LABEL_BYTES = 0.5, 64_000
_KEPT_DOCUMENTS = 1000  # as levels, in case later rows show the column to be something else


def is_sentence(value: str) -> bool:
    """Do for one value what `Sentences.among` does for many."""
    words = [word for word in value.split() if word[:2].isalpha() and word[1:]]
    is_long = sum(word[:2].islower() and word[0].islower() for word in words) >= 4 or len(words) >= 8
    return is_long or len(re.findall(f"[{UNSPACED}]", value)) >= SHORTEST_SENTENCE


@dataclass(frozen=True)
class Sentences:
    """Measures the distinct values of a column, and those of them that hold a sentence or more.

    In a sum, a value that two parts share counts twice. The column's true count of `distinct` values corrects that.
    """

    values: int = 0
    whole_size: int = 0
    count: int = 0  # of the values that are sentences
    size: int = 0
    rows: int = 0
    stock_rows: int = 0  # the repeats of the commonest, which may be a heartbeat or a form's default

    @staticmethod
    def among(values: pl.Series, counts: np.ndarray | None = None) -> "Sentences":
        """Each value stands for one row, or is distinct and has its count of them."""
        if values.dtype.is_numeric():
            return Sentences()
        text = as_text(values).fill_null("")
        if counts is None:
            text, tally = text.alias("key").value_counts()
            counts = tally.to_numpy()
        sizes = text.str.len_bytes().to_numpy().astype(np.int64) * (counts > 0)
        found = np.flatnonzero(sizes >= SHORTEST_SENTENCE)
        for pattern in ("[^!-~]", _SENTENCE):  # the first rules out most codes, and spares compiling the second
            found = found[text.gather(found).str.contains(pattern).to_numpy()] if len(found) else found
        rows, repeats = counts[found].sum(), counts[found].max(initial=1) - 1
        sums = np.count_nonzero(sizes), sizes.sum(), len(found), sizes[found].sum(), rows, repeats
        return Sentences(*map(int, sums))

    def __add__(self, other: "Sentences") -> "Sentences":
        return Sentences(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def prevail(self) -> bool:
        """Going by the bytes of its distinct values, a column has comments even if most rows say only "none"."""
        return 2 * self.size > self.whole_size

    def bulk(self, distinct: int) -> float:
        """Return the size of the distinct sentences, as a share of the most that labels may have."""
        return self.size * distinct / max(self.values, 1) / _MOST_LABEL_BYTES

    def are_prose(self, distinct: int) -> bool:
        share = _DISTINCT_SHARE * (1 - math.sqrt(self.bulk(distinct)))
        return self.prevail and self.count * distinct / self.values >= share * (self.rows - self.stock_rows)


class Levels(Protocol):
    """The tally that a column has while it is taken for a category."""

    present: int

    def distinct(self) -> int: ...

    def sentences(self) -> Sentences: ...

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
            if is_varied and distinct >= self._next_look.get(name, 1):
                self._next_look[name] = 2 * distinct
                sentences = levels.sentences()
                if name not in self.tallies and sentences.are_prose(distinct):
                    self.tallies[name] = Text.of(name).tally()
                if sentences.prevail and sentences.bulk(distinct) >= 1 and distinct > _KEPT_DOCUMENTS:
                    levels.abandon()  # or the documents themselves would fill the memory
        return {Text.of(name).label: tally.add(series, schema, weights) for name, tally in self.tallies.items()}

    def merge(self, other: "ProseWatch") -> None:
        for name, tally in other.tallies.items():
            self._tally(name).merge(tally)

    def settle(self, columns: Mapping[str, Levels], reader: SchemaReader) -> list[str]:
        """List the columns that are prose and have words that recur. Raises ReadAgain if one was noticed late."""
        varied = {name: count for name, own in columns.items() if (count := own.distinct()) >= FEWEST_DOCUMENTS}
        prose = [name for name, count in varied.items() if columns[name].sentences().are_prose(count)]
        if missed := [name for name in prose if self._tally(name).values < columns[name].present]:
            for name in missed:
                reader.clues[name].note(Sign.PROSE)
            remedy = f"it is prose, so write {Text.of(missed[0]).label} in a formula, or list it under `drop`"
            raise reader.read_again(missed[0], remedy)
        return sorted(name for name in prose if len(self.tallies[name].eligible(Text.of(name).min_rows)))

    def _tally(self, name: str) -> WordTally:
        return self.tallies.setdefault(name, Text.of(name).tally())
