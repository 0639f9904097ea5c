"""The stream solver with full curvature: about the exact fit's precision, whatever the columns' units and correlations.

Rows are held until their stage ends. Newton's method then minimises their loss plus a quadratic that stands for all
earlier rows, and folds them into that quadratic, which costs no precision to first order. A quadratic is only good near
where it was taken, so the first rows, and those of a level that is still rare, are held for longer.
"""

from dataclasses import dataclass

import numpy as np

from polyak.engine.loss import SLOPE, Loss
from polyak.engine.losses import Hinge, Quantile
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.design import Design, sweep_rows
from polyak.objective.problem import Point, Problem
from polyak.solvers.stream.levels import find_levels, has_levels
from polyak.solvers.stream.row import Run
from polyak.solvers.stream.scale import LOOSE_CURVATURE, move_wanted, share_to_prevail, typical_slope
from polyak.solvers.stream.solver import LOSS, WEIGHT, StreamSolver, plain_targets, remembered
from polyak.solvers.stream.stage import Quadratic, RaritySampler, StageProblem, StageResult
from polyak.solvers.stream.units import column_units, plain_units

MOST_PARAMETERS = 256  # of an endless stream: beyond it, the matrices cost more than single rows can repay
PILOT = 4096  # rows that are solved afresh at each stage, until a quadratic can be trusted to stand for them
_RARE_ROWS, _RARE_LENGTH = 100, 8  # a row is rare if its level has fewer rows, and it is this much longer than usual
_SAMPLED_SHARE = 1 / 32  # of a stage's rows that estimate its Hessian, plus …
_SAMPLED_LEVERAGE = 100  # … this many for each unit of their leverage
_ROUNDING = 3  # the width over which a kink is rounded, in standard errors of a margin
SEPARATION_PRIOR = 1 / 5**2  # a standard deviation of 5 in the margin keeps a separated level finite
_HIDDEN_NOISE = 4  # with no more rows than this for each parameter, a fit's residuals understate the noise
STAGE_SHARE = 4  # a stage adds one part in this many to the rows
_OVERSTATED = 2  # a quadratic holds rows back if it would resist them with this many times the slope that its rows have
_MOST_SOLVES = 24  # of one stage, each of which but the last has at least halved the noise
_LARGEST = 1e100  # stands for infinity in products with zero


@dataclass(kw_only=True, eq=False)
class FullCurvature(StreamSolver):
    """Its parameters move only when a stage ends. Its arrays are replaced then, and never overwritten."""

    AXES = StreamSolver.AXES | {"anchor": "kp", "gradient": "kp", "hessian": "kpkp", "diagonal": "kp", "units": "c"}
    name = "preconditioned SGD with Newton stages"

    anchor: np.ndarray  # the last stage's solution
    gradient: np.ndarray  # there, of the summed loss of the rows folded
    hessian: np.ndarray  # of that loss
    diagonal: np.ndarray  # of the Hessian of all rows up to the last stage, with the penalty and the prior
    units: np.ndarray  # the square of the change in each column whose effect the prior is on; see `units`
    rounded: list[int] | None = None  # columns that others determine but for rounding, once rows have shown them
    folded: int = 0  # rows that are no longer held
    solved: int = 0  # rows at the end of the last stage
    pilot_end: int = PILOT
    noise: float = 1.0  # the scale of the residuals, for a loss with a kink; under a log link, `_events_in_one`
    strayed: float = 0.0  # the latest stages' share of the weight, for as long as earlier rows have held them back
    least_ridge: float = 0.0  # a prior precision, for rows of mean weight 1, that holds until the penalty outgrows it

    def __post_init__(self) -> None:
        self._blocks: list[Block] = []

    @property
    def theta(self) -> np.ndarray:
        return self.anchor

    @property
    def past(self) -> Quadratic:
        return Quadratic(self.anchor, self.gradient, self.hessian.reshape(self.free.size, -1))

    def past_with_levels(self, held: Block) -> Quadratic:
        """Return the past with the curvature of its levels free to change. The rows held show the usual offset."""
        if not (self.folded and has_levels(self.loss)):
            return self.past
        offset = float(held.offsets.mean()) if len(held.offsets) else 0.0
        levels = find_levels(self.loss, self.anchor, offset, self.hessian, self.free, self.units)
        return self.past._replace(levels=levels)

    def held(self) -> Block:
        """Return the rows that are not yet folded."""
        return Block.join([block for block in self._blocks if block.size])

    def prior(self) -> np.ndarray:
        """Return a precision about zero for each parameter, which is worth a few rows at first and then fades."""
        size, mean_weight = self.width + 1, self.totals[WEIGHT] / self.rows
        lasting = self._separation_prior * (self.loss.classifies or self.loss.can_separate) / self.noise
        fading = size**0.5 / 2 / self.noise / (1 + (self.memory / (3 * size)) ** 3)
        rows = np.full(self.width, lasting + fading)
        rows[self.rounded or []] += 1 / self.noise  # or huge coefficients that cancel would fit the rounding
        shortfall = mean_weight * np.maximum(self.least_ridge - self.memory * self.penalty.l2[1:], 0)
        weight = self.observation_weight(mean_weight)
        return np.concatenate([[weight * lasting], weight * rows * self.units + shortfall])

    def end_stage(self) -> None:
        for _ in range(_MOST_SOLVES):
            noise = self.noise if self.solved else np.inf
            with np.errstate(all="ignore"):  # a trial step may overflow
                self._solve_stage()
            # A kink is rounded by the last solution's residuals, which may still be shrinking.
            if not (self.loss.kinked and not self.folded and self.noise < noise / 2):
                break

    def _solve_stage(self) -> None:
        block = self.held()
        stage, point, result = self._solve_from(self.theta, block)
        # The first stage starts from a model with no columns, whose loss would say nothing of the final one's.
        self._count_loss(stage, point if self.solved else stage.evaluate(result.past.anchor))
        if self.folded and typical_slope(self.loss) and self._gives_way(stage, result.past.anchor):
            for attempt in range(_MOST_SOLVES):
                noise, theta = self._residual_scale, result.past.anchor
                self._follow_delta(stage.problem.design.on(block), theta)
                stage, _, result = self._solve_from(theta, block)
                if attempt and self._residual_scale >= noise / 2:
                    break
        self._accept(stage, result, block if result.kept.size == block.size else block.take(result.kept.picks))

    def _solve_from(self, theta: np.ndarray, block: Block) -> tuple[StageProblem, Point, StageResult]:
        stage = self._pose(block, theta)
        point = stage.evaluate(theta.copy(), self._sampler() if self.rows >= self.pilot_end else None)
        return stage, point, stage.solve(point, self.free.size if point.collected else 1.0)

    def _gives_way(self, stage: StageProblem, theta: np.ndarray) -> bool:
        """Flatten the past's quadratic, and say so, once the rows that it holds back outweigh those that it stands for.

        Its pull grows without end, where the rows' own is bounded. After ties it would hold against any number of rows.
        """
        few, loss = stage.problem.design.sample(PILOT), stage.problem.loss
        share = min(remembered(self.rows - self.solved, self.rate) / self.memory, 1.0)
        bound, curvature = typical_slope(loss) * (1 - share) * self.mass, float(self.hessian[0, 0, 0, 0])
        residuals, weights = few.y - few.margins(theta)[0], few.weights * np.ones(few.size)
        move = move_wanted(few.dense(), few.terms(loss, theta)[SLOPE][0], residuals, weights)
        is_held_back = curvature * abs(move) > _OVERSTATED * bound
        self.strayed = is_held_back * (share + (1 - share) * self.strayed)
        if self.strayed < share_to_prevail(loss, move):
            return False
        self.hessian, self.strayed = self.hessian * (LOOSE_CURVATURE * bound / (curvature * abs(move))), 0.0
        return True

    @property
    def _separation_prior(self) -> float:
        """Only the last stage's solution is used, and that should be the problem's own, so this fades too."""
        return SEPARATION_PRIOR * min(1.0, self.pilot_end / self.rows)

    @property
    def _residual_scale(self) -> float:
        """It is in proportion to the noise, under the quantile and Huber losses alike."""
        return self.noise * typical_slope(self.loss)

    @property
    def _holds_rare_rows(self) -> bool:
        return not self.loss.quadratic

    @property
    def _may_be_dependent(self) -> bool:
        """Whether to look for columns that others nearly determine."""
        return True

    def _absorb(self, block: Block, forecasts: np.ndarray, run: Run) -> None:
        self._blocks.append(block)
        self.totals[WEIGHT] += block.total_weight

    def _pose(self, block: Block, theta: np.ndarray) -> StageProblem:
        design = Design(MemorySource(block), outputs=len(self.free), centring=self.centring)
        if not (self.folded and self.units.all() and self.rounded is not None):
            units, rounded = column_units(design) if self._may_be_dependent else (plain_units(design), [])
            self.units = np.where(self.folded * self.units, self.units, units)
            if not self.folded or self.rounded is None:
                self.rounded = rounded
                self.units[rounded or []] = units[rounded or []]
        if isinstance(self.loss, Quantile):
            awaited, self.noise = self._awaits_scale, self._noise_at(design, theta)
            if awaited and self.spread:  # any rows folded were tied, and took their noise to be 1
                self.hessian = self.hessian / self.noise
        elif self.learns_delta and not (self.folded and self.spread):
            self._set_delta(self._noise_at(design, theta))
        elif self.loss.log_link and block.y.any():
            self.noise = self._events_in_one(block.y)
        loss, rounded_block = round_kink(self.loss, block, self.noise, self.free.size / self.memory)
        block = block if self._awaits_scale else rounded_block  # ties stay where they are, whatever their unit
        penalty = self.penalty.with_l2(self.penalty.l2 + self.prior() / self.mass)
        problem = Problem(design.on(block) if loss.kinked else design, loss, penalty, self.free)
        return StageProblem(problem, self.past_with_levels(block), self.mass)

    def _noise_at(self, design: Design, theta: np.ndarray) -> float:
        few = design.sample(PILOT)
        targets = plain_targets(few.block)
        if self.memory > _HIDDEN_NOISE * self.free.size:
            return self._measure_noise(few.y - few.margins(theta)[0], targets)
        return self._measure_noise(targets - np.median(targets) * self.free[0, 0], targets)

    def _follow_delta(self, design: Design, theta: np.ndarray) -> None:
        """Measure Huber's delta again. The past's slopes are in proportion to it, now that its rows are left behind."""
        if self.learns_delta:
            before = typical_slope(self.loss)
            self._set_delta(self._noise_at(design, theta))
            growth = typical_slope(self.loss) / before
            self.gradient, self.hessian = growth * self.gradient, growth * self.hessian

    def _sampler(self) -> RaritySampler:
        """The precisions are for sums over the rows held. The pilot's Hessian is exact."""
        held, size = self.rows - self.folded, self.width + 1
        known = remembered(self.solved, self.rate)
        share = held / known
        precision = np.minimum(1 / (self.diagonal.sum(axis=0) * share), _LARGEST) * self.free.any(axis=0)
        wanted = max(_SAMPLED_SHARE, 1 / size) * held + _SAMPLED_LEVERAGE * size * held / self.memory
        wanted = wanted if self.solved >= self.pilot_end else _LARGEST
        bar = max(known / _RARE_ROWS, _RARE_LENGTH * size) / (self.diagonal[:, 0].sum() * share)
        bar = bar if self._holds_rare_rows else np.inf
        return RaritySampler(len(self.free), precision, int(wanted), held, 1.0, self.rows, True, bar=bar)

    def _count_loss(self, stage: StageProblem, point: Point) -> None:
        """Add the loss that the stage's own rows had before they were learnt."""
        design = stage.problem.design
        seen = design.rows(design.visit().block.between(0, self.solved - self.folded))
        loss, excess, _ = sweep_rows(stage.problem.loss, point.theta, False, None, seen)[0]
        self.totals[LOSS] += (point.mean_loss + point.excess) * design.weight - loss - excess

    def _accept(self, stage: StageProblem, result: StageResult, kept: Block) -> None:
        self.anchor, self.gradient = result.past.anchor, result.past.gradient
        self.hessian = result.past.hessian.reshape(self.hessian.shape)
        ridge = stage.problem.penalty.diagonal * stage.weight
        self.diagonal = result.hessian.diagonal().reshape(self.free.shape) + ridge
        self.solved, self.folded, self._blocks = self.rows, self.rows - kept.size, [kept]
        self.stage_end = max(self.pilot_end, self.rows + self.rows // STAGE_SHARE)


def rounding_width(noise: float, variance: float) -> float:
    """It shrinks with a margin's variance, which is in units of the noise's."""
    return float(_ROUNDING * noise * min(1.0, variance) ** 0.5)


def round_kink(loss: Loss, block: Block, noise: float, variance: float) -> tuple[Loss, Block]:
    """Round a loss's kink, if it has one, over `rounding_width`."""
    if not loss.kinked:
        return loss, block
    width = rounding_width(noise, variance)
    # More of one side is rounded than of the other. That would be a bias of the same order, so the margins even it up.
    level = loss.level if isinstance(loss, Quantile) else block.y if isinstance(loss, Hinge) else 0.5
    offsets = (block.offsets if len(block.offsets) else np.zeros(block.size)) + (0.5 - level) * width
    return loss.smoothed(width), block._replace(offsets=frozen(offsets))
