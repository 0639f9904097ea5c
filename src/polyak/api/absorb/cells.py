"""Cells that two absorbed categories separate only together, although no level's targets are all alike.

Raise one category's effects and lower the other's, each level by its own amount. A row above zero cannot afford to
fall, and a row below the top cannot afford to rise, so each row says that one of its two amounts is at least the other.
These are the edges of a graph. The amounts must agree within each strongly connected group of levels, and can be
drawn apart without end between groups. So the separated rows are exactly those whose levels lie in different groups.
"""

from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from polyak.api.task import Task
from polyak.engine.rows import Sparse, frozen
from polyak.io.block import Block
from polyak.objective.rows import DesignRows
from polyak.objective.wide import WideLayout
from polyak.solvers.monitor import Solution

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_LONG_STEP = 0.05  # of an effect. Newton's step moves a separated row by about 1, which its levels share.


class _LinkedPair(NamedTuple):
    raised: int
    lowered: int
    groups: np.ndarray  # of each level, or -1 unless a separated row touches its group


@dataclass(frozen=True)
class SeparatedCells:
    layout: WideLayout
    pairs: list[_LinkedPair]

    @classmethod
    def of(cls, task: Task, solution: Solution) -> "SeparatedCells | None":
        """The search holds every cell in memory, so it is made only if the fit ended with some effect still moving."""
        design, layout = task.problem.design, WideLayout.of(task.problem.design)
        if solution.step is None or np.abs(solution.step[0, layout.narrow :]).max() < _LONG_STEP:
            return None
        absorbed = [k for k, category in enumerate(design.wide) if category.absorbed]
        pairs = [_LinkedPair(a, b, _groups(task, layout, a, b)) for a, b in combinations(absorbed, 2)]
        pairs = [pair for pair in pairs if pair.groups.max() >= 0]
        return cls(layout, pairs) if pairs else None

    @property
    def levels(self) -> np.ndarray:
        """Mark the levels that run away from the largest group."""
        marks = np.zeros(self.layout.levels, bool)
        for _, _, groups in self.pairs:
            marks |= (groups >= 0) & (groups != np.bincount(groups[groups >= 0]).argmax())
        return marks

    def marks(self, wanted: bool, rows: DesignRows) -> np.ndarray:
        """Mark the rows that are separated, or the others."""
        own = partial(_levels, self.layout, rows.block)
        return np.any([groups[own(a)] != groups[own(b)] for a, b, groups in self.pairs], axis=0) == wanted

    def directions(self) -> "csr_array":
        """Give each group's change of unit length as [level, group]. None of them moves a row that is not separated."""
        from scipy.sparse import csr_array, hstack

        parts = []
        for _, lowered, groups in self.pairs:
            levels, signs = np.flatnonzero(groups >= 0), np.ones(len(groups))
            signs[self.layout.spans[lowered]] = -1
            _, columns, sizes = np.unique(groups[levels], return_inverse=True, return_counts=True)
            values = signs[levels] / np.sqrt(sizes[columns])
            parts.append(csr_array((values, (levels, columns)), (len(groups), len(sizes))))
        return hstack(parts, format="csr")

    def moves(self, directions: "csr_array", block: Block) -> Sparse:
        """Give what each direction adds to each row's margin."""
        first, *others = (directions[_levels(self.layout, block, k)] for k in range(len(self.layout.spans)))
        total = sum(others, first)
        columns, starts = frozen(total.indices, np.uint32), frozen(total.indptr, np.uint64)
        return Sparse(frozen(total.data), columns, starts, total.shape[1])


def _groups(task: Task, layout: WideLayout, raised: int, lowered: int) -> np.ndarray:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    top = np.inf if task.problem.loss.log_link else 1.0
    edges = task.problem.design.reduce(partial(_edges, layout, raised, lowered, top))
    lower, upper = np.divmod(np.concatenate(edges), layout.levels)
    graph = csr_array((np.ones(len(lower), bool), (lower, upper)), (layout.levels, layout.levels))
    groups = connected_components(graph, connection="strong")[1]
    apart = groups[lower] != groups[upper]
    return np.where(np.isin(groups, groups[np.r_[lower[apart], upper[apart]]]), groups, -1)


def _edges(layout: WideLayout, raised: int, lowered: int, top: float, rows: DesignRows) -> list[np.ndarray]:
    """List the distinct edges, each as one number, from the level with the lesser amount to that with the greater."""
    a, b, y = _levels(layout, rows.block, raised), _levels(layout, rows.block, lowered), rows.block.y
    return [np.unique(np.r_[(a * layout.levels + b)[y < top], (b * layout.levels + a)[y > 0]])]


def _levels(layout: WideLayout, block: Block, category: int) -> np.ndarray:
    return layout.rows(block).levels(category) + np.int64(layout.spans[category].start)
