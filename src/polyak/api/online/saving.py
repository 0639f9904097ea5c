"""A stream's columns and solver as plain data, for the model file, and the way back."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from polyak.api.online.columns import Columns, FrameColumns, MatrixColumns
from polyak.model.store import check_field_types, loss_state, restore_loss
from polyak.objective.penalty import Penalty
from polyak.solvers.stream.diagonal import DiagonalCurvature
from polyak.solvers.stream.running import RunningFullCurvature
from polyak.solvers.stream.solver import StreamSolver
from polyak.solvers.stream.textbook import TextbookSteps
from polyak.solvers.textbook.settings import METHODS

_KINDS = {"full": RunningFullCurvature, "diagonal": DiagonalCurvature, "textbook": TextbookSteps}


def columns_state(columns: Columns) -> dict[str, Any]:
    if isinstance(columns, FrameColumns):
        return {"table": columns.encoder.to_state()}
    return {} if isinstance(columns, MatrixColumns) else {"axes": columns.axes}


def restore_columns(state: dict[str, Any], encoding: dict[str, Any], width: int) -> Columns:
    """The width is the solver's, which may have spare columns for a frame's levels to come."""
    if "axes" in state:
        from polyak.api.kernel.online import KernelColumns
        from polyak.features.kernels.encoding import restore_kernel

        kernel = KernelColumns(restore_kernel(encoding), state["axes"])
        if kernel.axes.shape != (kernel.encoding.width, width) or not np.isfinite(kernel.axes).all():
            raise ValueError("its features are not those of its solver")
        return kernel
    if not state.get("table"):
        return MatrixColumns(width)
    from polyak.features.growing import GrowingEncoder

    check_field_types(encoder := GrowingEncoder.from_state(state["table"]))
    if encoder.width > width:
        raise ValueError("its columns are not those of its solver")
    return FrameColumns(encoder)


def solver_state(solver: StreamSolver) -> dict[str, Any]:
    """The penalty is left out, as the model has it."""
    state = {field.name: getattr(solver, field.name) for field in fields(solver) if field.name != "penalty"}
    if isinstance(solver, TextbookSteps):
        state["method"] = {"name": solver.method.name, "settings": asdict(solver.method)}
    kind = next(name for name, kind in _KINDS.items() if isinstance(solver, kind))
    return state | {"kind": kind, "loss": loss_state(solver.loss)}


def restore_solver(saved: dict[str, Any], l2: float, l1: float) -> StreamSolver:
    state: dict[str, Any] = saved | {
        "loss": restore_loss(saved["loss"]),
        "penalty": Penalty.of(len(saved["centre"]), l2, l1),
    }
    if "method" in state:
        state["method"] = METHODS[state["method"]["name"]](**state["method"]["settings"])
    solver: StreamSolver = _KINDS[state.pop("kind")](**state)
    check_field_types(solver)
    solver.check()
    return solver
