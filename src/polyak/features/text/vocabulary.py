"""How many documents have each word, in bounded memory and whatever their order.

While the words are few, all are counted exactly. Beyond that, this is the summary of Misra and Gries (1982), which can
be merged and is sure to hold every word above a known frequency. Which others it holds, and its counts, do depend on
the order. So the survivors are counted again from the drafts, and only those above that frequency are eligible.
"""

import numpy as np
import polars as pl

from polyak.features.columns import Schema, Values
from polyak.features.text.tokens import Bags, tokenise

_FEWEST_COUNTERS = 500_000  # about 45 MB when full
_COUNTERS_A_WORD = 5  # of the vocabulary, which leaves the summary's frequency near the vocabulary's own limit


class WordTally:
    def __init__(self, column: str, ngrams: int, wanted: int) -> None:
        self.column, self.ngrams, self.wanted = column, ngrams, wanted
        self.capacity = max(_FEWEST_COUNTERS, _COUNTERS_A_WORD * wanted)
        self.hashes = np.empty(0, np.uint64)  # in order
        self.frequencies = np.empty(0, np.int64)
        self.words = np.empty(0, object)
        self.values = self.documents = 0  # the rows that are not null, and those that have any word
        self.entries = 0  # the sum of the frequencies of all words
        self.has_overflowed = False

    def add(
        self, series: Values, schema: Schema, weights: np.ndarray, complete: np.ndarray | None = None
    ) -> Bags | None:
        """Count a batch and return its bags, unless the column has had no text yet. Each row counts once."""
        if self.column not in series or schema[self.column].kind != "category":
            return None
        self.values += series[self.column].count()
        parts = []
        for chunk in tokenise(series[self.column], schema[self.column], self.ngrams):
            order = np.argsort((bags := chunk.bags).hashes)
            is_new = self._count_known(bags.hashes[order], (frequencies := bags.frequencies())[order])
            new = order[is_new]
            self._insert(bags.hashes[new], frequencies[new], np.array(chunk.spell(new), object))
            self.documents += int(np.count_nonzero(np.diff(bags.starts)))
            self.entries += len(bags.words)
            parts.append(bags)
        return Bags.join(parts)

    def merge(self, other: "WordTally") -> None:
        is_new = self._count_known(other.hashes, other.frequencies)
        self._insert(other.hashes[is_new], other.frequencies[is_new], other.words[is_new])
        self.values += other.values
        self.documents += other.documents
        self.entries += other.entries
        self.has_overflowed |= other.has_overflowed

    def eligible(self, least: int) -> np.ndarray:
        """Find the words that `least` documents have, and that would have a counter in any order of the rows."""
        surely_kept = self.entries // (self.capacity + 1) + 1 if self.has_overflowed else 0
        return np.flatnonzero(self.frequencies >= max(least, surely_kept))

    def commonest(self, least: int) -> tuple[list[str], list[int]]:
        """List in alphabetical order the commonest words that `least` documents have, and their frequencies."""
        picks = self.eligible(least)
        picks = picks[pl.Series(self.words[picks].tolist(), dtype=pl.String).arg_sort().to_numpy()]
        picks = picks[np.sort(np.argsort(-self.frequencies[picks], kind="stable")[: self.wanted])]
        return self.words[picks].tolist(), self.frequencies[picks].tolist()

    def _count_known(self, hashes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
        """Returns a mask of the hashes that have no counter."""
        at = places(self.hashes, hashes)
        self.frequencies[at[at >= 0]] += frequencies[at >= 0]
        return at < 0

    def _insert(self, hashes: np.ndarray, frequencies: np.ndarray, words: np.ndarray) -> None:
        """Give counters to new hashes, which are in order. If that makes too many, lower all until enough are zero."""
        at = np.searchsorted(self.hashes, hashes)
        self.hashes, self.words = np.insert(self.hashes, at, hashes), np.insert(self.words, at, words)
        self.frequencies = np.insert(self.frequencies, at, frequencies)
        if (excess := len(self.hashes) - self.capacity) > 0:
            self.frequencies -= np.partition(self.frequencies, excess - 1)[excess - 1]
            kept, self.has_overflowed = self.frequencies > 0, True
            self.hashes, self.frequencies, self.words = self.hashes[kept], self.frequencies[kept], self.words[kept]


def count_again(hashes: np.ndarray, bags: Bags) -> np.ndarray:
    """Count the documents that have each of these hashes, which are in order."""
    return np.bincount(places(hashes, bags.hashes) + 1, bags.frequencies(), len(hashes) + 1)[1:].astype(np.int64)


def places(ordered: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Find each of `hashes` among those that are in order. One that is absent gets -1."""
    if not len(ordered):
        return np.full(len(hashes), -1)
    at = np.searchsorted(ordered, hashes)
    return np.where(ordered.take(at, mode="clip") == hashes, at, -1)
