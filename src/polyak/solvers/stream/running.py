"""Full curvature for a stream that may be asked for its model after any row."""

from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from polyak.engine.loss import SLOPE
from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import use_threads
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.design import Design
from polyak.objective.hessian import Hessian
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point
from polyak.objective.rows import DesignRows
from polyak.solvers.stream import tiles
from polyak.solvers.stream.full import PILOT, SEPARATION_PRIOR, STAGE_SHARE, FullCurvature, round_kink
from polyak.solvers.stream.solver import WEIGHT, Knowledge
from polyak.solvers.stream.stage import DAMPING, Quadratic, StageProblem, StageResult
from polyak.solvers.stream.tiles import DIAGONAL, LASSO, MOVES, OFFSET, RIDGE, ROW_WEIGHT, SETTLED, TARGET, THETA
from polyak.solvers.stream.units import inherited_units

_HELD_VALUES, _LONGEST_STAGE = 1 << 20, 1 << 15  # these bound the memory
_PILOT_EVENTS, _LONGEST_PILOT = 5, 1 << 16  # events for each parameter that a pilot waits for, up to this many rows
_EARLY_ROWS = 4  # for each parameter, until which a stage doubles the rows
_ROWS_A_TILE_ROW = 32  # a tile is this small a share of the rows so far
_INFLATED = 10  # a variance inflation factor, which the damping below caps at about 50 for a pair of columns
_DAMPING = 0.01  # of the correlations that precondition the steps, which a stale inverse could else mislead


@dataclass(kw_only=True, eq=False)
class RunningFullCurvature(FullCurvature):
    """It copies the rows that it holds, steps through them as they come, and keeps the sums that error bars need."""

    _holds_rare_rows = True  # even under a quadratic loss, for the sake of their error bars
    AXES = FullCurvature.AXES | {
        "vectors": "9kp", "coupling": "kpkp", "buffer": "*c", "notes": "3*", "partial": "2",
        "meat": "kpkp", "lag": "kp",
    }  # fmt: skip

    vectors: np.ndarray  # these four are described in `tiles`
    coupling: np.ndarray
    buffer: np.ndarray  # the rows held, with room for the rest of the stage
    notes: np.ndarray
    partial: np.ndarray  # the weight and loss of the last tile, if that is not full
    meat: np.ndarray  # Σ (weight·gradient)² as a matrix, over the rows folded
    lag: np.ndarray  # Σ Hₛ·(anchor − θₛ) over stages s, each of which folded a Hessian Hₛ at θₛ
    travel: float = 0.0  # Σ (anchor − θₛ)ᵀ·Hₛ·(anchor − θₛ)

    def __post_init__(self) -> None:
        self._rows = np.ones((tiles.LONGEST_TILE, self.width + 1))
        self._tile = np.empty((tiles.CHANGE + 1, len(self.free), tiles.LONGEST_TILE))

    @property
    def theta(self) -> np.ndarray:
        return self.vectors[THETA]

    @property
    def weight_and_loss(self) -> np.ndarray:
        return self.totals + self.partial

    def held(self) -> Block:
        count = self.rows - self.folded
        y, weights, offsets = (frozen(note[:count]) for note in self.notes)
        return Block(Dense(frozen(self.buffer[:count])), y, weights, offsets)

    def moment(self) -> Self:
        """Return a copy that later rows leave alone. It shares the arrays that are only appended to or replaced."""
        twin = copy(self)
        twin.vectors, twin.totals = self.vectors.copy(), self.weight_and_loss
        return twin

    def travel_to(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return `travel` and `lag` as they are at theta. They show how far it is from where rows were folded."""
        half, lag = Quadratic(self.anchor, self.lag, self.past.hessian).at(theta)
        return self.travel + 2 * half, lag

    def begin(self, first: Block) -> None:
        self.vectors[SETTLED, :, 0] = self._first_intercept(first)
        self._make_room(first.between(0, 0), 1)

    def inherit(self, known: Knowledge) -> None:
        super().inherit(known)
        self.solved = self.folded = known.rows
        self.anchor, self.centre, self.hessian = known.theta, known.centre, known.curvature
        if self.hessian.shape == self.free.shape:
            self.hessian = np.diag(self.hessian.ravel()).reshape(self.coupling.shape)
        # The rows' gradient is unknown, but it balanced the penalty's.
        self.gradient = -known.weight * (self.penalty.gradient(known.theta) + self.penalty.l1 * np.sign(known.theta))
        self.diagonal = np.einsum("kpkp->kp", self.hessian) + known.weight * self.penalty.diagonal
        self.units = inherited_units(self.hessian[-1, :, -1])
        self.pilot_end = known.rows + 1 if known.rows > PILOT else PILOT
        self._precondition(self.past.hessian)
        self._make_room(self.held(), 1)

    def knowledge(self) -> Knowledge:
        hessian, weight = self.past.hessian, float(self.weight_and_loss[WEIGHT])
        if (held := self.held()).size:
            loss, held = round_kink(self.loss, held, self.noise, self.free.size / self.rows)
            hessian = hessian + Hessian(loss, self.theta, damping=DAMPING).whole(DesignRows(held, self.centring))
        return Knowledge(self.theta.copy(), self.centre.copy(), hessian.reshape(self.hessian.shape), self.rows, weight)

    def end_stage(self) -> None:
        self.totals, self.partial = self.weight_and_loss, np.zeros(2)
        if not self.folded and self.free[:, 0].any():
            plain = self.centring.uncentred(self.theta)
            self.centre = Design(MemorySource(self.held())).centring.centre
            self.vectors[THETA] = self.centring.centred(plain)
        if not self.folded and self._awaits_events():
            self.pilot_end = max(self.pilot_end, self.rows + 1)
        with use_threads(1):
            super().end_stage()

    def widen(self, penalty: Penalty) -> None:
        before = self.width + 1
        super().widen(penalty)
        self.__post_init__()
        self.vectors[MOVES, :, before:] = self.free[:, before:] & (penalty.l1[before:] == 0)
        self.vectors[RIDGE] = penalty.l2
        np.einsum("kpkp->kp", self.coupling)[:, before:] = 1

    def check(self) -> None:
        super().check()
        room = self.stage_end - self.folded
        in_order = 0 <= self.folded <= self.solved <= self.rows and min(self.solved, self.pilot_end, self.noise) > 0
        if not (in_order and len(self.buffer) == self.notes.shape[1] == room):
            raise ValueError("the solver's counts of rows disagree")
        if len(self.free) > 1 and not np.isin(self.notes[TARGET], np.arange(len(self.free))).all():
            raise ValueError("the solver holds rows of unknown classes")

    @property
    def _separation_prior(self) -> float:
        """It lasts, as a level may first appear at any time and is used to predict at once."""
        return SEPARATION_PRIOR

    @property
    def _may_be_dependent(self) -> bool:
        """The last stage's inverse correlations say, which spares most streams the search at every stage."""
        return bool(np.einsum("kpkp->kp", self.coupling).max() > _INFLATED)

    def _awaits_events(self) -> bool:
        """Whether a quadratic would be taken at a fit to too few events. An intercept's curvature counts them."""
        if not self.loss.can_separate or self.rows >= min(_LONGEST_PILOT, _HELD_VALUES // (self.width + 1)):
            return False
        events = self.diagonal[:, 0].min() * self.rows / self.totals[WEIGHT]
        return bool(events < _PILOT_EVENTS * (self.width + 1))

    def _absorb(self, block: Block) -> None:
        start = self.rows - self.folded
        self._copy(block, start)
        length = min(1 + self.solved // _ROWS_A_TILE_ROW, tiles.LONGEST_TILE)
        places = start - (self.rows - self.solved) % length, start + len(block.y), length
        self.partial[:] = tiles.step_tiles(
            self.loss.part, self.buffer, self.notes, self.centre, places,
            self.vectors, self.coupling, self._rows, self._tile, self.totals,
        )  # fmt: skip

    def _copy(self, block: Block, start: int) -> None:
        places = slice(start, start + len(block.y))
        dense = isinstance(block.rows, Dense)
        self.buffer[places] = block.rows[0] if dense else DesignRows.uncentred(block).dense()[:, 1:]
        self.notes[TARGET, places] = block.y
        self.notes[ROW_WEIGHT, places] = block.weights if len(block.weights) else 1.0
        if len(block.offsets):
            self.notes[OFFSET, places] = block.offsets

    def _make_room(self, kept: Block, length: int) -> None:
        """New arrays leave those of any shallow copy as they were."""
        self.buffer, self.notes = np.zeros((kept.size + length, self.width)), np.zeros((3, kept.size + length))
        if kept.size:
            self._copy(kept, 0)
        self.stage_end = self.rows + length

    def _count_loss(self, stage: StageProblem, point: Point) -> None:
        """The tiles have counted it."""

    def _accept(self, stage: StageProblem, result: StageResult, kept: Block) -> None:
        self.travel, self.lag = self.travel_to(result.past.anchor)
        if sample := result.sample:
            pulls = sample.terms(stage.problem.loss, result.past.anchor)[SLOPE] * sample.weights
            meat = sample.block_gram(len(pulls), lambda a, b: pulls[a] * pulls[b] / sample.multipliers)
            self.meat = self.meat + meat.reshape(self.meat.shape)
        super()._accept(stage, result, kept)
        self._precondition(result.hessian)
        length = self.rows if self.rows < _EARLY_ROWS * self.free.size else self.rows // STAGE_SHARE
        longest = min(_LONGEST_STAGE, max(PILOT, _HELD_VALUES // (self.width + 1)))
        self._make_room(kept, min(length, longest))

    def _precondition(self, hessian: np.ndarray) -> None:
        """Prepare the tiles' steps from the anchor. A coefficient that the lasso holds at zero waits for a stage."""
        moves, vectors = self.free & ~self.penalty.at_kink(self.anchor), self.vectors
        scale = np.divide(moves, np.sqrt(self.diagonal), out=np.zeros(moves.shape), where=self.diagonal > 0).ravel()
        correlations = hessian * scale * scale[:, None]
        np.fill_diagonal(correlations, 1 + _DAMPING)
        self.coupling = np.linalg.inv(correlations).reshape(self.coupling.shape)
        vectors[THETA] = vectors[SETTLED] = self.anchor
        vectors[DIAGONAL], vectors[MOVES], vectors[RIDGE] = self.diagonal, moves, self.penalty.l2
        vectors[LASSO] = self.penalty.l1 * np.sign(self.anchor)
