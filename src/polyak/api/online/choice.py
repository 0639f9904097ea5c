"""Which form of the stream solver a learner has, and how that changes as its columns grow."""

from dataclasses import dataclass

import numpy as np

from polyak.engine.loss import Loss, outputs
from polyak.errors import InputError
from polyak.io.block import Block
from polyak.objective.penalty import Penalty
from polyak.solvers.stream.forms import meets_columns_singly, new_solver, widened
from polyak.solvers.stream.solver import StreamSolver
from polyak.solvers.textbook.settings import Method

_SPARE = 4  # one spare column for this many saves a wide solver a copy at every new level


@dataclass(frozen=True)
class SolverChoice:
    loss: Loss
    l2: float
    l1: float
    intercept: bool
    method: str | Method
    half_life: float | str | None = None
    least_ridge: float = 0.0  # see `FullCurvature`

    @property
    def holds_references(self) -> bool:
        """Unless a penalty or a textbook method makes them count, references and softmax's first class stay at 0."""
        return not (self.l2 or self.l1 or isinstance(self.method, Method))

    @property
    def shifts_numbers(self) -> bool:
        """A textbook method's steps depend on where a column's zero is, so it takes a table's numbers as they come."""
        return not isinstance(self.method, Method)

    def free(self, width: int) -> np.ndarray:
        if not (width or self.intercept):
            raise InputError("there is nothing to fit: no columns and no intercept")
        free = np.ones((outputs(self.loss.part), width + 1), bool)
        free[:, 0] = self.intercept
        free[:-1][:1] &= not self.holds_references
        return free

    def solver(self, free: np.ndarray, centred: int) -> StreamSolver:
        """Return a solver that has yet to `begin` or `inherit`. Every row stores the first `centred` columns."""
        penalty, centred = Penalty.of(free.shape[1] - 1, self.l2, self.l1), centred * self.intercept
        return new_solver(self.loss, penalty, free, centred, self.method, self.half_life, self.least_ridge)

    def with_room(self, solver: StreamSolver, width: int, centred: int) -> StreamSolver:
        """Return the solver that goes on with at least this many columns."""
        if width <= solver.width:
            return solver
        width += 0 if meets_columns_singly(solver, width) else width // _SPARE
        return widened(solver, Penalty.of(width, self.l2, self.l1), centred * self.intercept)

    def learn(self, solver: StreamSolver, block: Block, arrivals: np.ndarray, centred: int) -> StreamSolver:
        """Learn rows whose last columns first appear in the rows `arrivals`. Return the solver that goes on."""
        start, width = 0, block.rows.shape[1]
        if not len(arrivals) and width == solver.width:
            solver.learn(block)
            return solver
        while start < block.size:
            later = arrivals[np.searchsorted(arrivals, start, "right") :]
            stop, needed = int(later[0]) if len(later) else block.size, width - len(later)
            if not meets_columns_singly(solver, needed):
                stop, needed = block.size, width
            solver, part = self.with_room(solver, needed, centred), block.between(start, stop)
            solver.learn(part._replace(rows=part.rows._replace(width=solver.width)))  # type: ignore[call-arg]
            start = stop
        return solver
