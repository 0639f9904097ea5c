"""What absorbed levels leave undetermined among themselves, and how many degrees of freedom they take."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyak.api.task import Task
from polyak.inference.census import connected_groups, level_sums
from polyak.objective.wide import WideLayout

_FEW_SINGLETONS = 1e-3  # a share of the observations that changes no error bar, so that the search for more may end


class _Tie(NamedTuple):
    """Within each connected group, a constant could pass from one category's effects to a larger one's."""

    category: int
    larger: int
    groups: tuple[np.ndarray, np.ndarray]  # of the larger category's levels, and of its own
    group_count: int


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
            ties += [max(own, key=lambda tie: tie.group_count)] if own else []
            df[k] = count - (ties[-1].group_count if own else 1)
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
        return self.centred(theta, self.sizes > 0)

    def centred(self, theta: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Move each category's mean effect to the intercept, and give no effect to a level that is not present."""
        theta = theta.copy()
        effects = theta[0, self.layout.narrow :]
        for span in (self.layout.spans[category] for category in self.df):
            mean = effects[span] @ self.sizes[span] / self.sizes[span].sum()
            effects[span] = (effects[span] - mean) * present[span]
            theta[0, 0] += mean
        return theta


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
        left = level_sums(task.problem.design, task.copies, without=alone)
    return float(total - left[span].sum()), left > 0
