"""Going on from an earlier model: its coefficients start a fit, which records the curvature that a stream needs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polyak.api.task import Task
from polyak.engine.loss import VALUE, Loss
from polyak.errors import InputError
from polyak.features.dataset import Encoding
from polyak.model.fitted import Fitted
from polyak.objective.design import Design
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.stream.full import MOST_PARAMETERS, round_kink
from polyak.solvers.stream.scale import noise_of, spread_of
from polyak.solvers.stream.stage import DAMPING

# The curvature only weighs old rows against new ones, so it comes from a sample that costs a fit next to nothing.
_SAMPLED_SHARE, _SAMPLED_VALUES, _ROWS_A_PARAMETER = 1 / 64, 10_000, 6
_JUDGING_ROWS, _ASTRAY = 1000, 10  # the rows that judge a start, and how many times the null model's loss it may have
_FEW_SAMPLED = 10  # rows of a level, from which its curvature is known within about a third


def starting_point(task: Task, problem: Problem, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray | None:
    """Return any `start` that is worth taking. `convert` takes the parameters of uncentred columns to the solver's."""
    if task.options.start is None:
        return None
    theta = convert(_for_columns(task.options.start, task.dataset.encoding, task.classes, problem))
    return None if task.options.stochastic is None and _is_astray(problem, theta) else theta


def _for_columns(start: Any, encoding: Encoding, classes: np.ndarray | None, problem: Problem) -> np.ndarray:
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


def _is_astray(problem: Problem, theta: np.ndarray) -> bool:
    """Whether a start is far worse than none, as after a change of units. A log link could even overflow there."""
    rows = problem.design.sample(_JUDGING_ROWS)
    with np.errstate(all="ignore"):
        given, plain = (rows.terms(problem.loss, own)[VALUE, 0] @ rows.weights for own in (theta, problem.start()))
    return not given <= _ASTRAY * plain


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
    if start.has_kernel:
        raise InputError("`start` must be a linear model, as a kernel's coefficients belong to its own centres")
    by_name = encoding.has_units or start.encoding.has_units
    places = encoding.positions_in(start.encoding) if by_name else np.arange(encoding.width)
    if (
        (places < 0).all() and encoding.width and start.encoding.width
        if by_name
        else encoding.width != start.encoding.width
    ):
        raise InputError("`start` has other columns than this fit")
    if problem.loss.log_link and not start.loss.log_link:  # its margins are on another scale, and could overflow
        return np.zeros(problem.free.shape)
    # Whatever is new takes its values from a last column of zeros.
    return _for_classes(start, classes, problem.outputs)[:, np.r_[0, np.where(places < 0, -1, places + 1)]]


def _for_classes(start: Fitted, classes: np.ndarray | None, outputs: int) -> np.ndarray:
    """Return a row of parameters for each output of the fit, with a last column of zeros."""
    theta = np.pad(start.theta, [(0, 0), (0, 1)])
    if classes is None or start.classes is None:
        if len(theta) > 1 or outputs > 1:
            raise InputError("`start` must be a model for several classes if this fit is, and only then")
        return theta
    rows = theta if len(theta) > 1 else np.vstack([np.zeros_like(theta), theta])  # one margin compares two classes
    earlier = dict(zip(start.classes.tolist(), rows, strict=True))
    if len(theta) == outputs == 1 and not earlier.keys() >= set(classes.tolist()):
        return theta  # the two labels are only spelt otherwise
    rows = np.array([earlier.get(label, rows.mean(axis=0)) for label in classes.tolist()])
    return rows if outputs > 1 else rows[1:] - rows[:1]


def measure_curvature(model: Fitted, design: Design) -> None:
    """Give the model the curvature of its rows' summed loss: the whole matrix if a stream could follow that."""
    whole = model.theta.size <= MOST_PARAMETERS
    model.centre = design.centring.centre if design.centring.moves else None
    if whole and model.loss.quadratic and design.has_gram():
        model.curvature = design.weight * design.constant_hessian(model.loss)
        return
    share = max(_SAMPLED_SHARE, _SAMPLED_VALUES / max(design.stored, 1))
    rows = design.sample(max(int(share * design.size) + 1, _ROWS_A_PARAMETER * model.theta.size * whole))
    model.curvature = curvature_of(model.loss, design.centring.centred(on_all_rows(model)), rows, design.weight, whole)
    if design.categories and rows.size < design.size:
        _count_rare_levels(model.curvature, design, rows)


def _count_rare_levels(curvature: np.ndarray, design: Design, sample: DesignRows) -> None:
    """A sample says little about how many rows a rare level has, so its curvature takes the true count.

    A whole matrix would lose its definiteness by that, so there only the levels that the sample lacks are changed.
    """
    outputs, is_level = design.outputs, np.zeros(design.width + 1, bool)
    is_whole = curvature.size > outputs * len(is_level)
    diagonal = np.einsum("ii->i", curvature).reshape(outputs, -1) if is_whole else curvature
    for category in design.categories:
        is_level[category.start + 1 : category.stop + 1] = True
    sampled = np.r_[0, sample.extents()[0]]
    if (is_rare := is_level & (sampled < (1 if is_whole else _FEW_SAMPLED))).any():
        # The mean curvature of a level's sampled rows, which one typical row steadies.
        means = (diagonal[:, is_rare] * sample.size + diagonal[:, :1]) / design.size / (sampled[is_rare] + 1)
        diagonal[:, is_rare] = means * design.counts[is_rare[1:]]


def curvature_of(loss: Loss, theta: np.ndarray, rows: DesignRows, weight: float, whole: bool) -> np.ndarray:
    """Return the Hessian of the summed loss, or only its diagonal, for rows like these that have this total weight."""
    if loss.kinked:
        noise = 1.0 if loss.classifies else noise_of(rows.y - rows.margins(theta)[0], rows.y, spread_of(rows.y)) or 1.0
        loss, block = round_kink(loss, rows.block, noise, theta.size / rows.size)
        rows = DesignRows(block, rows.centring)
    hessian = Hessian(loss, theta, rows.block.total_weight / weight, DAMPING)
    with np.errstate(all="ignore"):  # a stream refuses a curvature that overflowed
        return hessian.whole(rows) if whole else hessian.moments(rows)[:, 1].astype(np.float32)


def on_all_rows(model: Fitted) -> np.ndarray:
    """A stream fills and flags its gaps, so it goes on from the parameters that were fitted in that way."""
    return model.theta if model.gap_theta is None else model.gap_theta
