"""Starting a stream from a model, whose coefficients and curvature stand for the rows that made it."""

from typing import TYPE_CHECKING, cast

import numpy as np

from polyak.api.empty_columns import widened
from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import MatrixColumns, StreamColumns
from polyak.api.online.knowledge import diagonal_of, knowledge_of, padded, unfaded, with_only
from polyak.api.options import Options
from polyak.api.start import curvature_of
from polyak.engine.loss import outputs
from polyak.errors import InputError
from polyak.io.block import Block
from polyak.model.fitted import Fitted
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows
from polyak.solvers.stream.solver import StreamSolver

if TYPE_CHECKING:
    from polyak.features.encoding import TableEncoding

_ROWS_A_PARAMETER = 6  # with fewer, the first rows' correlations would be mostly chance
_MOST_ROWS = 20_000  # of the first update, which are plenty to stand in for those of a model


def inherit(model: Fitted, choice: SolverChoice, settings: Options) -> tuple[StreamColumns, StreamSolver]:
    if model.has_kernel:
        raise InputError("`start` must be a linear model; a kernel's stream resumes with `Online.load`")
    if type(model.loss) is not type(choice.loss) or (model.loss != choice.loss and len(model.theta) == 1):
        raise InputError(f"`start` has the loss {model.loss}, so the stream must too")
    if model.has_intercept != choice.intercept:
        raise InputError(f"`start` has intercept={model.has_intercept}, so the stream must too")
    if model.bounded:
        raise InputError(
            "`start` was fitted with bounds on its coefficients, which a stream cannot keep: fit it again without "
            "`lower` and `upper`, or use `fit` on the old and new rows together"
        )
    model = widened(model)  # a stream may yet meet the columns that were empty
    known, encoding = knowledge_of(model, choice.l2), model.encoding
    columns: StreamColumns = MatrixColumns(encoding.width)
    centred = encoding.width * (model.centre is not None or model.curvature is None)
    if encoding.has_units:
        from polyak.api.online.tables import FrameColumns
        from polyak.features.growing.outset import blueprint_of, inherited_encoder, reopen_labels

        references = np.setdiff1d(model.references, model.gap_columns) if choice.holds_references else None
        blueprint = blueprint_of(settings.roles, settings.formula)
        blueprint = blueprint.replacing(drop=(*blueprint.drop, *filter(None, [model.roles.get("target")])))
        encoder, kept = inherited_encoder(
            encoding := cast("TableEncoding", encoding), blueprint, choice.intercept, references, choice.shifts_numbers
        )
        reopen_labels(encoder, encoding, model.rows)
        columns, centred, known = FrameColumns(encoder), encoder.centred, with_only(known, kept, model)
        if encoder.blueprint.missing_terms(encoding.terms) or encoder.blueprint.waiting:  # the old rows lack them
            known = known._replace(meat=None)
    elif settings.roles != Options().roles:
        raise InputError("`start` was fitted on a matrix, so options for columns, such as `formula`, cannot be used")
    known, free = padded(known, outputs(choice.loss.part), columns.width), choice.free(columns.width)
    if not free[0].any() and known.theta[0].any():  # a ridge had moved softmax's first class, which must stay free
        free[0] = free[-1]
    solver = choice.solver(free, centred)
    solver.inherit(unfaded(known, model, solver.rate))
    return columns, solver


def is_unweighed(solver: StreamSolver) -> bool:
    """Say whether it has inherited coefficients with no curvature, and has learnt nothing since."""
    known = solver.knowledge() if solver.inherited else None
    return known is not None and not known.curvature.any()


def weigh(solver: StreamSolver, first: Block, centred: int) -> None:
    """Give a start with no curvature that of the first new rows, as if its own had been like them."""
    known, size = solver.knowledge(), min(first.size, _MOST_ROWS)
    assert known is not None
    block, centre = first.between(0, size), known.centre.copy()
    is_enough = size >= _ROWS_A_PARAMETER * known.theta.size
    if size > _ROWS_A_PARAMETER and solver.free[-1, 0]:
        centre[:centred] = DesignRows.uncentred(block).transposed(np.full((1, size), 1 / size))[0, 1 : centred + 1]
    theta = Centring(centre - known.centre).centred(known.theta)
    rows = DesignRows(block, Centring(centre))
    curvature = curvature_of(solver.loss, theta, rows, known.weight, is_enough and known.curvature.ndim > 2)
    curvature = curvature.astype(float).reshape(theta.shape * 2 if curvature.size > theta.size else theta.shape)
    # A column that these rows lack is taken to be as rare as that suggests, and no commoner than the average one.
    diagonal, share = diagonal_of(curvature), min(1 / (size + 1), block.rows.stored / size / max(solver.width, 1))
    np.copyto(diagonal, share * np.median(diagonal[diagonal > 0]) if diagonal.any() else 0.0, where=diagonal == 0)
    solver.inherit(known._replace(theta=theta, centre=centre, curvature=curvature))
