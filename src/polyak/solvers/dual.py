"""Dual coordinate ascent, for wide ridge problems in memory whose rows interact weakly, as text does."""

import numpy as np

from polyak.engine.dual import DualState, ascend
from polyak.engine.gram import add_moments
from polyak.engine.order import shuffle
from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.objective.certificate import Plane, lower_bound
from polyak.objective.problem import Problem
from polyak.solvers.monitor import FLOOR, Monitor, Solution

_CHUNK_VALUES = 20_000_000  # between chances to hear Ctrl-C


def suits_dual(problem: Problem) -> bool:
    penalty = problem.penalty
    plain = penalty.smooth and problem.outputs == 1 and problem.free[0, 1:].all() and penalty.l2[1:].all()
    return bool(plain and problem.source.resident and problem.source.width)


def reach(problem: Problem) -> float:
    """How far a typical row moves its own margin for a unit change of its slope: mean Σⱼ xⱼ²/(n·l2ⱼ)."""
    few, sums = problem.sample(100), np.zeros((2, problem.source.width))
    add_moments(few.rows, frozen(np.arange(few.size)), frozen(np.ones(few.size)), frozen(np.empty(0)), sums)
    return float(sums[1] @ (1 / problem.penalty.l2[1:])) / max(few.size, 1) / problem.source.size


def dual_ascent(problem: Problem, monitor: Monitor, patience: float) -> Solution:
    """Run until converged, or until it is clear that `patience` passes will not do."""
    block, total = problem.source.resident, problem.weight
    assert block is not None
    l2, theta, typical = problem.penalty.l2[1:], problem.start(), reach(problem) * block.size / total
    duals = np.zeros((block.size, 3))
    duals[:, 2] = np.nan
    yields = frozen(1 / (total * (l2[:1] if l2.min() == l2.max() else l2)))
    state = DualState(theta[0], duals, yields, max(typical, 1e-3 * block.size / total) / 4 * problem.has_intercept)
    rng, order = np.random.default_rng(problem.seed), np.arange(block.size)
    chunk = max(1, _CHUNK_VALUES * block.size // max(block.rows.stored, 1))
    weights = block.full_weights()
    limit, seen, last_plane = monitor.passes + patience, [], None

    def visit(rows: np.ndarray) -> float:
        shuffle(rows, int(rng.integers(2**62)))
        parts = (rows[start : start + chunk] for start in range(0, len(rows), chunk))
        return sum(ascend(*block[:4], problem.loss.part, part, state) for part in parts)

    while True:
        before = duals[:, 0].copy()
        seen.append(visit(order) / total)
        if problem.loss.kinked and monitor.budget == np.inf:
            # Most rows' slopes rest at a limit. Spend up to another pass's work on those that are still moving.
            work, moving = 0, order
            while 0 < len(moving := moving[duals[moving, 0] != before[moving]]) < block.size - work:
                before[moving], work = duals[moving, 0], work + len(moving) + block.size // 50
                visit(moving)
            monitor.spend(work / block.size)
        monitor.spend()
        if not np.isfinite(seen[-1]):
            problem.check_finite()
            raise InputError("the loss overflows: the target or the offset is too large for it")
        monitor.floor = monitor.floor or FLOOR * seen[0]

        tilt, conjugate = (weights @ duals)[:2] / total
        lift = float((weights * block.offsets) @ duals[:, 0]) / total if len(block.offsets) else 0.0
        slopes = -problem.penalty.l2 * theta
        slopes[0, 0] = tilt * problem.has_intercept
        plane = Plane(lift - conjugate, slopes)
        dual = plane.height + plane.tilt * theta[0, 0] - problem.penalty.value(theta)  # if the intercept is right

        # The gap seen during an epoch is on average half an epoch old.
        rate = min(seen[-1] / max(seen[-2], 1e-300), 1.0) if len(seen) > 1 else 1.0
        allowance = monitor.allowance(max(dual, 0.0))
        hopeless = len(seen) > 6 and _epochs_to(allowance, seen) > 2 * (limit - monitor.passes)
        over = monitor.remaining < 2 or monitor.passes >= limit or hopeless
        if seen[-1] * rate**0.8 <= allowance or over:
            objective, gap, proved = dual + seen[-1], seen[-1], np.inf
            if monitor.remaining >= 1:
                monitor.spend()
                objective = problem.evaluate(theta, gradient=False).value
                gap = objective - dual + plane.tilt**2 * total * (typical + 4 * block.size / total) / 2
                proved = objective - lower_bound(problem, plane, last_plane, objective)
            certified = proved <= monitor.allowance(objective)
            converged = certified or gap <= monitor.allowance(objective)
            relative = monitor.relative(proved if certified else gap, objective)
            monitor.record(objective, relative)
            if converged or over or monitor.remaining < 1:
                reason = "the gap is within the tolerance" if converged else "the passes ran out"
                return Solution(theta, objective, relative, certified, converged, reason, "dual coordinate ascent")
        else:
            monitor.record(dual + seen[-1], monitor.relative(seen[-1], dual + seen[-1]))
        monitor.keep(lambda: {"theta": theta})
        last_plane = plane
        theta[0, 0] -= state.intercept_yield * tilt * total  # centre the intercept's ridge on where it now is


def _epochs_to(allowance: float, seen: list[float]) -> float:
    window = len(seen) // 3
    rate = (seen[-1] / seen[-1 - window]) ** (1 / window) if min(seen) > 0 else 0.5
    return np.log(max(allowance, 1e-300) / max(seen[-1], 1e-300)) / np.log(rate) if rate < 1 else np.inf
