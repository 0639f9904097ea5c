"""A stream's model at one moment. Its error bars cost far more than an update, so they wait until asked for."""

from collections.abc import Callable
from dataclasses import fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import Columns, FrameColumns, MatrixColumns
from polyak.api.online.labels import Labels
from polyak.engine.rows import frozen
from polyak.engine.threads import use_threads
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.inference.estimate import UNCONVERGED, Estimate
from polyak.inference.sums import Scorer, Sums, estimated
from polyak.model.fitted import history_of
from polyak.model.model import Model
from polyak.solvers.stream.full import MOST_PARAMETERS
from polyak.solvers.stream.running import RunningFullCurvature
from polyak.solvers.stream.solver import WEIGHT, StreamSolver

if TYPE_CHECKING:
    from polyak.features.encoding import TableEncoding

FEW_ROWS = 30  # below this, a level's interval needs a correction for leverage, and so rows that are no longer held
# In random order, the estimate's travel from where rows were folded is about one variance for each parameter and each
# e-fold of the rows. This allows for several times that, and for chance when there are few parameters.
_TRAVEL_A_PARAMETER, _SPARE_TRAVEL = 3, 40
_LONGEST_MOVE = 1.0  # of a typical row's margin, beyond which its quadratic says little about a curved loss
_NO_COLUMNS, _NO_HISTORY = frozen(np.empty(0, np.intp)), history_of([])
_NO_ERROR_BARS = f"a stream gives them only with the automatic method, no kernel and up to {MOST_PARAMETERS} parameters"
_OUT_OF_ORDER = (
    "the rows are not in random order or the truth drifts, so the stream's summary of earlier rows does not hold at "
    "this estimate; shuffle the rows, or use polyak.fit"
)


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
        details={"progressive_loss": loss, "total_weight": weight}, why_no_errors=_NO_ERROR_BARS,
    )  # fmt: skip
    if isinstance(solver, RunningFullCurvature) and isinstance(columns, MatrixColumns | FrameColumns):
        basis = sign * columns.restate(np.eye(solver.width + 1))[1].T
        model.defer_errors(partial(_error_bars, solver.moment(), basis, scarce, bool(encoding.gaps)))
    return model


def _error_bars(solver: RunningFullCurvature, basis: np.ndarray, scarce: np.ndarray, filled: bool) -> ErrorBars | str:
    """The basis takes the solver's parameters to the model's, of which `scarce` marks those with a rare reference."""
    theta, penalty, held = solver.theta, solver.penalty, solver.held()
    if solver.inherited:
        return "the stream began from a model, whose rows are gone"
    if filled:
        return "filled gaps can bias every coefficient; leave out the rows that have them, or use polyak.fit"
    if solver.loss.kinked or penalty.has_l1 or (len(theta) > 1 and not penalty.is_none):
        return "a stream gives none for a loss with a kink, a lasso or a penalised softmax"
    scorer, settled = Scorer(solver.loss, theta), None
    if solver.folded:
        flat = estimated(np.arange(theta.size).reshape(theta.shape))
        hessian, meat = (sums.reshape(theta.size, -1)[np.ix_(flat, flat)] for sums in (solver.hessian, solver.meat))
        gradient, weight = estimated(solver.past.at(theta)[1]), solver.totals[WEIGHT] - held.total_weight
        settled = Sums.of(hessian, meat, gradient, solver.folded, weight, scorer.outputs)
    with use_threads(1):
        estimate = Estimate(scorer, solver.centring, solver.free, penalty.l2, identified=Identified(basis))
        bars = estimate.from_held(held, settled)
    if solver.folded and (bars == UNCONVERGED or _is_out_of_order(solver, bars)):
        return _OUT_OF_ORDER
    if bars == UNCONVERGED:
        return "the estimate has not settled: the rows are too few, or not in random order"
    if solver.folded and isinstance(bars, ErrorBars):
        # A flag's curvature over the intercept's is the share of the rows that have it.
        folded = np.einsum("kpkp->p", solver.hessian)
        rare = (folded > 0) & (folded * solver.folded < FEW_ROWS * folded[0] * np.r_[0, solver.units])
        bars.withhold((bars.stderr > 0) & (scarce | (np.abs(basis) @ rare > 0)), Cause.RARE)
    return bars


def _is_out_of_order(solver: RunningFullCurvature, bars: ErrorBars | str) -> bool:
    """Whether the estimate is further from where rows were folded than rows in random order would leave it."""
    travel, loss = solver.travel_to(solver.theta)[0], solver.loss
    if (loss.classifies or loss.log_link) and travel > _LONGEST_MOVE**2 * np.einsum("kk->", solver.hessian[:, 0, :, 0]):
        return True
    if isinstance(bars, str) or bars.noise is None:
        return False
    parameters = np.count_nonzero(solver.free)
    variance = 2 * bars.noise * solver.totals[WEIGHT] / parameters
    allowed = (_TRAVEL_A_PARAMETER * parameters + _SPARE_TRAVEL) * max(1.0, np.log(solver.rows / solver.pilot_end))
    return bool(travel > allowed * variance)
