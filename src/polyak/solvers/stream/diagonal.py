"""The stream solver with diagonal curvature, for any number of columns. A row costs its non-zeros."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from polyak.engine.losses import Gamma, Poisson, Quantile, Tweedie
from polyak.engine.rows import Dense, frozen
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.penalty import Penalty
from polyak.objective.rows import DesignRows
from polyak.solvers.stream.filter import (
    COUNT,
    EXTENT,
    LARGEST,
    MEAN,
    SEEN,
    TIGHT,
    VARIANCE,
    Fading,
    GrowingPrior,
    filter_rows,
    mean_margins,
)
from polyak.solvers.stream.full import FullCurvature
from polyak.solvers.stream.row import OneRow, Run, run_on_block, run_on_one_row
from polyak.solvers.stream.scale import LOOSE_CURVATURE, typical_slope
from polyak.solvers.stream.solver import WEIGHT, Knowledge, StreamSolver, plain_targets

_HEAD = 256  # first rows, whose targets set the scale of a loss that needs one
_PRIOR = 1.5  # see `GrowingPrior.variance`; a looser prior suits text, and a tighter one clicks and images
_DOUBT = 0.25  # of a move's square; chance alone gives a move of half a standard error in a stage
_STEEP_DOUBT = 1.5  # the most by which a stage may multiply a variance under a log link
_POWERS = {Poisson: 1.0, Gamma: 2.0}  # of the mean in the target's variance
_CHANCE = 1.2  # standard deviations of a sum of random slopes; less suits a skewed target, and more a normal one
_LEAST_SPREAD = 0.1  # added to a target's squared coefficient of variation, lest large counts swamp any prior
_LOG_RAREST = 30.0  # the log of the most rows that there may be for each event
_NOISE_GROWTH = 4  # by which the residuals must grow before the curvature of earlier rows is doubted
_SURE_PULL = 5  # standard deviations of a sum of random slopes
_SHORTEST_STAGE = 1024  # where the residuals are watched, a stage lasts no more than a half-life or this many rows
_MOST_DENSE = 1 << 20  # values made dense at a time
_STAGES, _STAGES_WITH_RIDGE = 4, 32  # a stage adds one part in this many to the rows


@dataclass(kw_only=True, eq=False)
class DiagonalCurvature(StreamSolver):
    """A column's prior comes from the large values that it has shown, so neither units nor late columns matter."""

    AXES = StreamSolver.AXES | {
        "beliefs": "kp2",
        "extents": "c2",
        "stamps": "c",
        "sums": "c",
        "head": "*",
        "marks": "k*",
        "peak": "2",
        "outliers": "*2",
        "latest": "2*",
    }
    name = "SGD with a step for each column"

    beliefs: np.ndarray  # [output, parameter, MEAN or VARIANCE], before any l1 term or bound
    extents: np.ndarray  # see `GrowingPrior`
    stamps: np.ndarray  # see `Fading`
    sums: np.ndarray  # Σ x, where it is needed
    head: np.ndarray  # targets of the first rows, less any offset in their units
    marks: np.ndarray  # the means at the last stage, of the columns that `_loosen` follows
    peak: np.ndarray  # see `LARGEST`
    outliers: np.ndarray  # see `PLACE`
    latest: np.ndarray  # the targets and the residuals of a stage's last rows, where the loss's slope is bounded
    least_noise: float = 0.0  # of any stage since the variances were last raised; 0 until one has been measured
    centred: int = 0  # how many leading columns may be centred, as every row stores them
    unit: float = 1.0  # of the prior variances: what the target's scale makes them, over the scale of the weights
    penalised: float = 0.0  # the weight of the rows whose share of the ridge has been applied
    awaits_event: bool = False  # whether a log link has seen only zeros, which say nothing of the target's unit

    def __post_init__(self) -> None:
        if self.loss.log_link and len(self.extents) and not len(self.outliers) and 0 < self.centred <= self.width:
            self.outliers = np.tile([0.0, -np.inf], (self.centred, 1))
        self._power = self.loss.power if isinstance(self.loss, Tweedie) else _POWERS.get(type(self.loss), 0.0)
        self._tile = np.empty((TIGHT + 1, len(self.free), 1))
        self._l1 = frozen(self.penalty.l1[1:]) if self.penalty.has_l1 else None

    @classmethod
    def after(cls, full: FullCurvature, centred: int) -> Self:
        """Take over from a solver that new levels have outgrown."""
        if full.rows > full.solved:
            full.end_stage()
        solver = cls.new(full.loss, full.penalty, full.free, centred=centred, half_life=full.half_life)
        curvature = np.maximum(full.diagonal - full.mass * full.penalty.l2 - full.prior(), 0) * full.rows / full.memory
        solver.inherit(Knowledge(full.theta, full.centre, curvature, full.rows, float(full.totals[WEIGHT])))
        solver.totals, solver.inherited, solver.unit = full.totals, full.inherited, solver.unit * full.noise
        solver.spread, solver.learns_delta = full.spread, full.learns_delta
        solver.awaits_event = full.loss.log_link and not (full.folded or full.held().y.any())
        if solver.awaits_event or (not full.folded and full.rows < _HEAD):  # the target's scale is not yet settled
            solver._extend_head(full.held())
        if solver._power and full.held().size:
            solver.unit /= solver._overdispersion(full.held().y)
            solver.peak[[LARGEST, SEEN]] = full.held().y.max(), full.held().size
        solver.beliefs[:, 0, VARIANCE] /= 1 + solver.beliefs[:, 0, VARIANCE] / solver.unit
        solver.extents[:] = 0  # so that each column gets this form's own prior when it is next seen
        return solver

    @property
    def theta(self) -> np.ndarray:
        """Each belief's mode under the penalty's kinks. The intercept makes up for what bounds take from the mean."""
        means = self.beliefs[..., MEAN]
        if self.penalty.smooth:
            return means
        lasso = Penalty.of(self.width, l1=self.penalty.l1[1:]).proximal(means, self.mass * self.beliefs[..., VARIANCE])
        change = self.penalty.clip(lasso) - lasso
        return lasso + Centring((self.sums / self.rows - self.centre) * self.free[:, :1]).uncentred(change)

    def margins(self, block: Block) -> np.ndarray:
        out = np.empty((block.size, len(self.free)))
        mean_margins(block.rows, self.centre[: self.centred], self.beliefs, self._l1, self.mass, out)
        return out

    def margins_one(self, row: OneRow) -> list[float]:
        out, l1, centre = np.empty((1, len(self.free))), self._l1, self.centre[: self.centred]
        mass = 0.0 if l1 is None else self.mass
        run_on_one_row(l1 is None, mean_margins, row.block.rows, centre, self.beliefs, l1, mass, out)
        return out[0].tolist()

    def begin(self, first: Block) -> None:
        self.unit = self._events_in_one(first.y) / first.total_weight
        self.awaits_event = self.loss.log_link and not first.y.any()
        self.beliefs[:, 0, MEAN] = self._first_intercept(first)
        self.beliefs[:, 0, VARIANCE] = self.free[:, 0] * self.unit
        self.centre[: self.centred] = DesignRows.uncentred(first).dense()[0, 1 : self.centred + 1]

    def inherit(self, known: Knowledge) -> None:
        super().inherit(known)
        curvature = np.einsum("kpkp->kp", known.curvature) if known.curvature.ndim > 2 else known.curvature
        precision = curvature * self.memory / self.rows + self.mass * self.penalty.l2
        variances = np.divide(self.free, precision, out=np.zeros(self.free.shape), where=curvature > 0)
        self.centre[: self.centred] = known.centre[: self.centred]
        means = Centring(self.centre - known.centre).centred(known.theta)
        self.beliefs[..., MEAN] = means + np.sign(means) * self.penalty.l1 * self.mass * variances
        self.beliefs[..., VARIANCE] = variances
        self.extents[curvature[:, 1:].any(axis=0), EXTENT] = np.inf
        self.sums, self.penalised, self.unit = known.centre * known.rows, self.mass, known.rows / known.weight
        if isinstance(self.loss, Quantile) and known.deviance > 0:  # as `_rescale` would have done on those rows
            self.unit *= known.deviance
        elif self._power and known.deviance > 1:
            self.unit /= known.deviance
        elif self._power and known.deviance > 0 and curvature[0, 0] > 0:
            self.unit /= min(_event_curvature(float(curvature[0, 0]) / known.weight, known.deviance), 1.0)
        self.stamps[:] = known.rows

    def knowledge(self) -> Knowledge:
        variances = self.beliefs[..., VARIANCE]
        precision = np.divide(1, variances, out=np.zeros(variances.shape), where=variances > 0)
        curvature = np.maximum(precision - self.penalised * self.penalty.l2, 0)
        return Knowledge(self.theta.copy(), self.centre.copy(), curvature, math.ceil(self.memory), self.mass)

    def end_stage(self) -> None:
        means, variances, count = self.beliefs[:, 1:, MEAN], self.beliefs[:, 1:, VARIANCE], self.centred
        change = self.sums[:count] / self.rows - self.centre[:count]
        change *= self.extents[:count, EXTENT] > 0  # rounding must not make a constant column vary
        if count:
            self.beliefs[:, 0, MEAN] += self.theta[:, 1 : count + 1] @ change
            self.beliefs[:, 0, VARIANCE] += self.free[:, 0] * (variances[:, :count] @ change**2)
            self.centre[:count] += change
        stages = _STAGES_WITH_RIDGE if self.penalty.l2[-1] and not self.rate else _STAGES
        longest = max(self.half_life, _SHORTEST_STAGE) if typical_slope(self.loss) else math.inf
        if self.latest.shape[1] == _HEAD < self.rows:
            self._follow_noise(min(1 / (1 + stages), longest / self.rows))
        self._loosen(1 / (1 + stages))
        if self.rows == len(self.head) or self.awaits_event:
            self._rescale()
        ridge = 0.0 if self.rate else float(self.penalty.l2[-1])  # `Fading` applies it otherwise
        if ridge:
            shrink = 1 / (1 + ridge * (self.mass - self.penalised) * variances)
            means *= shrink
            variances *= shrink
        self.penalised = self.mass
        self.stage_end += 1 + int(min(self.rows // stages, longest))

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
            and self.unit > 0
        ):
            raise ValueError("the solver's centring or its unit is out of range")

    def _extend_head(self, block: Block) -> None:
        residuals = block.y if self._power else plain_targets(block)
        self.head = np.concatenate([self.head, residuals[: _HEAD - len(self.head)]])

    def _overdispersion(self, y: np.ndarray) -> float:
        """Return the factor by which counts or amounts overstate what they show, beside a prior in the log."""
        if not (self._power and y.any()):
            return 1.0
        mean = float(y.mean())
        return max((float((y / mean).var()) + _LEAST_SPREAD) * mean ** (2 - self._power) * self._events_in_one(y), 1.0)

    def _rescale(self) -> None:
        """Put the priors in the unit that the first rows show."""
        noise = self._measure_noise(self.head - np.median(self.head), self.head) if typical_slope(self.loss) else 1.0
        self._set_delta(noise)
        noise = noise if self.loss.kinked else 1.0
        events = self._events_in_one(self.head)
        if self.awaits_event and self.head.any():  # the zeros were taken to lack events of size 1
            self.beliefs[:, 0, MEAN] += self.free[:, 0] * math.log(min(self.head.max(), 1.0))
            self.beliefs[..., VARIANCE] *= events
            self.unit, self.awaits_event = self.unit * events, False
        unit = noise * events * self.rows / float(self.totals[WEIGHT]) / self._overdispersion(self.head)
        if not self._power:
            self.beliefs[..., VARIANCE] *= unit / self.unit
            self.unit = unit
        elif unit < self.unit:  # the rows' own curvature has no unit to change, so only the priors gain
            entries = max(self.extents[:, COUNT].sum() / self.rows, 1.0)
            added = (
                np.nan_to_num(self.extents[:, EXTENT], posinf=0) * entries**0.5 * (1 / unit - 1 / self.unit) / _PRIOR
            )
            self.beliefs[:, 1:] /= (1 + added * self.beliefs[:, 1:, VARIANCE])[..., None]
            self.unit = unit

    def _follow_noise(self, share: float) -> None:
        """Leave a coefficient that the rows pull on no more curvature than their residuals give, if those have grown.

        The last stage had this share of the rows. Noise that grows about one truth leaves the earlier rows as good.
        """
        targets, residuals = self.latest
        noise = self._measure_noise(residuals, targets)
        if not 0 < _NOISE_GROWTH * self.least_noise < noise:
            self.least_noise = min(self.least_noise or noise, noise)
            return
        extents, counts = self.extents.T
        squares = np.r_[1.0, np.nan_to_num(extents, posinf=0) * counts / self.rows]
        level = self.loss.level if isinstance(self.loss, Quantile) else 0.5
        signs = level * (residuals > 0) + (level - 1) * (residuals < 0)
        if abs(signs.sum()) > _SURE_PULL * np.linalg.norm(signs):
            self.least_noise = noise
        else:  # the intercept is where it should be, but single columns may not be
            own, is_pulled = self.beliefs[0, 1 : self.marks.shape[1] + 1], np.zeros(len(squares), bool)
            chance = typical_slope(self.loss) * self.totals[WEIGHT] * np.sqrt(squares[1:] * share / self.rows)
            reach = _SURE_PULL * chance[: len(own)] * own[:, VARIANCE]
            is_pulled[1 : len(own) + 1] = np.abs(own[:, MEAN] - self.marks[0]) > reach
            squares *= is_pulled
        if not squares.any():
            return
        self._set_delta(noise)
        if self.loss.kinked:
            self.unit = noise * self.rows / float(self.totals[WEIGHT])
        precisions = LOOSE_CURVATURE * typical_slope(self.loss) / noise * self.mass * squares
        loose = np.divide(1, precisions + self.mass * self.penalty.l2, out=np.zeros(len(squares)), where=squares > 0)
        theta, variances = self.theta, self.beliefs[..., VARIANCE]
        np.maximum(variances, loose * (variances > 0), out=variances)
        if self._l1 is not None:  # a variance also sets the lasso's threshold
            self.beliefs[..., MEAN] = theta + np.sign(theta) * self.penalty.l1 * self.mass * variances

    def _loosen(self, share: float) -> None:
        """Doubt a coefficient as much as the last stage, which had this share of the rows, moved it.

        Curvature that was summed around a poor guess can be far too high, and would hold a centred column there.
        Where slopes are bounded, any column's steps may be far too short for its part of a skewed target. Its variance
        rises towards that at which slopes of random signs would have moved it as far. Under a log link it rises
        slowly, or one column would take up a drift that all share, and its far rows would pay exponentially.
        """
        slope = typical_slope(self.loss)
        if self.marks.size and not self.rate and self._l1 is None:
            own = self.beliefs[:, 1 : self.marks.shape[1] + 1]
            variances, moves = own[..., VARIANCE], np.abs(own[..., MEAN] - self.marks)
            doubts = _DOUBT * moves**2 / self._dispersion()
            if self._power:
                doubts = np.minimum(doubts, _STEEP_DOUBT * variances)
            if slope:
                extents, entries = self.extents[self.centred : self.marks.shape[1]].T
                pulls = _CHANCE * slope * self.mass / self.rows * np.sqrt(extents * np.maximum(share * entries, 1))
                doubts[:, self.centred :] = moves[:, self.centred :] / np.where(pulls > 0, pulls, np.inf)
            np.maximum(variances, doubts * (variances > 0), out=variances)
        self.marks = self.beliefs[:, 1 : 1 + (self.width if slope else self.centred), MEAN].copy()

    def _dispersion(self) -> float:
        """Return what turns an inverse curvature into a variance, whatever the units of the target and weights."""
        noise = 1.0 if self.loss.classifies else 2 * self.progressive_loss
        return noise * float(self.totals[WEIGHT]) / self.rows if noise > 0 else np.inf

    def _absorb(self, block: Block, forecasts: np.ndarray, run: Run) -> None:
        unwatched = max(self.stage_end - _HEAD - self.rows, 0)
        is_watched = unwatched < block.size and typical_slope(self.loss) > 0 and not self._awaits_scale
        if self._awaits_scale and len(self.extents) and (tied := self._count_tied(block)) < block.size:
            block, self.stage_end = block.between(0, tied + 1), self.rows + tied + 1
            self._start_scale(float(plain_targets(block)[-1] - self.theta[0, 0]), self.stage_end)
        if self.rows < _HEAD and self.rows == len(self.head):
            self._extend_head(block)
        if self.awaits_event and not self.head.any() and block.y.any():  # it stands in for the last of the zeros
            self.head = np.append(self.head[1:], block.y[block.y > 0][0])
        if is_watched and not len(forecasts):
            forecasts = np.empty((block.size, 1))
        if 0 < self.centred == len(self.extents) and block.rows.stored < block.size * self.centred:  # it began dense
            for rows in DesignRows.uncentred(block).split(1 + block.size * self.width // _MOST_DENSE):
                if rows.size:
                    dense = block.take(rows.picks)._replace(rows=Dense(frozen(rows.dense()[:, 1:])))
                    self._filter(dense, self.rows + int(rows.picks[0]), forecasts[rows.picks[0] :], run_on_block)
        else:
            self._filter(block, self.rows, forecasts, run)
        if is_watched:
            own = np.array([plain_targets(block), block.y - forecasts[: block.size, 0]])[:, unwatched:]
            self.latest = np.hstack([self.latest, own])[:, -_HEAD:]

    def _start_scale(self, residual: float, rows: int) -> None:
        """Take the unit from the first residual that is not zero, which is that of the last of so many rows."""
        self.spread, self.least_noise = abs(residual), abs(residual) / rows
        # A lone row must not set slopes that later steps are too short to undo, so this is a root mean square.
        noise = self.spread / min(rows, _HEAD) ** 0.5
        self._set_delta(noise)
        if self.loss.kinked:
            self.unit *= noise
            self.beliefs[..., VARIANCE] *= noise

    def _filter(self, block: Block, seen: int, forecasts: np.ndarray, run: Run) -> None:
        l2, part = float(self.penalty.l2[-1]), self.loss.part
        prior = GrowingPrior(self.extents, _PRIOR * self.unit, l2 * self.penalised, self.free, self.loss.log_link)
        centre = self.centre if self.centred else self.centre[:0]
        sums = self.sums if self.centred and len(self.extents) else self.sums[:0]
        peak = self.peak if self.loss.log_link else None
        run(
            (type(part), self._l1 is None, peak is None), filter_rows, *block[:4], part, centre, self.beliefs, prior,
            Fading(self.rate, seen, self.stamps, l2), self._l1, peak, self.outliers, sums, self._tile,
            self.totals, forecasts,
        )  # fmt: skip


def _event_curvature(mean_curvature: float, deviance: float) -> float:
    """Estimate the curvature at a typical event, which is 1 or more for counts, from those of a model's mean row.

    With λ events in a row, the deviance over the curvature is about 2 ln(1 + 1/2λ), whatever the size of an event.
    """
    return mean_curvature * (1 + 2 * math.expm1(min(deviance / mean_curvature / 2, _LOG_RAREST)))
