"""The default method when every row may be a centre: stochastic dual ascent by batches, with averaged iterates.

Each step solves the problem exactly on a batch of rows. That preconditions the step by the batch's own kernel matrix,
which flattens about as many of the kernel's leading eigenvalues as the batch has rows, and leaves no step size to
choose. Every row's margin is kept up to date, so the duality gap is known after each step. It is a sum over rows,
and batches favour the rows with large terms: rows that the model already gets right never become centres.

An intercept is a constant added to the kernel. Its penalty pulls towards its last value and not towards zero, which
is the method of multipliers, and so vanishes at the optimum.
"""

import numpy as np

from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE
from polyak.features.kernels.products import Products
from polyak.io.block import Block
from polyak.objective.problem import Problem
from polyak.solvers.kernel.batch import loss_terms, solve_batch
from polyak.solvers.kernel.goal import Goal
from polyak.solvers.monitor import FLOOR, Solution

_FADING = 10  # e-foldings in a pass, of a row's chance of being drawn
_PATIENCE = 30  # passes without halving the gap
_MEMORY = 1 / 8  # the passes that the average looks back over


def ascend(
    problem: Problem, rows: Block, points: np.ndarray, products: Products, l2: float, batch: int, goal: Goal
) -> Solution:
    """theta[output] is the intercept and a coefficient for each row."""
    loss, kernel, size, monitor = problem.loss, products.kernel, rows.size, goal.monitor
    weights, C = rows.full_weights(), 1 / (l2 * problem.weight)
    rng, left = np.random.default_rng(problem.seed), products.left(points)
    exact = Products(kernel)

    # The state is a[row, output] with the intercepts as a last row, and z[row, output], the margins that it gives.
    a = np.vstack([np.zeros((size, problem.outputs)), problem.start()[:, 0]])
    z = np.tile(a[-1], (size, 1))
    mean_a, mean_z = a.copy(), z.copy()
    slopes, conjugates = np.zeros((problem.outputs, size)), np.zeros(size)  # the dual point
    terms = loss_terms(loss, rows, z)
    monitor.floor = FLOOR * float(weights @ terms[VALUE, 0]) / problem.weight
    stiffness = C * batch * float(np.mean(weights * terms[CURVATURE]))
    constant = 10 * (kernel.diagonal(points[:batch]).mean() + 1 / max(stiffness, 1e-6)) * problem.has_intercept

    def objective(a: np.ndarray, z: np.ndarray, terms: np.ndarray) -> tuple[float, float]:
        penalty = l2 * float(np.vdot(a[:-1], z - a[-1])) / 2
        return float(weights @ terms[VALUE, 0]) / problem.weight + penalty, penalty

    unsolved, recent, record, record_at = np.zeros(size), np.zeros(size), np.inf, 0.0
    while True:
        gaps = weights * np.maximum(terms[VALUE, 0] + conjugates - (slopes * terms[MARGIN]).sum(axis=0), 0)
        gaps += unsolved
        latest, averaged = objective(a, z, terms), objective(mean_a, mean_z, loss_terms(loss, rows, mean_z))
        value, penalty = min(latest, averaged)
        imbalance = constant * l2 * float(np.sum(a[:-1].sum(axis=0) ** 2)) / 2
        gap = float(gaps.sum()) / problem.weight + imbalance
        gap = max(gap - (latest[0] - value), 0.1 * gap)  # the dual's value is inexact, so never trust all of the fall
        monitor.record(value, monitor.relative(gap, value))
        if gap < record / 2:
            record, record_at = gap, monitor.passes
        stuck = not np.isfinite(gap) or monitor.passes > record_at + _PATIENCE
        if goal.met(gap, value, penalty) or stuck or monitor.remaining < batch / size:
            break

        # Solving for a row clears its gap and passes it to a close neighbour. Unless the first keeps its chance for a
        # while, the two are never in one batch, and hand the gap back and forth for ever.
        recent = np.maximum(gaps, recent * np.exp(-_FADING * batch / size))
        picks = _draw(recent, batch, rng)
        part, right = rows.take(picks), exact.right(points[picks])
        gram = exact.matrix(exact.left(points[picks]), right)
        gram += constant
        pull = constant * a[:-1].sum(axis=0)
        enough = 0.02 * gaps[picks].sum() if batch < size else 1e-3 * monitor.allowance(value) * problem.weight
        solved, margins, left_over = solve_batch(loss, part, gram, C, a[picks], z[picks] + pull, enough)
        unsolved[picks] = left_over / batch
        reached = loss_terms(loss, part, margins)
        slopes[:, picks] = reached[SLOPE]
        conjugates[picks] = (reached[SLOPE] * reached[MARGIN]).sum(axis=0) - reached[VALUE, 0]

        change = solved - a[picks]
        shift = pull + constant * change.sum(axis=0)
        z += products.times(left, products.right(points[picks]), change)
        z += shift
        a[picks], a[-1] = solved, a[-1] + shift
        for mean, current in ((mean_a, a), (mean_z, z)):
            mean += min(batch / size / _MEMORY, 0.5) * (current - mean)
        terms = loss_terms(loss, rows, z)
        monitor.spend(batch / size)

    theta = np.roll(a if latest <= averaged else mean_a, 1, axis=0).T
    return goal.solution(theta, gap, value, penalty, "batch dual ascent", stuck)


def _draw(gaps: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct rows, with chances that grow with their gaps: the first `count` to finish an exponential race."""
    if count >= len(gaps):
        return np.arange(len(gaps))
    times = rng.standard_exponential(len(gaps)) / (gaps + 1e-9 * gaps.mean() + 1e-300) ** 0.75
    return np.sort(np.argpartition(times, count)[:count])
