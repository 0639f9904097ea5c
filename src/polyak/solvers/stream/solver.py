"""The interface of the stream solver's forms. Each works in stages, whose ends never depend on the chunks."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import Loss, outputs
from polyak.engine.losses import Huber
from polyak.engine.rows import Dense, Sparse, dot, frozen
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.penalty import Penalty
from polyak.objective.rows import block_margins, curvature_at_mean
from polyak.solvers.stream.row import OneRow, Run, run_on_block, run_on_one_row
from polyak.solvers.stream.scale import noise_of, spread_of, typical_slope

WEIGHT, LOSS = range(2)
FEW_VALUES = 4096  # for fewer, one NumPy call costs less than the dispatch of a compiled loop
ENDLESS = 2**62  # the length of a stage that never ends
NO_FORECASTS = np.empty((0, 0))
_HUBER_DELTA = 1.345 / 0.6745  # in median residuals, which is 95% efficient for normal noise


class Knowledge(NamedTuple):
    """What is left of some rows: the minimum of their objective, and the curvature of their summed loss there."""

    theta: np.ndarray  # for the rows (1, x − centre)
    centre: np.ndarray
    curvature: np.ndarray  # [output, parameter, output, parameter], or only its diagonal
    rows: int
    weight: float
    meat: np.ndarray | None = None  # Σ (weight·gradient)², shaped like a whole curvature, lets error bars go on
    deviance: float = 1.0  # twice their mean loss, which stands for their dispersion or the size of their residuals


@dataclass(kw_only=True, eq=False)
class StreamSolver(ABC):
    """Its fields are its whole state, and all are plain data but for the loss and the penalty."""

    # Each array's axes: k runs over outputs, p over an output's parameters, c over columns, and * is of any length.
    AXES: ClassVar[dict[str, str]] = {"centre": "c", "totals": "2"}
    name: ClassVar[str]

    loss: Loss
    penalty: Penalty  # of the mean loss
    free: np.ndarray  # [output, parameter]: which may move
    centre: np.ndarray  # subtracted from each column, so that one such as a timestamp keeps its digits
    totals: np.ndarray  # the WEIGHT of the rows, and the weighted LOSS of each before it was learnt
    learns_delta: bool = False  # whether it has a Huber loss whose delta the rows set
    spread: float = 0.0  # of the latest targets that differed, where the loss needs a scale; 0 while all are tied
    inherited: float = 0.0  # the weight of rows that came as `Knowledge`, whose loss was not measured
    rows: int = 0
    stage_end: int = 1
    half_life: float = math.inf  # the later rows that halve a row's weight

    @classmethod
    def new(cls, loss: Loss, penalty: Penalty, free: np.ndarray, **fields: Any) -> Self:
        """Return a solver that has seen no rows."""
        arrays = {name: np.zeros(_shape(axes, free, 0)) for name, axes in cls.AXES.items()}
        settings = {"loss": Huber(1.0), "learns_delta": True} if loss == Huber() else {"loss": loss}
        return cls(penalty=penalty, free=np.ascontiguousarray(free), **settings | arrays | fields)

    @property
    def width(self) -> int:
        return len(self.centre)

    @property
    def centring(self) -> Centring:
        return Centring(frozen(self.centre))

    @property
    @abstractmethod
    def theta(self) -> np.ndarray:
        """The parameters for the rows (1, x − centre). They may be a view of the solver's state."""

    @property
    def weight_and_loss(self) -> np.ndarray:
        return self.totals

    @property
    def progressive_loss(self) -> float:
        weight, loss = self.weight_and_loss.tolist()
        return loss / (weight - self.inherited) if weight > self.inherited else np.nan

    @property
    def rate(self) -> float:
        """Each later row multiplies a row's weight by e^−rate."""
        return math.log(2) / self.half_life

    @property
    def memory(self) -> float:
        """The count of rows, each by the share of its weight that it still has."""
        return remembered(self.rows, self.rate)

    @property
    def mass(self) -> float:
        """The weight that the rows still have, which turns the penalty of their mean loss into that of their sum."""
        return float(self.totals[WEIGHT]) * (self.memory / self.rows if self.rows else 1.0)

    @property
    def details(self) -> dict[str, float]:
        """What a model should record of how it was learnt."""
        return {"half_life": self.half_life} if self.rate else {}

    def begin(self, first: Block) -> None:  # noqa: B027  (a textbook method starts at zero)
        """Choose a start from the stream's first row, which is still to be learnt."""

    def inherit(self, known: Knowledge) -> None:
        """Start from what other rows have shown, and count them as seen."""
        self.rows, self.stage_end = known.rows, known.rows + 1
        self.totals[WEIGHT] = self.inherited = known.weight
        self.learns_delta = False
        self.spread = known.deviance if typical_slope(self.loss) and self.loss.kinked else typical_slope(self.loss)

    def learn(self, block: Block, forecasts: np.ndarray = NO_FORECASTS, run: Run = run_on_block) -> None:
        """Take finite rows of the present width. `forecasts` gets the margins[row, output] that they had before."""
        start, size = 0, len(block.y)
        while start < size:
            count = min(size - start, self.stage_end - self.rows)
            if count == size:
                self._absorb(block, forecasts, run)
            else:
                self._absorb(block.between(start, start + count), forecasts[start:], run)
            count = min(count, self.stage_end - self.rows)
            self.rows, start = self.rows + count, start + count
            if self.rows == self.stage_end:
                self.end_stage()

    def learn_one(self, row: OneRow, y: float, weight: float = 1.0, offset: float = 0.0) -> None:
        self.learn(row.labelled(y, weight, offset, len(self.centre)), NO_FORECASTS, run_on_one_row)

    def margins_one(self, row: OneRow) -> list[float]:
        """Return x·w + b for each output."""
        theta, out = np.ascontiguousarray(self.theta), np.empty(len(self.free))
        run_on_one_row(None, _row_margins, row.block.rows, self.centre, theta, out)
        return out.tolist()

    def knowledge(self) -> Knowledge | None:
        """Return what another solver could `inherit`, if this one measures its curvature."""
        return None

    def parts(self) -> list["StreamSolver"]:
        """Return any solvers that it runs, and then itself."""
        return [self]

    def end_stage(self) -> None:
        """Do the work that is too dear to do for every row, and set the end of the next stage."""
        self.stage_end = ENDLESS

    def margins(self, block: Block) -> np.ndarray:
        """Return x·w + b as [row, output], for a block with no offsets."""
        theta = self.theta
        if isinstance(block.rows, Dense) and block.rows.matrix.size < FEW_VALUES:
            with np.errstate(all="ignore"):  # the caller checks the result
                return (block.rows.matrix - self.centre) @ theta[:, 1:].T + theta[:, 0]
        return block_margins(block, self.centring.uncentred(theta))

    def widen(self, penalty: Penalty, precision: float = 0.0) -> None:
        """Append the columns that this penalty has beyond the solver's. They were zero in all rows so far.

        A `precision` is that of a prior on each of their coefficients, in the units of the summed loss.
        """
        count = len(penalty.l2) - self.free.shape[1]
        moves = np.ones(len(self.free), bool)
        moves[0] = len(moves) == 1 or self.free[0].any()  # softmax may be holding its first class at zero
        self.penalty, self.free = penalty, np.hstack([self.free, np.tile(moves[:, None], count)])
        for name, axes in self.AXES.items():
            narrow = getattr(self, name)
            wide = np.zeros([size + count * (axis in "pc") for size, axis in zip(narrow.shape, axes, strict=True)])
            wide[tuple(map(slice, narrow.shape))] = narrow
            setattr(self, name, wide)

    def check(self) -> None:
        """Raise ValueError unless the arrays have the sizes that compiled loops take on trust."""
        expected = outputs(self.loss.part), len(self.penalty.l2)
        if self.free.shape != expected or self.free.dtype != bool or not 0 < self.rows < self.stage_end:
            raise ValueError("the solver's sizes disagree")
        if not self.half_life >= 1:
            raise ValueError("the solver's half-life is out of range")
        if self.learns_delta and not isinstance(self.loss, Huber):
            raise ValueError("the solver's loss has no delta to learn")
        for name, axes in self.AXES.items():
            array = getattr(self, name)
            if array.shape != _shape(axes, self.free, array.shape[axes.find("*")]) or array.dtype != np.float64:
                raise ValueError(f"the solver's `{name}` has the wrong shape or type")

    @abstractmethod
    def _absorb(self, block: Block, forecasts: np.ndarray, run: Run) -> None:
        """Learn rows that lie within one stage. It may bring the stage's end forward, and leave the rows after that."""

    def observation_weight(self, row_weight: float) -> float:
        """Return the weight that a prior is measured in: that of a row, or of one trial where a row holds several."""
        return min(row_weight, 1.0) if self.loss.name == "binomial" else row_weight

    def _first_intercept(self, first: Block) -> float:
        """A regression starts at its first target, since nothing else says what its scale might be."""
        y, loss = float(first.y[0]), self.loss
        if loss.classifies or not self.free[0, 0] or (loss.can_separate and y in (0, 1)):
            return 0.0
        return loss.link(y) - float(first.offsets.sum())

    @property
    def _awaits_scale(self) -> bool:
        """Whether the loss needs the target's unit, which no row has shown yet."""
        return not self.spread and (self.learns_delta or (self.loss.kinked and not self.loss.classifies))

    def _count_tied(self, block: Block) -> int:
        """Return how many leading rows have the target of all earlier ones, which is the intercept."""
        differs = plain_targets(block) != self.theta[0, 0]
        return int(differs.argmax()) if differs.any() else block.size

    def _measure_noise(self, residuals: np.ndarray, targets: np.ndarray) -> float:
        """Return the residuals' typical size, or 1 for want of any, and keep the `spread` up to date."""
        own = spread_of(targets, bool(self.free[0, 0]))
        self.spread = own or self.spread or float(np.abs(residuals).max())
        return noise_of(residuals, targets, self.spread) or 1.0

    def _set_delta(self, noise: float) -> None:
        if self.learns_delta:
            self.loss = replace(self.loss, delta=_HUBER_DELTA * noise)  # type: ignore[call-arg]

    def _events_in_one(self, y: np.ndarray) -> float:
        """Return the factor that weakens a prior under a log link: it is worth so many events, which may be below 1."""
        if not (self.loss.log_link and y.any()):
            return 1.0
        event = min(y.sum() / np.count_nonzero(y), 1.0)
        return max(1 / curvature_at_mean(self.loss, event), 1.0)


@inline
def remembered(rows: int, rate: float) -> float:
    """Return the sum of so many weights, of which the first is about 1 and each is e^−rate times the one before."""
    return -math.expm1(-rate * rows) / rate if rate else float(rows)


@kernel
def _row_margins(row: Sparse, centre: np.ndarray, theta: np.ndarray, out: np.ndarray) -> None:
    for k in range(len(out)):
        z, slopes = theta[k, 0] + dot(row, 0, theta[k, 1:]), theta[k, 1:]
        for j in range(len(centre)):
            z -= centre[j] * slopes[j]
        out[k] = z


def plain_targets(block: Block) -> np.ndarray:
    """Return the targets less any offsets."""
    return block.y - block.offsets if len(block.offsets) else block.y


def _shape(axes: str, free: np.ndarray, length: int) -> tuple[int, ...]:
    sizes = {"k": len(free), "p": free.shape[1], "c": free.shape[1] - 1, "*": length}
    return tuple(sizes[axis] if axis in sizes else int(axis) for axis in axes)
