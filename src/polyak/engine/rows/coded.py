"""The rows of a table, whose categories never expand to columns of zeros."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from polyak.engine.rows.access import fetch_bytes, frozen


class Coded(NamedTuple):
    """A table: numeric columns first, then for each category the one column in which this row has a 1."""

    numbers: np.ndarray  # float64, rows × numeric columns
    codes: np.ndarray  # uint32, rows × categories; column numbers, so all at least numbers.shape[1]
    width: int

    def span(self, i: Any) -> tuple[Any, Any]:
        return uint64(0), uint64(self.numbers.shape[1] + self.codes.shape[1])

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        numeric = uint64(self.numbers.shape[1])
        if k < numeric:
            return k, self.numbers[uint64(i), k]
        return uint64(self.codes[uint64(i), k - numeric]), 1.0

    def fetch(self, i: Any) -> None:
        fetch_bytes(self.numbers, np.int64(i) * self.numbers.strides[0], self.numbers.strides[0])
        fetch_bytes(self.codes, np.int64(i) * self.codes.strides[0], self.codes.strides[0])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.width

    @property
    def stored(self) -> int:
        return self.numbers.size + self.codes.size

    def between(self, start: int, stop: int) -> "Coded":
        return Coded(self.numbers[start:stop], self.codes[start:stop], self.width)

    def take(self, picks: np.ndarray) -> "Coded":
        return Coded(frozen(self.numbers.take(picks, axis=0)), frozen(self.codes.take(picks, axis=0)), self.width)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        numbers, codes, widths = zip(*parts, strict=True)
        return cls(frozen(np.concatenate(numbers)), frozen(np.concatenate(codes)), max(widths))
