"""The move that makes a gamma or Tweedie model add up to its targets, where polyak has shrunk some of its terms.

These losses weigh a row by a negative power of its mean. A level's own luck raises its mean, so its high rows count for
less than other levels' low ones, and the optimum's predictions fall short: by a fifth, where levels have a claim or
two. Weights from the model without its shrunk terms do not depend on that luck.
"""

from functools import partial

import numpy as np

from polyak.api.task import Task
from polyak.engine.loss import CURVATURE, Loss
from polyak.model.fitted import Fitted
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows, loss_terms

_WORTH_NOTING = 0.01


def balance(model: Fitted, task: Task) -> None:
    """Poisson's loss needs no move. A matrix, a stated ridge or a budget gets the optimum."""
    design, options = task.problem.design, task.options
    if not (model.has_intercept and model.loss.log_link) or model.loss.unit_dispersion:
        return
    levels = {own.label: np.array(own.span) + 1 for own in model.encoding.priors if own.precision is None}
    is_ours = model.encoding.has_units and options.l2 is None and options.passes is None
    is_shrunk = np.r_[False, np.broadcast_to(model.l2, design.width) > 0] & is_ours
    for own in levels.values():
        is_shrunk[own] = True
    if not is_shrunk.any():
        return
    move = _shortfalls(model, design, levels) if levels else np.eye(1, design.width + 1)
    thetas = np.vstack([model.theta, model.theta * ~is_shrunk])
    targets, means, first, second = design.reduce(partial(_weighted_sums, model.loss, thetas, move))
    # The log of the premiums' sum is nearly quadratic in the length of the move.
    slope, bend = first / means, second / means - (first / means) ** 2
    length = np.log(targets / means) / slope
    model.theta = model.theta + length / (1 + max(length, 0) * bend / slope / 2) * move
    model.passes, model.certified = model.passes + 1 + bool(levels), False
    if abs(change := targets / means - 1) > _WORTH_NOTING:
        model.notes.append(
            f"Predictions were moved by {change:+.0%} to balance the targets. The gap and deviance precede that."
        )


def _shortfalls(model: Fitted, design: Design, levels: dict[str, np.ndarray]) -> np.ndarray:
    """Return a theta that raises each level by the variance of its effect, to which its shortfall is in proportion.

    The intercept takes the mean, so that the effects still average zero and a new level is raised like the others.
    """
    curvatures = design.reduce(partial(_curvatures, model.loss, model.theta)) / design.weight
    move = np.zeros(model.theta.shape)
    for label, own in levels.items():
        term = model.shrinkage[label]
        variances = term["sd"] ** 2 / (1 + curvatures[own] / term["strength"])
        move[0, 0] += variances.mean()
        move[0, own] = variances - variances.mean()
    return move / move[0, 0] if move[0, 0] > 0 else np.eye(1, design.width + 1)


def _curvatures(loss: Loss, theta: np.ndarray, rows: DesignRows) -> np.ndarray:
    """Sum those that the model expects, which a level's luck does not sway as it does the observed ones."""
    margins = (rows := DesignRows.uncentred(rows.block)).margins(theta)
    return rows.transposed(rows.weights * loss_terms(loss, np.exp(margins[0]), margins)[CURVATURE])[0]


def _weighted_sums(loss: Loss, thetas: np.ndarray, move: np.ndarray, rows: DesignRows) -> np.ndarray:
    margins = (rows := DesignRows.uncentred(rows.block)).margins(thetas)
    (means, plain), (moves,) = np.exp(margins), rows.products(move)
    weights = rows.weights * loss_terms(loss, plain, margins[1:])[CURVATURE, 0] / plain
    return np.array([rows.y, means, means * moves, means * moves**2]) @ weights
