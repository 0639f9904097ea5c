"""The stream solver with diagonal curvature, for any number of columns. A row costs its non-zeros.

This is how it starts, and what it does between its stages. `beliefs` holds the state that the rows update.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from polyak.engine.rows import Dense, frozen
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows, curvature_at_mean
from polyak.solvers.stream.beliefs import PRIOR, DiagonalBeliefs
from polyak.solvers.stream.doubt import doubt_curvature, doubt_moves, pull_one_way, pulled_columns
from polyak.solvers.stream.filter import COUNT, EXTENT, LARGEST, MEAN, SEEN, VARIANCE
from polyak.solvers.stream.full import FullCurvature
from polyak.solvers.stream.row import Run, run_on_block
from polyak.solvers.stream.scale import typical_slope
from polyak.solvers.stream.solver import WEIGHT, Knowledge, plain_targets
from polyak.solvers.stream.worth import worth_of_fit, worth_of_noise, worth_of_targets

_HEAD = 256  # first rows, whose targets set the scale of a loss that needs one
_NOISE_GROWTH = 4  # by which the residuals must grow before the curvature of earlier rows is doubted
_SHORTEST_STAGE = 1024  # where the residuals are watched, a stage lasts no more than a half-life or this many rows
_MOST_DENSE = 1 << 20  # values made dense at a time
_STAGES, _STAGES_WITH_RIDGE = 4, 32  # a stage adds one part in this many to the rows


@dataclass(kw_only=True, eq=False)
class DiagonalCurvature(DiagonalBeliefs):
    """It measures the target's scale from its first rows or its start, and again if the residuals grow."""

    AXES = DiagonalBeliefs.AXES | {"head": "*", "latest": "2*"}
    name = "SGD with a step for each column"

    head: np.ndarray  # targets of the first rows, less any offset; under a log link, from the first event on
    latest: np.ndarray  # the targets and the residuals of a stage's last rows, where the loss's slope is bounded
    least_noise: float = 0.0  # of any stage since the variances were last raised; 0 until one has been measured
    awaits_event: bool = False  # whether a log link has seen only zeros, which say nothing of the target's unit

    @classmethod
    def after(cls, full: FullCurvature, centred: int) -> Self:
        """Take over from a solver that new levels have outgrown."""
        targets = full.held().y.copy()  # the end of the stage may fold them
        if full.rows > full.solved:
            full.end_stage()
        solver = cls.new(full.loss, full.penalty, full.free, centred=centred, half_life=full.half_life)
        curvature = np.maximum(full.diagonal - full.mass * full.penalty.l2 - full.prior(), 0) * full.rows / full.memory
        solver.inherit(Knowledge(full.theta, full.centre, curvature, full.rows, float(full.totals[WEIGHT])))
        solver.totals, solver.inherited = full.totals, full.inherited
        solver.spread, solver.learns_delta = full.spread, full.learns_delta
        solver.awaits_event = full.loss.log_link and not (full.folded or targets.any())
        worth = 1 / full.noise
        if full.loss.log_link and targets.any():
            events = np.trim_zeros(targets, "f")
            solver.head, worth = events[:_HEAD].copy(), worth_of_targets(full.loss, events)
            solver.peak[[LARGEST, SEEN]] = targets.max(), len(targets)
        elif not (full.loss.log_link or full.folded) and full.rows < _HEAD:  # the target's scale is not yet settled
            solver._extend_head(full.held())
        solver._set_unit(worth, solver.row_weight)
        solver.beliefs[:, 0, VARIANCE] /= 1 + solver.beliefs[:, 0, VARIANCE] / solver.prior_unit
        solver.extents[:] = 0  # so that each column gets this form's own prior when it is next seen
        return solver

    def begin(self, first: Block) -> None:
        self._set_unit(worth_of_targets(self.loss, first.y), first.total_weight)
        self.awaits_event = self.loss.log_link and not first.y.any()
        self.beliefs[:, 0, MEAN] = self._first_intercept(first)
        self.beliefs[:, 0, VARIANCE] = self.free[:, 0] * self.prior_unit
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
        self.sums, self.penalised, self.stamps[:] = known.centre * known.rows, self.mass, known.rows
        worth = worth_of_fit(self.loss, float(curvature[0, 0]) / known.weight, known.deviance)
        self._set_unit(worth, self._mean_weight)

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
        doubt_moves(self, 1 / (1 + stages))
        if self._is_measuring:
            self._measure_head()
        ridge = 0.0 if self.rate else float(self.penalty.l2[-1])  # `Fading` applies it otherwise
        if ridge:
            shrink = 1 / (1 + ridge * (self.mass - self.penalised) * variances)
            means *= shrink
            variances *= shrink
        self.penalised = self.mass
        self.stage_end += 1 + int(min((len(self.head) if self._is_measuring else self.rows) // stages, longest))

    def _extend_head(self, block: Block) -> None:
        residuals = block.y if self.loss.log_link else plain_targets(block)
        self.head = np.concatenate([self.head, residuals[: _HEAD - len(self.head)]])

    def _set_unit(self, worth: float, weight: float) -> float:
        """Set the `prior_unit` of columns yet to come, and return the factor by which it has changed."""
        before = self.prior_unit
        self.row_worth, self.row_weight = worth, self.observation_weight(weight)
        return self.prior_unit / before

    @property
    def _mean_weight(self) -> float:
        return float(self.totals[WEIGHT]) / self.rows

    @property
    def _is_measuring(self) -> bool:
        """Whether the head has begun and is not yet whole."""
        return 0 < len(self.head) < _HEAD

    def _measure_head(self) -> None:
        """Put the beliefs in the unit that the first rows show."""
        if not self.loss.log_link:
            noise = self._measure_noise(self.head - np.median(self.head), self.head) if typical_slope(self.loss) else 1
            self._set_delta(noise)
            self.beliefs[..., VARIANCE] *= self._set_unit(worth_of_noise(self.loss, noise), self._mean_weight)
            return
        if self.awaits_event:  # the zeros were taken to lack events of size 1
            size, self.awaits_event = min(float(self.head[0]), 1.0), False
            self.beliefs[:, 0, MEAN] += self.free[:, 0] * math.log(size)
            self.beliefs[..., VARIANCE] *= self._set_unit(curvature_at_mean(self.loss, size), self.row_weight)
        worth = worth_of_targets(self.loss, self.head)
        if worth * self._mean_weight * self.prior_unit > 1:
            # The rows' own curvature has no unit to change, so only the priors gain.
            gain = (1 - self._set_unit(worth, self._mean_weight)) / (PRIOR * self.prior_unit)
            entries = max(self.extents[:, COUNT].sum() / self.rows, 1.0)
            added = gain * entries**0.5 * np.nan_to_num(self.extents[:, EXTENT], posinf=0)
            self.beliefs[:, 1:] /= (1 + added * self.beliefs[:, 1:, VARIANCE])[..., None]

    def _start_scale(self, residual: float, rows: int) -> None:
        """Take the unit from the first residual that is not zero, which is that of the last of so many rows."""
        self.spread, self.least_noise = abs(residual), abs(residual) / rows
        # A lone row must not set slopes that later steps are too short to undo, so this is a root mean square.
        noise = self.spread / min(rows, _HEAD) ** 0.5
        self._set_delta(noise)
        self.beliefs[..., VARIANCE] *= self._set_unit(worth_of_noise(self.loss, noise), self.row_weight)

    def _follow_noise(self, share: float) -> None:
        """Doubt the coefficients that the rows pull on, if the residuals have grown.

        The last stage had this share of the rows. Noise that grows about one truth leaves the earlier rows as good.
        """
        targets, residuals = self.latest
        noise = self._measure_noise(residuals, targets)
        if not 0 < _NOISE_GROWTH * self.least_noise < noise:
            self.least_noise = min(self.least_noise or noise, noise)
            return
        if pull_one_way(self, residuals):
            self.least_noise, chosen = noise, np.ones(self.width + 1, bool)
        else:  # the intercept is where it should be, but single columns may not be
            chosen = pulled_columns(self, share)
        if chosen.any():
            self._set_delta(noise)
            self._set_unit(worth_of_noise(self.loss, noise), self._mean_weight)
            doubt_curvature(self, chosen, noise)

    def _absorb(self, block: Block, forecasts: np.ndarray, run: Run) -> None:
        unwatched = max(self.stage_end - _HEAD - self.rows, 0)
        is_watched = unwatched < block.size and typical_slope(self.loss) > 0 and not self._awaits_scale
        if self._awaits_scale and len(self.extents) and (tied := self._count_tied(block)) < block.size:
            block, self.stage_end = block.between(0, tied + 1), self.rows + tied + 1
            self._start_scale(float(plain_targets(block)[-1] - self.theta[0, 0]), self.stage_end)
        if self.awaits_event and block.y.any():  # so that no later row is learnt in the wrong unit
            count = int((block.y > 0).argmax()) + 1
            block, self.stage_end = block.between(0, count), self.rows + count
            self.head = block.y[-1:].copy()
        elif self._is_measuring or not (self.rows or self.awaits_event):
            self._extend_head(block)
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
