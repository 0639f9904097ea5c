"""Which kind of method suits which shape of problem."""

from polyak.methods.dual import reach, suits_dual
from polyak.methods.monitor import Monitor
from polyak.methods.newton import NewtonGuide
from polyak.methods.problem import Problem

MATRIX_LIMIT = 4000  # parameters beyond which no Hessian is ever formed
_WHOLE_SOFTMAX_LIMIT = 1000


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
    """The dual needs epochs in proportion to the rows' reach, unless there are so many columns that they never meet."""
    bounded = problem.loss.max_curvature is not None or problem.loss.kinked
    if not (bounded and suits_dual(problem)) or prefers_matrix(problem) or problem.shift.any():
        return False
    return problem.source.width > problem.source.size or reach(problem) * (problem.loss.max_curvature or 0.1) < 2


def newton_guide(problem: Problem, monitor: Monitor, thorough: bool = False) -> NewtonGuide:
    """A large softmax model gets a block for each class, unless `thorough` and the whole one is within the limit."""
    count, size = problem.free.shape
    limit = MATRIX_LIMIT if thorough else _WHOLE_SOFTMAX_LIMIT * (2 if problem.penalty.is_none else 1)
    return NewtonGuide(problem, monitor, by_output=count * size > limit or (count > 30 and not thorough))
