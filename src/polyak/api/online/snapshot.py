"""A stream's model at one moment. Its error bars and curvature cost more than an update, so they wait until used."""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from polyak.api.online.stream import Stream
from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.features.dataset import Encoding
from polyak.inference.error_bars import ErrorBars
from polyak.inference.stream import FEW_ROWS, NO_ERROR_BARS, error_bars_later, has_error_bars
from polyak.model.fitted import history_of
from polyak.model.model import Model
from polyak.solvers.stream.solver import WEIGHT, StreamSolver

if TYPE_CHECKING:
    from polyak.api.online.tables import FrameColumns
    from polyak.features.encoding import TableEncoding

_NO_COLUMNS, _NO_HISTORY = frozen(np.empty(0, np.intp)), history_of([])


class Snapshot(Model):
    """A `Model` that works out `errors` and `curvature` on first use, and pickles as a plain one."""

    def defer_errors(self, source: Callable[[], ErrorBars | str]) -> None:
        del self.errors, self.why_no_errors
        self._source = source

    def defer_curvature(self, source: Callable[[], np.ndarray | None]) -> None:
        del self.curvature
        self._curvature_source = source

    @cached_property
    def curvature(self) -> np.ndarray | None:  # type: ignore[override]
        return vars(self).pop("_curvature_source")()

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


def take_snapshot(stream: Stream) -> Model:
    solver, columns, choice, labels, table = stream.solver, stream.columns, stream.choice, stream.labels, stream.table
    if solver is None or columns is None:
        raise InputError("the learner has seen no rows yet: call `update` first")
    sign, loss = -1.0 if labels and labels.backwards else 1.0, solver.progressive_loss
    encoding, theta = columns.restate(sign * solver.centring.uncentred(solver.theta) + 0.0)
    references, centre = _NO_COLUMNS, solver.centre.copy()
    if table:
        references = np.flatnonzero(~table.gather(solver.free[-1])[1:])
        centre = table.gather(np.r_[0, centre])[1:]
        origins = table.encoder.origins()
        centre[: len(origins)] += origins
        if labels and labels.classes.dtype.kind == "U":
            encoding = cast("TableEncoding", encoding).with_text_target(labels.classes.tolist())
    weight = float(solver.weight_and_loss[WEIGHT]) or float(solver.rows)
    model = Snapshot(
        loss=solver.loss, encoding=encoding, theta=theta, classes=labels.classes if labels else None,
        l2=choice.l2, l1=choice.l1, has_intercept=choice.intercept, roles=dict(stream.roles),
        notes=table.notes() if table else [], references=references, aliased=_NO_COLUMNS, separated=_NO_COLUMNS,
        rows=solver.rows, dropped=stream.dropped,
        objective=loss + (0.0 if solver.penalty.is_none else solver.penalty.value(solver.theta)),
        converged=False, gap=np.nan, certified=False, passes=1.0, history=_NO_HISTORY,
        reason="a stream gives each row once", method=solver.name, weighting="sampling" * (weight != solver.rows),
        details={"progressive_loss": loss, "total_weight": weight, **solver.details}, why_no_errors=NO_ERROR_BARS,
    )  # fmt: skip
    if model.has_kernel:
        return model
    model.centre = centre if centre.any() else None
    model.defer_curvature(_curvature_later(solver, table))
    if has_error_bars(solver):
        basis = sign * columns.restate(np.eye(solver.width + 1))[1].T
        scarce = _measured_from_rare_levels(encoding, table.encoder.reference_rows if table else {})
        model.defer_errors(error_bars_later(solver, basis, scarce, bool(encoding.gaps)))
    return model


def _curvature_later(solver: StreamSolver, table: "FrameColumns | None") -> Callable[[], np.ndarray | None]:
    """Return a function that gives the present curvature in the model's columns, whatever is learnt meanwhile."""
    places = table.gather(np.arange(1, solver.width + 2)) if table else np.arange(1, solver.width + 2)
    moment = solver.moment() if hasattr(solver, "moment") else None
    known = None if moment else solver.knowledge()

    def curvature() -> np.ndarray | None:
        if (own := moment.summary() if moment else known) is None or not own.curvature.any():
            return None
        if own.curvature.ndim == 2:
            return np.pad(own.curvature, [(0, 0), (1, 0)])[:, places].astype(np.float32)
        whole = np.pad(own.curvature, [(0, 0), (1, 0)] * 2)[:, places][..., places]
        return whole.reshape(len(whole) * len(places), -1)

    return curvature


def _measured_from_rare_levels(encoding: Encoding, reference_rows: dict[str, int]) -> np.ndarray:
    """Mark the parameters that depend on a reference level with few rows: those that read it, and the intercept."""
    scarce = np.zeros(encoding.width + 1, bool)
    if rare := {name for name, rows in reference_rows.items() if rows < FEW_ROWS}:
        scarce[0] = True
        for term in encoding.term_spans():
            scarce[term.span.start + 1 : term.span.stop + 1] = not rare.isdisjoint(term.terms[0].columns)
    return scarce
