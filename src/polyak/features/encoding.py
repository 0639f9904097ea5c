"""The columns of a model fitted on a table, and the rows that they make of a batch.

In order: numbers, flags for their gaps, products of numbers, the levels of each category and of each pair of
categories, and last the slopes of a number within the levels of a category.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import polars as pl

from polyak.engine.rows import Coded, Dense, Rows, Sparse, frozen
from polyak.features.columns import Column
from polyak.features.dataset import Category, Roles
from polyak.features.hashing import buckets, hash_text
from polyak.features.levels import GAP, JOINT, halves, is_word, one_spelling, tidy
from polyak.io.block import Block

UNSEEN = -1


@dataclass(frozen=True)
class Measure:
    """A column of numbers, booleans or dates."""

    column: Column
    fill: float  # stands in for a gap
    flagged: bool  # whether gaps have a column of their own


@dataclass(frozen=True)
class Factor:
    """A category or a pair of them, with one column for each level. The first level is the reference."""

    columns: tuple[str, ...]
    levels: tuple[str, ...]
    hash_bits: int | None = None
    # A pair in which either half is its category's reference says nothing new, so all such share the level `GAP`.
    pooled: tuple[str, ...] = ()

    def levels_of(self, values: pl.Series) -> pl.Series:
        """A word that is a known level in another letter case is spelt as that level."""
        pairs = len(self.columns) == 2
        levels = tidy(values, pairs=pairs)
        if self.hash_bits is not None:
            return buckets(levels, hash_text(levels), self.hash_bits)
        if len(self._spellings) and (self.positions(self.pool(levels))[1:] == UNSEEN).any():
            votes = np.repeat([1, 2**40], [len(levels), len(self._spellings)])
            levels = one_spelling(pl.concat([levels, self._spellings]), votes, pairs=pairs)[: len(levels)]
        return self.pool(levels)

    def pool(self, levels: pl.Series) -> pl.Series:
        if not self.pooled:
            return levels
        left, right = halves(levels)
        return levels.set((left == self.pooled[0]) | (right == self.pooled[1]), GAP)

    def positions(self, levels: pl.Series) -> np.ndarray:
        """Where each of these stands among the levels, or `UNSEEN`."""
        return levels.cast(self._enum, strict=False).to_physical().cast(pl.Int32).fill_null(UNSEEN).to_numpy()

    def names(self) -> list[str]:
        name = ":".join(self.columns)
        if not self.pooled:
            return [f"{name}={level or '(missing)'}" for level in self.levels]
        return [
            ":".join(f"{c}={half or '(missing)'}" for c, half in zip(self.columns, level.split(JOINT, 1), strict=False))
            if level
            else f"{name}=(reference)"
            for level in self.levels
        ]

    @cached_property
    def _spellings(self) -> pl.Series:
        known = self._enum.categories
        if len(self.columns) == 1:
            return known.filter(is_word(known))
        return pl.concat([known, pl.Series([JOINT.join(self.pooled or (GAP, GAP))])])

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(pl.Series(self.levels, dtype=pl.String))


def spelt_as_levels(values: list[str], levels: list[str]) -> list[str]:
    """Each value as a category with these levels would read it."""
    return Factor(("",), tuple(levels)).levels_of(pl.Series([GAP, *values])).to_list()[1:]


@dataclass(frozen=True)
class TableEncoding:
    measures: tuple[Measure, ...]
    factors: tuple[Factor, ...]
    interactions: tuple[tuple[str, str], ...] = ()
    text_target: bool = False  # labels are then read as text, even from a file in which all happen to be digits
    has_units = True

    @property
    def width(self) -> int:
        return self._starts[-1]

    @property
    def categories(self) -> Sequence[Category]:
        spans = zip(self.factors, self._starts, self._starts[1:], strict=False)
        return [Category(":".join(factor.columns), start, stop, start) for factor, start, stop in spans]

    @property
    def inputs(self) -> list[str]:
        """The columns that new data must have."""
        singles = [factor.columns[0] for factor in self.factors if len(factor.columns) == 1]
        return [measure.column.name for measure in self.measures] + singles

    def names(self) -> list[str]:
        measured = [measure.column.name for measure in self.measures]
        names = measured + [f"{measured[j]}=(missing)" for j in self._flagged]
        names += [f"{measured[i]}:{measured[j]}" for i, j in self._products]
        for factor in self.factors:
            names += factor.names()
        for j, k in self._slopes:
            names += [f"{measured[j]}:{level}" for level in self.factors[k].names()[1:]]
        return _distinct(names)

    def encode(self, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
        from polyak.features.load import encode  # which knows every kind of input, and in turn imports this module

        return encode(self, data, roles)

    def to_state(self) -> dict[str, Any]:
        return {
            "kind": "table",
            "measures": [{**asdict(m.column), "fill": m.fill, "flagged": m.flagged} for m in self.measures],
            "factors": [
                {"columns": [*f.columns], "levels": [*f.levels], "hash_bits": f.hash_bits, "pooled": [*f.pooled]}
                for f in self.factors
            ],
            "interactions": [list(pair) for pair in self.interactions],
            "text_target": self.text_target,
        }

    def rows(self, numbers: np.ndarray, positions: Sequence[np.ndarray], *, complete: bool) -> Rows:
        """Rows from the measures' values, `complete` if free of NaN, and each row's position in each factor."""
        numbers = frozen(self._expand(numbers, complete))
        if not self.factors:
            return Dense(numbers)
        if self._slopes or any(position.min() == UNSEEN for position in positions):
            return self._sparse(numbers, positions)
        codes = np.empty((len(numbers), len(positions)), np.int32)
        for k, position in enumerate(positions):
            np.add(position, self._starts[k], out=codes[:, k])
        return Coded(numbers, frozen(codes.view(np.uint32)), self.width)

    def _expand(self, numbers: np.ndarray, complete: bool) -> np.ndarray:
        if complete and not self._flagged and not self._products:
            return numbers
        count = len(self.measures)
        wide = np.empty((len(numbers), self._starts[0]))
        gaps = np.isnan(numbers)
        wide[:, :count] = numbers
        np.copyto(wide[:, :count], np.array([measure.fill for measure in self.measures]), where=gaps)
        wide[:, count : count + len(self._flagged)] = gaps[:, self._flagged]
        for column, (i, j) in enumerate(self._products, count + len(self._flagged)):
            wide[:, column] = wide[:, i] * wide[:, j]
        return wide

    def _sparse(self, numbers: np.ndarray, positions: Sequence[np.ndarray]) -> Sparse:
        """The only storage in which a row can lack a level, or hold something other than 1 in it."""
        size, count = numbers.shape
        columns = np.empty((size, count + len(positions) + len(self._slopes)), np.int32)
        values = np.ones(columns.shape)
        columns[:, :count], values[:, :count] = np.arange(count), numbers
        for k, position in enumerate(positions):
            columns[:, count + k] = np.where(position == UNSEEN, UNSEEN, position + self._starts[k])
        for term, (j, k) in enumerate(self._slopes, len(positions)):
            columns[:, count + term] = np.where(positions[k] > 0, positions[k] - 1 + self._starts[term], UNSEEN)
            values[:, count + term] = numbers[:, j]
        stored = columns != UNSEEN
        starts = np.concatenate([[0], np.cumsum(stored.sum(axis=1))])
        return Sparse(frozen(values[stored]), frozen(columns[stored], np.uint32), frozen(starts, np.uint64), self.width)

    @cached_property
    def _flagged(self) -> list[int]:
        return [j for j, measure in enumerate(self.measures) if measure.flagged]

    @cached_property
    def _measure_at(self) -> dict[str, int]:
        return {measure.column.name: j for j, measure in enumerate(self.measures)}

    @cached_property
    def _products(self) -> list[tuple[int, int]]:
        at = self._measure_at
        return [(at[a], at[b]) for a, b in self.interactions if a in at and b in at]

    @cached_property
    def _slopes(self) -> list[tuple[int, int]]:
        """(measure, factor) pairs. The reference level's slope is the measure's own coefficient."""
        at, factor_at = self._measure_at, {factor.columns: k for k, factor in enumerate(self.factors)}
        both_ways = (pair for a, b in self.interactions for pair in ((a, b), (b, a)))
        return [(at[a], factor_at[b,]) for a, b in both_ways if a in at and b not in at]

    @cached_property
    def _starts(self) -> list[int]:
        """The first column of each factor and then of each set of slopes; the width comes last."""
        sizes = [len(factor.levels) for factor in self.factors]
        sizes += [sizes[k] - 1 for _, k in self._slopes]
        return list(accumulate(sizes, initial=len(self.measures) + len(self._flagged) + len(self._products)))


def number_matrix(columns: Sequence[pl.Series], size: int) -> np.ndarray:
    """Float64 columns side by side in C order, with NaN for gaps."""
    return frozen(pl.DataFrame(columns).to_numpy(order="c") if columns else np.empty((size, 0)))


def _distinct(names: list[str]) -> list[str]:
    """A column called "a=b" may clash with level b of column a."""
    while len(set(names)) < len(names):
        seen: Counter[str] = Counter()
        for j, name in enumerate(names):
            names[j] += "'" * seen[name]
            seen[name] += 1
    return names
