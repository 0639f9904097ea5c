"""A stream's columns and solver as plain data, for the model file, and the way back."""

from typing import Any

import numpy as np

from polyak.api.online.columns import Columns, FrameColumns, MatrixColumns
from polyak.model.store import check_field_types, loss_state, restore_loss
from polyak.objective.penalty import Penalty
from polyak.solvers.stream import forms
from polyak.solvers.stream.solver import StreamSolver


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
    return forms.to_state(solver, loss_state)


def restore_solver(saved: dict[str, Any], l2: float, l1: float) -> StreamSolver:
    solver = forms.from_state(saved, Penalty.of(len(saved["centre"]), l2, l1), restore_loss)
    for part in solver.parts():
        check_field_types(part)
        part.check()
    return solver
