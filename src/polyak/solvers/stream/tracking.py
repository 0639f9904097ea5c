"""half_life="auto": solvers with several half-lives learn the same rows, and the model follows the best of them."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.solvers.stream.experts import LEVELS, SHARE, Panel, weigh_experts
from polyak.solvers.stream.row import OneRow, Run
from polyak.solvers.stream.solver import Knowledge, StreamSolver

HALF_LIVES = (math.inf, 25_000.0, 4000.0, 700.0, 125.0)
# Two neighbours are also blended, with this weight on the shorter. One blend stands for a half-life between theirs. The
# other leans away from the longer, which cancels the lag behind a smooth drift.
_BLENDS = (0.6, 1.15)
_LEVEL_GAIN = 0.02  # the level alone can be followed within some 35 rows, as on a day of bad weather
_SMOOTH_DAMPING = 0.05  # matters only while no recent row has curvature


@cache
def _panel(kinked: bool, has_intercept: bool) -> Panel:
    alone = np.eye(len(HALF_LIVES))
    blends = np.vstack([alone, *((1 - share) * alone[:-1] + share * alone[1:] for share in _BLENDS)])
    gains = np.repeat([0.0, _LEVEL_GAIN * has_intercept], len(blends))
    return Panel(np.tile(blends.T, 2).copy(), gains, 1.0 if kinked else _SMOOTH_DAMPING)


@dataclass(kw_only=True, eq=False)
class DriftTracker(StreamSolver):
    """Margins are linear in the parameters, so its mixture of solvers is itself one linear model."""

    AXES = StreamSolver.AXES | {"recent": "4"}

    solvers: list[StreamSolver]  # one for each of the `HALF_LIVES`
    standing: np.ndarray  # these two are described in `experts`
    recent: np.ndarray

    def __post_init__(self) -> None:
        self._panel = _panel(self.loss.kinked, bool(self.free[:, 0].any()))
        self._tile = np.empty((5, len(self.free), len(self._panel.gains) + 1))

    @classmethod
    def over(cls, solvers: list[StreamSolver]) -> Self:
        first = solvers[0]
        standing = np.zeros((LEVELS + len(first.free), len(_panel(False, False).gains)))
        standing[SHARE, 0] = 1
        return cls.new(first.loss, first.penalty, first.free, solvers=solvers, standing=standing)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.solvers[0].name

    @property
    def is_steady(self) -> bool:
        """Whether it follows nothing but the solver that never forgets."""
        return bool(self.standing[SHARE, 0] == 1)

    @property
    def followed(self) -> StreamSolver:
        """The solver with the largest share in the model."""
        return self.solvers[int(np.argmax(self._mixture()[0]))]

    @property
    def details(self) -> dict[str, float]:
        return self.followed.details

    @property
    def theta(self) -> np.ndarray:
        shares, levels = self._mixture()
        theta = np.zeros(self.free.shape)
        for share, solver in zip(shares, self.solvers, strict=True):
            if share:
                theta += share * Centring(self.centre - solver.centre).centred(solver.theta)
        theta[:, 0] += levels
        return theta

    def margins(self, block: Block) -> np.ndarray:
        shares, levels = self._mixture()
        parts = (share * solver.margins(block) for share, solver in zip(shares, self.solvers, strict=True) if share)
        return sum(parts, np.array(levels))

    def margins_one(self, row: OneRow) -> list[float]:
        shares, margins = self._mixture()
        for share, solver in zip(shares, self.solvers, strict=True):
            if share:
                margins = [z + share * own for z, own in zip(margins, solver.margins_one(row), strict=True)]
        return margins

    def knowledge(self) -> Knowledge | None:
        known = self.followed.knowledge()
        return known and known._replace(theta=Centring(known.centre - self.centre).centred(self.theta))

    def begin(self, first: Block) -> None:
        for solver in self.solvers:
            solver.begin(first)
        self.end_stage()

    def inherit(self, known: Knowledge) -> None:
        super().inherit(known)
        for solver in self.solvers:
            solver.inherit(known)
        self.end_stage()

    def end_stage(self) -> None:
        """Its stages, columns and loss are those of the first solver."""
        first = self.solvers[0]
        self.loss, self.penalty, self.free = first.loss, first.penalty, first.free
        self.centre, self.stage_end = first.centre, first.stage_end

    def parts(self) -> list[StreamSolver]:
        return [*self.solvers, self]

    def check(self) -> None:
        super().check()
        own = [(solver.half_life, solver.rows, solver.loss.name, solver.free.shape) for solver in self.solvers]
        if own != [(half_life, self.rows, self.loss.name, self.free.shape) for half_life in HALF_LIVES]:
            raise ValueError("the solvers that it follows disagree")
        shape = LEVELS + len(self.free), len(self._panel.gains)
        if self.standing.shape != shape or self.standing.dtype != np.float64:
            raise ValueError("the solver's `standing` has the wrong shape or type")

    def _mixture(self) -> tuple[list[float], list[float]]:
        """Return each solver's share in the model, and what the model adds to each output's intercept."""
        shares = self.standing[SHARE]
        levels = self.standing[LEVELS:].dot(shares).tolist()
        if len(levels) > 1 and not self.free[0, 0]:  # softmax is holding its first class at zero
            levels = [level - levels[0] for level in levels]
        return self._panel.blends.dot(shares).tolist(), levels

    def _absorb(self, block: Block, forecasts: np.ndarray, run: Run) -> None:
        own, part = np.empty((len(self.solvers), len(block.y), len(self.free))), self.loss.part
        for place, solver in enumerate(self.solvers):
            solver.learn(block, own[place], run)
        run(
            type(part), weigh_experts, part, block.y, block.weights, own, self._panel,
            self.standing, self.recent, self._tile, self.totals,
        )  # fmt: skip
