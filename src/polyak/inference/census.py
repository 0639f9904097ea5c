"""What the rows show of the wide levels: their sizes, how they connect, and whether they lie within clusters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import iadd

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.design import Design
from polyak.objective.wide import WideLayout

_UNSEEN = -1


def level_sums(
    design: Design, values: Callable[[Block], np.ndarray], count: int = 0, without: np.ndarray | None = None
) -> np.ndarray:
    """Sum each row's value by level, or `count` of them in whole quads. Rows with a marked level are left out."""
    layout = WideLayout.of(design)
    design.reads.add(1.0)
    add = partial(_add_values, layout, values, None if without is None else 1.0 * without)
    return design.source.accumulate(partial(np.zeros, (layout.levels, count) if count else layout.levels), add, iadd)


def has_level(layout: WideLayout, marks: np.ndarray, block: Block) -> np.ndarray:
    """Mark the rows that have any of the levels whose `marks` are 1."""
    found = np.zeros(block.size)
    layout.rows(block).gather(marks, found)
    return found > 0


def connected_groups(design: Design, larger: int, smaller: int, present: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Name the group of each level of two categories, within which rows link all the levels. None if there is one only.

    `present` counts the smaller category's levels that have rows. A group is named by one of those levels.
    """
    layout = WideLayout.of(design)
    sizes = [layout.spans[k].stop - layout.spans[k].start for k in (smaller, larger)]
    new = partial(_Forest.of, sizes[0], sizes[1], present)
    forest = design.source.accumulate(new, partial(_add_links, layout, larger, smaller), _Forest.merge)
    if forest.groups == 1:
        return None
    roots = forest.parents
    while ((higher := roots[roots]) != roots).any():
        roots = higher
    return roots[sizes[0] :], roots[: sizes[0]]


def is_nested(design: Design, category: int, labels: np.ndarray) -> bool:
    """Say whether each level of a category lies within one cluster."""
    layout = WideLayout.of(design)
    new = partial(_Owners.of, layout.spans[category].stop - layout.spans[category].start)
    return design.source.accumulate(new, partial(_add_owners, layout, category, labels), _Owners.merge).are_single


@dataclass
class _Forest:
    """Union-find over the smaller category's levels and then the larger's. Once all are joined, no row is read."""

    parents: np.ndarray
    smaller: int
    groups: int

    @classmethod
    def of(cls, smaller: int, larger: int, present: int) -> "_Forest":
        return cls(np.arange(smaller + larger, dtype=np.int32), smaller, present)

    def join(self, a: np.ndarray, b: np.ndarray) -> None:
        self.groups -= _join(frozen(a), frozen(b), self.parents, self.smaller)

    def merge(self, other: "_Forest") -> "_Forest":
        if min(self.groups, other.groups) > 1:
            self.join(np.arange(len(self.parents), dtype=np.int32), other.parents)
        return self if other.groups > 1 else other


@dataclass
class _Owners:
    """The cluster of each level. Once some level has two, no row is read."""

    labels: np.ndarray
    are_single: bool = True

    @classmethod
    def of(cls, levels: int) -> "_Owners":
        return cls(np.full(levels, _UNSEEN, np.int32))

    def merge(self, other: "_Owners") -> "_Owners":
        if self.are_single and other.are_single:
            seen = np.flatnonzero(other.labels != _UNSEEN).astype(np.int32)
            self.are_single = _claim(frozen(seen), frozen(other.labels[seen]), self.labels)
        return self if other.are_single else other


def _add_values(
    layout: WideLayout, values: Callable[[Block], np.ndarray], marks: np.ndarray | None, table: np.ndarray, block: Block
) -> None:
    for rows in layout.pieces(block):
        own = values(rows.block)
        if marks is not None:
            own[has_level(layout, marks, rows.block)] = 0
        rows.scatter(own, table)


def _add_links(layout: WideLayout, larger: int, smaller: int, forest: _Forest, block: Block) -> None:
    for rows in layout.pieces(block):
        if forest.groups == 1:
            return
        forest.join(rows.levels(smaller), rows.levels(larger) + np.int32(forest.smaller))


def _add_owners(layout: WideLayout, category: int, labels: np.ndarray, owners: _Owners, block: Block) -> None:
    for rows in layout.pieces(block):
        if not owners.are_single:
            return
        own = frozen(labels[rows.block.first :][: rows.block.size], np.int32)
        owners.are_single = _claim(frozen(rows.levels(category)), own, owners.labels)


@inline
def _root(parents: np.ndarray, node: int) -> int:
    at = np.uint32(node)
    while parents[at] != at:
        parents[at] = parents[np.uint32(parents[at])]
        at = np.uint32(parents[at])
    return int(at)


@kernel
def _join(a: np.ndarray, b: np.ndarray, parents: np.ndarray, counted: int) -> int:
    """The lower root stays one. Returns how many of the first `counted` nodes have ceased to be roots."""
    joined = 0
    for i in range(len(a)):
        first, second = _root(parents, a[i]), _root(parents, b[i])
        if first != second:
            parents[max(first, second)] = min(first, second)
            joined += max(first, second) < counted
    return joined


@kernel
def _claim(levels: np.ndarray, labels: np.ndarray, owners: np.ndarray) -> bool:
    agree = True
    for i in range(len(levels)):
        owner = owners[np.uint32(levels[i])]
        agree &= (owner == _UNSEEN) | (owner == labels[i])
        owners[np.uint32(levels[i])] = labels[i]
    return agree
