"""Find the coefficients whose optimum is infinite, and give them finite values from a weak prior.

The likelihood settles the margins of the rows in which the outcomes overlap. It leaves open every direction that moves
only the other rows, which it predicts perfectly. The prior acts along those directions alone, so whatever the data
determines stays at its maximum likelihood.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polyak.api.rank import Rank, design_gram, find_rank, in_doubt, residual_vectors, unrestrained, without_dust
from polyak.api.task import Task
from polyak.engine.jit import kernel
from polyak.engine.loss import CURVATURE, SLOPE, VALUE, Loss
from polyak.engine.losses import RidgedLogistic
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.objective.hessian import Hessian, softmax_hessian
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows
from polyak.solvers import costs
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import MATRIX_LIMIT
from polyak.solvers.plan import solve
from polyak.solvers.textbook.stochastic import is_kept

PRIOR_DEVIATION = 2.5  # of the prior on a level's effect on the margin
_DAMPING = 1e-2  # a curvature in the mean margin, which has no prior, so that no step along it is endless
_SETTLED = 0.05  # a gap in the log-likelihood within which only separated rows still move far
_FAR_MOVE = 0.1  # of a margin. Newton's step moves one down an exponential tail by about 1, and others by about 0.
_CERTAIN = 1e-7  # a share of the typical loss, under which Newton's step may no longer see a row
_NULL = 1e9  # a condition number that only an exact dependency reaches, once the rank has been found
_DUST = 1e-6  # what rounding leaves in a null vector of a Gram matrix, and in the margins that it does not move
_PASSES = 5  # four to find the directions and their rows, and one for the prior
_SAMPLE_ROWS, _SAMPLE_ROWS_A_COLUMN, _SAMPLE_COST = 1000, 10, 0.08  # a sample is tried if it costs this share of a pass
# The coefficients that are determined can need a huge one beside them, and a prior that denied it would ruin the fit.
# So it is widened if it costs over so much log-likelihood, plus this share of the null model's.
_COST, _COST_SHARE, _WIDENING = 5.0, 0.1, 10.0
_MOST_WIDENINGS, _ROUGH = 8, 1e-3  # of a ridge that stands for it, and the tolerance of the fits that judge them
_NEWTON_STEPS, _CLOSE = 200, 1e-12  # some ten steps bring the log-posterior this close to its mode


@dataclass(frozen=True)
class Separation:
    theta: np.ndarray  # finite, and for the centred rows
    objective: float  # at theta, and so a little above the infimum
    null: np.ndarray  # [direction, output, 1 + column], uncentred: what the likelihood leaves open
    pivots: np.ndarray  # marks one parameter for each direction; with those held, the rest are determined
    defies_prior: bool  # whether the usual one would have ruined the fit, which shows the maximum to be a wild one


def separable_below(problem: Problem) -> float:
    """An objective under which every row is on the right side of an unpenalised classifier, so that none is best."""
    return _flawless_below(problem) if problem.penalty.is_none else -np.inf


def _flawless_below(problem: Problem) -> float:
    """The least that one row on the wrong side of a classifier adds to the objective."""
    loss, design = problem.loss, problem.design
    if isinstance(loss, RidgedLogistic) or not loss.classifies:
        return -np.inf
    return float(np.log(2) * design.targets.lightest / design.weight)


def _dispersion(problem: Problem, solution: Solution) -> float:
    """With no row wrong, the objective is that of the least certain rows, and beside it they never seem certain."""
    return 1.0 if solution.objective < _flawless_below(problem) else problem.loss.dispersion(solution.objective)


def _is_settled(problem: Problem, solution: Solution) -> bool:
    """Whether the solution is near enough to the least loss to show which rows are separated."""
    return bool(solution.gap * solution.objective * problem.design.size < _SETTLED * _dispersion(problem, solution))


def has_run_off(problem: Problem, solution: Solution) -> bool:
    """Whether the search stalled too early to show which rows are separated, with some already beyond doubt."""
    if solution.converged or _is_settled(problem, solution):
        return False
    is_gone = partial(_has_certain_rows, problem.loss, solution.theta, _CERTAIN * _dispersion(problem, solution))
    return problem.design.reduce(is_gone, max)


def find_separation(rank: Rank, solution: Solution, monitor: Monitor, task: Task) -> Separation | None:
    """Return None if the optimum is finite, or if the solution is too far from it to tell."""
    problem, step = rank.problem, solution.step
    if not monitor.unlimited and is_kept(problem):  # so few rows are held in memory, where they cost no pass
        problem, monitor = problem.on(problem.design.sample(problem.design.size).block), Monitor(monitor.goal)
    design, loss, stated = problem.design, problem.loss, problem.penalty
    if stated.has_bounds:  # one that does not bind holds nothing back
        problem = replace(
            problem, penalty=stated.bounding_only((stated.at_kink(solution.theta) & problem.free).any(axis=0))
        )
    dispersion = _dispersion(problem, solution)
    candidates = problem.free & unrestrained(problem)
    candidates[0] &= problem.outputs == 1  # only the differences from the first class matter
    if step is None or not (loss.can_separate and candidates[:, 1:].any()):
        return None
    is_exact = solution.objective <= monitor.goal.floor
    if not (is_exact or _is_settled(problem, solution)) or solution.objective <= monitor.goal.good_enough:
        return None
    if monitor.remaining < _PASSES or step.size > MATRIX_LIMIT:
        return None
    if _overlaps_in_sample(problem, solution.theta, candidates, _SETTLED * dispersion * design.weight / design.size):
        return None
    certain = max(_CERTAIN * dispersion, monitor.goal.floor)
    # A lasso's steps are damped, and it takes many, so its separated rows may be too far gone for the step to show.
    is_gone = partial(_has_certain_rows, loss, solution.theta, certain)
    if design.reduce(partial(_largest_move, step), max) < _FAR_MOVE and not (
        (not stated.smooth or is_exact) and design.reduce(is_gone, max)
    ):
        return None
    if stated.has_bounds:  # whose columns have not been examined for dependence
        problem = find_rank(problem, monitor.remaining, may_replace=False).problem
        candidates &= problem.free
    overlap = design.reduce(partial(_overlap_gram, loss, solution.theta, step, certain))
    pivots = in_doubt(overlap, np.flatnonzero(candidates), _NULL)
    if not len(pivots):
        return None
    vectors = residual_vectors(overlap, np.setdiff1d(np.flatnonzero(candidates), pivots), pivots)
    directions, gram = vectors.reshape(-1, *step.shape), design_gram(design)
    null = without_dust(directions, gram, design.centring, _DUST)
    directions[..., 1:] = null[..., 1:]
    observation = design.weight * task.prior_weight(solution.objective)
    mode = partial(_posterior_mode, problem, solution.theta, directions, _Prior.of(problem, gram))
    theta, rise = mode(observation, monitor)
    ruinous = _ruinous_rise(problem, observation / design.weight, rise, monitor)
    defies_prior = rise > ruinous
    while rise > ruinous:
        theta, rise = mode(observation := observation / _WIDENING, monitor)
    if (excess := theta - stated.clip(theta)).any():  # go towards the mode as far as the bounds allow
        move = theta - solution.theta
        theta = stated.clip(theta - move * np.max(excess[excess != 0] / move[excess != 0]))
        rise = problem.evaluate(theta).value - solution.objective
    held = np.isin(np.arange(step.size), pivots).reshape(step.shape)
    return Separation(theta, solution.objective + rise, null, held, defies_prior)


def prior_as_ridge(
    task: Task, problem: Problem, separated: np.ndarray, least_loss: float, aside: Monitor
) -> np.ndarray:
    """Return the weak prior as a ridge on the parameters marked, for a fit that cannot work along the directions."""
    weight = task.prior_weight(least_loss)
    ridge = prior_scale(problem, design_gram(problem.design)) ** 2 * separated * weight
    for _ in range(_MOST_WIDENINGS):
        ridged = replace(problem, penalty=problem.penalty.with_l2(problem.penalty.l2 + ridge))
        rise = solve(ridged, aside.aside(_ROUGH)).objective - least_loss
        if rise <= _ruinous_rise(problem, weight, rise, aside):
            break
        ridge /= _WIDENING
    return ridge


def _ruinous_rise(problem: Problem, weight: float, rise: float, monitor: Monitor) -> float:
    """The most that the prior may add to the mean loss. The null model's share takes a pass, so only if it matters."""
    if rise > _COST * weight and monitor.remaining >= 1:
        return _COST * weight + _COST_SHARE * problem.evaluate(problem.start()).mean_loss
    return _COST * weight


def prior_scale(problem: Problem, gram: np.ndarray) -> np.ndarray:
    """Return 1 over the prior's deviation for each parameter, or 0 for the intercept and for any that is penalised."""
    design, variances = problem.design, gram.diagonal()[1:] - gram[0, 1:] ** 2
    deviations = design.reduce(partial(_deviations, frozen(gram[0, 1:] + design.centring.centre))) / design.weight
    # This unit is the step of any column with two values, and 2.5 standard deviations of a normal one.
    units = np.divide(2 * variances, deviations, out=np.zeros(design.width), where=deviations > 0)
    return np.r_[0, units] * unrestrained(problem) / PRIOR_DEVIATION


@dataclass(frozen=True)
class _Prior:
    """Independent normals on the scaled coefficients of every level and class, the references included.

    Of all the coefficients that give the same margins, the likeliest count. So which are held at zero does not matter.
    """

    scale: np.ndarray
    means: np.ndarray  # of the centred rows, which give the mean margin
    redundant: np.ndarray  # an orthonormal basis of the scaled changes that move no margin

    @classmethod
    def of(cls, problem: Problem, gram: np.ndarray) -> "_Prior":
        exempt, scale = unrestrained(problem), prior_scale(problem, gram)
        held = np.flatnonzero(~problem.movable & (scale > 0))
        changes = residual_vectors(gram, np.flatnonzero(problem.movable & exempt), held) * scale
        return cls(scale, gram[0], np.linalg.qr(changes.T)[0])

    def whiten(self, theta: np.ndarray) -> np.ndarray:
        """Map coefficients, as [..., output, 1 + column], to flat vectors of standard normals."""
        scaled = theta * self.scale
        if theta.shape[-2] > 1:  # the factor gives the difference of two classes the prior of a logistic coefficient
            scaled = np.sqrt(2) * (scaled - scaled.mean(axis=-2, keepdims=True))
        return (scaled - scaled @ self.redundant @ self.redundant.T).reshape(*theta.shape[:-2], -1)


def _posterior_mode(
    problem: Problem, theta: np.ndarray, directions: np.ndarray, prior: _Prior, observation: float, monitor: Monitor
) -> tuple[np.ndarray, float]:
    """Newton's method along the directions, on the rows that they move. Also return the rise in the objective."""
    whitened, drifts, flat = prior.whiten(directions), directions @ prior.means, directions.reshape(-1, theta.size)
    curvature = whitened @ whitened.T + _DAMPING * drifts @ drifts.T
    shares = np.random.default_rng(0).uniform(1, 2, len(flat)) / np.sqrt(curvature.diagonal())
    mixture = (shares @ flat).reshape(theta.shape)
    moved = replace(problem, design=problem.design.where(partial(_is_moved, mixture)))
    count, at = moved.design.weight / observation, moved.evaluate(theta)
    least_loss = at.mean_loss

    def lower(move: np.ndarray) -> Point | None:
        """The prior enters by its change, as coefficients that have run far off make it huge."""
        trial, change = moved.evaluate(at.theta + np.tensordot(move, directions, 1)), move @ whitened
        rise = count * (trial.mean_loss - at.mean_loss) + change @ (prior.whiten(at.theta) + change / 2)
        return trial if rise < 0 else None

    # Far out, the loss is all corners and Newton's steps crawl. So they start at the prior's mode if that is better.
    home = np.linalg.solve(curvature, -whitened @ prior.whiten(theta) - _DAMPING * drifts @ (theta @ prior.means))
    at, length = (monitor.remaining > _PASSES and lower(home)) or at, 1.0
    for _ in range(_NEWTON_STEPS):
        if length == 1:
            gradient = count * flat @ at.gradient.ravel() + whitened @ prior.whiten(at.theta)
            hessian = flat @ moved.design.reduce(Hessian(problem.loss, at.theta, observation).whole) @ flat.T
            step = np.linalg.solve(hessian + curvature, -gradient)
        if -length * step @ gradient < _CLOSE * (1 + count * at.mean_loss) or monitor.remaining < 2:
            break
        at, length = (trial, 1.0) if (trial := lower(length * step)) else (at, length / 2)
    return at.theta, (at.mean_loss - least_loss) * moved.design.weight / problem.design.weight


def _overlaps_in_sample(problem: Problem, theta: np.ndarray, candidates: np.ndarray, gap: float) -> bool:
    """Whether a few rows rule out separation, if they cost much less than a pass.

    The whole loss of a separated row can be gained, so a row whose weighted loss exceeds the summed gap is not one. If
    such rows leave no direction open, there is none.
    """
    count = _SAMPLE_ROWS_A_COLUMN * theta.size + _SAMPLE_ROWS
    if problem.outputs > 1 or count * costs.gram_per_row(problem) > _SAMPLE_COST * costs.one_pass(problem):
        return False
    rows = problem.design.sample(count)
    overlap = rows.gram(rows.weights * (rows.weights * rows.terms(problem.loss, theta)[VALUE, 0] > gap))
    return not len(in_doubt(overlap, np.flatnonzero(candidates), _NULL))


def _largest_move(step: np.ndarray, rows: DesignRows) -> float:
    return float(np.abs(rows.products(step)).max(initial=0))


def _has_certain_rows(loss: Loss, theta: np.ndarray, certain: float, rows: DesignRows) -> bool:
    terms = rows.terms(loss, theta)
    return bool((np.abs(terms[SLOPE]) + terms[CURVATURE] <= certain).any())


def _is_moved(step: np.ndarray, rows: DesignRows) -> np.ndarray:
    return np.abs(rows.products(step)).max(axis=0) > _DUST


def _overlap_gram(loss: Loss, theta: np.ndarray, step: np.ndarray, certain: float, rows: DesignRows) -> np.ndarray:
    """The Gram matrix of the rows that are not predicted perfectly; for softmax, of the classes not ruled out."""
    terms, moves = rows.terms(loss, theta), rows.products(step)
    own = rows.y == np.arange(len(theta))[:, None] if len(theta) > 1 else np.zeros(moves.shape, bool)
    gains = ((moves * own).sum(axis=0) - moves) * np.sign(terms[SLOPE])
    overlaps = own | ((gains < _FAR_MOVE) & (np.abs(terms[SLOPE]) + terms[CURVATURE] > certain))
    if len(theta) == 1:
        return rows.gram(rows.weights * overlaps[0])
    return softmax_hessian(rows, overlaps.astype(float), rows.weights)


def _deviations(means: np.ndarray, rows: DesignRows) -> np.ndarray:
    """Σ weight·|x − mean| for each column."""
    totals = rows.weights.sum() * np.abs(means)
    _add_deviations(rows.block.rows, frozen(rows.weights), means, totals)
    return totals


@kernel
def _add_deviations(rows: Rows, weights: np.ndarray, means: np.ndarray, totals: np.ndarray) -> None:
    """The totals start as if every value were zero, so each stored value corrects them."""
    for i in range(len(weights)):
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            totals[j] += weights[i] * (abs(x - means[j]) - abs(means[j]))
