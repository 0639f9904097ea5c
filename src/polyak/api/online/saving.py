"""A stream as plain data, for the model file, and the way back."""

from typing import Any

import numpy as np

from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import MatrixColumns, StreamColumns
from polyak.api.online.labels import Labels
from polyak.api.online.stream import Stream
from polyak.model.store import check_field_types, loss_state, restore_loss
from polyak.objective.penalty import Penalty
from polyak.solvers.stream import forms

State = dict[str, Any]


def stream_state(stream: Stream) -> State:
    """What the model holds, such as the penalty and the roles, is left out."""
    assert stream.solver is not None
    labels = stream.labels and {"known": stream.labels.known, "backwards": stream.labels.backwards}
    state = {"core": forms.to_state(stream.solver, loss_state), "labels": labels}
    if stream.table:
        return state | {"table": stream.table.encoder.to_state()}
    return state if isinstance(stream.columns, MatrixColumns) else state | {"axes": stream.columns.axes}  # type: ignore[union-attr]


def restore_stream(state: State, model: State) -> Stream:
    l2, l1 = float(model["l2"]), float(model["l1"])
    solver = forms.from_state(state["core"], Penalty.of(len(state["core"]["centre"]), l2, l1), restore_loss)
    for part in solver.parts():
        check_field_types(part)
        part.check()
    labels = Labels.restored(state["labels"], len(solver.free)) if solver.loss.classifies else None
    choice = SolverChoice(solver.loss, l2, l1, model["has_intercept"], "auto")
    columns = _restore_columns(state, model["encoding"], solver.width)
    return Stream(choice, labels, columns, solver, dict(model["roles"]), int(model["dropped"]))


def _restore_columns(state: State, encoding: State, width: int) -> StreamColumns:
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
    from polyak.api.online.tables import FrameColumns
    from polyak.features.growing.encoder import GrowingEncoder

    check_field_types(encoder := GrowingEncoder.from_state(state["table"]))
    if not encoder.centred <= encoder.width <= width:
        raise ValueError("its columns are not those of its solver")
    return FrameColumns(encoder)
