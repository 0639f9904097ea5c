"""Going on from an earlier model: its coefficients start a fit, and with its curvature they start a stream."""

from typing import Any

import numpy as np

from polyak.errors import InputError
from polyak.features.dataset import Encoding
from polyak.model.fitted import Fitted
from polyak.objective.centring import Centring
from polyak.objective.design import Design
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.stream.full import MOST_PARAMETERS, round_kink
from polyak.solvers.stream.solver import Knowledge, typical_size
from polyak.solvers.stream.stage import DAMPING

# The curvature only weighs old rows against new ones, so it comes from a sample that costs a fit next to nothing.
_SAMPLED_SHARE, _SAMPLED_VALUES, _ROWS_A_PARAMETER = 1 / 64, 10_000, 6


def starting_point(start: Any, encoding: Encoding, classes: np.ndarray | None, problem: Problem) -> np.ndarray:
    """Return the parameters of a model or an array for a fit's uncentred columns."""
    if isinstance(start, Fitted):
        theta = _from_model(start, encoding, classes, problem)
    else:
        theta = _from_array(start, encoding, problem)
    for category in encoding.categories:  # the reference may be another level than it was
        if category.reference is not None and not problem.movable[category.reference + 1]:
            effect = theta[:, [category.reference + 1]]
            theta[:, category.start + 1 : category.stop + 1] -= effect
            theta[:, :1] += effect
    if problem.outputs > 1:
        theta -= theta.mean(axis=0) if problem.symmetric else theta[0] * ~problem.free[0]
    return problem.penalty.clip(theta * problem.free)


def _from_array(start: Any, encoding: Encoding, problem: Problem) -> np.ndarray:
    """A table's `coef` leaves out its reference levels, so only the whole of `theta` is clear there."""
    outputs, size = problem.free.shape
    try:
        theta = np.array(start, float, ndmin=2)
    except (TypeError, ValueError):
        raise InputError(f"`start` must be a fitted model or an array of numbers, not {start!r:.80}") from None
    if theta.shape == (outputs, size - 1) and not encoding.categories:
        theta = np.column_stack([np.zeros(outputs), theta])
    if theta.shape != (outputs, size) or not np.isfinite(theta).all():
        coefficients = "" if encoding.categories else f", or {size - 1} coefficients an output"
        raise InputError(f"`start` must hold finite numbers: shape {(outputs, size)} as `model.theta` is{coefficients}")
    if theta[:, 0].any() and not problem.design.has_intercept:
        raise InputError("`start` begins with an intercept, but the fit has none")
    return theta


def _from_model(start: Fitted, encoding: Encoding, classes: np.ndarray | None, problem: Problem) -> np.ndarray:
    """Match terms, levels and classes by name."""
    if start.has_kernel or (len(start.theta) > 1) != (problem.outputs > 1):
        raise InputError("`start` must be a linear model, and be for several classes only if this fit is")
    by_name = encoding.has_units or start.encoding.has_units
    places = encoding.positions_in(start.encoding) if by_name else np.arange(encoding.width)
    if (places < 0).all() if by_name else encoding.width != start.encoding.width:
        raise InputError("`start` has other columns than this fit")
    outputs = [0]
    if classes is not None and start.classes is not None and problem.outputs > 1:
        earlier = {label: k for k, label in enumerate(start.classes.tolist())}
        outputs = [earlier.get(label, -1) for label in classes.tolist()]
    # Whatever is new takes its values from a last row and column of zeros.
    return np.pad(start.theta, (0, 1))[np.ix_(outputs, np.r_[0, np.where(places < 0, -1, places + 1)])]


def measure_curvature(model: Fitted, design: Design) -> None:
    """Give the model the curvature of its rows' summed loss: the whole matrix if a stream could follow that."""
    whole = model.theta.size <= MOST_PARAMETERS
    share = max(_SAMPLED_SHARE, _SAMPLED_VALUES / max(design.stored, 1))
    rows = design.sample(max(int(share * design.size) + 1, _ROWS_A_PARAMETER * model.theta.size * whole))
    loss, theta = model.loss, design.centring.centred(_on_all_rows(model))
    if loss.kinked:
        noise = 1.0 if loss.classifies else typical_size(rows.y - rows.margins(theta)[0])
        loss, block = round_kink(loss, rows.block, noise, theta.size / rows.size)
        rows = design.rows(block)
    hessian = Hessian(loss, theta, rows.block.total_weight / design.weight, DAMPING)
    with np.errstate(all="ignore"):  # `knowledge_of` refuses a curvature that overflowed
        model.curvature = hessian.whole(rows) if whole else hessian.moments(rows)[:, 1].astype(np.float32)
    model.centre = design.centring.centre if design.centring.moves else None


def knowledge_of(model: Fitted, l2: float) -> Knowledge:
    """Return what the model knows, for a stream with this ridge. Any more ridge that it had counts as curvature."""
    theta, weight = _on_all_rows(model), float(model.details.get("total_weight", model.rows))
    centre = np.zeros(model.encoding.width) if model.centre is None else np.array(model.centre, float)
    shape = (theta.size, theta.size) if theta.size <= MOST_PARAMETERS else theta.shape
    curvature = np.array(() if model.curvature is None else model.curvature, float)
    if curvature.shape != shape or centre.shape != (model.encoding.width,) or not np.isfinite(curvature).all():
        raise InputError("`start` holds no curvature: fit it again, or resume a stream with `Online.load`")
    if theta.size <= MOST_PARAMETERS:
        curvature = curvature.reshape(theta.shape * 2)
    diagonal = np.einsum("kpkp->kp", curvature) if curvature.ndim > 2 else curvature
    diagonal[:, 1:] += weight * np.maximum(model.l2 - l2, 0)
    return Knowledge(Centring(centre).centred(theta.copy()), centre, curvature, model.rows, weight)


def _on_all_rows(model: Fitted) -> np.ndarray:
    """A stream fills and flags its gaps, so it goes on from the parameters that were fitted in that way."""
    return model.theta if model.gap_theta is None else model.gap_theta
