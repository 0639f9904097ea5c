"""From documents to bags of words.

A word is a run of letters, digits and marks, with case and compatibility forms folded away. In a script that is written
without spaces each character is a word, and so is each pair of neighbours. From here on a word or an n-gram is known
by a 64-bit hash, and only those that enter a vocabulary are ever spelt out.
"""

import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.rows import frozen
from polyak.features.columns import Column
from polyak.features.levels import GAP, as_text

# Thai and Lao, Myanmar, Khmer, kana, and the blocks of Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_is_unspaced = re.compile(f"[{UNSPACED}]").match
_UNKNOWN, _SEPARATOR, _LETTER, _MARK, _SYLLABLE, _INVISIBLE = range(6)
_KINDS = np.zeros(sys.maxunicode + 1, np.uint8)  # of each character, filled in as it is first met
# The dot that folding leaves on a Turkish İ, the soft hyphen, the joiners, and the selectors of an emoji's style.
_KINDS[[0x307, 0xAD, 0x200C, 0x200D, 0x2060, 0xFE0E, 0xFE0F]] = _INVISIBLE
_SPACE = ord(" ")
_CHUNK = 2 << 20  # bytes of text at a time, which bounds the scratch space at some tens of times that
_FULLEST = 0.8  # the share of a hash table's slots that is used if no word recurs
_LONGEST_WORD = 64  # characters that count; anything longer is a code, and would only swell the vocabulary
_LONGEST_GAP = 32  # bytes, beyond which no value is a way of writing "missing"
_GOLDEN = uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, the usual multiplier for a hash


class Bags(NamedTuple):
    """How often each document has each of its words."""

    hashes: np.ndarray  # uint64, one for each word
    words: np.ndarray  # uint32, for each entry its place in `hashes`
    counts: np.ndarray  # uint32, for each entry
    starts: np.ndarray  # int64, the first entry of each document, and then the number of entries

    @staticmethod
    def empty(documents: int) -> "Bags":
        entries = np.empty(0, np.uint32)
        return Bags(np.empty(0, uint64), entries, entries, np.zeros(documents + 1, np.int64))

    @staticmethod
    def join(parts: Sequence["Bags"]) -> "Bags":
        """A word that several parts have is listed once for each."""
        firsts = np.cumsum([0, *(len(part.hashes) for part in parts)], dtype=np.uint32)
        return Bags(
            np.concatenate([part.hashes for part in parts]),
            np.concatenate([part.words + first for part, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.counts for part in parts]),
            np.cumsum(np.concatenate([[0], *(np.diff(part.starts) for part in parts)])),
        )

    def frequencies(self) -> np.ndarray:
        """Count the documents that have each of `hashes`."""
        return np.bincount(self.words, minlength=len(self.hashes))


class Tokenised(NamedTuple):
    """The bags of some documents, in which no hash is listed twice, with what it takes to spell their words."""

    bags: Bags
    characters: np.ndarray
    spans: np.ndarray  # for each hash, where its word starts and stops among the characters

    def spell(self, picks: np.ndarray) -> list[str]:
        text = str(self.characters.data, "utf-32-le")
        return [text[start:stop] for start, stop in zip(*self.spans[picks].T.tolist(), strict=True)]


def tokenise(values: pl.Series, column: Column, ngrams: int) -> Iterator[Tokenised]:
    """Find the words of a column, and its phrases of up to `ngrams` words. A gap is a document with none."""
    text = as_text(values).fill_null("")
    sizes = text.str.len_bytes()
    short = text.filter(sizes <= _LONGEST_GAP).unique()
    text = text.set(text.is_in(short.filter(column.levels(short) == GAP).implode()), "")
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes.to_numpy(), dtype=np.int64) // _CHUNK)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(text)]):
        yield _chunk([folded(document) for document in text[start:stop].to_list()], ngrams)


def tokenise_one(document: str | None, column: Column, ngrams: int) -> Tokenised:
    return _chunk(["" if document is None or column.level(document) == GAP else folded(document)], ngrams)


def folded(text: str) -> str:
    """Make Straße and STRASSE alike, and so ﬁ and fi, and both ways of writing é."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def hash_words(words: Sequence[str]) -> np.ndarray:
    """Return the hashes that `tokenise` gives to words that it has spelt so."""
    hashes = np.empty(len(words), uint64)
    _hash_each(*_code_points(words), hashes)
    return hashes


def _code_points(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Put the texts end to end, and say where each stops."""
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)))
    return np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32), ends


def _chunk(documents: list[str], ngrams: int) -> Tokenised:
    points, ends = _code_points(documents)
    known = 0
    while (known := _next_unknown(points, _KINDS, known)) < len(points):
        _KINDS[points[known]] = _kind(chr(points[known]))
    characters, tokens = np.empty(len(points), np.uint32), np.empty((len(points), 2), np.uint32)
    length = _split(points, _KINDS, ends, characters, tokens)

    tokens = tokens[: ends[-1]]
    most = len(tokens) * ngrams + int(np.count_nonzero(tokens[1:, 0] == tokens[:-1, 1]))
    words, counts = np.empty((2, most), np.uint32)
    bags = Bags(np.empty(most, uint64), words, counts, np.zeros(len(ends) + 1, np.int64))
    spans, slots = np.empty((most, 2), np.uint32), np.zeros(1 << int(most / _FULLEST).bit_length(), np.uint32)
    distinct = _count(characters, tokens, ends, ngrams, slots, np.empty(most, np.int64), spans, bags)
    entries = bags.starts[-1]
    bags = Bags(bags.hashes[:distinct], words[:entries], counts[:entries], bags.starts)
    return Tokenised(bags, frozen(characters[:length]), spans[:distinct])


def _kind(character: str) -> int:
    category = unicodedata.category(character)[0]
    if category == "M":
        return _MARK
    return _SEPARATOR if category not in "LN" else _SYLLABLE if _is_unspaced(character) else _LETTER


@kernel
def _next_unknown(points: np.ndarray, kinds: np.ndarray, start: int) -> int:
    for k in range(uint64(start), uint64(len(points))):
        if kinds[points[k]] == _UNKNOWN:
            return np.int64(k)  # type: ignore[return-value]
    return len(points)


@kernel
def _split(points: np.ndarray, kinds: np.ndarray, ends: np.ndarray, characters: np.ndarray, tokens: np.ndarray) -> int:
    """Copy the words to `characters`, with one space wherever anything parted them, and return how many that makes.

    Each word's start and stop go in `tokens`, and `ends` comes to count words in place of characters.
    """
    length = count = limit = start = 0
    for i in range(len(ends)):
        first, last = count, _SEPARATOR
        for point in points[start : ends[i]]:
            kind = kinds[point]
            if not kind == last == _LETTER:
                if kind in (_LETTER, _SYLLABLE):
                    if last == _SEPARATOR and count > first:
                        characters[uint64(length)] = _SPACE
                        length += 1
                    tokens[uint64(count), 0] = length
                    count, last, limit = count + 1, kind, length + _LONGEST_WORD
                elif kind != _MARK or last == _SEPARATOR:
                    last = _SEPARATOR if kind == _SEPARATOR else last
                    continue
            if length < limit:
                characters[uint64(length)] = point
                length += 1
                tokens[uint64(count - 1), 1] = length
        start, ends[i] = ends[i], count
    return length


@kernel
def _count(
    characters: np.ndarray,
    tokens: np.ndarray,
    ends: np.ndarray,
    ngrams: int,
    slots: np.ndarray,
    latest: np.ndarray,
    spans: np.ndarray,
    bags: Bags,
) -> int:
    """Fill the bags and return the number of distinct words. `latest` is scratch space for each one's last entry."""
    distinct = entries = first = 0
    for i in range(len(ends)):
        for t in range(first, ends[i]):
            is_joined = t + 1 < ends[i] and tokens[t, 1] == tokens[t + 1, 0]
            state, hashed = _GOLDEN, tokens[t, 0]
            for last in range(t, min(t + max(ngrams, 1 + is_joined), ends[i])):
                state, hashed = _hash(state, characters[hashed : tokens[last, 1]]), tokens[last, 1]
                slot = _slot(slots, bags.hashes, state)
                if not slots[slot]:
                    bags.hashes[distinct], latest[distinct] = state, -1
                    spans[distinct, 0], spans[distinct, 1] = tokens[t, 0], hashed
                    distinct += 1
                    slots[slot] = distinct
                word = slots[slot] - 1
                if latest[word] < bags.starts[i]:
                    bags.words[entries], bags.counts[entries], latest[word] = word, 0, entries
                    entries += 1
                bags.counts[latest[word]] += 1
        first, bags.starts[i + 1] = ends[i], entries
    return distinct


@inline
def _slot(slots: np.ndarray, hashes: np.ndarray, wanted: np.uint64) -> np.uint64:
    """Find a hash, or room for it, by linear probing. A slot holds 0, or 1 more than a place in `hashes`."""
    mask = uint64(len(slots) - 1)
    slot = wanted & mask
    while slots[slot] and hashes[slots[slot] - 1] != wanted:
        slot = (slot + uint64(1)) & mask
    return slot


@inline
def _hash(state: np.uint64, points: np.ndarray) -> np.uint64:
    """Extend a hash by more characters. No model stores one, so it is free to change."""
    for point in points:
        state = (state ^ uint64(point)) * _GOLDEN
        state ^= state >> uint64(32)
    return state


@kernel
def _hash_each(points: np.ndarray, ends: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(ends)):
        hashes[i] = _hash(_GOLDEN, points[ends[i - 1] if i else 0 : ends[i]])
