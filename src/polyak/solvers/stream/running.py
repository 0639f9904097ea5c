"""Full curvature for a stream that may be asked for its model after any row."""

import math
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
from polyak.solvers.stream.row import Run
from polyak.solvers.stream.solver import ENDLESS, WEIGHT, Knowledge, remembered
from polyak.solvers.stream.stage import DAMPING, Quadratic, StageProblem, StageResult
from polyak.solvers.stream.tiles import DIAGONAL, LASSO, MOVES, RIDGE, ROW_WEIGHT, SETTLED, TARGET, THETA
from polyak.solvers.stream.units import inherited_units

_HELD_VALUES, _LONGEST_STAGE = 1 << 20, 1 << 15  # these bound the memory
_PILOT_EVENTS, _LONGEST_PILOT = 5, 1 << 16  # events for each parameter that a pilot waits for, up to this many rows
_SHORTEST_STAGE = 1024  # a stage lasts a half-life or this many rows, since its end costs as much as so many steps, …
_MOST_HALF_LIVES = 8  # … but neither it nor a wait for events lasts longer than this
_CHEAP_ROWS = 512  # so few can be solved afresh for any row that needs it
_REACH = 3.0  # in log odds, or a row that is far out would drag a classifier to where the past's quadratic fails
_LEAST_WEIGHT = 1e-200  # of a row that is held for its rarity, however old
_EARLY_ROWS = 30  # for each parameter, until which a stage doubles the rows of the pilot
_ROWS_A_TILE_ROW = 32  # a tile is this small a share of the rows so far
_INFLATED = 10  # a variance inflation factor, which the damping below caps at about 50 for a pair of columns
_DAMPING = 0.01  # of the correlations that precondition the steps, which a stale inverse could else mislead


@dataclass(kw_only=True, eq=False)
class RunningFullCurvature(FullCurvature):
    """It copies the rows that it holds, steps through them as they come, and keeps the sums that error bars need."""

    _holds_rare_rows = True  # even under a quadratic loss, for the sake of their error bars
    AXES = FullCurvature.AXES | {
        "vectors": "9kp", "coupling": "kpkp", "buffer": "*c", "notes": "3*", "partial": "2",
        "meat": "kpkp", "lag": "kp", "floor": "p", "origin": "kp",
    }  # fmt: skip

    vectors: np.ndarray  # these four are described in `tiles`
    coupling: np.ndarray
    buffer: np.ndarray  # the rows held, with room for the rest of the stage
    notes: np.ndarray
    partial: np.ndarray  # the weight and loss of the last tile, if that is not full
    meat: np.ndarray  # Σ (weight·gradient)² as a matrix, over the rows folded
    lag: np.ndarray  # Σ Hₛ·(anchor − θₛ) over stages s, each of which folded a Hessian Hₛ at θₛ
    floor: np.ndarray  # the `prior` at the last stage
    origin: np.ndarray  # where the prior is centred: at zero, or at a start for as long as its rows are remembered
    travel: float = 0.0  # Σ (anchor − θₛ)ᵀ·Hₛ·(anchor − θₛ)
    has_meat: bool = True  # for all rows, including any that were inherited

    def __post_init__(self) -> None:
        self._rows = np.ones((tiles.LONGEST_TILE, self.width + 1))
        self._tile = np.empty((tiles.CHANGE + 1, len(self.free), tiles.LONGEST_TILE))
        self._farthest: np.ndarray | None = None  # see `tiles`; it is found again from the rows held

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
        """Return a copy that later rows leave alone. It shares the arrays that are only appended to or replaced.

        Its rows have the weights that their ages leave them, so it must learn no more.
        """
        twin = copy(self)
        twin.vectors, twin.totals = self.vectors.copy(), self.weight_and_loss
        twin._age()
        return twin

    def optimum(self) -> np.ndarray:
        """Return the parameters that a `moment` would have if its stage ended now."""
        with np.errstate(all="ignore"):
            stage = self._pose(self.held(), self.theta)
            return stage.solve(stage.evaluate(self.theta.copy()), 1.0).past.anchor

    def travel_to(self, theta: np.ndarray, past: Quadratic) -> tuple[float, np.ndarray]:
        """Return `travel` and `lag` as they are at theta. They show how far it is from where rows were folded."""
        half, lag = past._replace(gradient=self.lag).at(theta)
        return self.travel + 2 * half, lag

    def begin(self, first: Block) -> None:
        self.vectors[SETTLED, :, 0] = self._first_intercept(first)
        self._make_room(first.between(0, 0), 1)

    def inherit(self, known: Knowledge) -> None:
        super().inherit(known)
        self.solved = self.folded = known.rows
        share = self.memory / self.rows  # as if they had come one by one
        self.anchor, self.centre, self.hessian = known.theta.copy(), known.centre.astype(float), share * known.curvature
        if self.hessian.shape == self.free.shape:
            self.hessian = np.diag(self.hessian.ravel()).reshape(self.coupling.shape)
        self.has_meat = known.meat is not None
        if known.meat is not None:
            self.meat = known.meat * remembered(self.rows, 2 * self.rate) / self.rows
        # The rows' gradient is unknown, but it balanced the penalty's.
        self.gradient = -self.mass * (self.penalty.gradient(known.theta) + self.penalty.l1 * np.sign(known.theta))
        # A prior about zero would shrink a stream's model again at each start, and drag a fit of separable classes
        # far from where its slight curvature stands for its rows.
        self.origin = known.theta.copy()
        self.diagonal = np.einsum("kpkp->kp", self.hessian) + self.mass * self.penalty.diagonal
        self.units = inherited_units(self.hessian[-1, :, -1])
        self.pilot_end = known.rows + 1 if known.rows > PILOT else PILOT
        self._precondition(self.past.hessian, np.ones(self.width + 1, bool))
        self._make_room(self.held(), int(min(tiles.SHOWING_ROWS, 1 + self.half_life, known.rows)))

    def knowledge(self) -> Knowledge:
        return self.moment().summary()

    def summary(self) -> Knowledge:
        """Return the knowledge of a `moment`, whose rows must not be aged again."""
        hessian = self.past.hessian
        if (held := self.held()).size:
            loss, held = round_kink(self.loss, held, self.noise, self.free.size / self.memory)
            hessian = hessian + Hessian(loss, self.theta, damping=DAMPING).whole(DesignRows(held, self.centring))
        hessian = hessian.reshape(self.hessian.shape)
        return Knowledge(self.theta, self.centre, hessian, math.ceil(self.memory), self.mass)

    def end_stage(self) -> None:
        self.totals, self.partial = self.weight_and_loss, np.zeros(2)
        self._age()
        if not self.folded and self.free[:, 0].any():
            plain = self.centring.uncentred(self.theta)
            self.centre = Design(MemorySource(self.held())).centring.centre
            self.vectors[THETA] = self.centring.centred(plain)
        if not self.folded and self._awaits_events():
            self.pilot_end = max(self.pilot_end, self.rows + 1)
        with use_threads(1):
            super().end_stage()

    def widen(self, penalty: Penalty, precision: float = 0.0) -> None:
        before = self.width + 1
        super().widen(penalty)
        self.__post_init__()
        self.vectors[MOVES, :, before:] = self.free[:, before:] & (penalty.l1[before:] == 0)
        self.vectors[RIDGE] = penalty.l2
        np.einsum("kpkp->kp", self.coupling)[:, before:] = 1
        np.einsum("kpkp->kp", self.hessian)[:, before:] = self.vectors[DIAGONAL, :, before:] = precision

    def check(self) -> None:
        super().check()
        room = self.stage_end - self.folded
        in_order = 0 <= self.folded <= self.solved <= self.rows and min(self.solved, self.pilot_end, self.noise) > 0
        if not (in_order and len(self.buffer) == self.notes.shape[1] == room):
            raise ValueError("the solver's counts of rows disagree")
        if not set(self.rounded or []) <= set(range(self.width)):
            raise ValueError("the solver names columns that it lacks")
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
        return bool(events < _PILOT_EVENTS * (self.width + 1) and self.rows < _MOST_HALF_LIVES * self.half_life)

    def _age(self) -> None:
        """Give all rows their present weights. Those held were stored as of their arrival or of the last stage."""
        if not self.rate:
            return
        since, count = self.rows - self.solved, self.rows - self.folded
        shares = np.exp(-self.rate * np.minimum(np.arange(count)[::-1], since))
        self.notes = self.notes.copy()
        self.notes[ROW_WEIGHT, :count] = np.maximum(self.notes[ROW_WEIGHT, :count] * shares, _LEAST_WEIGHT)
        kept = math.exp(-self.rate * since)
        self.gradient, self.hessian, self.lag = kept * self.gradient, kept * self.hessian, kept * self.lag
        self.travel, self.meat, self.origin = kept * self.travel, kept**2 * self.meat, kept * self.origin

    def _absorb(self, block: Block, forecasts: np.ndarray, run: Run) -> None:
        start, part = self.rows - self.folded, self.loss.part
        if self._awaits_scale:  # no step has a length yet, so the first target that differs ends the stage
            self.vectors[MOVES] = 0
            if (tied := self._count_tied(block)) < block.size:
                block, self.stage_end = block.between(0, tied + 1), self.rows + tied + 1
        if self._farthest is None:
            columns = self.width * (self.loss.log_link or self.loss.can_separate or self.loss.classifies)
            distances = np.abs(self.buffer[: start or 1, :columns] - self.centre[:columns]) * (start > 0)
            self._farthest = np.array([distances.argmax(axis=0), distances.max(axis=0)])
            self._unshown = np.flatnonzero(self.units == 0)
        run(None, tiles.hold_rows, *block[:4], start, self.buffer, self.notes)
        length = min(1 + int(min(self.solved, self.half_life) // _ROWS_A_TILE_ROW), tiles.LONGEST_TILE)
        places = start - (self.rows - self.solved) % length, start + len(block.y), length, start
        reach = _REACH if self.loss.classifies else np.inf
        # No step both tames a wild row and suits the others, so the pilot is solved afresh, but at most once a tile.
        halts_from = ENDLESS if self.folded else self.solved + length * (self.solved > _CHEAP_ROWS)
        self.partial[0], self.partial[1], halt = run(
            type(part), tiles.step_tiles, part, self.buffer, self.notes, self.centre, places, self.rate, reach,
            self.floor, self.vectors, self.coupling, self._rows, self._tile, self.totals, forecasts, self._farthest,
            self.loss.log_link, halts_from, self._unshown,
        )  # fmt: skip
        if halt and (end := halt + self.folded) < self.stage_end:
            self.stage_end, self.buffer, self.notes = end, self.buffer[:halt], np.array(self.notes[:, :halt])

    def _make_room(self, kept: Block, length: int) -> None:
        """New arrays leave those of any shallow copy as they were."""
        self.buffer, self.notes = np.zeros((kept.size + length, self.width)), np.zeros((3, kept.size + length))
        if kept.size:
            tiles.hold_rows(*kept[:4], 0, self.buffer, self.notes)
        self.stage_end, self._farthest = self.rows + length, None

    def _pose(self, block: Block, theta: np.ndarray) -> StageProblem:
        """A prior about the origin is one about zero plus a slope, which the past carries until `_accept`."""
        stage = super()._pose(block, theta)
        stage.past = stage.past._replace(gradient=self.gradient - self.prior() * self.origin)
        return stage

    def _count_loss(self, stage: StageProblem, point: Point) -> None:
        """The tiles have counted it."""

    def _accept(self, stage: StageProblem, result: StageResult, kept: Block) -> None:
        self.travel, self.lag = self.travel_to(result.past.anchor, stage.past)
        if sample := result.sample:
            pulls = sample.terms(stage.problem.loss, result.past.anchor)[SLOPE] * sample.weights
            meat = sample.block_gram(len(pulls), lambda a, b: pulls[a] * pulls[b] / sample.multipliers)
            self.meat = self.meat + meat.reshape(self.meat.shape)
        super()._accept(stage, result, kept)
        # A column that no stage has shown has no prior yet. Coupled to a rare twin, the pair could run far apart.
        self._precondition(result.hessian, np.r_[True, self.units > 0])
        length = self.rows if self.rows < min(_EARLY_ROWS * self.free.size, PILOT // 2) else self.rows // STAGE_SHARE
        longest = min(_LONGEST_STAGE, max(PILOT, _HELD_VALUES // (self.width + 1)))
        fresh = min(max(self.half_life, _SHORTEST_STAGE), _MOST_HALF_LIVES * self.half_life)
        self.floor = self.prior()
        self.gradient = self.gradient + self.floor * self.origin
        self._make_room(kept, int(min(length, longest, fresh)))

    def _precondition(self, hessian: np.ndarray, coupled: np.ndarray) -> None:
        """Prepare the tiles' steps from the anchor. A coefficient that the lasso holds at zero waits for a stage."""
        moves, vectors = self.free & ~self.penalty.at_kink(self.anchor), self.vectors
        scale = np.divide(moves, np.sqrt(self.diagonal), out=np.zeros(moves.shape), where=self.diagonal > 0).ravel()
        scale *= np.tile(coupled, len(self.free))
        correlations = hessian * scale * scale[:, None]
        np.fill_diagonal(correlations, 1 + _DAMPING)
        self.coupling = np.linalg.inv(correlations).reshape(self.coupling.shape)
        vectors[THETA] = vectors[SETTLED] = self.anchor
        vectors[DIAGONAL], vectors[MOVES], vectors[RIDGE] = self.diagonal, moves, self.penalty.l2
        vectors[LASSO] = self.penalty.l1 * np.sign(self.anchor)
