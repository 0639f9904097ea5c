"""The stream solver with diagonal curvature, for any number of columns. A row costs its non-zeros."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from polyak.engine.rows import Dense, Sparse, frozen
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows
from polyak.solvers.stream.filter import MEAN, VARIANCE, GrowingPrior, filter_rows, mean_margins
from polyak.solvers.stream.full import FullCurvature
from polyak.solvers.stream.solver import WEIGHT, Knowledge, StreamSolver

_HEAD = 256  # first rows, whose targets set the scale of a loss that needs one
_PRIOR = 1.5  # see `GrowingPrior.variance`; a looser prior suits text, and a tighter one clicks and images
_MOST_DENSE = 1 << 20  # values made dense at a time
_STAGES, _STAGES_WITH_RIDGE = 4, 32  # a stage adds one part in this many to the rows


@dataclass(kw_only=True, eq=False)
class DiagonalCurvature(StreamSolver):
    """A column's prior comes from the largest value that it has shown, so neither units nor late columns matter."""

    AXES = StreamSolver.AXES | {"beliefs": "kp2", "extents": "c", "sums": "c", "head": "*"}
    name = "SGD with a step for each column"

    beliefs: np.ndarray  # [output, parameter, MEAN or VARIANCE], before any l1 term or bound
    extents: np.ndarray  # see `GrowingPrior`
    sums: np.ndarray  # Σ x, where it is needed
    head: np.ndarray  # target less offset, of the first rows
    centred: int = 0  # how many leading columns may be centred, as every row stores them
    unit: float = 1.0  # of the prior variances: the scale of a quantile's residuals over that of the weights
    penalised: float = 0.0  # the weight of the rows whose share of the ridge has been applied

    def __post_init__(self) -> None:
        self._tile = np.empty((5, len(self.free), 1))

    @classmethod
    def after(cls, full: FullCurvature, centred: int) -> Self:
        """Take over from a solver that new levels have outgrown."""
        if full.rows > full.solved:
            full.end_stage()
        solver, weight = cls.new(full.loss, full.penalty, full.free, centred=centred), full.totals[WEIGHT]
        curvature = np.maximum(full.diagonal - weight * full.penalty.l2 - full.prior(), 0)
        solver.inherit(Knowledge(full.theta, full.centre, curvature, full.rows, float(weight)))
        solver.totals, solver.inherited, solver.unit = full.totals, full.inherited, solver.unit * full.noise
        solver.extents[:] = 0  # so that each column gets this form's own prior when it is next seen
        return solver

    @property
    def theta(self) -> np.ndarray:
        """Each belief's mode under the penalty's kinks. The intercept makes up for what that takes from the mean."""
        means = self.beliefs[..., MEAN]
        if self.penalty.smooth:
            return means
        change = self.penalty.proximal(means, self.totals[WEIGHT] * self.beliefs[..., VARIANCE]) - means
        return means + Centring((self.sums / self.rows - self.centre) * self.free[:, :1]).uncentred(change)

    def margins(self, block: Block) -> np.ndarray:
        if not self.penalty.smooth:
            return super().margins(block)
        mean_margins(block.rows, self.beliefs, out := np.empty((block.size, len(self.free))))
        return out - self.beliefs[:, 1 : self.centred + 1, MEAN] @ self.centre[: self.centred] if self.centred else out

    def begin(self, first: Block) -> None:
        self.unit = 1 / first.total_weight
        self.beliefs[:, 0, MEAN] = self._first_intercept(first)
        self.beliefs[:, 0, VARIANCE] = self.free[:, 0] * self.unit
        self.centre[: self.centred] = DesignRows.uncentred(first).dense()[0, 1 : self.centred + 1]

    def inherit(self, known: Knowledge) -> None:
        super().inherit(known)
        curvature = np.einsum("kpkp->kp", known.curvature) if known.curvature.ndim > 2 else known.curvature
        precision = curvature + known.weight * self.penalty.l2
        variances = np.divide(self.free, precision, out=np.zeros(self.free.shape), where=curvature > 0)
        self.centre[: self.centred] = known.centre[: self.centred]
        means = Centring(self.centre - known.centre).centred(known.theta)
        self.beliefs = np.stack([means + np.sign(means) * self.penalty.l1 * known.weight * variances, variances], -1)
        self.extents = np.where(curvature[:, 1:].any(axis=0), np.inf, 0.0)
        self.sums, self.penalised, self.unit = known.centre * known.rows, known.weight, known.rows / known.weight

    def knowledge(self) -> Knowledge:
        variances, weight = self.beliefs[..., VARIANCE], float(self.totals[WEIGHT])
        precision = np.divide(1, variances, out=np.zeros(variances.shape), where=variances > 0)
        curvature = np.maximum(precision - self.penalised * self.penalty.l2, 0)
        return Knowledge(self.theta.copy(), self.centre.copy(), curvature, self.rows, weight)

    def end_stage(self) -> None:
        means, variances, count = self.beliefs[:, 1:, MEAN], self.beliefs[:, 1:, VARIANCE], self.centred
        change = self.sums[:count] / self.rows - self.centre[:count]
        change *= self.extents[:count] > 0  # rounding must not make a constant column vary
        self.centre[:count] += change
        self.beliefs[:, 0, MEAN] += means[:, :count] @ change
        if self.rows == len(self.head):
            unit = self._measure_noise(self.head - np.median(self.head)) * self.rows / float(self.totals[WEIGHT])
            self.beliefs[..., VARIANCE] *= unit / self.unit
            self.unit = unit
        if ridge := float(self.penalty.l2[-1]):
            shrink = 1 / (1 + ridge * (self.totals[WEIGHT] - self.penalised) * variances)
            means *= shrink
            variances *= shrink
            self.penalised = float(self.totals[WEIGHT])
        self.stage_end += 1 + self.rows // (_STAGES_WITH_RIDGE if ridge else _STAGES)

    def check(self) -> None:
        super().check()
        if not (0 <= self.centred <= self.width and self.unit > 0):
            raise ValueError("the solver's centring or its unit is out of range")

    def _absorb(self, block: Block) -> None:
        if self.rows == len(self.head) < _HEAD:
            residuals = block.y - block.offsets if len(block.offsets) else block.y
            self.head = np.concatenate([self.head, residuals[: _HEAD - self.rows]])
        if isinstance(block.rows, Sparse) and 0 < self.centred == len(self.extents):  # the stream began dense
            for rows in DesignRows.uncentred(block).split(1 + block.size * self.width // _MOST_DENSE):
                self._filter(block.take(rows.picks)._replace(rows=Dense(frozen(rows.dense()[:, 1:]))))
        else:
            self._filter(block)

    def _filter(self, block: Block) -> None:
        prior = GrowingPrior(self.extents, _PRIOR * self.unit, float(self.penalty.l2[-1]) * self.penalised, self.free)
        centre = self.centre if self.centred else self.centre[:0]
        sums = self.sums if len(self.extents) and (self.centred or self.penalty.has_l1) else self.sums[:0]
        filter_rows(*block[:4], self.loss.part, centre, self.beliefs, prior, sums, self._tile, self.totals)
