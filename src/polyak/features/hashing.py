"""A hash of text that never changes between versions or machines, as saved models depend on it."""

import numpy as np
import polars as pl
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import frozen
from polyak.features.levels import GAP

MOST_HASH_BITS = 24
_KEPT_HASHES = 1 << 16  # the relative error of a count is one over the root of this
_FNV_START, _FNV_PRIME, _WORD = 0xCBF29CE484222325, 0x100000001B3, (1 << 64) - 1
_MIXES, _LAST_SHIFT = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31


def hash_text(text: pl.Series) -> np.ndarray:
    """Take the 64-bit FNV-1a of each value's UTF-8, and then `scramble` it."""
    content = np.frombuffer(text.str.join("").item().encode(), np.uint8)
    hashes = np.empty(len(text), uint64)
    _fnv1a(content, frozen(np.cumsum(text.str.len_bytes().to_numpy(), dtype=np.int64)), hashes)
    return scramble(hashes)


def scramble(bits: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's last step, after which every bit depends on every other."""
    for shift, factor in _MIXES:
        bits = (bits ^ (bits >> uint64(shift))) * uint64(factor)
    return bits ^ (bits >> uint64(_LAST_SHIFT))


def buckets(levels: pl.Series, hashes: np.ndarray, bits: int) -> pl.Series:
    """Name the level that stands for each of `levels` once hashed, such as "#713". A gap stays a gap."""
    return ("#" + pl.Series(hashes % uint64(1 << bits)).cast(pl.String)).set(levels == GAP, GAP)


def bucket(level: str, bits: int) -> str:
    """Do for one level what `hash_text` and `buckets` do for many."""
    state = _FNV_START
    for byte in level.encode():
        state = (state ^ byte) * _FNV_PRIME & _WORD
    for shift, factor in _MIXES:
        state = (state ^ state >> shift) * factor & _WORD
    return level and f"#{(state ^ state >> _LAST_SHIFT) % (1 << bits)}"


class DistinctCount:
    """Counts distinct values in bounded memory, from their smallest hashes: exactly up to 65,536, then within 1%."""

    def __init__(self) -> None:
        self.smallest = np.empty(0, uint64)

    def add(self, values: pl.Series, seed: int = 0) -> None:
        """A whole number counts once, whether it comes as a number or as text."""
        values = values.drop_nulls()
        values = values if values.dtype.is_numeric() else values.cast(pl.String)
        hashes = (whole := values.cast(pl.Int64, strict=False)).hash(seed)
        if whole.has_nulls():
            hashes = hashes.zip_with(whole.is_not_null(), values.hash(seed))
        self.merge(scramble(hashes.to_numpy()))

    def merge(self, hashes: np.ndarray) -> None:
        if not self.is_exact:
            hashes = hashes[hashes < self.smallest[-1]]
        ordered = np.sort(np.concatenate([self.smallest, hashes]))
        self.smallest = ordered[np.r_[True, ordered[1:] != ordered[:-1]][: len(ordered)]][:_KEPT_HASHES]

    @property
    def is_exact(self) -> bool:
        return len(self.smallest) < _KEPT_HASHES

    def count(self) -> int:
        return len(self.smallest) if self.is_exact else round((_KEPT_HASHES - 1) * 2.0**64 / float(self.smallest[-1]))


@kernel
def _fnv1a(content: np.ndarray, ends: np.ndarray, hashes: np.ndarray) -> None:
    start = 0
    for i in range(len(ends)):
        state = uint64(_FNV_START)
        for k in range(start, ends[i]):
            state = (state ^ uint64(content[k])) * uint64(_FNV_PRIME)
        hashes[i] = state
        start = ends[i]
