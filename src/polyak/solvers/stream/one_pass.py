"""The best that one read of the rows allows: the stream solver, on shuffled blocks."""

from collections.abc import Iterator

import numpy as np

from polyak.errors import InputError
from polyak.io.ahead import read_ahead
from polyak.io.block import Block
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import prefers_matrix, splits_by_output
from polyak.solvers.stream.diagonal import DiagonalCurvature
from polyak.solvers.stream.full import PILOT, FullCurvature, rounding_width
from polyak.solvers.stream.solver import ENDLESS, StreamSolver

_PILOT_ROWS_A_PARAMETER = 20  # fewer would overfit, and the quadratics would be taken far from the end
_MOST_PILOTS = 10  # how many times longer the pilot may be for the sake of rare events
_GROWTH = 4  # a block is at most this many times the rows before it
_MOMENT_ROWS, _MOMENT_DAMPING = 2000, 0.1  # for one row's worth of curvature, even under a kink


def one_pass(problem: Problem, monitor: Monitor) -> Solution:
    """The objective reported is that of the progressive loss, as the exact one would need another pass."""
    design, penalty = problem.design, problem.penalty
    narrow = prefers_matrix(problem) and not splits_by_output(problem)
    solver = _with_full_curvature(problem) if narrow else _with_diagonal_curvature(problem)
    for block in _growing_blocks(problem):
        solver.learn(block)
        if isinstance(solver, FullCurvature) and solver.solved < solver.rows >= min(solver.pilot_end, design.size):
            solver.end_stage()  # so that the block need not be copied to join the next
        progressive = solver.progressive_loss
        if not np.isfinite(progressive):
            design.check_finite()
            raise InputError("the loss overflows on some rows; allow more passes, which can backtrack")
        if monitor.onlooker and narrow:
            monitor.onlooker(block, solver.theta)
        monitor.record(progressive + (penalty.value(solver.theta) if narrow else 0.0))
    theta, details = solver.theta.copy(), {"progressive_loss": progressive}
    objective = progressive + penalty.value(theta)
    solution = Solution(theta, objective, np.nan, False, False, "one pass was all there was", solver.name)
    solution.details = details
    if isinstance(solver, FullCurvature) and problem.loss.kinked:  # a wider rounding would lead later passes away
        solution.loss = problem.loss.smoothed(rounding_width(solver.noise, problem.free.size / solver.rows))
    return solution


def _growing_blocks(problem: Problem) -> Iterator[Block]:
    """Shuffle on a core of its own. The first blocks are short, since an onlooker screens each by those before it."""
    seen = 0
    for block in read_ahead(problem.design.blocks(np.random.default_rng(problem.seed))):
        while block.size:
            count = min(block.size, max(2 * PILOT, _GROWTH * seen))
            yield block.between(0, count)
            seen, block = seen + count, block.between(count, block.size)


def _with_full_curvature(problem: Problem) -> StreamSolver:
    """The pilot gives a start that quadratics can be taken at. Where events are rare, it is they that must be many."""
    targets, loss = problem.design.targets, problem.loss
    share = targets.totals.min() / targets.weight if loss.unit_dispersion else 1.0
    share = min(share, 1 - share) if loss.classifies else share
    pilot = max(PILOT, _PILOT_ROWS_A_PARAMETER * problem.free.size) * np.clip(1 / (4 * share + 1e-9), 1, _MOST_PILOTS)
    fields = {"centre": problem.design.centring.centre, "anchor": problem.start(), "pilot_end": int(pilot)}
    return FullCurvature.new(loss, problem.penalty, problem.free, stage_end=int(pilot) // 4, **fields)


def _with_diagonal_curvature(problem: Problem) -> StreamSolver:
    """The count of rows is known, so the prior is the whole ridge from the start, or one row's worth if more."""
    design, theta, few = problem.design, problem.start(), problem.design.sample(_MOMENT_ROWS)
    sums, squares = Hessian(problem.loss, theta, few.size, _MOMENT_DAMPING).moments(few).swapaxes(0, 1)
    ridge, centre = problem.penalty.diagonal * design.weight, design.centring.centre
    precision = np.maximum(squares, np.where(ridge > 0, ridge, squares[:, :1]))
    beliefs = np.stack([theta, problem.free / np.maximum(precision, 1e-300)], axis=-1)
    means = centre + sums[:, 1:].sum(axis=0) / sums[:, 0].sum()
    fields = {"beliefs": beliefs, "sums": means * design.size, "extents": np.empty((0, 2)), "stage_end": ENDLESS}
    centring = {"centre": centre, "centred": design.width * design.centring.moves}
    return DiagonalCurvature.new(problem.loss, problem.penalty, problem.free, **fields, **centring)
