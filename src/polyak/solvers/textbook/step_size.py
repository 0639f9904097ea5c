"""The automatic step: theory's for SAG and SAGA, and otherwise the best in a trial, after Bach and Moulines."""

from dataclasses import replace

import numpy as np

from polyak.engine import rules
from polyak.engine.loss import CURVATURE
from polyak.engine.threads import in_parallel, use_threads
from polyak.objective.problem import Problem
from polyak.solvers.textbook.run import RowSmoothness, Run, importance
from polyak.solvers.textbook.settings import Method

_TRIAL_SHARE, _TRIAL_STEPS, _TRIAL_ROWS = 0.1, 1000, 10_000  # the paper's tenth of the rows, kept between these counts
_POWERS = range(-9, 13, 3)  # of 2, by which the step for a typical row is multiplied
_FURTHER_POWERS = 20  # the best may lie off that grid, as when AdaGrad meets a target in large units
_THREADED_VALUES = 50_000  # in a trial, from which several at once repay waking the threads
_CURVATURE_MARGIN = 2  # for a loss whose curvature has no limit, over the mean at the start


def automatic_step(problem: Problem, method: Method, theta: np.ndarray) -> float:
    design, ridge = problem.design, problem.penalty.l2.max()
    sample = design.sample(int(np.clip(design.size * _TRIAL_SHARE, _TRIAL_STEPS, _TRIAL_ROWS)))
    smoothness = RowSmoothness.of(problem)(design.visit(0).block if method.safe_step else sample.block)
    if not np.isfinite(smoothness.sum()):
        design.check_finite()
    curvature = problem.loss.max_curvature
    if curvature is None:
        curvature = _CURVATURE_MARGIN * float(sample.terms(problem.loss, problem.start(), 1.0)[CURVATURE].mean())
    typical = max(curvature * smoothness.mean() + ridge, 1e-300)
    if method.safe_step:
        chances = importance(smoothness, smoothness.mean()) if method.favours_rows else 1
        worst = curvature * (smoothness / chances).max() + ridge
        # A mini-batch is smoother than its worst row, but no smoother than the mean.
        return method.safe_step / max(typical + (worst - typical) / method.batch, 1e-300)

    small, block = problem.on(sample.block), sample.block
    trial_method = replace(method, average_from=min(method.average_from, block.size // (2 * method.batch)))
    base = 1.0 if isinstance(method.update_rule(), rules.RootSumSquares) else 1 / typical
    drawer, is_long = Run(small, trial_method, base, theta), block.rows.stored > _THREADED_VALUES
    draws = [drawer.draw(block) for _ in range(-(-_TRIAL_STEPS // block.size))]  # the same for every step size
    scores: dict[int, float] = {}

    @np.errstate(all="ignore")
    def score(power: int) -> float:
        with use_threads(1):
            run = Run(small, trial_method, base * 2.0**power, theta)
            finite = all(run.advance(block, *draw) for draw in draws)
            return float(np.fmin(small.evaluate(run.result, gradient=False).value, np.inf)) if finite else np.inf

    def best_of(*powers: int) -> int:
        untried = [power for power in powers if power not in scores]
        scores.update(zip(untried, (in_parallel if is_long else map)(score, untried), strict=True))
        return min(powers, key=scores.__getitem__)

    best = best_of(*_POWERS)
    for _ in range(_FURTHER_POWERS):
        best = best_of(best, best - _POWERS.step, best + _POWERS.step)
    return base * 2.0 ** best_of(best, best - 1, best + 1)
