"""Which form of the stream solver a stream has, how that changes as its columns grow, and each form as plain data."""

import math
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from polyak.engine.loss import Loss
from polyak.objective.penalty import Penalty
from polyak.solvers.stream.diagonal import DiagonalCurvature
from polyak.solvers.stream.full import MOST_PARAMETERS
from polyak.solvers.stream.running import RunningFullCurvature
from polyak.solvers.stream.solver import StreamSolver
from polyak.solvers.stream.textbook import TextbookSteps
from polyak.solvers.stream.tracking import HALF_LIVES, DriftTracker
from polyak.solvers.textbook.settings import METHODS, Method

_FORMS = {
    "full": RunningFullCurvature,
    "diagonal": DiagonalCurvature,
    "textbook": TextbookSteps,
    "tracker": DriftTracker,
}


def new_solver(
    loss: Loss,
    penalty: Penalty,
    free: np.ndarray,
    centred: int,
    method: str | Method,
    half_life: float | str | None = None,
    least_ridge: float = 0.0,
) -> StreamSolver:
    """Return a solver that has yet to `begin` or `inherit`. Every row stores the first `centred` columns."""
    if isinstance(method, Method):
        return TextbookSteps.new(loss, penalty, free, method=method)
    if half_life == "auto":
        solvers = [new_solver(loss, penalty, free, centred, method, own, least_ridge) for own in HALF_LIVES]
        return DriftTracker.over(solvers)
    half_life = float(half_life or math.inf)
    if method == "auto" and free.size <= MOST_PARAMETERS:
        return RunningFullCurvature.new(loss, penalty, free, half_life=half_life, least_ridge=least_ridge)
    return DiagonalCurvature.new(loss, penalty, free, centred=centred, half_life=half_life)


def meets_columns_singly(solver: StreamSolver, width: int) -> bool:
    """Whether, at this width, the solver must be given each column just as it comes. The others may take spares."""
    return isinstance(solver.parts()[0], RunningFullCurvature) and len(solver.free) * (width + 1) <= MOST_PARAMETERS


def widened(solver: StreamSolver, penalty: Penalty, centred: int, precision: float = 0.0) -> StreamSolver:
    """Append the columns that this penalty has beyond the solver's, and return the solver that goes on."""
    if isinstance(solver, DriftTracker):
        solver.solvers = [widened(own, penalty, centred, precision) for own in solver.solvers]
        solver.end_stage()
        return solver
    if isinstance(solver, RunningFullCurvature) and not meets_columns_singly(solver, len(penalty.l2) - 1):
        solver = DiagonalCurvature.after(solver, centred)
    solver.widen(penalty, precision)
    return solver


def to_state(solver: StreamSolver, loss_state: Callable[[Loss], Any]) -> dict[str, Any]:
    """The penalty is left out, as the model has it."""
    state = {field.name: getattr(solver, field.name) for field in fields(solver) if field.name != "penalty"}
    if isinstance(solver, TextbookSteps):
        state["method"] = {"name": solver.method.name, "settings": asdict(solver.method)}
    if isinstance(solver, DriftTracker):
        state["solvers"] = [to_state(own, loss_state) for own in solver.solvers]
    kind = next(name for name, form in _FORMS.items() if isinstance(solver, form))
    return state | {"kind": kind, "loss": loss_state(solver.loss)}


def from_state(saved: dict[str, Any], penalty: Penalty, restore_loss: Callable[[Any], Loss]) -> StreamSolver:
    """The caller must `check` the result before it is used."""
    state: dict[str, Any] = saved | {"loss": restore_loss(saved["loss"]), "penalty": penalty}
    if "method" in state:
        state["method"] = METHODS[state["method"]["name"]](**state["method"]["settings"])
    if "solvers" in state:
        state["solvers"] = [from_state(own, penalty, restore_loss) for own in state["solvers"]]
    return _FORMS[state.pop("kind")](**state)
