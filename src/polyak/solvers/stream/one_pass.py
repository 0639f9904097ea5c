"""The best that one read of the rows allows."""

from collections.abc import Iterator

import numpy as np

from polyak.engine.filter import MEAN, VARIANCE, filter_rows
from polyak.errors import InputError
from polyak.io.ahead import read_ahead
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import prefers_matrix, splits_by_output
from polyak.solvers.pilot import solve_sample
from polyak.solvers.stream.surrogate import Surrogate

_REASON = "one pass was all there was"


def one_pass(problem: Problem, monitor: Monitor) -> Solution:
    if not prefers_matrix(problem) or splits_by_output(problem):
        return filtered_pass(problem, monitor)
    pilot = solve_sample(problem, monitor, pilot_size(problem))
    return preconditioned_pass(pilot.problem, monitor, pilot.theta)


def pilot_size(problem: Problem) -> int:
    """Rows for a start that quadratic models can be taken at. Where events are rare, it is they that must be many."""
    weight, totals = problem.design.targets[:2]
    share = totals.min() / weight if problem.loss.unit_dispersion else 1.0
    share = min(share, 1 - share) if problem.loss.classifies else share
    return int(max(4000, 20 * problem.free.size) * min(max(0.25 / max(share, 1e-9), 1), 10))


def preconditioned_pass(problem: Problem, monitor: Monitor, theta: np.ndarray) -> Solution:
    """Mini-batch SGD from a pilot's solution, with step (batch / rows seen) × (mean Hessian so far)⁻¹.

    That step makes each iterate the minimum of the quadratic models of all batches so far, so the last iterate is
    as efficient as the exact fit, and averaging would only add the early ones' error. Batches grow with the rows seen.
    """
    pilot = problem.design.sample(pilot_size(problem)).block
    surrogate = Surrogate(problem, theta, pilot)
    for batch in _growing_batches(problem, pilot.size // 2):
        if not surrogate.learn(batch):
            _overflow(problem)
        if monitor.onlooker:
            monitor.onlooker(batch, surrogate.theta)
        monitor.record(surrogate.progressive / surrogate.seen + problem.penalty.value(surrogate.theta))
    return _solution(problem, monitor, surrogate.theta, surrogate.progressive / surrogate.seen, "preconditioned SGD")


def filtered_pass(problem: Problem, monitor: Monitor) -> Solution:
    """The diagonal filter of `engine.filter`, with the ridge as its prior."""
    theta, few = problem.start(), problem.design.sample(2000).block
    moments = Hessian(problem.loss, theta, 1.0, 0.1).moments(problem.design.rows(few))
    beliefs = prior_beliefs(theta, moments / few.size, problem.penalty.l2 * problem.design.weight, problem.free)
    shift = (
        problem.design.centring.centre if problem.design.centring.centre.any() else problem.design.centring.centre[:0]
    )
    tile, seen, progressive = np.empty((5, problem.outputs, 1)), 0.0, 0.0
    for block in _shuffled(problem):
        progressive += filter_rows(*block[:4], problem.loss.part, np.arange(block.size), shift, beliefs, tile)
        if not np.isfinite(progressive):
            _overflow(problem)
        seen += block.total_weight
        monitor.record(progressive / seen)
    theta, penalty = beliefs[..., MEAN].copy(), problem.penalty
    if not penalty.smooth:  # the mode of each belief under the rest of the penalty
        mode = penalty.proximal(theta, problem.design.weight * beliefs[..., VARIANCE])
        theta += Centring(moments[:, 0, 1:] / moments[:, 0, :1] * problem.free[:, :1]).uncentred(mode - theta)
    return _solution(problem, monitor, theta, progressive / seen, "SGD with a step for each column")


def prior_beliefs(theta: np.ndarray, moments: np.ndarray, ridge: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Beliefs at theta with the ridge's precision, or one row's where that is more. `moments` are means over rows."""
    beliefs = np.zeros((*theta.shape, 2))
    precision = np.maximum(ridge, moments[:, 1])
    precision = np.where(ridge > 0, precision, np.maximum(precision, moments[:, 1, :1]))
    beliefs[..., MEAN], beliefs[..., VARIANCE] = theta, free / np.maximum(precision, 1e-300)
    return beliefs


def _shuffled(problem: Problem) -> Iterator[Block]:
    """Learning takes one row after another, which leaves a core free to do the shuffling."""
    return read_ahead(problem.design.blocks(np.random.default_rng(problem.seed)))


def _growing_batches(problem: Problem, smallest: int) -> Iterator[Block]:
    seen = 0
    for block in _shuffled(problem):
        start = 0
        while start < block.size:
            stop = min(start + max(smallest, seen // 4), block.size)
            yield block.between(start, stop)
            seen, start = seen + stop - start, stop


def _overflow(problem: Problem) -> None:
    problem.design.check_finite()
    raise InputError("the loss overflows on some rows; allow more passes, which can backtrack")


def _solution(problem: Problem, monitor: Monitor, theta: np.ndarray, progressive: float, method: str) -> Solution:
    objective = progressive + problem.penalty.value(theta)
    return Solution(theta, objective, np.nan, False, False, _REASON, method, details={"progressive_loss": progressive})
