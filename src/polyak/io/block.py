"""A block of rows with its targets: the unit that every source yields and every method consumes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.rows import Rows, frozen

# Stands for "all ones" as weights and "all zeros" as offsets. Unlike None, it needs no kernel of its own.
ABSENT = frozen(np.empty(0))


class Block(NamedTuple):
    """Rows with a target, weight and offset each. The vectors are `frozen` float64; weights are positive."""

    rows: Rows
    y: np.ndarray
    weights: np.ndarray = ABSENT
    offsets: np.ndarray = ABSENT
    first: int = 0  # where the block starts in its source, which gives each row an identity
    # In new data, the rows that have lost an entry in a column that the fit never saw. Parts of a block do not keep it.
    cropped: np.ndarray = frozen(np.empty(0, np.intp))

    @property
    def size(self) -> int:
        return len(self.y)

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum()) if len(self.weights) else float(self.size)

    def full_weights(self) -> np.ndarray:
        return self.weights if len(self.weights) else np.ones(self.size)

    def between(self, start: int, stop: int) -> "Block":
        """Return a view of consecutive rows."""
        y, weights, offsets = (vector[start:stop] for vector in self[1:4])
        return Block(self.rows.between(start, stop), y, weights, offsets, self.first + start)

    def take(self, picks: np.ndarray) -> "Block":
        """Return a copy of the rows at these positions."""
        y, weights, offsets = (frozen(vector[picks]) if len(vector) else ABSENT for vector in self[1:4])
        return Block(self.rows.take(picks), y, weights, offsets)

    def where(self, keep: Callable[["Block"], np.ndarray]) -> "Block":
        """Return a copy of the rows that `keep` marks."""
        return self.take(np.flatnonzero(keep(self)))

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        rows: Any = [block.rows for block in blocks]
        y, weights, offsets = (frozen(np.concatenate([block[k] for block in blocks])) for k in (1, 2, 3))
        return Block(type(rows[0]).join(rows), y, weights, offsets)
