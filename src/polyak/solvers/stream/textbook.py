"""A textbook method on a stream: one step for each row, in order."""

from copy import copy
from dataclasses import dataclass

import numpy as np

from polyak.engine import rules
from polyak.engine.advance import Visits, advance
from polyak.engine.iterates import SHARES, SUM, Lazy, W
from polyak.engine.loss import CURVATURE, SLOPE, Loss
from polyak.engine.losses import Huber
from polyak.errors import DivergenceError, InputError
from polyak.io.block import ABSENT, Block
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows
from polyak.solvers.stream.row import Run, run_on_block
from polyak.solvers.stream.solver import ENDLESS, LOSS, NO_FORECASTS, Knowledge, StreamSolver
from polyak.solvers.textbook.run import Iterates
from polyak.solvers.textbook.settings import Method

_DIVERGED = 1e50
_DAMPING = 0.1  # gives a kinked loss some curvature


def refuse_unless_streaming(method: Method, loss: Loss) -> None:
    obstacles = {
        f"{method.name} keeps a gradient for every row": rules.remembers(method.update_rule()),
        "a step can only be chosen by trial on rows that are kept, so give `step` a value": method.step == "auto",
        "rows are taken one at a time, so `batch` must be 1": method.batch != 1,
        f"rows are taken as they come, not by {method.sampling!r}": method.sampling not in ("replacement", "order"),
        "a `callback` cannot be saved with a learner; look at its model between updates": method.callback,
        "`precondition` needs all the rows first": method.precondition,
        "it needs the Huber loss's delta, as in Huber(1.0)": loss == Huber(),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(f"this method cannot run on a stream: {obstacle}")


@dataclass(kw_only=True, eq=False)
class TextbookSteps(StreamSolver):
    """Noise and averaging blur a lasso's zeros. They are restored where the loss pulls less than the penalty does."""

    AXES = StreamSolver.AXES | {"vectors": "5kp", "scalars": "*", "anchor": "kp", "pulls": "kp"}

    method: Method
    vectors: np.ndarray  # these two are those of `Iterates`
    scalars: np.ndarray
    anchor: np.ndarray  # the result at the start of the stage, about which the loss is expanded
    pulls: np.ndarray  # of the summed loss on each coefficient, if that alone were zero
    pulling: float = 0.0  # the weight of the rows in that sum; those of earlier stages count for less

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.method.name

    @property
    def theta(self) -> np.ndarray:
        if not self.penalty.has_l1:
            return self._result
        return np.where(np.abs(self.pulls) >= self.penalty.l1 * self.pulling, self._result, 0.0)

    def begin(self, first: Block) -> None:
        self._start_at(np.zeros(self.free.shape))

    def inherit(self, known: Knowledge) -> None:
        super().inherit(known)
        self._start_at(Centring(known.centre).uncentred(known.theta))
        if self.method.average:  # as if every earlier iterate had been at their optimum
            ranks, power = max(known.rows - self.method.first_averaged, 0), self.method.average_power + 1
            self.scalars[SHARES] = ranks**power / power
            self.vectors[SUM] = self.scalars[SHARES] * self.anchor

    def learn(self, block: Block, forecasts: np.ndarray = NO_FORECASTS, run: Run = run_on_block) -> None:
        """The steps are taken on a copy, so that a divergence leaves no trace."""
        trial = copy(self)
        StreamSolver.learn(trial, block)
        vars(self).update(vars(trial))

    def end_stage(self) -> None:
        self.anchor, self.pulls, self.pulling = self._result, self.pulls / 2, self.pulling / 2
        self.stage_end = 2 * self.rows if self.penalty.has_l1 else ENDLESS

    def check(self) -> None:
        super().check()
        refuse_unless_streaming(self.method, self.loss)
        if self.scalars.shape != Iterates(self.method, self.anchor).scalars.shape:
            raise ValueError("the solver's `scalars` has the wrong shape")

    @property
    def _result(self) -> np.ndarray:
        return self.method.estimate(self.vectors[SUM], self.scalars[SHARES], self.vectors[W], self.rows)

    def _start_at(self, theta: np.ndarray) -> None:
        run = Iterates(self.method, theta)
        self.anchor, self.vectors, self.scalars = theta, run.vectors, run.scalars
        self.totals[LOSS] = np.nan  # the loop computes slopes only

    def _absorb(self, block: Block, forecasts: np.ndarray, _: Run) -> None:
        method, intercept, run = self.method, bool(self.free[:, 0].any()), Iterates(self.method, self.vectors[W])
        run.vectors[:], run.scalars[:] = self.vectors, self.scalars
        lazy = Lazy(run.vectors, run.scalars, float(self.penalty.l2[-1]), run.radius, intercept, bool(method.average))
        iterate = lazy if hasattr(run.rule, "recipe") and self.penalty.smooth else run.eager(self.penalty, self.free)
        visits = Visits(np.arange(block.size), 1, 1.0, ABSENT, np.zeros((0, len(self.free))), float(intercept))
        schedule = method.schedule(method.step, self.rows, block.size)  # type: ignore[arg-type]
        advance(*block[:4], self.loss.part, run.rule, iterate, visits, schedule, np.empty((5, len(self.free), 1)))
        if not np.abs(run.vectors[W]).max() < _DIVERGED:
            raise DivergenceError(f"{method.name} diverged on these rows, which were not learnt: take smaller steps")
        self.vectors, self.scalars = run.vectors, run.scalars
        if self.penalty.has_l1:
            rows = DesignRows.uncentred(block)
            terms = rows.terms(self.loss, self.anchor, _DAMPING) * rows.weights
            self.pulls = self.pulls + rows.moments(terms[CURVATURE])[:, 1] * self.anchor - rows.transposed(terms[SLOPE])
            self.pulling += block.total_weight
