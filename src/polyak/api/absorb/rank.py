"""What absorbed effects leave undetermined: their own heights, and the narrow columns that they can mimic."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyak.api.rank import residual_vectors
from polyak.api.task import Task
from polyak.inference.census import connected_groups, level_sums
from polyak.objective.wide import WideLayout
from polyak.solvers.wide.levels import ROUNDING
from polyak.solvers.wide.system import WideSystem, narrow_penalty

# As shares of a column's sum of squares: a remainder that calls for every digit of the projection, one that rounding
# could have left, and the square root of that, under which a column plays no part in a dependency.
_DOUBTFUL, _NOTHING, _DUST = 1e-5, 1e-11, 1e-5
_FEW_SINGLETONS = 1e-3  # a share of the observations that changes no error bar, so that the search for more may end


class _Tie(NamedTuple):
    """Within each connected group, a constant could pass from one category's effects to a larger one's."""

    category: int
    larger: int
    groups: tuple[np.ndarray, np.ndarray]  # of the larger category's levels, and of its own
    count: int


@dataclass(frozen=True)
class AbsorbedLevels:
    layout: WideLayout
    sizes: np.ndarray  # the observations of each level
    df: dict[int, int]  # of each absorbed category, beyond the intercept and the larger ones
    ties: list[_Tie]  # where there are several groups
    singletons: float  # observations that a level of their own fits exactly, or would once others were gone
    shared: np.ndarray  # marks the levels that the other observations have

    @classmethod
    def of(cls, task: Task, sizes: np.ndarray) -> "AbsorbedLevels":
        """The df are exact for two categories. With more, a dependency that takes three of them is not counted."""
        design, layout = task.problem.design, WideLayout.of(task.problem.design)
        order, df, ties = [k for k in layout.by_size if design.wide[k].absorbed], {}, []
        for position, k in enumerate(order):
            present = sizes[layout.spans[k]] > 0
            count = int(np.count_nonzero(present))
            found = ((larger, connected_groups(design, larger, k, count)) for larger in order[:position])
            own = [_Tie(k, larger, groups, len(np.unique(groups[1][present]))) for larger, groups in found if groups]
            ties += [max(own, key=lambda tie: tie.count)] if own else []
            df[k] = count - (ties[-1].count if own else 1)
        return cls(layout, sizes, df, ties, *_without_singletons(task, layout, sizes, order))

    def normalised(self, theta: np.ndarray) -> np.ndarray:
        """Return the same margins with each category's effects averaging zero, so that a new level gets the average."""
        theta, spans = theta.copy(), self.layout.spans
        effects = theta[0, self.layout.narrow :]
        for category, larger, (theirs, own), _ in reversed(self.ties):
            sizes, length = self.sizes[spans[category]], len(own) + len(theirs)
            totals = np.bincount(own, sizes * effects[spans[category]], length)
            means = totals / np.maximum(np.bincount(own, sizes, length), 1)
            effects[spans[category]] -= means[own]
            effects[spans[larger]] += means[theirs]
        for span in (spans[category] for category in self.df):
            mean = effects[span] @ self.sizes[span] / self.sizes[span].sum()
            effects[span] = (effects[span] - mean) * (self.sizes[span] > 0)
            theta[0, 0] += mean
        return theta


def aliased_columns(system: WideSystem) -> tuple[np.ndarray, np.ndarray]:
    """Mark the narrow parameters that the levels and earlier columns determine, and return a null vector for each."""
    candidates = np.flatnonzero(system.free & narrow_penalty(system.problem.penalty, system.layout).exempt)
    totals = system.hessian.diagonal()
    if (_remainders(system.schur, candidates, totals) <= _DOUBTFUL * totals[candidates]).any():
        system.eliminate(ROUNDING, system.step_tolerance)
    is_aliased = _remainders(schur := system.schur, candidates, totals) <= _NOTHING * totals[candidates]
    aliased = candidates[is_aliased]
    null = residual_vectors(schur, candidates[~is_aliased], aliased)
    matters = np.abs(null) * np.sqrt(np.abs(schur.diagonal())) > _DUST * np.sqrt(totals[aliased, None])
    null[~matters & (np.arange(len(totals)) != aliased[:, None])] = 0
    return np.isin(np.arange(len(totals)), aliased), null


def _remainders(matrix: np.ndarray, columns: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return Cholesky's squared pivots for these columns in their order, passing over each that leaves nothing."""
    matrix, pivots = matrix[np.ix_(columns, columns)], np.empty(len(columns))
    root = np.zeros(matrix.shape)
    for j, total in enumerate(totals[columns]):
        column = matrix[j, j:] - root[j:, :j] @ root[j, :j]
        pivots[j] = column[0]
        root[j:, j] = column / np.sqrt(column[0]) if column[0] > _NOTHING * total else 0
    return pivots


def _without_singletons(
    task: Task, layout: WideLayout, sizes: np.ndarray, categories: list[int]
) -> tuple[float, np.ndarray]:
    is_absorbed, span = np.zeros(layout.levels, bool), layout.spans[categories[0]]
    for category in categories:
        is_absorbed[layout.spans[category]] = True
    left, alone, total = sizes, np.zeros(layout.levels, bool), sizes[span].sum()
    while (found := np.count_nonzero(fresh := is_absorbed & (left == 1))) and (
        found > _FEW_SINGLETONS * total or not alone.any()
    ):
        alone |= fresh
        left = level_sums(task.problem.design, task.copies, 1, without=alone)[:, 0]
    return float(total - left[span].sum()), left > 0
