"""Give error bars to the narrow columns of a fit whose wide categories were eliminated."""

from dataclasses import replace
from functools import partial

import numpy as np

from polyak.api.error_bars import scorer_for
from polyak.api.request import kind_of
from polyak.api.task import Task
from polyak.inference.census import home_clusters, is_nested, straddling_levels
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.inference.estimate import UNCONVERGED, Estimate
from polyak.inference.shrunk import ShrunkTerm
from polyak.inference.wide import LevelCounts, wide_error_bars, with_levels
from polyak.solvers.monitor import Solution
from polyak.solvers.wide.system import WideSystem, narrow_penalty

# CR1 charges for every level of a category if even one straddles two clusters. In a panel of two periods with a few
# movers that doubles the variances, so the default follows it only up to this share of the rows, or 7% of an error.
_CUSTOMARY_CHARGE = 1 / 8


def level_counts(task: Task, levels: list[float], df: float, singletons: float = 0.0) -> LevelCounts:
    """`levels` has the df of each wide category if it stood alone beside an intercept, and `df` that of them all."""
    charged = {k: own for k, own in enumerate(levels) if not _is_clustered(task, k)}
    unnested, customary = sum(charged.values()), _CUSTOMARY_CHARGE * (task.observations - singletons)
    if unnested > customary and _ways(task) and kind_of(task.options) == "robust":
        count = partial(straddling_levels, task.problem.design)
        unnested = max(customary, sum(min(own, *(count(k, way) for way in _ways(task))) for k, own in charged.items()))
    absorbed = {k for k, category in enumerate(task.problem.design.wide) if category.absorbed}
    unnested, is_crossed = min(unnested + bool(absorbed), df), any(charged.get(k) for k in absorbed)
    return LevelCounts(task.observations - singletons, df, unnested, singletons, is_crossed)


def eliminated_error_bars(
    task: Task,
    system: WideSystem,
    solution: Solution,
    counts: LevelCounts,
    free: np.ndarray,
    identified: Identified,
) -> ErrorBars | str:
    """`free` and `identified` are for the narrow parameters, and the result is laid out like the whole theta."""
    if not solution.converged:
        return UNCONVERGED
    problem, layout, theta = system.problem, system.layout, solution.theta
    penalty, scorer = narrow_penalty(problem.penalty, layout), scorer_for(task, problem, theta[:, : layout.narrow])
    rounding = np.finfo(float).eps ** 2 * problem.design.targets.squares if problem.loss.quadratic else 0.0
    estimate = Estimate(scorer, layout.centring, free[None], penalty.l2, kind_of(task.options), identified, True)
    estimate = replace(estimate, rounding=rounding, blocks=penalty.blocks)
    system.eliminate()
    shrunk = ShrunkTerm.all_of(system, theta)
    spread = problem.design.weight**2 * sum(term.spread() for k, term in enumerate(shrunk) if not has_homes(task, k))
    if scorer.fisher and problem.loss.log_link and not problem.loss.unit_dispersion:  # Poisson's is the observed one
        system = WideSystem(problem, theta, system, fisher=True)
    with np.errstate(over="ignore", invalid="ignore"):
        bars = wide_error_bars(estimate, system, theta[0, layout.narrow :], counts, task.dataset.clusters, spread)
    if isinstance(bars, str):
        return bars
    wide = problem.design.wide
    if any(category.absorbed for category in wide):  # the intercept is then only their mean
        bars.withhold(np.arange(layout.narrow) == 0, Cause.ABSORBED)
    causes = np.array([Cause.ABSORBED * category.absorbed for category in wide], np.uint8)
    bars = with_levels(bars, causes.repeat([category.stop - category.start for category in wide]))
    for term in shrunk:
        bars.stderr[0, term.prior.parameters], p = term.describe()
        bars.block_p = np.append(bars.block_p, p)
    return bars


def _is_clustered(task: Task, category: int) -> bool:
    """Whether each level of a wide category lies within one cluster."""
    return _lies_within(task, category, wholly=True)


def has_homes(task: Task, category: int) -> bool:
    """Whether the levels of a wide category lie within the clusters, but for a few rows."""
    return _lies_within(task, category, wholly=False)


def _lies_within(task: Task, category: int, wholly: bool) -> bool:
    """The rows are scanned only the first time."""
    design = task.problem.design
    if (key := (design.wide[category].start, wholly)) not in design.nested:
        design.nested[key] = any(
            is_nested(design, category, labels) if wholly else home_clusters(design, category, labels) is not None
            for labels in _ways(task)
        )
    return design.nested[key]


def _ways(task: Task) -> list[np.ndarray]:
    return [] if task.dataset.clusters is None else list(np.atleast_2d(task.dataset.clusters.T))
