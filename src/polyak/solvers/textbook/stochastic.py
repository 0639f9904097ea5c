"""Run a textbook method on a problem: choose its step, take its passes, and measure where it ends."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from polyak.engine import rules
from polyak.errors import DivergenceError, InputError
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.driver import Stop
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import solve
from polyak.solvers.textbook.run import Run, Watcher
from polyak.solvers.textbook.scaling import Excursions
from polyak.solvers.textbook.settings import Method
from polyak.solvers.textbook.step_size import automatic_step
from polyak.solvers.textbook.whitening import coordinates_for

_KEPT_ROWS, _KEPT_VALUES = 50_000, 2_000_000  # data this small is kept whole, so reading it again is not a pass
_WATCHED_ROWS = 1000  # otherwise a run with a set number of passes is watched on a sample
_BRIEF_PASSES, _BRIEF_VALUES = 3, 100_000  # and so is one this brief and this large, as watching would double its cost
_EARLY_LOOKS = (0.01, 0.03, 0.1, 0.3)  # shares of the first pass, in which most of the fall comes
_PASSES, _LINEAR_RATE_PASSES = 100, 1000  # unless set; only SAG and SAGA gain many digits by going on
_EXPLOSION = 50  # a run that ends this many times above its start has diverged
_RETRIES, _RETREAT = 6, 8  # an automatic step that diverges is divided by the second, so many times at most
_SCALING_LOOKS, _SCALING_BOOST = (
    64,
    2,
)  # the best step for the estimate leaves the iterates too slow to show their noise
_PROBE_PASSES, _PROBE_SHARE = 8, 0.02  # enough for a few Newton steps, which aim at this share of the gap in question
_DOUBT = 10  # a gap is given only if at least about one part in this many has been shown by an actual fall
_DAMPING = 0.1  # of its safe curvature for each row, so that a saturated row still holds its coefficients


def run_method(
    problem: Problem, method: Method, monitor: Monitor, start: np.ndarray | None = None, scaled: bool = False
) -> Solution:
    """Run the method, from `start` if given. `scaled` asks for standard errors by random scaling, in one pass."""
    _refuse_mismatch(problem, method)
    working, theta, change = coordinates_for(problem, method)
    theta, step = theta if start is None else change.enter(start), method.step
    if isinstance(step, str):
        step = automatic_step(working, method, theta) * (_SCALING_BOOST if scaled else 1)
    retries = _RETRIES if method.step == "auto" else 0

    def in_own_units(theta: np.ndarray) -> np.ndarray:
        return problem.design.centring.uncentred(change.restore(theta))

    def show_average(run: Run) -> None:
        excursions.add(run.steps, in_own_units(run.result))

    def call_back(run: Run) -> None:
        assert method.callback
        method.callback(run.steps, in_own_units(run.last), in_own_units(run.result))

    while True:
        excursions = Excursions(method, problem.design.size // method.batch, _SCALING_LOOKS if scaled else 0)
        monitor.budget = monitor.passes + 1 if scaled else monitor.budget
        watchers = Watcher(excursions.stops, show_average), Watcher(method.callback_steps(sys.maxsize - 1), call_back)
        run = Run(working, method, step, theta, watchers)
        try:
            solution = _run(problem, run, change.restore, monitor)
            return replace(solution, stderr=excursions.stderr()) if scaled else solution
        except DivergenceError:
            problem.design.check_finite()
            if not retries or callable(step):
                raise
        # The trial missed the rows that matter. The failed run is forgotten, as it gave nothing to the model.
        step, retries = step / _RETREAT, retries - 1
        monitor.reads.count, monitor.history[:], monitor.resumed = 0.0, [], None


def is_kept(problem: Problem) -> bool:
    return problem.design.size <= _KEPT_ROWS and problem.design.stored <= _KEPT_VALUES


def _refuse_mismatch(problem: Problem, method: Method) -> None:
    rule, name = method.update_rule(), method.name
    if rules.remembers(rule) and problem.loss.kinked:
        raise InputError(f"{name} needs a smooth loss, and {problem.loss.name} has a kink; use sgd, adagrad or auto")
    if rules.remembers(rule) and not problem.design.in_memory:
        raise InputError(f"{name} keeps a number for every row, so it needs data that fits in memory; use auto or sgd")
    if rules.looks_ahead(rule) and problem.outputs > 1:
        raise InputError("the implicit step is not defined for softmax; use plain sgd or auto")
    if isinstance(rule, rules.TableMean) and not problem.penalty.smooth:
        raise InputError(f"{name} has no proximal form, so it cannot take l1 or bounds; use saga or auto")
    if method.radius is not None and problem.penalty.has_bounds:
        raise InputError("`radius` and bounds cannot be combined")


def _run(problem: Problem, run: Run, restore: Callable[[np.ndarray], np.ndarray], monitor: Monitor) -> Solution:
    design, method, goal, kept = problem.design, run.method, monitor.goal, is_kept(problem)
    whole = monitor.unlimited or (kept and not (monitor.budget < _BRIEF_PASSES and design.stored > _BRIEF_VALUES))
    watched = problem if whole and not kept else problem.on_sample(design.size if whole else _WATCHED_ROWS)
    gauge, gap, converged = _Gauge(watched, monitor), np.nan, False

    @np.errstate(all="ignore")
    def look() -> float:
        return watched.evaluate(restore(run.result), gradient=False).value

    passes, history = monitor.passes, list(monitor.history)
    first = value = look()
    goal.floor = 0.0
    goal.set_floor(first)
    monitor.record(first)
    limit = monitor.passes + (_LINEAR_RATE_PASSES if method.safe_step else _PASSES)
    limit = limit if monitor.unlimited else monitor.budget
    if saved := monitor.resumed:
        run.resume(saved)
        value, limit, monitor.reads.count, monitor.history[:] = saved["value"], saved["limit"], passes, history
    while monitor.passes + 1 <= limit and not converged:
        if run.steps:
            monitor.keep(lambda value=value: run.state() | {"value": value, "limit": limit})  # type: ignore[misc]
        for _ in _epoch(run, _EARLY_LOOKS if whole and kept and not run.steps else ()):
            monitor.record(look())
        before, value, gap = value, look(), np.nan
        allowance, change = goal.allowance(value, problem.loss.dispersion(value)), abs(before - value)
        if whole and value <= _EXPLOSION * first and (change <= allowance or monitor.passes + 1 > limit):
            gap = gauge.gap(restore(run.result), value, max(min(change, value), allowance), allowance)
        converged = gap <= allowance
        monitor.record(value, _relative(monitor, gap, value))
    if not value <= _EXPLOSION * first + 1e-300:
        raise _diverged(run, f"the objective rose from {first:.3g} to {value:.3g}")

    theta, change = restore(run.result), 0.0
    if problem.penalty.has_l1 and (method.average or not method.safe_step):
        theta, change = _sparsify(watched if monitor.unlimited else problem.on_sample(_KEPT_ROWS), theta)
    value, reason = value + change, (Stop.CONVERGED if converged else Stop.BUDGET).value
    if not converged and method.radius is not None:
        reason += ", and the gap is from an optimum that may lie beyond `radius`"
    elif not (converged or method.precondition) and value >= watched.evaluate(problem.start(), gradient=False).value:
        reason += ", and the fit is no better than a constant; on raw columns, give the method precondition=True"
    details = {"steps": float(run.steps)} | ({} if callable(run.step) else {"step": run.step})
    relative = _relative(monitor, gap + change, value)
    return Solution(theta, value, relative, False, converged, reason, method.name, details=details)


def _relative(monitor: Monitor, gap: float, value: float) -> float:
    return gap if np.isnan(gap) else monitor.goal.relative(gap, value)


def _epoch(run: Run, pauses: tuple[float, ...]) -> Iterator[None]:
    """Take one pass, and yield after each of these shares of it."""
    design, batch = run.problem.design, run.method.batch
    rng = None if run.method.sampling == "order" else run.rng
    for block in [design.visit(0).block] if design.in_memory else design.blocks(rng):
        order, boosts = run.draw(block)
        cuts = sorted({int(share * block.size) // batch * batch for share in pauses} - {0})
        for start, stop in pairwise([0, *cuts, None]):
            if start:
                yield
            part = order[start:stop]
            if not run.advance(design.visit(len(part)).block if design.in_memory else block, part, boosts):
                raise _diverged(run, f"the coefficients overflowed within {run.steps} steps")


def _diverged(run: Run, symptom: str) -> DivergenceError:
    advice = "Use a smaller step, precondition=True, or method='auto'"
    return DivergenceError(f"{run.method.name} diverged: {symptom}. {advice}")


class _Gauge:
    """This measures a gap by how far a few passes of the default solver can lower the objective.

    A slope and a curvature alone can overstate a gap without limit. A fall that was attained cannot.
    """

    def __init__(self, problem: Problem, monitor: Monitor) -> None:
        self.problem, self.goal = problem, monitor.goal
        self.lowest: Solution | None = None

    def gap(self, theta: np.ndarray, value: float, scale: float, allowance: float) -> float:
        """Return f − f* at theta, or NaN if it is in doubt. `scale` is a guess at its size."""
        if np.isnan(gap := self._gap(value, allowance)):
            reads, tol = self.problem.design.reads, _PROBE_SHARE * scale / max(value, self.goal.floor, 1e-300)
            probe = Monitor(
                replace(self.goal, tol=tol, precision=np.inf, polish=False), reads.count + _PROBE_PASSES, reads
            )
            start = self.lowest.theta if self.lowest and self.lowest.objective < value else theta
            self.lowest = solve(self.problem, probe, start)
            return self._gap(value, allowance)
        return gap

    def _gap(self, value: float, allowance: float) -> float:
        if self.lowest is None or not self.lowest.gap <= 1:  # beyond that, not even the size of f* is known
            return np.nan
        fall = max(value - self.lowest.objective, 0.0)
        doubt = self.lowest.gap * max(self.lowest.objective, self.goal.floor)
        settled = fall + doubt <= allowance or (doubt <= _DOUBT * fall and (fall > allowance or doubt < fall))
        return fall + doubt if settled else np.nan


def _sparsify(problem: Problem, theta: np.ndarray) -> tuple[np.ndarray, float]:
    """Restore the lasso's zeros that each coordinate's own Newton step would reach, and give the objective's change."""
    point, penalty, few = problem.evaluate(theta), problem.penalty, problem.design.sample(_KEPT_ROWS)
    sums, squares = Hessian(problem.loss, theta, few.block.total_weight, _DAMPING).moments(few).swapaxes(0, 1)
    means = sums[:, 1:] / sums[:, :1] * problem.free[:, :1]
    pull = (squares[:, 1:] - means * sums[:, 1:] + penalty.l2[1:]) * theta[:, 1:]
    pull -= point.gradient[:, 1:] - means * point.gradient[:, :1]
    dropped = theta[:, 1:] * ((np.abs(pull) <= penalty.l1[1:]) & (penalty.lower[1:] <= 0) & (penalty.upper[1:] >= 0))
    sparse = theta - np.column_stack([-np.vecdot(dropped, means), dropped])
    change = problem.evaluate(sparse, gradient=False).value - point.value
    return (sparse, change) if change <= 0 else (theta, 0.0)
