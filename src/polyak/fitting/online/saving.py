"""A solver as plain data, for the model file."""

from dataclasses import asdict, fields
from typing import Any

from polyak.fitting.online.narrow import StagedNewton
from polyak.fitting.online.solver import Solver
from polyak.fitting.online.textbook import Textbook, refuse_unless_streaming
from polyak.fitting.online.wide import DiagonalFilter
from polyak.methods.settings import METHODS
from polyak.model.store import loss_state, restore_loss

_KINDS: dict[str, type[Solver]] = {"full": StagedNewton, "diagonal": DiagonalFilter, "textbook": Textbook}


def solver_state(solver: Solver) -> dict[str, Any]:
    state = {field.name: getattr(solver, field.name) for field in fields(solver)}
    if isinstance(solver, Textbook):
        state["method"] = {"name": solver.method.name, "settings": asdict(solver.method)}
    kind = next(name for name, kind in _KINDS.items() if isinstance(solver, kind))
    return state | {"kind": kind, "loss": loss_state(solver.loss)}


def restore_solver(saved: dict[str, Any]) -> Solver:
    state = saved | {"loss": restore_loss(saved["loss"])}
    if "method" in state:
        state["method"] = METHODS[state["method"]["name"]](**state["method"]["settings"])
        refuse_unless_streaming(state["method"])
    solver = _KINDS[state.pop("kind")](**state)
    solver.check()
    return solver
