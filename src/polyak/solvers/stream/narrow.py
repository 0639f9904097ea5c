"""For up to a few hundred parameters: about the exact fit's precision, whatever the columns' units and correlations."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from polyak.engine.gram import expand
from polyak.engine.loss import MARGIN, SLOPE, Loss
from polyak.engine.losses import Hinge, Quantile
from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import use_threads
from polyak.io.block import Block
from polyak.solvers.stream import tiles
from polyak.solvers.stream.solver import SMALL, WEIGHT, Solver, padded, typical_size
from polyak.solvers.stream.stage import Point, Quadratic, Stage, gram, per_output, standardised
from polyak.solvers.stream.tiles import DIAGONAL, FREE, LEVERAGE, OFFSET, ROW_WEIGHT, SETTLED, TARGET, THETA

MOST_PARAMETERS = 256
PILOT = 4096  # rows that are solved afresh at each stage, until a quadratic can be trusted to stand for them
_HELD_VALUES, _LONGEST_STAGE = 1 << 20, 1 << 15
_DAMPING = 0.01  # of the correlations that precondition the running steps, which a stale inverse could else mislead


@dataclass(kw_only=True, eq=False)
class StagedNewton(Solver):
    """Rows are held until their stage ends. A Newton step then folds them into a quadratic that stands for all rows
    so far, which costs no precision to first order. Meanwhile `tiles` keeps the coefficients up to date.

    The sums and the rows held are never overwritten in place, so a shallow copy goes on describing its moment.
    """

    vectors: np.ndarray  # see `tiles`
    coupling: np.ndarray  # [output, parameter, output, parameter], as are the next two
    hessian: np.ndarray  # of the loss of the rows no longer held
    scores: np.ndarray  # their Σ v²·ggᵀ, for error bars
    anchor: np.ndarray  # [output, parameter]: where their quadratic is centred
    pull: np.ndarray  # its gradient there
    spreads: np.ndarray  # their Σ v·|u|, Σ v·u² and Σ v·u⁴ for each column
    held: np.ndarray  # rows (1, x − shift), with room for the rest of the stage
    notes: np.ndarray  # see `tiles`
    partial: np.ndarray  # weight and loss of the last tile, if that is not full
    folded: int = 0  # rows no longer held
    solved: int = 0  # rows at the end of the last stage; the sums above include those of the pilot that are still held
    length: int = 1  # of a tile
    noise: float = 1.0  # the scale of the residuals, for a loss with a kink

    name = "preconditioned SGD with Newton stages"

    def __post_init__(self) -> None:
        self._tile = np.empty((tiles.CHANGE + 1, len(self.free), tiles.LONGEST_TILE))

    @classmethod
    def new(cls, loss: Loss, l2: float, free: np.ndarray) -> "StagedNewton":
        solver = cls(**cls.first_fields(loss, l2, free), **dict.fromkeys(_ARRAYS, np.empty(0)))  # type: ignore[arg-type]
        for name, shape in solver.shapes(*free.shape).items():
            setattr(solver, name, np.zeros(shape))
        solver.vectors[FREE] = free
        return solver

    def shapes(self, count: int, size: int) -> dict[str, tuple[int, ...]]:
        room, matrix = self.stage_end - self.folded, (count, size, count, size)
        vectors, notes = (len(tiles.VECTORS), count, size), (len(tiles.NOTES), room)
        shapes = vectors, matrix, matrix, matrix, (count, size), (count, size), (3, size), (room, size), notes, (2,)
        return dict(zip(_ARRAYS, shapes, strict=True))

    def check(self) -> None:
        super().check()
        in_order = 0 <= self.folded <= self.solved <= self.rows and len(self.held) <= _LONGEST_STAGE
        if not (in_order and 1 <= self.length <= tiles.LONGEST_TILE):
            raise ValueError("the solver's counts of rows disagree")
        if len(self.free) > 1 and not np.isin(self.notes[TARGET], np.arange(len(self.free))).all():
            raise ValueError("the solver holds rows of unknown classes")

    @property
    def centred(self) -> np.ndarray:
        return self.vectors[THETA]

    @property
    def weight_and_loss(self) -> np.ndarray:
        return self.totals + self.partial

    def begin(self, block: Block) -> None:
        self.vectors[SETTLED, :, 0] = self._first_intercept(block)

    def absorb(self, block: Block) -> None:
        start, count = self.rows - self.folded, len(block.y)
        stop, (positions, ones, zeros) = start + count, _constants()
        if isinstance(block.rows, Dense) and block.rows.matrix.size < SMALL:
            self.held[start:stop, 0] = 1
            np.subtract(block.rows.matrix, self.shift, out=self.held[start:stop, 1:])
        elif isinstance(block.rows, Dense):
            expand(block.rows, positions[:count], ones, self.shift, self.held[start:stop])
        else:  # `expand` shifts stored values only
            expand(block.rows, positions[:count], ones, zeros, self.held[start:stop])
            self.held[start:stop, 1:] -= self.shift
        notes = self.notes
        notes[TARGET, start:stop] = block.y
        notes[ROW_WEIGHT, start:stop] = block.weights if len(block.weights) else 1.0
        if len(block.offsets):
            notes[OFFSET, start:stop] = block.offsets
        first = start - (self.rows - self.solved) % self.length
        self.partial[:] = tiles.step_tiles(
            self.loss.part, self.held, notes, first, stop, self.length, self.l2,
            self.vectors, self.coupling, self._tile, self.totals,
        )  # fmt: skip

    def end_stage(self) -> int:
        self.totals += self.partial
        self.partial[:] = 0
        in_pilot, parameters = not self.folded, self.free.size
        if in_pilot:
            self._restart()
        with use_threads(1), np.errstate(all="ignore"):
            stage = self._stage()
            start = self.vectors[THETA].flatten()
            self._keep(stage, *stage.solve(start, 1.0 if in_pilot else parameters))

        growth = self.rows // 2 if self.rows < 10 * parameters else self.rows // 5
        growth = max(1, min(growth, _LONGEST_STAGE, max(PILOT, _HELD_VALUES // (self.width + 1))))
        self.solved, self.length = self.rows, min(1 + self.rows // 32, tiles.LONGEST_TILE)
        if self.rows < PILOT:
            self.held, self.notes = padded(self.held, growth, 0), padded(self.notes, growth, 1)
        else:
            self.folded, self.notes = self.rows, np.zeros((len(self.notes), growth))
            self.held = np.zeros((growth, self.width + 1))
        return growth

    def widen(self, count: int) -> None:
        before = self.width + 1
        super().widen(count)
        for name, axes in _ARRAYS.items():
            setattr(self, name, padded(getattr(self, name), count, *axes))
        self.vectors[FREE] = self.free
        k, j = np.indices((len(self.free), count))
        self.coupling[k, before + j, k, before + j] = 1

    def _restart(self) -> None:
        """Forget the sums over the pilot, all of which is still held, and centre it."""
        for name in ("hessian", "scores", "pull", "spreads"):
            setattr(self, name, np.zeros_like(getattr(self, name)))
        if self.free[:, 0].any():
            change = (self.shift + self.held[:, 1:].mean(axis=0)) - self.shift  # what rounding lets be added
            self.held, self.shift = self.held - np.append(0, change), self.shift + change
            self.vectors[THETA, :, 0] += self.vectors[THETA, :, 1:] @ change
        if self.learns_delta or self.loss.kinked:
            residuals = self.notes[TARGET] - self.notes[OFFSET]
            if self.rows > 4 * self.free.size:  # or the fit would hide the noise
                residuals = residuals - self.held @ self.vectors[THETA, 0]
            elif self.rows > 1:
                residuals = residuals - np.median(residuals)
            self._set_delta(residuals)
            self.noise = 1.0 if self.loss.classifies else typical_size(residuals)

    def _stage(self) -> Stage:
        """Pose the stage's problem. Past the pilot, a sample that favours rows of high leverage gives the Hessian."""
        picks: Any = slice(None)
        boosts: Any = 1.0
        if self.folded:
            chances = np.fmin(max(1 / 32, 1 / self.free.size) + 300 * self.notes[LEVERAGE], 1.0)
            picks = np.flatnonzero(np.random.default_rng(self.rows).random(len(chances)) < chances)
            boosts = 1 / chances[picks]
        loss, size, (y, weights, offsets) = self.loss, self.free.size, self.notes[:LEVERAGE]
        if loss.kinked:
            # The kink is rounded over a width that shrinks with the standard errors. `smoothed` rounds more of one
            # side than of the other, which would be a bias of the same order, so the margins are moved to even it up.
            rounding = 3 * self.noise * min(1.0, (size / self.rows) ** 0.5)
            level = loss.level if isinstance(loss, Quantile) else y if isinstance(loss, Hinge) else 0.5
            loss, offsets = loss.smoothed(rounding), offsets + (0.5 - level) * rounding
        past = Quadratic(self.anchor.ravel(), self.pull.ravel(), self.hessian.reshape(size, size))
        stage = Stage(loss, self.held, y, weights, offsets, picks, boosts, past, np.empty(0), np.empty(0))
        sizes = np.abs(stage.sample)
        powers = [stage.sample_weights @ (np.square(sizes, out=sizes) if k else sizes) for k in range(3)]
        self.spreads = self.spreads + powers
        stage.ridge, stage.moving = self.ridge().ravel(), np.flatnonzero(self.free & (self.spreads[0] > 0))
        return stage

    def ridge(self) -> np.ndarray:
        """The user's ridge, and a prior in each column's own unit that is worth a few rows at first and then fades.

        Where a rare level could send its coefficient to infinity, a standard deviation of 5 in the margin remains.
        """
        mean_weight, size = self.totals[WEIGHT] / self.rows, self.width + 1
        lasting = 1 / 25 if self.loss.classifies or self.loss.can_separate else 0.0
        fading = size**0.5 / 2 / self.noise / (1 + (self.rows / (3 * size)) ** 3)
        # Σu²/Σ|u| is about the standard deviation of a measurement, but 1 for a flag, however rare.
        units = self.spreads[1] / np.maximum(self.spreads[0], 1e-300)
        ridge = mean_weight * (lasting + fading) * units**2 + self.l2 * self.totals[WEIGHT]
        ridge[0] = mean_weight * lasting
        return np.tile(ridge, (len(self.free), 1))

    def _keep(self, stage: Stage, point: Point, past: Quadratic) -> None:
        shape, moving = self.free.shape, stage.moving
        self.anchor, self.pull = past.anchor.reshape(shape).copy(), past.pull.reshape(shape)
        self.hessian = past.hessian.reshape(shape + shape)
        slopes = point.tile[SLOPE][:, stage.picks] * (stage.sample_weights / np.sqrt(stage.boosts))
        self.scores = self.scores + gram(per_output(slopes, stage.sample)).reshape(shape + shape)

        correlations, _ = standardised(past.hessian, stage.ridge, moving)
        np.fill_diagonal(correlations, 1 + _DAMPING)
        coupling = np.eye(self.free.size)
        coupling[np.ix_(moving, moving)] = np.linalg.inv(correlations)
        self.coupling = coupling.reshape(shape + shape)
        self.vectors[THETA] = self.vectors[SETTLED] = self.anchor
        self.vectors[DIAGONAL] = (past.hessian.diagonal() + stage.ridge).reshape(shape)
        if self.loss.kinked and self.folded and not self.loss.classifies:
            self.noise = typical_size(stage.y - point.tile[MARGIN, 0])


# The solver's arrays, and the axes of each that run over the parameters of an output.
_ARRAYS = {
    "vectors": (2,), "coupling": (1, 3), "hessian": (1, 3), "scores": (1, 3), "anchor": (1,), "pull": (1,),
    "spreads": (1,), "held": (1,), "notes": (), "partial": (),
}  # fmt: skip


@cache
def _constants() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What `expand` needs to copy consecutive rows as they are."""
    return frozen(np.arange(_LONGEST_STAGE), np.int64), frozen(np.ones(_LONGEST_STAGE)), np.zeros(_LONGEST_STAGE)
