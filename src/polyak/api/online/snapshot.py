"""A stream's model at one moment. Its error bars cost far more than an update, so they wait until asked for."""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import Columns, FrameColumns, MatrixColumns
from polyak.api.online.labels import Labels
from polyak.engine.rows import frozen
from polyak.inference.error_bars import ErrorBars
from polyak.inference.stream import FEW_ROWS, NO_ERROR_BARS, error_bars_later, has_error_bars
from polyak.model.fitted import history_of
from polyak.model.model import Model
from polyak.solvers.stream.solver import WEIGHT, StreamSolver

if TYPE_CHECKING:
    from polyak.features.encoding import TableEncoding

_NO_COLUMNS, _NO_HISTORY = frozen(np.empty(0, np.intp)), history_of([])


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


def take_snapshot(
    solver: StreamSolver, columns: Columns, choice: SolverChoice, labels: Labels | None, roles: dict[str, str | None]
) -> Model:
    sign, loss = -1.0 if labels and labels.backwards else 1.0, solver.progressive_loss
    encoding, theta = columns.restate(sign * solver.centring.uncentred(solver.theta) + 0.0)
    references, scarce, notes = _NO_COLUMNS, np.zeros(theta.shape[1], bool), []
    if isinstance(columns, FrameColumns):
        encoder = columns.encoder
        references = np.flatnonzero(~solver.free[-1, encoder.order + 1])
        for category, rows in zip(encoding.categories, encoder.reference_rows, strict=False):  # slopes come last
            if rows < FEW_ROWS:  # its levels and the intercept are measured from a rare one
                scarce[0] = scarce[category.start + 1 : category.stop + 1] = True
        notes = [f"Column {name!r} is left out while its values look like identifiers." for name in encoder.suspects]
        if labels and labels.classes.dtype.kind == "U":
            encoding = cast("TableEncoding", encoding).with_text_target()
    weight = float(solver.weight_and_loss[WEIGHT]) or float(solver.rows)
    model = Snapshot(
        loss=solver.loss, encoding=encoding, theta=theta, classes=labels.classes if labels else None,
        l2=choice.l2, l1=choice.l1, has_intercept=choice.intercept, roles=dict(roles), notes=notes,
        references=references, aliased=_NO_COLUMNS, separated=_NO_COLUMNS, rows=solver.rows, dropped=0,
        objective=loss + (0.0 if solver.penalty.is_none else solver.penalty.value(solver.theta)),
        converged=False, gap=np.nan, certified=False, passes=1.0, history=_NO_HISTORY,
        reason="a stream gives each row once", method=solver.name, weighting="sampling" * (weight != solver.rows),
        details={"progressive_loss": loss, "total_weight": weight}, why_no_errors=NO_ERROR_BARS,
    )  # fmt: skip
    if has_error_bars(solver) and isinstance(columns, MatrixColumns | FrameColumns):
        basis = sign * columns.restate(np.eye(solver.width + 1))[1].T
        model.defer_errors(error_bars_later(solver, basis, scarce, bool(encoding.gaps)))
    return model
