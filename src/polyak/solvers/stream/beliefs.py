"""What the diagonal form believes of each coefficient: the state that its compiled filter reads and updates."""

import math
from dataclasses import dataclass

import numpy as np

from polyak.engine.losses import Quantile
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.penalty import Penalty
from polyak.solvers.stream.filter import EXTENT, MEAN, START, VARIANCE, Fading, GrowingPrior, filter_rows, mean_margins
from polyak.solvers.stream.row import OneRow, Run, run_on_one_row
from polyak.solvers.stream.solver import Knowledge, StreamSolver

PRIOR = 1.5  # see `GrowingPrior.variance`; a looser prior suits text, and a tighter one clicks and images
_KINK_WIDTH = 0.5  # of a median's noise; more corrects a poor start sooner, and less keeps closer to rows long past


@dataclass(kw_only=True, eq=False)
class DiagonalBeliefs(StreamSolver):
    """A column's prior comes from the large values that it has shown, so neither units nor late columns matter."""

    AXES = StreamSolver.AXES | {
        "beliefs": "kp2",
        "extents": "c2",
        "stamps": "c",
        "sums": "c",
        "marks": "k*",
        "peak": "2",
        "outliers": "*2",
    }

    beliefs: np.ndarray  # [output, parameter, MEAN or VARIANCE], before any l1 term or bound
    extents: np.ndarray  # see `GrowingPrior`
    stamps: np.ndarray  # see `Fading`
    sums: np.ndarray  # the count of rows times each column's mean, where that is needed; see `filter`
    marks: np.ndarray  # the means at the last stage, of the columns that `doubt_moves` follows
    peak: np.ndarray  # see `LARGEST`
    outliers: np.ndarray  # see `PLACE`
    centred: int = 0  # how many leading columns may be centred, as every row stores them
    row_worth: float = 1.0  # see `worth`
    row_weight: float = 1.0  # the mean weight of the rows that last showed their worth
    penalised: float = 0.0  # the weight of the rows whose share of the ridge has been applied

    def __post_init__(self) -> None:
        if self.loss.log_link and len(self.extents) and not len(self.outliers) and 0 < self.centred <= self.width:
            self.outliers = np.tile([0.0, -np.inf], (self.centred, 1))
        self._tile = np.empty((START + 1, len(self.free), 1))
        self._l1 = frozen(self.penalty.l1[1:]) if self.penalty.has_l1 else None

    @property
    def prior_unit(self) -> float:
        """The variance of a prior on the margin that is worth one row, whatever the units of the target and weights."""
        return 1 / (self.row_worth * self.row_weight)

    @property
    def theta(self) -> np.ndarray:
        """Each belief's mode under the penalty's kinks. The intercept makes up for what bounds take from the mean."""
        means = self.beliefs[..., MEAN]
        if self.penalty.smooth:
            return means
        lasso = Penalty.of(self.width, l1=self.penalty.l1[1:]).proximal(means, self.mass * self.beliefs[..., VARIANCE])
        change = self.penalty.clip(lasso) - lasso
        shift = self.sums / max(self.rows, 1) - self.centre
        return lasso + Centring(shift * self.free[:, :1]).uncentred(change)

    def margins(self, block: Block) -> np.ndarray:
        out = np.empty((block.size, len(self.free)))
        mean_margins(block.rows, self.centre[: self.centred], self.beliefs, self._l1, self.mass, out)
        return out

    def margins_one(self, row: OneRow) -> list[float]:
        out, l1, centre = np.empty((1, len(self.free))), self._l1, self.centre[: self.centred]
        mass = 0.0 if l1 is None else self.mass
        run_on_one_row(l1 is None, mean_margins, row.block.rows, centre, self.beliefs, l1, mass, out)
        return out[0].tolist()

    def knowledge(self) -> Knowledge:
        variances = self.beliefs[..., VARIANCE]
        precision = np.divide(1, variances, out=np.zeros(variances.shape), where=variances > 0)
        curvature = np.maximum(precision - self.penalised * self.penalty.l2, 0)
        return Knowledge(self.theta.copy(), self.centre.copy(), curvature, math.ceil(self.memory), self.mass)

    def widen(self, penalty: Penalty, precision: float = 0.0) -> None:
        before = self.width
        super().widen(penalty)
        self.__post_init__()
        if precision:
            self.beliefs[:, before + 1 :, VARIANCE] = self.free[:, before + 1 :] / precision
            self.extents[before:, EXTENT] = np.inf

    def check(self) -> None:
        super().check()
        if not (
            0 <= self.centred <= self.width
            and (self.centred <= self.marks.shape[1] <= self.width or not self.marks.size)
            and len(self.outliers) <= self.centred
            and 0 < self.row_worth * self.row_weight < np.inf
        ):
            raise ValueError("the solver's centring or its unit is out of range")

    def _filter(self, block: Block, seen: int, forecasts: np.ndarray, run: Run) -> None:
        l2, part = float(self.penalty.l2[-1]), self.loss.part
        variance, ridge = PRIOR * self.prior_unit, l2 * self.penalised
        width, level = 0.0, 0.5
        if isinstance(self.loss, Quantile) and len(self.extents):
            level = self.loss.level
            # Most rows lie far from a tail quantile, so their noise overstates the distance of those that cross it.
            width = _KINK_WIDTH * 2 * math.sqrt(level * (1 - level)) / self.row_worth
        prior = GrowingPrior(self.extents, variance, ridge, self.free, self.loss.log_link, width, level)
        centre = self.centre if self.centred else self.centre[:0]
        sums = self.sums if self.centred and len(self.extents) else self.sums[:0]
        peak = self.peak if self.loss.log_link else None
        run(
            (type(part), self._l1 is None, peak is None), filter_rows, *block[:4], part, centre, self.beliefs, prior,
            Fading(self.rate, seen, self.stamps, l2), self._l1, peak, self.outliers, sums, self._tile,
            self.totals, forecasts,
        )  # fmt: skip
