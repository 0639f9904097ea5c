"""Rough costs in nanoseconds on one core. They choose between methods, so only their ratios matter."""

from polyak.engine.gram import multiplies_densely
from polyak.engine.rows import Dense, Rows
from polyak.objective.problem import Problem

CALL = 100_000.0  # the Python around one iteration


def one_pass(problem: Problem) -> float:
    source = problem.source
    per_value = 0.2 if isinstance(_some_rows(problem), Dense) else 0.8
    return CALL + problem.outputs * (per_value * source.stored + 4 * source.size)


def is_cheap(problem: Problem) -> bool:
    """Whether a few more passes are not worth saving."""
    return one_pass(problem) < 3 * CALL


def gram_per_row(problem: Problem) -> float:
    source, rows = problem.source, _some_rows(problem)
    if multiplies_densely(rows):
        return 10 + 0.5 * source.width + source.width**2 / (60 if source.width < 200 else 110)
    return 10 + 0.5 * (source.stored / source.size + 2) ** 2


def cholesky(parameters: int) -> float:
    return parameters**3 / 150 + 10 * parameters**2


def interior(problem: Problem) -> float:
    """Twenty iterations, each with a Hessian of all rows, several passes and some forty operations on vectors."""
    each = problem.source.size * (gram_per_row(problem) + 60) + cholesky(problem.source.width) + 4 * one_pass(problem)
    return 20 * each


def row_space(problem: Problem, rebuilds: int) -> float:
    """The rows' inner products, and Newton's method on as many columns as there are rows."""
    source = problem.source
    size, density = source.size, source.stored / max(source.size * source.width, 1)
    products = size * source.stored * (1 / 100 if isinstance(_some_rows(problem), Dense) else min(2.0, 20 * density))
    return products + (1 + rebuilds * problem.outputs * min(problem.outputs, 6)) * 3 * cholesky(size)


def _some_rows(problem: Problem) -> Rows:
    return (problem.source.resident or problem.sample(100)).rows
