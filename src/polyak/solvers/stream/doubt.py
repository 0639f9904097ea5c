"""When the diagonal form doubts its curvature, and raises variances so that coefficients can move again."""

import numpy as np

from polyak.engine.losses import Quantile
from polyak.solvers.stream.beliefs import DiagonalBeliefs
from polyak.solvers.stream.filter import MEAN, VARIANCE
from polyak.solvers.stream.scale import LOOSE_CURVATURE, typical_slope
from polyak.solvers.stream.solver import WEIGHT

_DOUBT = 0.25  # of a move's square; chance alone gives a move of half a standard error in a stage
_STEEP_DOUBT = 1.5  # the most by which a stage may multiply a variance under a log link
_CHANCE = 1.2  # standard deviations of a sum of random slopes; less suits a skewed target, and more a normal one
_SURE_PULL = 5  # standard deviations of a sum of random slopes


def doubt_moves(solver: DiagonalBeliefs, share: float) -> None:
    """Doubt a coefficient as much as the last stage, which had this share of the rows, moved it.

    Curvature that was summed around a poor guess can be far too high, and would hold a centred column there.
    Where slopes are bounded, any column's steps may be far too short for its part of a skewed target. Its variance
    rises towards that at which slopes of random signs would have moved it as far. Under a log link it rises
    slowly, or one column would take up a drift that all share, and its far rows would pay exponentially.
    """
    slope, centred, followed = typical_slope(solver.loss), solver.centred, solver.marks.shape[1]
    if followed and not solver.rate and not solver.penalty.has_l1:
        own = solver.beliefs[:, 1 : followed + 1]
        variances, moves = own[..., VARIANCE], np.abs(own[..., MEAN] - solver.marks)
        doubts = _DOUBT * moves**2 / _dispersion(solver)
        if solver.loss.log_link:
            doubts = np.minimum(doubts, _STEEP_DOUBT * variances)
        if slope:
            extents, entries = solver.extents[centred:followed].T
            pulls = _CHANCE * slope * solver.mass / solver.rows * np.sqrt(extents * np.maximum(share * entries, 1))
            doubts[:, centred:] = moves[:, centred:] / np.where(pulls > 0, pulls, np.inf)
        np.maximum(variances, doubts * (variances > 0), out=variances)
    solver.marks = solver.beliefs[:, 1 : 1 + (solver.width if slope else centred), MEAN].copy()


def pull_one_way(solver: DiagonalBeliefs, residuals: np.ndarray) -> bool:
    """Whether the rows with these residuals pull on the intercept more than chance would."""
    level = solver.loss.level if isinstance(solver.loss, Quantile) else 0.5
    signs = level * (residuals > 0) + (level - 1) * (residuals < 0)
    return bool(abs(signs.sum()) > _SURE_PULL * np.linalg.norm(signs))


def pulled_columns(solver: DiagonalBeliefs, share: float) -> np.ndarray:
    """Return which parameters the last stage, which had this share of the rows, moved more than chance would."""
    squares = _mean_squares(solver)
    own, is_pulled = solver.beliefs[0, 1 : solver.marks.shape[1] + 1], np.zeros(len(squares), bool)
    chance = typical_slope(solver.loss) * solver.totals[WEIGHT] * np.sqrt(squares[1:] * share / solver.rows)
    reach = _SURE_PULL * chance[: len(own)] * own[:, VARIANCE]
    is_pulled[1 : len(own) + 1] = np.abs(own[:, MEAN] - solver.marks[0]) > reach
    return is_pulled & (squares > 0)


def doubt_curvature(solver: DiagonalBeliefs, chosen: np.ndarray, noise: float) -> None:
    """Leave the chosen parameters no more curvature than residuals of this size would have given them."""
    squares, mass, penalty = _mean_squares(solver) * chosen, solver.mass, solver.penalty
    precisions = LOOSE_CURVATURE * typical_slope(solver.loss) / noise * mass * squares
    loose = np.divide(1, precisions + mass * penalty.l2, out=np.zeros(len(squares)), where=squares > 0)
    theta, variances = solver.theta, solver.beliefs[..., VARIANCE]
    np.maximum(variances, loose * (variances > 0), out=variances)
    if penalty.has_l1:  # a variance also sets the lasso's threshold
        solver.beliefs[..., MEAN] = theta + np.sign(theta) * penalty.l1 * mass * variances


def _mean_squares(solver: DiagonalBeliefs) -> np.ndarray:
    """Return about the mean square of each parameter's column, or 0 if it was inherited."""
    extents, counts = solver.extents.T
    return np.r_[1.0, np.nan_to_num(extents, posinf=0) * counts / solver.rows]


def _dispersion(solver: DiagonalBeliefs) -> float:
    """Return what turns an inverse curvature into a variance, whatever the units of the target and weights."""
    noise = 1.0 if solver.loss.classifies else 2 * solver.progressive_loss
    return noise * float(solver.totals[WEIGHT]) / solver.rows if noise > 0 else np.inf
