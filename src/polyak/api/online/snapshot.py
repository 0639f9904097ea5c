"""A stream's model at one moment. Its error bars cost far more than an update, so they wait until asked for."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import use_threads
from polyak.inference.error_bars import Cause, ErrorBars
from polyak.io.block import Block
from polyak.model.model import Model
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
        from polyak.inference.running import RunningSums

        solver, places = self.solver, np.r_[0, self.order + 1]
        if solver.loss.kinked or (len(self.theta) > 1 and solver.l2):
            return "a stream gives none for a loss with a kink, or for a penalised softmax"
        count, shift = solver.rows - solver.folded, frozen(solver.shift[self.order] + self.origin)
        y, weights, offsets = solver.notes[:LEVERAGE, :count]
        rows = Dense(frozen(solver.held[:count, places[1:]] + shift))
        block = Block(rows, frozen(1 - y if self.backwards else y), frozen(weights), frozen(offsets))
        free, l2 = solver.free[:, places], np.r_[0.0, np.full(len(shift), solver.l2)]
        with use_threads(1):
            if solver.folded:
                return self._from_sums(block, shift, places, l2)
            sums = RunningSums(solver.loss, shift)
            sums.add(block, self.theta)
            return sums.error_bars(self.theta, free, l2)

    def _from_sums(self, block: Block, shift: np.ndarray, places: np.ndarray, l2: np.ndarray) -> ErrorBars | str:
        from polyak.inference.covariance import Evidence, Middle, estimated
        from polyak.inference.inverse import Inverse
        from polyak.inference.sums import Scorer

        solver, scorer = self.solver, Scorer(self.solver.loss, self.theta, shift)
        flat = estimated(np.arange(solver.free.size).reshape(solver.free.shape)[:, places])
        hessian, scores = (matrix.reshape(solver.free.size, -1) for matrix in (solver.hessian, solver.scores))
        gradient = (solver.pull.ravel() + hessian @ (self.centred - solver.anchor).ravel())[flat]
        held: Any = scorer.sums(True, True, block)
        sums = held._replace(
            hessian=held.hessian + hessian[np.ix_(flat, flat)],
            products=held.products + scores[np.ix_(flat, flat)],
            gradient=held.gradient + (-gradient if self.backwards else gradient),
            count=float(solver.rows),
            weight=float(held.weight + solver.spreads[0, 0]),
        )
        if not np.isfinite(sums.hessian).all():
            return "the loss overflowed on some rows"
        free = solver.free[:, places]
        ridge = estimated(l2 * sums.weight * free)
        evidence = Evidence(scorer, sums, Inverse.of(sums, shift, estimated(free), ridge), ridge)
        # (Σu²)²/Σu⁴ counts the rows that bear on a column: for a flag, those that have it.
        squares = (block.rows.matrix - shift) ** 2  # type: ignore[union-attr]
        second, fourth = (solver.spreads[k, places[1:]] + block.weights @ squares**k for k in (1, 2))
        support = np.r_[solver.rows, second**2 / np.maximum(fourth, 1e-300) * solver.rows / sums.weight]
        for category in self.scarce:
            support[0] = support[1:][category] = 0
        support = np.broadcast_to(support, free.shape)
        middle = evidence.whiten(sums.products) * solver.rows / (solver.rows - evidence.inverse.rank)
        freedom, nothing = np.maximum(estimated(support) - 1, 1), np.zeros(free.shape, bool)
        bars = evidence.error_bars(Middle("robust", "robust (sandwich, HC1)", middle, freedom), nothing, nothing)
        if isinstance(bars, ErrorBars):
            bars.withhold(free & (support < FEW_ROWS), Cause.RARE)
        return bars
