"""Starting a stream from a model, whose coefficients and curvature stand for the rows that made it."""

from typing import TYPE_CHECKING, cast

import numpy as np

from polyak.api.empty_columns import widened
from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import MatrixColumns, StreamColumns
from polyak.api.options import Options
from polyak.api.start import curvature_of, on_all_rows
from polyak.engine.loss import outputs
from polyak.errors import InputError
from polyak.io.block import Block
from polyak.model.fitted import Fitted
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows
from polyak.solvers.stream.solver import Knowledge, StreamSolver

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
    model = widened(model)  # a stream may yet meet the columns that were empty
    known, encoding = _knowledge(model, choice.l2), model.encoding
    columns: StreamColumns = MatrixColumns(encoding.width)
    centred = encoding.width * (model.centre is not None or model.curvature is None)
    if encoding.has_units:
        from polyak.api.online.tables import FrameColumns
        from polyak.features.growing.outset import blueprint_of, inherited_encoder

        references = np.setdiff1d(model.references, model.gap_columns) if choice.holds_references else None
        blueprint = blueprint_of(settings.roles, settings.formula)
        blueprint = blueprint.replacing(drop=(*blueprint.drop, *filter(None, [model.roles.get("target")])))
        encoder, kept = inherited_encoder(cast("TableEncoding", encoding), blueprint, choice.intercept, references)
        columns, centred, known = FrameColumns(encoder), encoder.centred, _with_only(known, kept, model)
    elif settings.roles != Options().roles:
        raise InputError("`start` was fitted on a matrix, so options for columns, such as `formula`, cannot be used")
    known, free = _padded(known, outputs(choice.loss.part), columns.width), choice.free(columns.width)
    if not free[0].any() and known.theta[0].any():  # a ridge had moved softmax's first class, which must stay free
        free[0] = free[-1]
    solver = choice.solver(free, centred)
    solver.inherit(known)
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
    diagonal, share = _diagonal(curvature), min(1 / (size + 1), block.rows.stored / size / max(solver.width, 1))
    np.copyto(diagonal, share * np.median(diagonal[diagonal > 0]) if diagonal.any() else 0.0, where=diagonal == 0)
    solver.inherit(known._replace(theta=theta, centre=centre, curvature=curvature))


def _knowledge(model: Fitted, l2: float) -> Knowledge:
    """Return what the model knows, for a stream with this ridge. Any more penalty that it had counts as curvature."""
    theta, width = on_all_rows(model).copy(), model.encoding.width
    weight = float(model.details.get("total_weight") or model.rows)
    centre = np.zeros(width) if model.centre is None else np.array(model.centre, float)
    if model.curvature is None:
        fills = [number.fill for number in getattr(model.encoding, "numbers", ()) if model.has_intercept]
        centre[: len(fills)] = fills[:width]
        return Knowledge(Centring(centre).centred(theta), centre, np.zeros(theta.shape), model.rows, weight)
    curvature = np.array(model.curvature, float)
    is_sound = curvature.shape in ((theta.size,) * 2, theta.shape) and centre.shape == (width,)
    if not (is_sound and np.isfinite(curvature).all() and np.isfinite(centre).all()):
        raise InputError("the curvature that `start` holds is damaged, or has overflowed: fit it again")
    curvature = curvature.reshape(theta.shape * 2) if curvature.size > theta.size else curvature
    _diagonal(curvature)[:, 1:] += weight * np.maximum(model.l2 - l2, 0)
    for label, span, precision, means in model.encoding.priors:
        own = slice(span.start + 1, span.stop + 1)
        prior = weight * model.shrinkage.get(label, {}).get("strength", 0.0) * precision
        if curvature.ndim == 2:
            curvature[:, own] += prior.diagonal()
        else:  # a curve's mean is held at zero as firmly as the intercept is known
            np.einsum("kpkq->kpq", curvature)[:, own, own] += prior + curvature[-1, 0, -1, 0] * means.T @ means
    return Knowledge(Centring(centre).centred(theta), centre, curvature, model.rows, weight)


def _with_only(known: Knowledge, kept: np.ndarray, model: Fitted) -> Knowledge:
    """Hold the other columns at zero. Those that are kept move to the minimum of the quadratic that is left."""
    theta, curvature, is_kept = known.theta.copy(), known.curvature, np.zeros(known.theta.shape[1], bool)
    is_kept[0] = is_kept[kept + 1] = True
    if (lost := theta * ~is_kept).any() and curvature.ndim > 2:
        moves = np.flatnonzero(is_kept & theta.any(axis=0) & theta.any(axis=1, keepdims=True))
        hessian = curvature.reshape(theta.size, -1)[moves]
        scale = 1 / np.sqrt(np.maximum(hessian[:, moves].diagonal(), 1e-300))
        pull = scale * (hessian @ lost.ravel())
        theta.flat[moves] += scale * np.linalg.lstsq(hessian[:, moves] * scale * scale[:, None], pull)[0]
    elif lost.any() and model.has_intercept and curvature[:, 0].all():
        for category in model.encoding.categories:  # a level's curvature over the intercept's is its share of the rows
            own = slice(category.start + 1, category.stop + 1)
            theta[:, 0] += np.vecdot(lost[:, own], curvature[:, own]) / curvature[:, 0]
    curvature = curvature[:, is_kept][..., is_kept] if curvature.ndim > 2 else curvature[:, is_kept]
    return known._replace(theta=theta[:, is_kept], centre=known.centre[kept], curvature=curvature)


def _padded(known: Knowledge, classes: int, width: int) -> Knowledge:
    """Add new columns, of which nothing is known, and new classes, each less likely than one of the earlier rows."""
    count, more = len(known.theta), [(0, classes - len(known.theta)), (0, width - len(known.centre))]
    theta = np.pad(known.theta, more)
    theta[count:] = theta[:count].mean(axis=0)
    theta[count:, 0] -= np.log(known.rows)
    curvature = np.pad(known.curvature, more * (known.curvature.ndim // 2))
    return known._replace(theta=theta, centre=np.pad(known.centre, more[1:]), curvature=curvature)


def _diagonal(curvature: np.ndarray) -> np.ndarray:
    """Return a view that can be written to."""
    return np.einsum("kpkp->kp", curvature) if curvature.ndim > 2 else curvature
