"""Rough costs in nanoseconds on one core, measured once. They choose between solvers, so only their ratios matter."""

from typing import NamedTuple

from polyak.engine.gram import multiplies_densely
from polyak.engine.rows import Dense
from polyak.objective.problem import Problem

CALL = 100_000.0  # the Python around one iteration
_DENSE_VALUE, _SPARSE_VALUE, _LOSS = 0.2, 0.8, 4.0  # in a pass: each stored value, and each row's loss
_GRAM_ROW, _GRAM_VALUE = 10.0, 0.5  # in a Gram matrix: fetching a row, and copying or scattering a value
_PRODUCT = 1 / 110  # one multiplication in a product of matrices
_INTERIOR_STEPS, _INTERIOR_PASSES, _INTERIOR_ROW = 20, 4, 60.0  # each step also has some forty operations on vectors
_SPARSE_PAIR, _SPARSE_OVERLAP = 2.0, 20.0  # in a sparse product of rows: a value at most, and for each unit of density
_CLASSES_A_ROW = 4  # whose own blocks a row of softmax enters
_CLASSES_A_SAMPLE = 10  # with more, the sample grows in proportion, as each class's block sees only its own share
_ROW_SPACE_CLASSES = 6  # beyond which the cost of softmax in the row space grows only linearly

# A Hessian from m rows shrinks the gap by about d/m a pass. Its sample has at least the first number of rows for each
# column, and more while that costs under a share of a pass, up to the second.
_FEWEST_ROWS_A_COLUMN, _MOST_ROWS_A_COLUMN = 10, 500
_SPARE_ROWS = 5000
_SAMPLE_PASSES, _EXACT_PASSES = 0.25, 11  # that share, and what it is worth to solve least squares in one step
# Dense rows can afford more: a large pass over them waits on memory, and wide ones are multiplied in float32.
_DENSE_SAMPLE_PASSES, _DENSE_EXACT_PASSES = 1.25, 40


def one_pass(problem: Problem) -> float:
    design = problem.design
    per_value = _DENSE_VALUE if isinstance(design.storage, Dense) else _SPARSE_VALUE
    return CALL + problem.outputs * (per_value * design.stored + _LOSS * design.size)


def is_cheap(problem: Problem) -> bool:
    """Whether a few more passes are not worth saving."""
    return one_pass(problem) < 3 * CALL


def gram_per_row(problem: Problem) -> float:
    design = problem.design
    if multiplies_densely(design.storage):
        return _GRAM_ROW + _GRAM_VALUE * design.width + _PRODUCT * design.width**2
    return _GRAM_ROW + _GRAM_VALUE * (design.stored / design.size + 2) ** 2


def cholesky(parameters: int) -> float:
    return parameters**3 / 150 + 10 * parameters**2


def dense_step(problem: Problem) -> float:
    """An exact Newton step on one thread, with two products by the rows made dense."""
    design = problem.design
    return design.size * (gram_per_row(problem) + 2 * _DENSE_VALUE * design.width + _LOSS) + cholesky(design.width)


def interior(problem: Problem) -> float:
    """The whole interior-point method, in passes."""
    rows = problem.design.size * (gram_per_row(problem) + _INTERIOR_ROW)
    return _INTERIOR_STEPS * ((rows + cholesky(problem.design.width)) / one_pass(problem) + _INTERIOR_PASSES)


def row_space(problem: Problem, rebuilds: int) -> float:
    """The rows' inner products, and Newton's method on as many columns as there are rows, in passes."""
    design = problem.design
    density = design.stored / max(design.size * design.width, 1)
    product = _PRODUCT if isinstance(design.storage, Dense) else min(_SPARSE_PAIR, _SPARSE_OVERLAP * density)
    hessians = 1 + rebuilds * problem.outputs * min(problem.outputs, _ROW_SPACE_CLASSES)
    return (design.size * design.stored * product + hessians * 3 * cholesky(design.size)) / one_pass(problem)


class Rebuild(NamedTuple):
    """What it costs to sum and factorise a Hessian."""

    per_row: float
    factorising: float
    a_pass: float
    first_rows: int  # the sample that balances its cost against the passes that it saves
    rows: int  # the sample to start with, if the passes are not limited

    @classmethod
    def of(cls, problem: Problem, by_output: bool) -> "Rebuild":
        design, (count, size), a_pass = problem.design, problem.free.shape, one_pass(problem)
        per_row = gram_per_row(problem) * (min(count, _CLASSES_A_ROW) if by_output else count * (count + 1) / 2)
        columns = size * max(count / _CLASSES_A_SAMPLE, 1) if by_output else size

        def sample(passes: float) -> int:
            rows = min((passes * a_pass + 3 * CALL) / per_row, _MOST_ROWS_A_COLUMN * columns + _SPARE_ROWS)
            return min(int(max(_FEWEST_ROWS_A_COLUMN * columns, rows)), design.size)

        is_dense = count == 1 and design.in_memory and isinstance(design.storage, Dense)
        sampled, exact = (_DENSE_SAMPLE_PASSES, _DENSE_EXACT_PASSES) if is_dense else (_SAMPLE_PASSES, _EXACT_PASSES)
        is_exact = problem.loss.quadratic and design.in_memory and design.size * per_row < exact * a_pass
        factorising = count * cholesky(size) if by_output else cholesky(count * size)
        return cls(per_row, factorising, a_pass, sample(_SAMPLE_PASSES), design.size if is_exact else sample(sampled))

    def passes(self, rows: int | None = None) -> float:
        return ((rows or self.rows) * self.per_row + self.factorising) / self.a_pass
