"""What the ways of learning from a stream share: stages whose ends depend on nothing but the count of rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyak.engine.loss import Loss, outputs
from polyak.engine.losses import Huber
from polyak.engine.rows import Dense
from polyak.io.block import Block
from polyak.objective.rows import block_margins

WEIGHT, LOSS = range(2)
SMALL = 4096  # values; for fewer, one NumPy call costs less than the dispatch of a compiled loop


@dataclass(kw_only=True, eq=False)
class Solver(ABC):
    """Its fields are its whole state, and all are plain data but for the loss."""

    loss: Loss
    l2: float
    learns_delta: bool  # a Huber loss whose delta the first rows set
    free: np.ndarray  # [output, parameter]: which may move
    shift: np.ndarray  # subtracted from each column, so that one such as a timestamp keeps its digits
    totals: np.ndarray  # WEIGHT, and the weighted LOSS of each row before it was learnt
    rows: int = 0
    stage_end: int = 1

    @staticmethod
    def first_fields(loss: Loss, l2: float, free: np.ndarray) -> dict[str, Any]:
        learns_delta = loss == Huber()
        fields = {"loss": Huber(1.0) if learns_delta else loss, "l2": l2, "learns_delta": learns_delta}
        return fields | {"free": free, "shift": np.zeros(free.shape[1] - 1), "totals": np.zeros(2)}

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def width(self) -> int:
        return len(self.shift)

    @property
    @abstractmethod
    def centred(self) -> np.ndarray:
        """The parameters for rows (1, x − shift). They reflect every row so far."""

    @property
    def theta(self) -> np.ndarray:
        theta = self.centred.copy()
        theta[:, 0] -= theta[:, 1:] @ self.shift
        return theta

    @property
    def weight_and_loss(self) -> np.ndarray:
        return self.totals

    def learn(self, block: Block) -> None:
        """Take checked rows of the present width."""
        start, size = 0, len(block.y)
        if not self.rows:
            self.begin(block)
        while start < size:
            count = min(size - start, self.stage_end - self.rows)
            self.absorb(block if count == size else block.between(start, start + count))
            self.rows, start = self.rows + count, start + count
            if self.rows == self.stage_end:
                self.stage_end += self.end_stage()

    def margins(self, block: Block) -> np.ndarray:
        """[row, output], with no offsets."""
        if isinstance(block.rows, Dense) and block.rows.matrix.size < SMALL:
            with np.errstate(all="ignore"):
                return (block.rows.matrix - self.shift) @ self.centred[:, 1:].T + self.centred[:, 0]
        return block_margins(block, self.theta)

    def begin(self, block: Block) -> None:  # noqa: B027
        """Look at the first row of the stream."""

    @abstractmethod
    def absorb(self, block: Block) -> None:
        """Learn rows that lie within one stage."""

    def end_stage(self) -> int:
        """Do the work that is too dear to do for every row. Returns the length of the next stage."""
        return self.rows

    def widen(self, count: int) -> None:
        """Append columns that were zero in all rows so far."""
        moves = np.ones(len(self.free), bool)
        moves[0] = len(moves) == 1 or self.free[0].any()  # softmax may be holding its first class at zero
        self.free, self.shift = np.hstack([self.free, np.tile(moves[:, None], count)]), padded(self.shift, count, 0)

    def check(self) -> None:
        """Raise ValueError unless the arrays have the sizes that compiled loops take on trust."""
        count, size = outputs(self.loss.part), self.width + 1
        if self.free.shape != (count, size) or self.free.dtype != bool or not 0 <= self.rows < self.stage_end:
            raise ValueError("the solver's sizes disagree")
        for name, shape in ({"shift": (size - 1,), "totals": (2,)} | self.shapes(count, size)).items():
            if getattr(self, name).shape != shape or getattr(self, name).dtype != np.float64:
                raise ValueError(f"the solver's `{name}` is not an array of {shape} floats")

    @abstractmethod
    def shapes(self, count: int, size: int) -> dict[str, tuple[int, ...]]:
        """The shape of each array, for this many outputs and parameters."""

    def _first_intercept(self, block: Block) -> float:
        """A regression starts at its first target, since nothing else says what its scale might be."""
        y = float(block.y[0])
        if self.loss.classifies or not self.free[0, 0] or (self.loss.log_link and not y):
            return 0.0
        return self.loss.link(y) - (float(block.offsets[0]) if len(block.offsets) else 0.0)

    def _set_delta(self, residuals: np.ndarray) -> None:
        if self.learns_delta:
            self.loss = replace(self.loss, delta=1.345 / 0.6745 * typical_size(residuals))  # type: ignore[call-arg]


def typical_size(values: np.ndarray) -> float:
    """The median magnitude, or the next best thing if that is zero."""
    sizes = np.abs(values)
    return float(np.median(sizes) or sizes.mean() or 1.0)


def padded(array: np.ndarray, count: int, *axes: int) -> np.ndarray:
    """The array with `count` zeros appended along these axes."""
    return np.pad(array, [(0, count * (axis in axes)) for axis in range(array.ndim)])
