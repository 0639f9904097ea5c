"""A stream's model at one moment. Its error bars cost far more than an update, so they wait until asked for."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import use_threads
from polyak.inference.error_bars import ErrorBars
from polyak.inference.estimate import Estimate
from polyak.inference.sums import Scorer, Sums, estimated
from polyak.io.block import Block
from polyak.model.model import Model
from polyak.objective.centring import Centring
from polyak.solvers.stream.narrow import StagedNewton
from polyak.solvers.stream.tiles import LEVERAGE

FEW_ROWS = 30  # below this, a level's interval needs a correction for leverage, and so rows that are no longer held


class Snapshot(Model):
    """A `Model` that works out `errors` on first use, and pickles as a plain one."""

    def defer_errors(self, source: Callable[[], ErrorBars | str]) -> None:
        del self.errors, self.why_no_errors
        self._source = source

    @cached_property
    def errors(self) -> ErrorBars | None:  # type: ignore[override]
        self.set_errors(self._source())
        del self._source  # which holds rows
        return self.errors

    @cached_property
    def why_no_errors(self) -> str:  # type: ignore[override]
        return "" if self.errors else vars(self)["why_no_errors"]

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Model,), {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass
class Sandwich:
    """The robust covariance from a solver's sums and the rows that it holds, in the model's own columns and signs."""

    solver: StagedNewton
    theta: np.ndarray
    order: np.ndarray  # the solver's column for each of the model's
    origin: np.ndarray  # subtracted from those before the solver saw them
    backwards: bool
    scarce: list[slice]  # categories whose reference level has few rows

    def __post_init__(self) -> None:
        # A shallow copy will do: the solver appends to the rows that it holds, and replaces its sums.
        self.solver, self.centred = copy(self.solver), self.solver.centred.copy()

    def __call__(self) -> ErrorBars | str:
        solver, places = self.solver, np.r_[0, self.order + 1]
        if solver.loss.kinked or (len(self.theta) > 1 and solver.l2):
            return "a stream gives none for a loss with a kink, or for a penalised softmax"
        count, shift = solver.rows - solver.folded, frozen(solver.shift[self.order] + self.origin)
        y, weights, offsets = solver.notes[:LEVERAGE, :count]
        rows = Dense(frozen(solver.held[:count, places[1:]] + shift))
        block = Block(rows, frozen(1 - y if self.backwards else y), frozen(weights), frozen(offsets))
        free, l2 = solver.free[:, places], np.r_[0.0, np.full(len(shift), solver.l2)]
        centring, flat = Centring(shift), estimated(np.arange(free.size).reshape(free.shape)[:, places])
        hessian, meat = (matrix.reshape(free.size, -1) for matrix in (solver.hessian, solver.scores))
        gradient = (solver.pull.ravel() + hessian @ (self.centred - solver.anchor).ravel())[flat]
        scorer, square = Scorer(solver.loss, centring.centred(self.theta)), np.ix_(flat, flat)
        gradient, weight = -gradient if self.backwards else gradient, float(solver.spreads[0, 0])
        settled = Sums.of(hessian[square], meat[square], gradient, solver.folded, weight, scorer.outputs)
        with use_threads(1):
            return Estimate(scorer, centring, free, l2).from_held(block, settled if solver.folded else None)
