"""A learner as plain data, for the model file, and the way back."""

from dataclasses import asdict, fields
from os import PathLike
from typing import Any

from polyak.api.online.labels import Labels
from polyak.api.online.learner import Online
from polyak.engine.losses import Huber
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.model.statefile import damaged, read_state
from polyak.model.store import check_field_types, loss_state, restore_loss
from polyak.solvers.stream.narrow import StagedNewton
from polyak.solvers.stream.solver import Solver
from polyak.solvers.stream.textbook import Textbook, refuse_unless_streaming
from polyak.solvers.stream.wide import DiagonalFilter
from polyak.solvers.textbook.settings import METHODS

_KINDS: dict[str, type[Solver]] = {"full": StagedNewton, "diagonal": DiagonalFilter, "textbook": Textbook}


def solver_state(solver: Solver) -> dict[str, Any]:
    state = {field.name: getattr(solver, field.name) for field in fields(solver)}
    if isinstance(solver, Textbook):
        state["method"] = {"name": solver.method.name, "settings": asdict(solver.method)}
    kind = next(name for name, kind in _KINDS.items() if isinstance(solver, kind))
    return state | {"kind": kind, "loss": loss_state(solver.loss)}


def load_learner(path: str | PathLike[str]) -> Online:
    content = read_state(path)
    if "solver" not in content:
        raise InputError(f"{path} holds no solver state: it was not written by Online.save")
    try:
        state, model = content["solver"], content["model"]
        learner = _restore_learner(state, model)
        if "axes" in state:
            from polyak.api.kernel.online import KernelOnline

            return KernelOnline.around(learner, model["encoding"], state["axes"])
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise damaged(path, error) from None
    return learner


def _restore_learner(state: dict[str, Any], model: dict[str, Any]) -> Online:
    solver, labels = _restore_solver(state["core"]), state["labels"]
    settings = {"l1": model["l1"], "intercept": model["has_intercept"], "method": getattr(solver, "method", "auto")}
    learner = Online(solver.loss, l2=solver.l2, classes=labels if len(solver.free) > 1 else None, **settings)
    learner._solver, learner._roles, learner._columns = solver, model["roles"], Roles(**state["columns"])
    if solver.loss.classifies:
        learner._labels = Labels.restored(labels)
        if len(labels) != max(2, len(solver.free)):
            raise ValueError("its classes are not those of its solver")
    if state["table"] is not None:
        from polyak.features.growing import GrowingEncoder

        learner._table = GrowingEncoder.from_state(state["table"])
        check_field_types(learner._table)
        if learner._table.width > solver.width:
            raise ValueError("its columns are not those of its solver")
    return learner


def _restore_solver(saved: dict[str, Any]) -> Solver:
    state: dict[str, Any] = saved | {"loss": restore_loss(saved["loss"])}
    if "method" in state:
        state["method"] = METHODS[state["method"]["name"]](**state["method"]["settings"])
        refuse_unless_streaming(state["method"])
    solver = _KINDS[state.pop("kind")](**state)
    check_field_types(solver)
    solver.check()
    if solver.learns_delta and not isinstance(solver.loss, Huber):
        raise ValueError("its loss has no delta to learn")
    return solver
