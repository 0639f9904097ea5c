"""A few ordinary columns beside many ridged ones, as a table has beside its text, in the form that the dual needs.

The dual needs a ridge on every column. So each column that has none is tied to an anchor by one, and the anchor follows
it from epoch to epoch (the proximal point method). The dual also slows with the rows' length, which centring shortens.
"""

from dataclasses import replace

import numpy as np

from polyak.engine.rows import Sparse, frozen
from polyak.objective.centring import Centring
from polyak.objective.problem import Problem

_MOST_LOOSE = 200  # columns with no ridge, beyond which they are too likely to mimic each other
_SAMPLE_ROWS = 100
_WORTH_A_COPY = 0.2  # the share of the rows' reach that centring must take away, which a common word's does not


def loose_parameters(problem: Problem) -> np.ndarray:
    """List the coefficients that are free and have no ridge."""
    return 1 + np.flatnonzero((problem.penalty.l2[1:] == 0) & problem.free[0, 1:])


def ridge_variances(problem: Problem) -> np.ndarray:
    """Return 1/l2 for each column, and 0 for one that is held or has no ridge."""
    l2 = problem.penalty.l2[1:]
    return np.divide(1, l2, out=np.zeros(len(l2)), where=(l2 > 0) & problem.free[0, 1:])


def can_anchor(problem: Problem) -> bool:
    """Whether the penalty is a ridge on all but a few columns of sparse rows."""
    penalty, design = problem.penalty, problem.design
    is_plain = penalty.smooth and not penalty.blocks and (problem.free == problem.free[0]).all()
    few = np.count_nonzero(penalty.l2[1:] == 0) <= min(_MOST_LOOSE, design.width / 2)
    return bool(is_plain and few and isinstance(design.storage, Sparse) and not problem.loss.kinked)


class Anchors:
    """The loose columns' anchors, which start at zero."""

    def __init__(self, problem: Problem, reach: float) -> None:
        """Choose their `steps` so that together they add `reach` to a typical row's."""
        self.loose, self._weight = loose_parameters(problem), problem.design.weight
        self.steps, self._places = np.zeros(len(self.loose)), np.zeros((problem.outputs, len(self.loose)))
        if len(self.loose):
            rows = problem.design.visit()
            squares = rows.moments(rows.weights[None])[0, 1, self.loose] / self._weight
            np.divide(reach / len(self.loose), squares, out=self.steps, where=squares > 0)

    def terms(self, theta: np.ndarray) -> tuple[float, float]:
        """Return what the loose columns add to the dual objective where they are, and what their next move gains."""
        drift = theta[:, self.loose] - self._places
        slopes = -drift / np.maximum(self.steps * self._weight, 1e-300)
        return float(np.vdot(slopes, theta[:, self.loose])), -float(np.vdot(slopes, drift))

    def follow(self, theta: np.ndarray) -> None:
        """Move the anchors to the coefficients, which the rows' slopes then pull as far again."""
        before, self._places = self._places, theta[:, self.loose]
        theta[:, self.loose] += self._places - before


def with_centred_values(problem: Problem) -> tuple[Problem, Centring]:
    """Centre the columns that every sparse row stores, in a copy of the values. Returns the change of coordinates."""
    design, few = problem.design, problem.design.sample(_SAMPLE_ROWS)
    is_full = (few.extents()[0] == few.size) & design.has_intercept
    means, squares = few.moments(np.full((1, few.size), 1 / few.size))[0, :, 1:]
    l2, variances = problem.penalty.l2[1:], ridge_variances(problem)
    shortens = (is_full * means**2) @ variances > _WORTH_A_COPY * (squares @ variances)
    pays = shortens or not l2[is_full].all() or (design.centring.moves and is_full.any())
    if not (isinstance(rows := design.storage, Sparse) and pays):
        return problem, Centring(np.zeros(design.width))
    means *= design.counts == design.size
    stored = slice(rows.starts[0], rows.starts[-1])
    values = rows.values[stored] - (design.centring.centre + means)[rows.columns[stored]]
    centred = Sparse(frozen(values), rows.columns[stored], frozen(rows.starts - rows.starts[0]), rows.width)
    return replace(problem, design=design.restated(design.visit().block._replace(rows=centred))), Centring(means)
