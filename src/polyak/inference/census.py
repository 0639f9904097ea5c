"""What the rows show of the wide levels: their sizes, how they connect, and whether they lie within clusters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import iadd
from typing import Any

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.design import Design
from polyak.objective.wide import WideLayout

_UNSEEN, _SEVERAL = -1, -2
_AT_HOME = 0.75  # of the rows, with which a category shares the shocks of the clusters though some rows move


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
    return not straddling_levels(design, category, labels, one_will_do=True)


def straddling_levels(design: Design, category: int, labels: np.ndarray, one_will_do: bool = False) -> int:
    """Count the levels of a category that have rows in several clusters."""
    layout = WideLayout.of(design)
    new = partial(_Owners.of, layout.spans[category].stop - layout.spans[category].start, one_will_do)
    owners = design.source.accumulate(new, partial(_add_owners, layout, category, labels), _Owners.merge)
    return int(np.count_nonzero(owners.labels == _SEVERAL))


def home_clusters(design: Design, category: int, labels: np.ndarray) -> np.ndarray | None:
    """Return the cluster that has most of each level's rows, unless too many of all the rows are in another."""
    layout = WideLayout.of(design)
    shape = layout.spans[category].stop - layout.spans[category].start, int(labels.max()) + 1
    counts = design.source.reduce(partial(_count_pairs, layout, category, labels, shape)).tocoo()
    order, homes = np.argsort(counts.data, kind="stable"), np.zeros(shape[0], np.intp)
    homes[counts.row[order]] = counts.col[order]  # the last to be written stays
    return homes if counts.data[homes[counts.row] == counts.col].sum() > _AT_HOME * design.size else None


def _count_pairs(layout: WideLayout, category: int, labels: np.ndarray, shape: tuple[int, int], block: Block) -> Any:
    from scipy.sparse import csr_array

    pairs = layout.rows(block).levels(category), labels[block.first :][: block.size]
    return csr_array((np.ones(block.size), pairs), shape)


def nested_columns(design: Design, labels: np.ndarray) -> np.ndarray:
    """Mark the narrow parameters whose columns are zero outside one cluster."""
    layout = WideLayout.of(design)
    design.reads.add(1.0)
    new = partial(_Owners.of, layout.narrow, False)
    return design.source.accumulate(new, partial(_add_users, layout, labels), _Owners.merge).labels >= 0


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
    """The cluster of each level. If one level with several will do, no row is read after it."""

    labels: np.ndarray
    one_will_do: bool
    is_done: bool = False

    @classmethod
    def of(cls, levels: int, one_will_do: bool) -> "_Owners":
        return cls(np.full(levels, _UNSEEN, np.int32), one_will_do)

    def claim(self, levels: np.ndarray, labels: np.ndarray) -> None:
        self.is_done = not _claim(frozen(levels), frozen(labels, np.int32), self.labels) and self.one_will_do

    def merge(self, other: "_Owners") -> "_Owners":
        if not (self.is_done or other.is_done):
            self.claim(seen := np.flatnonzero(other.labels != _UNSEEN).astype(np.int32), other.labels[seen])
        return other if other.is_done else self


def _add_users(layout: WideLayout, labels: np.ndarray, owners: _Owners, block: Block) -> None:
    zeros = np.append(0.0, -layout.centring.centre)
    for rows in layout.pieces(block):
        users, columns = np.nonzero(rows.dense(np.zeros((1, layout.narrow)))[0][:, : layout.narrow] != zeros)
        owners.claim(columns.astype(np.int32), labels[rows.block.first + users])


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
        if owners.is_done:
            return
        owners.claim(rows.levels(category), labels[rows.block.first :][: rows.block.size])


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
        agrees = (owner == _UNSEEN) | (owner == labels[i])
        owners[np.uint32(levels[i])] = labels[i] if agrees else _SEVERAL
        agree &= agrees
    return agree
