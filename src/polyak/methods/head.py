"""The few columns of a wide, sparse problem that nearly every row uses, such as a table's numbers.

They are often far more correlated than the rest, and a small Hessian of them alone then halves the passes.
"""

from typing import NamedTuple

import numpy as np

from polyak.engine.gram import gram
from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Dense, Rows, frozen
from polyak.engine.select import select_columns
from polyak.methods.hessian import Picked
from polyak.methods.problem import Problem, column_extents

_MOST_COLUMNS = 300


class Head(NamedTuple):
    problem: Problem
    sample: Picked
    columns: np.ndarray  # as parameters
    rows: Rows  # of the sample, in those columns

    @classmethod
    def of(cls, problem: Problem) -> "Head | None":
        """None if there are too few such columns to couple, or too many."""
        sample = problem.sample(20)
        if isinstance(sample.rows, Dense) or not problem.penalty.smooth:
            return None
        columns = np.flatnonzero(column_extents(sample)[0] >= 0.9 * sample.size)
        if not 2 <= len(columns) <= _MOST_COLUMNS:
            return None
        sample = problem.sample(max(1000, 30 * len(columns)))
        return cls(problem, Picked.whole(sample), columns + 1, select_columns(sample.rows, columns))

    def blocks(self, theta: np.ndarray, caution: float) -> np.ndarray:
        """Each output's Hessian of the mean loss, over the intercept and these columns."""
        sample, shift = self.sample, frozen(self.problem.shift[self.columns - 1])
        weights = sample.terms(self.problem.loss, theta, caution)[CURVATURE] * sample.weights()
        return np.array([gram(self.rows, sample.picks, own, shift) for own in weights / sample.block.total_weight])
