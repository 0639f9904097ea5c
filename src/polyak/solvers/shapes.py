"""Which kind of method suits which shape of problem."""

from polyak.engine.threads import thread_count
from polyak.objective.problem import Problem
from polyak.solvers import costs
from polyak.solvers.dual import reach, suits_dual
from polyak.solvers.monitor import Monitor
from polyak.solvers.newton import NewtonGuide
from polyak.solvers.row_space import shrinks_in_row_space

MATRIX_LIMIT = 4000  # parameters beyond which no Hessian is ever formed
_WHOLE_SOFTMAX_LIMIT = 1000
_CACHED_COLUMNS = 250_000


def allows_matrix(problem: Problem, smallest: int = 500) -> bool:
    """A Hessian may be as large as the data, or have `smallest` rows and columns whatever the data."""
    size = problem.source.width + 1
    return (
        size <= min(MATRIX_LIMIT, max(problem.source.size, smallest)) and problem.outputs * size**2 <= MATRIX_LIMIT**2
    )


def prefers_matrix(problem: Problem) -> bool:
    """Whether a factorised Hessian should beat some sixty passes with a diagonal one."""
    if not allows_matrix(problem):
        return False
    rebuilds = 1 if problem.loss.quadratic else 4
    affordable = 200 if problem.loss.kinked else 60
    return problem.penalty.is_none or rebuilds * newton_guide(problem, Monitor()).cost < affordable


def prefers_dual(problem: Problem) -> bool:
    """The dual needs epochs in proportion to the rows' reach. A kink costs it nothing, unlike the other methods."""
    bounded = problem.loss.max_curvature is not None or problem.loss.kinked
    narrow = prefers_matrix(problem)
    if not (bounded and (problem.loss.kinked or not narrow) and suits_dual(problem)) or problem.shift.any():
        return False
    if problem.loss.kinked:
        return not narrow or reach(problem) < 30
    # It uses one core and jumps about in memory, so a smooth loss must be done in very few epochs.
    source = problem.source
    few_rows = source.size / 2 < source.width < _CACHED_COLUMNS
    return few_rows and reach(problem) * (problem.loss.max_curvature or 0) < 1.1 / thread_count() ** 1.5


def prefers_row_space(problem: Problem) -> bool:
    """Whether the rows' inner products should beat a diagonal method, whose steps on so few rows cost double."""
    if problem.loss.kinked or costs.is_cheap(problem) or not shrinks_in_row_space(problem):
        return False
    return costs.row_space(problem, 1 if problem.loss.quadratic else 6) < 120 * costs.one_pass(problem)


def newton_guide(problem: Problem, monitor: Monitor, thorough: bool = False) -> NewtonGuide:
    """A large softmax model gets a block for each class, unless `thorough` and the whole one is within the limit."""
    count, size = problem.free.shape
    limit = MATRIX_LIMIT if thorough else _WHOLE_SOFTMAX_LIMIT * (2 if problem.penalty.is_none else 1)
    return NewtonGuide(problem, monitor, by_output=count * size > limit or (count > 30 and not thorough))
