"""What rows of high leverage do to the sandwich: their residuals are too small, and few of them carry an estimate.

A row's squared gradient is divided by 1 − h for its leverage h (MacKinnon & White's HC2). If row i gives the share
qᵢ of a coefficient's variance, that variance has about 1 / Σ qᵢ²/(1 − hᵢ) degrees of freedom (Satterthwaite's rule).
For a level of m rows this is m − 1, which makes the interval Student's own. No share exceeds the row's leverage, so
any other contrast has at least 1 / Σ qᵢhᵢ/(1 − hᵢ). That sum is a quadratic form, whose matrix we call the scarcity.
The shares are those that the model expects, so they depend on whether weights are a sample's or inverse variances.

Leverages sum to the number of parameters, so in a long table few rows have any to speak of. A sketch finds those,
and the others all get the mean leverage. It also finds the rows of any group that has few events, where the sandwich is
too noisy to be let below the model's own variance.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from polyak.engine.gram import multiplies_densely
from polyak.inference.bread import SKETCH, Bread, project
from polyak.inference.error_bars import LEAST_DF
from polyak.inference.sums import TINY, Scorer, Scores, Sums, pieces
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.rows import DesignRows

NEGLIGIBLE = 0.005  # a leverage that changes no interval by more than 1%
ORDINARY = 0.03  # a leverage that costs no interval more than a point of coverage
STANDS_OUT = 3  # times the mean leverage
LEAST_RESIDUAL = 1e-4  # of 1 − h; at that, a row with 1% of a variance takes its df down to LEAST_DF
FEW_EVENTS = 40  # up to here the sandwich is never let below the model's own variance, and then the floor falls away
LOWEST_FLOOR = 0.1  # a lower one is not worth an eigendecomposition
_CHANCE_DISPERSION = 0.5  # sampling weights seldom give less; trials and the weights of controls give far less
_SPARSE_GROUP = 2  # a margin with this many times the mean variance rests on fewer events than the table's others
KURTOSIS = 3.0  # the rows that are not examined are taken to have normal columns
_TILE_VALUES, _TILE_ROWS = 1 << 17, 256  # a tile fits in the cache, unless it would then be too short for BLAS


class Meat(NamedTuple):
    kind: str
    description: str
    matrix: np.ndarray | float  # or a number, if it is that multiple of the Hessian
    most_df: float = np.inf  # of any contrast
    df: np.ndarray | float = np.inf  # of each reported parameter
    scarcity: np.ndarray | float = 0.0
    floor: np.ndarray | float = 0.0  # the meat that the model expects of the groups with few events
    tilt: np.ndarray | float = 0.0  # what the Hessian gains if each row counts by the weight of its events
    crowding: np.ndarray | float = 0.0  # like the scarcity, for several contrasts at once; see `jackknife.py`
    totals: np.ndarray | None = None  # of each cluster's slopes, for `skew.py`


class Influence(NamedTuple):
    """Sums over the rows that were examined. A matrix to which they add nothing may be the number 0."""

    meat: np.ndarray | float  # to add to the plain one
    scarcity: np.ndarray | float
    moments: np.ndarray  # for each parameter: these rows' share of the bread, Σ q and Σ q²/(1 − h)
    observations: float
    floor: np.ndarray | float = 0.0
    tilt: np.ndarray | float = 0.0


@dataclass(frozen=True)
class Leverage:
    """The second pass of the sandwich. It examines every row if the sums have no meat, or if told to."""

    scorer: Scorer
    bread: Bread
    sums: Sums
    kind: str
    everyone: bool = False

    @property
    def mean(self) -> float:
        return min(self.bread.df / self.scorer.outputs / self.sums.observations, 0.5)

    @property
    def inflation(self) -> float:
        """The factor for the plain meat."""
        return 0.0 if self.sums.meat is None else 1 / (1 - self.mean)

    @property
    def dispersion(self) -> float:
        """For the floor. Overdispersion among large counts says nothing of small ones, so it is left out."""
        found = self.sums.squares.trace() / max(self.sums.expected, TINY)
        return float(min(found, 1.0) if self.scorer.loss.unit_dispersion else found)

    @property
    def is_precise(self) -> bool:
        return self.sums.scatter.weights_are_precisions

    @property
    def unit_noise(self) -> float:
        """The variance of a gradient for each unit of stiffness. Events count by theirs, and measurements equally."""
        sums = self.sums
        if self.is_precise and not self.scorer.loss.can_separate:
            return sums.scatter.weighted_squares / sums.scatter.curvature
        return float(sums.squares.trace() / max(sums.curvature.trace(), TINY))

    @property
    def few_events(self) -> float:
        """The value of uᵀH⁻¹u beyond which a row's margin rests on few events. In a level of k events it is 1/k."""
        if not (self.kind == "robust" and self.scorer.loss.can_separate):
            return np.inf
        curvature = max(self.sums.curvature.trace(), TINY)
        event = curvature / max(self.dispersion * self.sums.expected, TINY)
        return float(max(event / FEW_EVENTS, _SPARSE_GROUP * self.bread.rank / curvature))

    def event_weights(self, scores: Scores) -> np.ndarray:
        """Return what an event would weigh in each row, over what one weighs in the table.

        Under sampling weights that follows the row's own weight. An event among many trials is still one event, and
        the weight of a control says nothing of a case's. Both show as far less scatter than the weights would cause.
        """
        relative = scores.importance * self.sums.curvature.trace() / max(self.sums.expected, TINY)
        trust = trust_in_weights(self.dispersion) if self.scorer.loss.unit_dispersion else not self.is_precise
        return 1 + trust * (not self.scorer.rates) * (relative - 1)

    def influence(self, rows: DesignRows) -> Influence:
        examined = self._unusual(rows) if self.inflation and not self.everyone else rows
        return reduce(add_up, map(self._examine, pieces(examined)))._replace(tilt=self.tilt(rows))

    def floor(self, rows: DesignRows) -> np.ndarray | float:
        """The `floor` of `influence` alone. A block is passed over if no one value in it gives that variance."""
        if self.few_events == np.inf:
            return 0.0
        variances = np.vecdot(self.bread.root, self.bread.root).reshape(self.scorer.outputs, -1)
        if (variances * np.r_[1, rows.extents()[1] ** 2]).max() < self.few_events:
            return 0.0
        rows = rows.take(_sketched_lengths(self.scorer, self.bread, rows) > self.few_events)
        return reduce(add_up, map(self._examine, pieces(rows))).floor

    def tilt(self, rows: DesignRows) -> np.ndarray | float:
        """The `tilt` of `influence` alone."""
        scorer, total = self.scorer, 0.0
        if not is_tilted(scorer, rows.block) or self.few_events == np.inf:
            return total
        for piece in pieces(rows) if floor_heights(self.sums)[0].max() >= LOWEST_FLOOR else []:
            tilted = (scores := scorer.scores(piece))._replace(copies=self.event_weights(scores))
            total = total + scorer.hessian(piece, tilted) - scorer.hessian(piece, scores)
        return total

    def meat(self, influence: Influence) -> Meat:
        plain, count = 0.0 if self.sums.meat is None else self.sums.meat, self.sums.observations
        if self.kind == "hc0":
            return Meat(self.kind, "HC0 (sandwich, uncorrected)", plain, scarcity=influence.scarcity)
        share, variance, concentration = influence.moments
        rest, others = np.maximum(1 - share, 0), count - influence.observations
        concentration = concentration + (KURTOSIS * rest**2 / others if others >= 1 else 0)
        df = np.clip((variance + rest) ** 2 / np.maximum(concentration, TINY), 1, max(count, 1))
        matrix = self.inflation * plain + influence.meat
        meat = Meat(self.kind, "robust (sandwich, HC2)", matrix, count / KURTOSIS, df, influence.scarcity)
        return meat._replace(floor=influence.floor, tilt=influence.tilt)

    def _unusual(self, rows: DesignRows) -> DesignRows:
        """The rows that seem to have high leverage or few events. Most are too short for it at any curvature."""
        least, few_events = min(max(STANDS_OUT * self.mean, NEGLIGIBLE), ORDINARY), self.few_events
        lengths = _sketched_lengths(self.scorer, self.bread, rows)
        long = np.flatnonzero(lengths > min(least / self.scorer.most_stiffness(rows), few_events))
        rows, lengths = rows.take(long), lengths[long]
        scores = self.scorer.for_curvature().scores(rows)
        return rows.take((lengths * scores.importance * scores.curvatures > least) | (lengths > few_events))

    def _examine(self, rows: DesignRows) -> Influence:
        scorer, bread, sums = self.scorer, self.bread, self.sums
        moments = np.zeros((3, len(bread.variances)))
        if not rows.size:
            return Influence(0.0, 0.0, moments, 0.0)
        _, squares, curvatures, importance, copies, directions, _ = scores = scorer.scores(rows)
        stiffness, (lengths, leverages) = importance * curvatures, np.empty((2, rows.size))
        # The variance of a row's gradient over its stiffness, beside a typical row's.
        relative = importance * sums.curvature.trace() / max(sums.expected, TINY)
        relative = np.ones(rows.size) if self.is_precise else relative
        length, kind = (
            max(_TILE_ROWS, _TILE_VALUES // 4 // len(bread.root)),
            np.float32 if scorer.single else np.float64,
        )
        both = np.concatenate([bread.root, bread.response], axis=1, dtype=kind)
        for part in (slice(start, start + length) for start in range(0, rows.size, length)):
            tile = rows.take(part) if rows.size > length else rows
            projected = project(tile, both, directions[:, part])
            whitened, shares = projected[:, : bread.rank], np.square(projected[:, bread.rank :], dtype=float)
            lengths[part] = np.vecdot(whitened, whitened)
            leverages[part] = np.minimum(stiffness[part] * lengths[part], 1 - LEAST_RESIDUAL)
            shares *= scorer.outputs * stiffness[part, None]
            moments[:2] += np.array([copies[part], copies[part] * relative[part]]) @ shares
            shares *= shares
            moments[2] += (copies[part] * relative[part] ** 2 / (1 - leverages[part])) @ shares

        # A few rows with equal targets leave no residual, yet they are not free of noise: hence the floor.
        floor = leverages**2 * curvatures * self.unit_noise * self.event_weights(scores) / np.maximum(importance, TINY)
        extra = np.maximum(squares / (1 - leverages), floor) - self.inflation * squares
        meat = 0.0 if self.kind == "hc0" else scorer.outer(rows, directions, copies * importance**2 * extra)
        high = leverages > (1 - LEAST_DF if self.kind == "hc0" else ORDINARY)
        odds = (copies * stiffness * scorer.outputs * leverages / (1 - leverages))[high]
        scarcity = scorer.outer(rows.take(high), directions[:, high], odds) if len(odds) else 0.0
        return Influence(meat, scarcity, moments, float(copies.sum()), self._floor(rows, scores, lengths))

    def _floor(self, rows: DesignRows, scores: Scores, lengths: np.ndarray) -> np.ndarray | float:
        """Rows count from the threshold on, and fully from twice that, so that the sketch's error matters little."""
        if not (few := lengths > (threshold := self.few_events)).any():
            return 0.0
        heights = np.minimum(lengths / threshold - 1, 1)
        event = self.dispersion * self.sums.expected / max(self.sums.curvature.trace(), TINY)
        expected = scores._replace(copies=event * heights * scores.copies * self.event_weights(scores))
        return self.scorer.hessian(rows.take(few), expected.take(few))


def trust_in_weights(dispersion: float) -> float:
    """Return how far the residuals bear out that the weights are those of a sample."""
    return min(dispersion / _CHANCE_DISPERSION, 1.0) ** 2


def is_tilted(scorer: Scorer, block: Block) -> bool:
    """Say whether a table's floor must follow these weights. Those of rates and amounts may be exposures."""
    is_sampled = len(block.weights) > 0 and not scorer.frequencies and scorer.class_weights is None
    return (
        is_sampled
        and scorer.loss.can_separate
        and (scorer.loss.classifies or scorer.loss.unit_dispersion)
        and not scorer.rates
    )


def floor_heights(sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    """For each class: the share of the model's own variance that is the floor, and the weight of one of its events."""
    outputs = len(sums.squares)
    classes = np.eye(outputs + 1, outputs, -1)
    classes[0] = -1
    squares, curvature = (np.maximum(np.vecdot(classes @ m, classes), TINY) for m in (sums.squares, sums.curvature))
    dispersion = squares / curvature
    return np.minimum(1, FEW_EVENTS * dispersion / curvature), dispersion  # curvature/dispersion counts the events


def sketched(scorer: Scorer, bread: Bread, rows: DesignRows) -> np.ndarray:
    """Return each row's leverage, roughly."""
    scores = scorer.for_curvature().scores(rows)
    return _sketched_lengths(scorer, bread, rows) * scores.importance * scores.curvatures


def _sketched_lengths(scorer: Scorer, bread: Bread, rows: DesignRows) -> np.ndarray:
    """Return uᵀH⁻¹u roughly, which times a row's weighted curvature is its leverage."""
    if len(scorer.theta) == 1 and multiplies_densely(rows.block.rows):
        return rows.squared_lengths(bread.sketch)
    width, found = max(SKETCH, rows.block.rows.stored // max(rows.block.size, 1)), []
    for tile in pieces(rows, max(_TILE_ROWS, _TILE_VALUES // width)):
        thin = project(tile, bread.sketch, scorer.scores(tile).directions if len(scorer.theta) > 1 else None)
        found.append(np.einsum("ij,ij->i", thin, thin))
    return np.concatenate(found)
