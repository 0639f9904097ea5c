"""The term that gives each word of a vocabulary a column, weighted by tf-idf."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from polyak.engine.jit import kernel
from polyak.engine.rows import Sparse, frozen
from polyak.features.columns import Column
from polyak.features.terms import Labels, OfColumn
from polyak.features.text.tokens import Bags, Tokenised, hash_words, tokenise, tokenise_one
from polyak.features.text.vocabulary import places

MOST_NGRAMS = 5  # longer phrases hardly ever recur


class Words(OfColumn):
    """A word that a document has c times gets (1 + log c) × idf, and each document is then scaled to length 1."""

    call: str  # as the formula has it
    ngrams: int
    words: list[str]
    frequencies: list[int]  # how many documents of the fit had each word
    documents: int  # how many had any word

    def __post_init__(self) -> None:
        if not len({*self.words}) == len(self.words) == len(self.frequencies):
            raise ValueError(f"the vocabulary of {self.call} does not list each word once, with its frequency")
        if not (0 < self.ngrams <= MOST_NGRAMS and all(0 < count <= self.documents for count in {*self.frequencies})):
            raise ValueError(f"the counts of {self.call} are impossible")

    @property
    def width(self) -> int:
        return len(self.words)

    def names(self) -> list[str]:
        return [f"{self.column}: {word}" for word in self.words]

    def level_names(self) -> list[str]:
        return self.words

    def label(self, written: Labels) -> str:
        return self.call

    @cached_property
    def idf(self) -> np.ndarray:
        """It is smoothed as if one more document had every word."""
        return frozen(1 + np.log((1 + self.documents) / (1 + np.array(self.frequencies, float))))

    def bags(self, values: pl.Series, column: Column) -> Bags:
        return Bags.join([chunk.bags for chunk in tokenise(values, column, self.ngrams)])

    def rows(self, bags: Bags) -> Sparse:
        """Weight the words that are in the vocabulary, and pass over the others."""
        hashes, columns_of = self._lookup
        bags, known = Bags(*map(frozen, bags)), columns_of[places(hashes, bags.hashes)]
        size = int(bags.frequencies()[known >= 0].sum())
        values, columns, starts = np.empty(size), np.empty(size, np.uint32), np.zeros(len(bags.starts), np.uint64)
        _weigh(bags, known, self.idf, values, columns, starts)
        return Sparse(frozen(values), frozen(columns), frozen(starts), self.width)

    def entries(self, document: str | None, column: Column) -> list[tuple[int, float]]:
        """List the columns of one document's words, each with its weight."""
        row = self.rows(tokenise_one(document, column, self.ngrams).bags)
        return list(zip(row.columns.tolist(), row.values.tolist(), strict=True))

    def grow(self, chunk: Tokenised, most: int) -> np.ndarray:
        """Add new words as they come, up to `most` in all, and return the first document of each.

        A new word counts as having been in one document, and no count ever changes, so no column changes its scale.
        """
        (hashes, columns), bags = self._lookup, chunk.bags
        new = np.flatnonzero(places(hashes, bags.hashes) < 0)[: max(most - self.width, 0)]
        if not len(new):
            return new
        order = np.argsort(bags.hashes[new])
        at = np.searchsorted(hashes, added := bags.hashes[new][order])
        idf = np.append(self.idf, np.full(len(new), 1 + np.log((1 + self.documents) / 2)))
        vars(self).update(
            idf=frozen(idf), _lookup=(np.insert(hashes, at, added), np.insert(columns, at, self.width + order))
        )
        self.words += chunk.spell(new)
        self.frequencies += [1] * len(new)
        return np.searchsorted(bags.starts, np.unique(bags.words, return_index=True)[1][new], "right") - 1

    @cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """These are the words' hashes in order, and the column of each, followed by -1 for a word that is absent."""
        order = np.argsort(hashes := hash_words(self.words))
        return hashes[order], np.append(order, -1)


def side_by_side(parts: Sequence[Sparse]) -> Sparse:
    """Join the columns of the same rows."""
    if len(parts := [part for part in parts if part.width]) == 1:
        return parts[0]
    starts = np.sum([part.starts for part in parts], axis=0)
    values, columns = np.empty(starts[-1]), np.empty(starts[-1], np.uint32)
    filled, width = starts[:-1].astype(np.int64), 0
    for part in parts:
        own = part.starts.astype(np.int64)
        at = np.repeat(filled - own[:-1], np.diff(own)) + np.arange(own[-1])
        values[at], columns[at] = part.values, part.columns + width
        filled, width = filled + np.diff(own), width + part.width
    return Sparse(frozen(values), frozen(columns), frozen(starts), width)


@kernel
def _weigh(
    bags: Bags, known: np.ndarray, idf: np.ndarray, values: np.ndarray, columns: np.ndarray, starts: np.ndarray
) -> None:
    filled = 0
    for i in range(len(starts) - 1):
        first, squares = filled, 0.0
        for k in range(bags.starts[i], bags.starts[i + 1]):
            j, count = known[bags.words[k]], bags.counts[k]
            if j >= 0:
                value = idf[j]
                if count > 1:
                    value *= 1 + np.log(np.float64(count))
                values[filled], columns[filled] = value, j
                filled, squares = filled + 1, squares + value * value
        for k in range(first, filled):
            values[k] /= np.sqrt(squares)
        starts[i + 1] = filled
