"""From sums over the rows to error bars, leaving out every interval that would not hold. All routes end here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from polyak.inference.bread import Bread, square_root
from polyak.inference.error_bars import LEAST_DF, NORMAL_DF, Cause, ErrorBars, Identified
from polyak.inference.leverage import LOWEST_FLOOR, Leverage, Meat, floor_heights
from polyak.inference.priors import Neighbour, between_levels, confounding, doubts, p_value, prior_sums, unshrinking
from polyak.inference.skew import SAMPLE_ROWS, SkewFloor, is_skewed, of_clusters
from polyak.inference.sums import TINY, Scorer, Sums, estimated
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.centring import Centring
from polyak.objective.evidence import Evidence
from polyak.objective.penalty import QuadraticBlock
from polyak.objective.rows import DesignRows

PRIOR_SHARE = 0.05  # of a variance that a ridge may supply
RIDGE_BIAS = 0.3  # in standard errors; a 95% interval then covers 94%
FAR_TOGETHER = 0.5  # the root mean square distance from the optimum, in standard errors, that spoils a table
UNCONVERGED = "the fit stopped too far from the optimum; allow more passes or a smaller tol"
_OVERFLOW = "the covariance overflows; rescale the data"
_FAR_ALONE = 0.75  # the distance that spoils one interval
_MEDIAN_NORMAL = 0.6745  # the median size of a standard normal draw
_LEAST_LEFT = 0.9  # degrees of freedom for the noise; a curve that passes through every row leaves only a sliver
_CLASSIFIER_COLUMNS, _CLASSIFIER_ROWS = 10, 8  # with more columns and fewer rows for each, estimates are far too large


@dataclass(frozen=True)
class Estimate:
    """A solution, with what is needed to judge it. `free` is shaped like theta, and `l2` like one of its rows."""

    scorer: Scorer
    centring: Centring
    free: np.ndarray
    l2: np.ndarray | float = 0.0
    kind: str = "robust"
    identified: Identified = field(default_factory=Identified)
    converged: bool = False  # whether the solver has shown this, so that the gradient need not
    rounding: float = 0.0  # a dispersion for rounding error, or a perfect fit would find that significant
    blocks: tuple[QuadraticBlock, ...] = ()  # the priors of terms such as smooth curves
    eliminated: Neighbour | None = None  # shrunk levels that are not among the parameters, as they enter the meat

    @property
    def shrunk_df(self) -> float:
        """How many of the parameters' degrees of freedom the priors take away."""
        return sum(len(block.positions(self.free)) - block.df for block in self.blocks)

    def from_held(self, held: Block, settled: Sums | None = None) -> ErrorBars | str:
        """Return the error bars, or why there are none, from some rows at hand and the sums over all the others."""
        rows = DesignRows(held, self.centring)
        with np.errstate(all="ignore"):
            sums = self.scorer.sums(rows, meat=self.kind != "classical")
            sums = sums if settled is None else add_up(sums, settled)
            if isinstance(bread := self.bread(sums), str):
                return bread
            if self.kind == "classical":
                return self.error_bars(sums, bread, self.classical(sums, bread))
            leverage = Leverage(self.scorer, bread, sums, self.kind, everyone=True)
            meat = leverage.meat(leverage.influence(rows))
            return self.error_bars(sums, bread, meat if settled else self.floored(meat, sums, bread, lambda _: rows))

    def floored(self, meat: Meat, sums: Sums, bread: Bread, sample: Callable[[int], DesignRows]) -> Meat:
        """Raise the default meat to the floors that skewed residuals call for, of rows and of whole clusters."""
        if not (self.kind == "robust" and self.scorer.may_be_skewed):
            return meat
        floor = partial(SkewFloor, sums.hessian, self.centring, sums.scatter.weights_are_precisions)
        if is_skewed(sums.skew):
            scores = self.scorer.scores(sample(SAMPLE_ROWS))
            meat = floor(sums.skew, scores.importance * scores.slopes, scores.copies).under(meat, sums.hessian, bread)
        if meat.totals is not None and is_skewed(skew := of_clusters(sums.skew, meat.totals)):
            meat = floor(skew, meat.totals, np.ones(len(meat.totals)), True).under(meat, sums.hessian, bread)
        return meat

    def bread(self, sums: Sums) -> Bread | str:
        """Invert the Hessian, or say why the rows cannot support error bars."""
        if not np.isfinite(sums.hessian).all():
            return "the loss overflowed on some rows"
        held = sums._replace(hessian=sums.hessian + self._priors(sums)[0]) if self.blocks else sums
        bread = Bread(held, self.centring, estimated(self.free), self._ridge(sums), self.identified.basis)
        bread.df -= self.shrunk_df
        count, columns = sums.observations, bread.df / self.scorer.outputs
        scarce = f"{count:,.0f} observations are too few for {bread.df:,.0f} parameters"
        overfitted = self.scorer.loss.classifies and _CLASSIFIER_COLUMNS < columns > count / _CLASSIFIER_ROWS
        is_noise_known = self.kind == "classical" and self.scorer.loss.unit_dispersion
        if (count - columns < _LEAST_LEFT and not is_noise_known) or not columns or overfitted:
            return scarce
        if self.kind != "classical" and count < 2 * columns:
            return f'{scarce} without assuming a model of the noise, as inference="classical" does'
        return bread

    def classical(self, sums: Sums, bread: Bread) -> Meat:
        if self.scorer.loss.unit_dispersion:
            return Meat(self.kind, "classical (inverse information)", 1.0)
        df = sums.observations - bread.df
        dispersion = sums.pearson / sums.information * sums.observations / df
        return Meat(self.kind, f"classical (inverse information, dispersion {dispersion:.5g})", dispersion, df, df)

    def error_bars(self, sums: Sums, bread: Bread, meat: Meat) -> ErrorBars | str:
        if not np.isfinite(meat.matrix).all():
            return _OVERFLOW
        if isinstance(meat.matrix, np.ndarray):
            spread = self._priors(sums)[1] if self.blocks else 0.0
            whitened = bread.root.T @ square_root(meat.matrix + self.rounding * sums.hessian + spread)
            if self.kind == "robust" and self.scorer.loss.can_separate:
                whitened = _floored(whitened, sums, bread, meat)
            root, trace = bread.reported_root @ whitened, np.vdot(whitened, whitened)
        else:
            root, trace = bread.reported_root * np.sqrt(meat.matrix + self.rounding), meat.matrix * bread.df
        plain = self._plain_axes(bread)
        shrunk = [self._shrunk(block, root, plain, bread, sums, meat) for block in self.blocks]
        root = np.column_stack([root, *(doubt for _, doubt in shrunk)]) if shrunk else root
        stderr = np.sqrt(np.vecdot(root, root))
        if not np.isfinite(stderr).all():
            return _OVERFLOW

        null = {cause: found.reshape(len(found), -1).T for cause, found in self.identified.null.items() if len(found)}
        if bread.null.size:
            null[Cause.UNDETERMINED] = self._padded(bread.reported(bread.null, cancel=True))
        outputs, padded = len(self.free), self._padded(stderr)
        bars = ErrorBars(
            kind=meat.kind,
            description=meat.description,
            stderr=padded.reshape(outputs, -1),
            df=self._padded(meat.df * np.ones(len(root)), np.inf).reshape(outputs, -1),
            causes=np.zeros(len(padded), np.uint8).reshape(outputs, -1),
            root=self._padded(root),
            null=np.concatenate([np.empty((len(padded), 0)), *null.values()], axis=1),
            most_df=float(min(meat.most_df, NORMAL_DF)),
            noise=float(trace) / (2 * sums.weight),
            block_p=np.array([p for p, _ in shrunk]),
        )
        if isinstance(meat.crowding, np.ndarray) and meat.crowding.any():
            bars.bread = self._padded(bread.reported_root)
            bars.crowding = bars.bread @ (bread.root.T @ square_root(meat.crowding))
        for cause, directions in sorted(null.items()):
            bars.withhold(np.count_nonzero(directions, axis=1) > 0, cause)
        judged = self._judged(bars, sums, bread, meat, stderr / np.sqrt(bread.variances))
        if any(block.is_independent for block in self.blocks):
            self._count_levels(bars, sums, bread, plain)
        return judged

    def _plain_axes(self, bread: Bread) -> np.ndarray:
        """An orthonormal basis of the parameters that have no prior, in whitened coordinates. Only blocks need it."""
        if not self.blocks:
            return np.empty((bread.rank, 0))
        root = self._padded(bread.root)
        plain = np.count_nonzero(root, axis=1) > 0
        plain[np.concatenate([block.positions(self.free) for block in self.blocks])] = False
        return np.linalg.qr(root[plain].T).Q

    def _count_levels(self, bars: ErrorBars, sums: Sums, bread: Bread, plain: np.ndarray) -> None:
        """Lower the degrees of freedom of what rests on comparing the levels of a shrunk category."""
        root = self._padded(bread.root)
        parts = [
            between_levels(root, block.positions(self.free), plain, sums.weight * block.strength, block.df)
            for block in self.blocks
            if block.is_independent
        ]
        scarcity = self._padded(bread.reported_root @ np.column_stack(parts))
        bars.bread = self._padded(bread.reported_root)
        bars.scarcity = np.column_stack([bars.scarcity, scarcity]) if bars.scarcity.size else scarcity
        whole, scarce = (np.vecdot(matrix, matrix).reshape(bars.df.shape) for matrix in (bars.bread, scarcity))
        df = np.divide(whole, scarce, out=np.full(whole.shape, np.inf), where=scarce * NORMAL_DF > whole)
        bars.df = np.minimum(bars.df, np.maximum(df, 1))

    def _judged(self, bars: ErrorBars, sums: Sums, bread: Bread, meat: Meat, stderr: np.ndarray) -> ErrorBars | str:
        """Withhold what a ridge, a lone row or an early stop would spoil. `stderr` is in the units of the response."""
        ridge = self._ridge(sums)
        pull = ridge * estimated(self.scorer.theta)
        if self.blocks and not self.converged:
            pull = pull + self._priors(sums)[0] @ estimated(self.scorer.theta)
        if ridge.any():
            shrunk = (ridge @ bread.response**2 > PRIOR_SHARE) | (np.abs(pull @ bread.response) > RIDGE_BIAS * stderr)
            bars.withhold(self._padded(shrunk), Cause.SHRUNK)
        if isinstance(meat.scarcity, np.ndarray) and meat.scarcity.any():
            scarcity = bread.response.T @ square_root(meat.scarcity)
            lone = np.vecdot(scarcity, scarcity) > 1 / LEAST_DF
            bars.withhold(self._padded(lone), Cause.ONE_CLUSTER if meat.kind == "cluster" else Cause.ONE_ROW)
            for k, block in enumerate(self.blocks):  # nor can a term be tested if it lies mostly within clusters
                if np.mean(bars.causes.ravel()[block.positions(self.free)] == Cause.ONE_CLUSTER) > 1 / 2:
                    bars.block_p[k] = np.nan
            bars.bread = self._padded(bread.reported_root)
            bars.scarcity = self._padded(scarcity * np.sqrt(bread.variances)[:, None])
        if self.converged or sums.gradient is None or not (given := bars.stderr.ravel() > 0).any():
            return bars
        distances = self._padded(np.abs((sums.gradient + pull) @ bread.response) / np.maximum(stderr, TINY))
        # The median stands in for the root mean square, so that one stray coefficient does not spoil the table.
        if np.median(distances[given]) > _MEDIAN_NORMAL * FAR_TOGETHER:
            return UNCONVERGED
        bars.withhold(given & (distances > _FAR_ALONE), Cause.UNCONVERGED)
        return bars

    def _priors(self, sums: Sums) -> np.ndarray:
        return prior_sums(self.blocks, sums.weight, self.free.shape[1], self.scorer.outputs)

    def _shrunk(
        self, block: QuadraticBlock, root: np.ndarray, plain: np.ndarray, bread: Bread, sums: Sums, meat: Meat
    ) -> tuple[float, np.ndarray]:
        """Return a term's p-value, and the columns that the choice of its strength adds to the covariance's root."""
        if not isinstance(meat.matrix, np.ndarray):  # a classical covariance scales the prior by its own dispersion
            block = replace(block, noise=(meat.matrix + self.rounding) / sums.weight)
        inverse, theta = self._part(bread.root, block), self.scorer.theta.ravel()[block.positions(self.free)]
        if not inverse.any(axis=1).all():  # the prior is too faint to tell this term from the others
            return np.nan, bread.reported_root[:, :0]
        evidence = Evidence.of(block, sums.weight * inverse @ inverse.T, theta)
        p = self._test(block, evidence, root, bread, sums.weight, min(meat.most_df, NORMAL_DF))
        links = np.sqrt(sums.weight) * (inverse @ plain).T @ evidence.axes
        axes = np.column_stack([doubts(block, evidence), confounding(block, evidence, links)])
        return p, bread.reported_root @ (sums.weight * inverse.T @ axes)

    def _test(
        self, block: QuadraticBlock, evidence: Evidence, root: np.ndarray, bread: Bread, weight: float, df: float
    ) -> float:
        """A category is tested with those of fewer levels unshrunk, as an ANOVA compares classes within their schools.

        Their deviations then drop out. Strong classes leave that of the schools in doubt, which would hide the classes.
        """
        inverse, own_root = self._part(bread.root, block), self._part(root, block)
        response, covariance = inverse, own_root @ own_root.T
        others = [other for other in self.blocks if other.is_independent and other.parameters != block.parameters]
        coarser = [other for other in others if block.is_independent and len(other.shape) < len(block.shape)]
        if coarser:
            theta = estimated(self.scorer.theta)
            levels, noises, effects = (
                np.concatenate([np.sqrt(weight * other.strength) * self._part(whole, other) for other in coarser])
                for whole in (bread.root, root, theta)
            )
            gain = unshrinking(inverse, levels)
            response, own_root = inverse + gain @ levels, own_root + gain @ noises
            covariance = own_root @ own_root.T - weight * block.noise * gain @ gain.T  # less their priors' spread
            evidence = Evidence.of(block, weight * response @ inverse.T, self._part(theta, block) + gain @ effects)
        neighbours = [
            Neighbour.of(self._part(bread.root, other), weight * other.strength, weight * block.noise)
            for other in others
            if not any(other is own for own in coarser)
        ]
        if self.eliminated:
            neighbours.append(self.eliminated.through(bread.root.T))
        return p_value(block, evidence, covariance, df, [other.through(response) for other in neighbours])

    def _part(self, values: np.ndarray, block: QuadraticBlock) -> np.ndarray:
        """A block's rows of an array that has none for softmax's first class."""
        return values[block.positions(self.free) - (self.free.size - len(values))]

    def _ridge(self, sums: Sums) -> np.ndarray:
        return estimated(self.l2 * sums.weight * self.free)

    def _padded(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        """Return a copy with the rows for softmax's first class put back."""
        if len(self.free) == 1:
            return values.copy()
        missing = len(values) // self.scorer.outputs
        return np.concatenate([np.full((missing, *values.shape[1:]), fill, values.dtype), values])


def _floored(whitened: np.ndarray, sums: Sums, bread: Bread, meat: Meat) -> np.ndarray:
    """Raise a root of the whitened meat wherever it falls under a floor that the number of events sets.

    With rare events the meat is the scatter of those few rows alone, which is noisy and too small, while the Hessian
    draws on all rows. So the floor is a multiple of the Hessian. For softmax each pair of classes has its own.
    `meat.floor` is the like for those parts of the table that have few events.
    """
    outputs, (heights, dispersion) = len(sums.squares), floor_heights(sums)
    if heights.max() < LOWEST_FLOOR and not np.any(meat.floor):
        return whitened
    pairs = np.maximum.outer(dispersion * heights, dispersion * heights)
    blocks = (sums.hessian + meat.tilt).reshape(outputs, -1, outputs, len(sums.hessian) // outputs)
    floor = blocks * pairs[1:, None, 1:, None]
    for k in range(outputs):  # a row of blocks sums to the coupling of its class with the first
        floor[k, :, k] += pairs[0, k + 1] * blocks[k].sum(axis=1) - floor[k].sum(axis=1)
    floor = floor.reshape(sums.hessian.shape) + (1 - heights.max()) * meat.floor
    shortfall = bread.root.T @ floor @ bread.root - whitened @ whitened.T
    sizes, axes = np.linalg.eigh(shortfall)
    return np.concatenate([whitened, axes[:, sizes > 0] * np.sqrt(sizes[sizes > 0])], axis=1)
