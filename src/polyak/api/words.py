"""The ridge that text() brings, and what keeps the columns beside it finite."""

from dataclasses import replace

import numpy as np

from polyak.api.folds import folds_of
from polyak.api.penalties import Columns, ridged_words
from polyak.api.rank import design_gram, find_rank, unrestrained
from polyak.api.search import Family, search
from polyak.api.separation import PRIOR_DEVIATION, find_separation, prior_scale, separable_below
from polyak.api.task import Task, with_penalty
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor
from polyak.solvers.newton import MATRIX_LIMIT
from polyak.solvers.plan import solve
from polyak.solvers.shrunk.curvature import narrow_part

_MOST_VALUES = 4_000_000  # in the sample: some 50,000 documents, which keeps a large file's fit within 600 MB


def choose_word_ridge(task: Task, monitor: Monitor) -> Penalty:
    """Return the task's penalty with the ridge on its words that has the least held-out loss.

    The words are too many for the usual cure of separation. So the other columns get a weak prior in the folds, which
    are easier to separate, and keep it only if they separate the whole data too.
    """
    problem, words = task.problem, ridged_words(task)
    folds = folds_of(task, monitor.remaining, _MOST_VALUES)
    units = folds.spread.units(problem.design)
    others = unrestrained(problem)[1:] * (1 - words) * Columns(task.dataset.encoding).penalised(task.options.exempt)
    is_determined, precisions = (
        _examine(task, units) if others.any() and problem.loss.can_separate else (True, units * 0)
    )
    prior = np.r_[0, others * precisions]
    family = Family("l2", np.r_[0, words * units], prior + problem.penalty.l2)  # which has the ridges of any re()
    strength = search(problem, folds, family).strength
    task.notes.append(f"The ridge on the words of text() was chosen {task.how_chosen}.")
    if is_determined:
        return replace(family, floor=problem.penalty.l2).at(problem, strength).penalty
    task.notes.append("The other columns have a weak prior, as the data may leave some with no finite value.")
    return family.at(problem, strength).penalty


def without_words(problem: Problem) -> Problem:
    return narrow_part(problem, problem.design.vocabularies[0].start)


def _examine(task: Task, units: np.ndarray) -> tuple[bool, np.ndarray]:
    """Fit the other columns alone. Say whether their optimum is known to be finite, and give the prior's ridges.

    Those follow the columns' `units` where the usual prior, which takes a Gram matrix, is not needed or too dear.
    """
    narrow, monitor, precisions = without_words(task.problem), Monitor(), units / PRIOR_DEVIATION**2
    if narrow.penalty.shrunk:  # such a fit has seen to that already
        return True, precisions / task.observations
    if narrow.free.size > MATRIX_LIMIT:
        return False, precisions / task.observations
    rank = find_rank(with_penalty(narrow, narrow.penalty), np.inf, may_replace=True)
    monitor.goal.good_enough = separable_below(rank.problem)
    solution = solve(rank.problem, monitor)
    is_separable = solution.objective <= monitor.goal.good_enough
    is_determined = solution.converged and not (is_separable or find_separation(rank, solution, monitor, task))
    if not is_determined:
        precisions[: narrow.design.width] = prior_scale(narrow, design_gram(narrow.design))[1:] ** 2
    return is_determined, task.prior_weight(solution.objective) * precisions
