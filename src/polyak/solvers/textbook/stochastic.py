"""Run a textbook method on a problem: choose its step, take its passes, and measure where it ends."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from polyak.engine import rules
from polyak.engine.loss import CURVATURE
from polyak.errors import DivergenceError, InputError
from polyak.objective.certificate import forecast_gap
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import NewtonModel, allows_matrix
from polyak.solvers.textbook.run import Run, importance, row_smoothness
from polyak.solvers.textbook.scaled_run import ScaledRun
from polyak.solvers.textbook.settings import Method, Schedule
from polyak.solvers.textbook.whitening import whiten

_KEPT_ROWS, _KEPT_VALUES = 50_000, 2_000_000  # data this small is kept whole, so reading it again is not a pass
_WATCHED_ROWS = 1000  # otherwise a run with a set number of passes is watched on a sample
_TRIAL_ROWS = 10_000
_EXPLOSION = 50  # a run that ends this many times above its start has diverged


def run_method(
    problem: Problem, method: Method, monitor: Monitor, start: np.ndarray | None = None, scaled: bool = False
) -> Solution:
    """From `start`, or else from zero as the textbooks do; a preconditioned run starts at the model with no columns.

    `scaled` asks for standard errors by random scaling, which holds for one pass only.
    """
    _refuse_mismatch(problem, method)
    working, centring = replace(problem, design=problem.design.uncentred()), problem.design.centring
    restore: Callable[[np.ndarray], np.ndarray] = centring.centred
    theta = problem.penalty.clip(np.zeros(problem.free.shape)) if start is None else centring.uncentred(start)
    if method.precondition:
        sample = problem.design.sample(max(_KEPT_ROWS, 40 * min(problem.design.width, 1000)))
        if not np.isfinite(problem.on(sample.block).evaluate(restore(theta), gradient=False).value):
            problem.design.check_finite()
        working, change = whiten(problem, sample)
        restore, theta = change.restore, working.start() if start is None else change.enter(start)
    step = _automatic_step(working, method, theta) if method.step == "auto" else method.step
    assert not isinstance(step, str)
    if scaled and method.step == "auto" and not callable(step):
        step *= 2  # the best step for the estimate leaves the iterates too slow to show their noise
    for attempt in range(6 if method.step == "auto" else 0, -1, -1):
        try:
            if scaled:
                run: Run = ScaledRun(working, method, step, theta, lambda own: centring.uncentred(restore(own)))
                monitor.budget = monitor.passes + 1
            else:
                run = Run(working, method, step, theta)
            solution = _run(problem, run, restore, monitor)
        except DivergenceError:
            problem.design.check_finite()
            if not attempt or callable(step):
                raise
            # The trial missed the rows that matter. The failed run is forgotten, as it gave nothing to the model.
            step, monitor.reads.count, monitor.history[:], monitor.resumed = step / 8, 0.0, [], None
        else:
            break
    return replace(solution, stderr=run.excursions.stderr()) if isinstance(run, ScaledRun) else solution


def is_kept(problem: Problem) -> bool:
    return problem.design.size <= _KEPT_ROWS and problem.design.stored <= _KEPT_VALUES


def _refuse_mismatch(problem: Problem, method: Method) -> None:
    rule, name = method.update_rule(), method.name
    if rules.remembers(rule) and problem.loss.kinked:
        raise InputError(f"{name} needs a smooth loss, and {problem.loss.name} has a kink; use sgd, adagrad or auto")
    if rules.remembers(rule) and not problem.design.source.resident:
        raise InputError(f"{name} keeps a number for every row, so it needs data that fits in memory; use auto or sgd")
    if rules.looks_ahead(rule) and problem.outputs > 1:
        raise InputError("the implicit step is not defined for softmax; use plain sgd or auto")
    if not (problem.penalty.smooth or method.moves_sparsely):
        raise InputError(f"{name} has no proximal form, so it cannot take l1 or bounds; use sgd, adagrad, saga or auto")
    if method.radius is not None and problem.penalty.has_bounds:
        raise InputError("`radius` and bounds cannot be combined")


def _run(problem: Problem, run: Run, restore: Callable[[np.ndarray], np.ndarray], monitor: Monitor) -> Solution:
    source, method = problem.design.source, run.method
    kept = is_kept(problem)
    brief = monitor.budget < 3 and source.stored > _KEPT_VALUES / 20  # watching would cost as much as the run
    whole = monitor.budget == np.inf or (kept and not brief)
    watched = problem if whole and not kept else problem.on_sample(source.size if whole else _WATCHED_ROWS)
    gauge = _Gauge(watched) if whole else None

    def look(theta: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            return watched.evaluate(theta, gradient=False).value

    def allowance(value: float) -> float:
        return monitor.goal.allowance(value, problem.loss.dispersion(value))

    passes, history = monitor.passes, list(monitor.history)
    first = value = look(restore(run.result))
    monitor.goal.floor, gap = 0.0, np.inf
    monitor.goal.set_floor(first)
    monitor.record(first)
    limit = monitor.budget if monitor.budget < np.inf else monitor.passes + (1000 if method.safe_step else 100)
    if saved := monitor.resumed:
        run.resume(saved)
        value, limit, monitor.reads.count, monitor.history[:] = saved["value"], saved["limit"], passes, history
    while monitor.passes <= limit - 1 + 1e-9 and gap > allowance(value):
        if run.steps:
            monitor.keep(lambda value=value: run.state() | {"value": value, "limit": limit})  # type: ignore[misc]
        for _ in _epoch(run, split=whole and kept and not run.steps):
            monitor.record(look(restore(run.result)))
        before, value = value, look(restore(run.result))
        last = monitor.passes > limit - 1 + 1e-9
        if gauge and np.isfinite(value) and (last or abs(before - value) <= allowance(value)):
            gap = gauge.gap(restore(run.result))
        monitor.record(value, monitor.goal.relative(gap, value) if gap < np.inf else np.nan)
    if not value <= _EXPLOSION * first + 1e-300:
        raise _diverged(run, f"the objective rose from {first:.3g} to {value:.3g}")

    theta = restore(run.result)
    if problem.penalty.has_l1 and (method.average or not method.safe_step):
        theta, value = _sparsify(
            watched if whole and monitor.unlimited else problem.on_sample(_KEPT_ROWS), theta, value
        )
    converged = gap <= allowance(value)
    reason = "the gap is within the tolerance" if converged else "the passes ran out"
    details = {"steps": float(run.steps)} | ({} if callable(run.step) else {"step": run.step})
    relative = monitor.goal.relative(gap, value) if gap < np.inf else np.nan
    return Solution(theta, value, relative, False, converged, reason, method.name, details=details)


def _epoch(run: Run, split: bool) -> Iterator[None]:
    """Take one pass. If `split`, pause at a few shares of it, because most of the fall comes early."""
    design, batch = run.problem.design, run.method.batch
    rng = None if run.method.sampling == "order" else run.rng
    for block in [design.visit(0).block] if design.in_memory else design.blocks(rng):
        order, boosts = run.draw(block)
        cuts = sorted({int(share * block.size) // batch * batch for share in (0.01, 0.03, 0.1, 0.3)} - {0})
        for part, cut in zip(np.split(order, cuts if split else []), [*cuts, 0] if split else [0], strict=True):
            if not run.advance(design.visit(len(part)).block if design.in_memory else block, part, boosts):
                raise _diverged(run, f"the coefficients overflowed within {run.steps} steps")
            if cut:
                yield


def _diverged(run: Run, symptom: str) -> DivergenceError:
    return DivergenceError(
        f"{run.method.name} diverged: {symptom}. Use a smaller step, precondition=True, or method='auto'"
    )


class _Gauge:
    """Estimates the gap at any point: by Newton's decrement if narrow, else by the duality gap."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.guide = NewtonModel(problem) if allows_matrix(problem) else None

    def gap(self, theta: np.ndarray) -> float:
        problem = self.problem
        if problem.loss.kinked:
            return np.inf
        if self.guide:
            return self.guide.measure(problem.evaluate(theta, self.guide.collector(theta)))
        few = problem.design.sample(_WATCHED_ROWS).block
        moments = Hessian(problem.loss, theta, few.total_weight).moments(problem.design.rows(few))
        return forecast_gap(problem, problem.evaluate(theta), moments)


def _sparsify(problem: Problem, theta: np.ndarray, value: float) -> tuple[np.ndarray, float]:
    """Noise and averaging blur the lasso's zeros. Restore those that each coordinate's own Newton step would reach."""
    point, penalty = problem.evaluate(theta), problem.penalty
    few = problem.design.sample(_KEPT_ROWS)
    sums, squares = Hessian(problem.loss, theta, few.block.total_weight, 0.1).moments(few).swapaxes(0, 1)
    means = sums[:, 1:] / sums[:, :1] * problem.free[:, :1]
    centre = means
    pull = (squares[:, 1:] - means * sums[:, 1:] + penalty.l2[1:]) * theta[:, 1:]
    pull -= point.gradient[:, 1:] - centre * point.gradient[:, :1]
    dropped = theta[:, 1:] * ((np.abs(pull) <= penalty.l1[1:]) & (penalty.lower[1:] <= 0) & (penalty.upper[1:] >= 0))
    sparse = theta - np.column_stack([-np.vecdot(dropped, centre), dropped])
    change = problem.evaluate(sparse, gradient=False).value - point.value
    return (sparse, value + change) if change <= 0 else (theta, value)


def _automatic_step(problem: Problem, method: Method, theta: np.ndarray) -> float:
    """The theory's step for SAG and SAGA. For the others, the best C on a tenth of the rows, as in Bach & Moulines."""
    source = problem.design.source
    sample = problem.design.sample(min(max(source.size // 10, 1000), _TRIAL_ROWS)).block
    rows = source.resident if method.safe_step and source.resident else sample
    smoothness = row_smoothness(problem, rows)
    if not np.isfinite(smoothness.sum()):
        problem.design.check_finite()
    curvature = problem.loss.max_curvature
    if curvature is None:
        curvature = 2 * float(problem.design.rows(sample).terms(problem.loss, problem.start(), 1.0)[CURVATURE].mean())
    typical = curvature * smoothness.mean() + problem.penalty.l2.max()
    if method.safe_step:
        worst = (
            curvature * (smoothness / importance(smoothness) if method.sampling == "importance" else smoothness).max()
        )
        # A mini-batch is smoother than its worst row, but no smoother than the mean.
        return method.safe_step / max(typical + (worst + problem.penalty.l2.max() - typical) / method.batch, 1e-300)

    small = problem.on(sample)
    trial_method = replace(method, average_from=min(method.average_from, sample.size // (2 * method.batch)))
    base = 1.0 if isinstance(method.update_rule(), rules.RootSumSquares) else 1 / max(typical, 1e-300)
    scores: dict[int, float] = {}

    def score(power: int) -> float:
        if power not in scores:
            step: float | Schedule = base * 2.0**power
            run = Run(small, trial_method, step, theta)
            finite = all(run.advance(sample, *run.draw(sample)) for _ in range(-(-1000 // sample.size)))
            with np.errstate(all="ignore"):
                value = small.evaluate(run.result, gradient=False).value if finite else np.inf
            scores[power] = value if np.isfinite(value) else np.inf
        return scores[power]

    best = min(range(-9, 13, 3), key=score)
    for _ in range(20):  # the best may lie off the grid, as when AdaGrad meets a target in large units
        if (near := min((best, best - 3, best + 3), key=score)) == best:
            break
        best = near
    return base * 2.0 ** min((best, best - 1, best + 1), key=score)
