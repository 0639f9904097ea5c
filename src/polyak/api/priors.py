"""Give the terms that bring a prior their blocks of the penalty, and choose the strength of each."""

from dataclasses import replace
from functools import partial

import numpy as np

from polyak.api.error_bars import scorer_for
from polyak.api.task import Task
from polyak.api.words import without_words
from polyak.engine.loss import CURVATURE
from polyak.engine.losses import Huber
from polyak.errors import InputError
from polyak.inference.sums import Scorer
from polyak.model.fitted import Fitted
from polyak.objective.penalty import Penalty, QuadraticBlock
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.marginal import choose_strengths
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import MATRIX_LIMIT
from polyak.solvers.outliers import winsorised
from polyak.solvers.smoothing import rounded

_SCALE_ROWS, _DISPERSION_ROWS = 2000, 50_000
_FIRST_ROWS = 10  # whose curvature a prior starts with: enough to hold an empty level, and little beside any other
_PINNED = 1e2  # the curvature of a constraint, over that of the loss
_DAMPING = 0.1


def with_priors(task: Task) -> Penalty:
    """The task's penalty with a weak block for each term that has a prior."""
    problem, priors = task.problem, task.dataset.encoding.priors
    if not priors:
        return problem.penalty
    words = problem.design.vocabularies
    if (size := problem.free.size - problem.outputs * sum(map(len, words))) > MATRIX_LIMIT:
        others = (term for term in task.dataset.encoding.term_spans() if term.span not in words)
        widest = max(others, key=lambda term: len(term.span))
        raise InputError(
            f"a model with s() or re() may have {MATRIX_LIMIT:,} coefficients, and this has {size:,}; "
            f"its largest term is {widest.label}, with {len(widest.span):,} columns"
        )
    curvature = _typical_curvature(winsorised(problem) if problem.loss != Huber() else problem)
    strength, pin = _FIRST_ROWS * curvature / task.observations, np.sqrt(_PINNED * curvature)
    blocks = (
        QuadraticBlock(slice(span.start + 1, span.stop + 1), shape, strength, pin * means)
        for _, span, precision, means in priors
        for shape in [np.eye(len(span)) if precision is None else precision]
    )
    return replace(problem.penalty, blocks=tuple(blocks))


def with_best_strengths(
    task: Task, problem: Problem, monitor: Monitor, start: np.ndarray | None
) -> tuple[Problem, Solution]:
    """Return the problem with its strengths chosen, and a point near its optimum."""
    if problem.design.vocabularies:
        return _beside_words(task, problem, monitor, start)
    working = rounded(winsorised(problem))
    dispersion = partial(_dispersion, task, working.design.sample(_DISPERSION_ROWS))
    solution, penalty = choose_strengths(working, monitor, working.start() if start is None else start, dispersion)
    if problem.loss.kinked and not problem.loss.classifies:  # now the kink can be rounded to the scale of the noise
        few = working.design.sample(_SCALE_ROWS)
        if width := float(np.median(np.abs(few.y - few.margins(solution.theta)[0]))):
            working = replace(working, loss=problem.loss.smoothed(2 * width), penalty=penalty)
            solution, penalty = choose_strengths(working, monitor, solution.theta, dispersion)
    return replace(problem, penalty=penalty), solution


def _beside_words(task: Task, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> tuple[Problem, Solution]:
    """Words are too many for the Hessian that the choice needs, so it takes their share of the target for noise."""
    narrow, near = with_best_strengths(task, without_words(problem), monitor, None)
    theta = np.pad(near.theta, [(0, 0), (0, problem.design.width - narrow.design.width)]) if start is None else start
    return replace(problem, penalty=replace(problem.penalty, blocks=narrow.penalty.blocks)), replace(near, theta=theta)


def describe_priors(model: Fitted, problem: Problem) -> None:
    """Record each term's effective degrees of freedom, its test and, if its levels are independent, their deviation."""
    for k, (prior, block) in enumerate(zip(model.encoding.priors, problem.penalty.blocks, strict=True)):
        is_plain = np.array_equal(block.shape, np.eye(len(block.shape)))
        model.shrinkage[prior.label] = {
            "df": block.df,
            "sd": float(np.sqrt(block.noise / block.strength)) if is_plain else np.nan,
            "p": float(model.errors.block_p[k]) if model.errors else np.nan,
        }


def _typical_curvature(problem: Problem) -> float:
    few = problem.design.sample(_SCALE_ROWS)
    if problem.loss == Huber():  # its delta is still to come, from a median regression
        return 1 / (float(np.median(np.abs(few.y - np.median(few.y)))) or 1.0)
    return float(few.terms(rounded(problem).loss, problem.start(), _DAMPING)[CURVATURE].mean()) or 1.0


def _dispersion(task: Task, rows: DesignRows, problem: Problem, theta: np.ndarray, df: float) -> float:
    """The variance of the rows' slopes over their curvature. For classes, the model itself gives that variance."""
    scorer: Scorer = scorer_for(task, problem, theta)
    _, squares, curvatures, importance, copies, *_ = scorer.scores(rows)
    if is_modelled := problem.loss.classifies and problem.loss.unit_dispersion:
        squares = curvatures
    ratio = float((copies * importance**2) @ squares / max((copies * importance) @ curvatures, 1e-300))
    count = float(copies.sum()) * problem.design.size / rows.size
    return ratio if is_modelled else ratio * count / max(count - df, 1.0)
