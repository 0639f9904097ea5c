"""Values at which to show some terms of a table's model, and the rows that the model's own encoder makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import polars as pl
import scipy.sparse

from polyak.engine.rows import Rows
from polyak.errors import InputError
from polyak.features.columns import Column
from polyak.features.dataset import Roles, TermSpan
from polyak.features.dates import MILLISECONDS_A_DAY
from polyak.features.encoding import TableEncoding
from polyak.features.factors import OneHot, Pair
from polyak.features.kernels.coordinates import as_matrix
from polyak.features.levels import GAP, separated
from polyak.features.load import encode
from polyak.features.terms import Factor, GapFlag

_POINTS = 101, 31, 9  # along each number, if there are one, two, or more
_REFINEMENTS = 4  # each narrows the finest step up to fifty times, which resolves any tail
_MOST_POINTS = 1_000_000


class TermGrid:
    """Its axes are the table's own columns, but for derived levels and for arithmetic on several columns."""

    def __init__(self, encoding: TableEncoding, spans: Sequence[TermSpan]) -> None:
        terms = tuple(term for span in spans for term in span.terms)
        read = dict.fromkeys(name for term in terms for name in term.columns)
        numbers = {number.column: number for number in encoding.numbers if number.column in read}
        hidden = tuple(number for number in numbers.values() if not any(number is term for term in terms))
        raw = dict.fromkeys(encoding.inputs(list(read)))
        self._raw = replace(
            encoding,
            columns=tuple(encoding.schema[name] for name in raw),
            terms=terms,
            hidden=hidden,
            derived=tuple(column for column in encoding.derived if column.name in read),
            roles=(),
            target=None,
            response=None,
        )
        self.extents = encoding.extents | {n.column: n.extent for n in encoding.numbers if n.extent}
        kept = tuple(column for column in self._raw.derived if self._follows_raw(column))
        sources = {column.name: encoding.inputs([column.name])[0] for column in kept}
        self.axes = {(axis := sources.get(name, name)): encoding.whole_schema[axis].kind for name in read}
        plain = (Column(name, "category" if kind == "category" else "number") for name, kind in self.axes.items())
        self._plain = replace(self._raw, columns=tuple(map(_verbatim, plain)), derived=kept)
        self._means = {name: number.fill for name, number in numbers.items()}

    @property
    def is_known(self) -> bool:
        """Whether the model holds the levels or the range of each axis. Words and hashed levels are not listed."""
        listed = {name for factor in self._plain.factors if _has_cells(factor) for name in factor.columns}
        flags = any(isinstance(term, GapFlag) for term in self._plain.terms)
        return not flags and all(name in listed or name in self.extents for name in self.axes)

    def points(self) -> tuple[pl.DataFrame, scipy.sparse.csr_array]:
        """Return a frame of points, and the terms' columns at each."""
        parts = self._cells()
        curved = [name for name, kind in self.axes.items() if kind in ("number", "date")]
        parts += [pl.DataFrame({name: [0.0, 1.0]}) for name, kind in self.axes.items() if kind == "boolean"]
        held = {part.name: part[-1] for frame in parts for part in frame} | {n: self.extents[n][1] for n in curved}
        count = _POINTS[min(len(curved), len(_POINTS)) - 1]
        parts += [pl.DataFrame({name: self._spaced(name, count, held)}) for name in curved]
        if np.prod([float(part.height) for part in parts]) > _MOST_POINTS:
            raise InputError(f"{', '.join(self.axes)} have over {_MOST_POINTS:,} combinations; choose some with `at`")
        frame = reduce(lambda a, b: a.join(b, how="cross", maintain_order="left_right"), parts).select(list(self.axes))
        return pl.DataFrame([_typed(values, self.axes[values.name]) for values in frame]), _encoded(self._plain, frame)

    def at(self, values: Any) -> tuple[pl.DataFrame, scipy.sparse.csr_array, np.ndarray]:
        """The same for the user's points, in the table's own columns, and a mark for each that has an unseen level."""
        try:
            frame = pl.DataFrame(values, strict=False)
        except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
            raise InputError(f"the points must be a frame, or a mapping to values of one length: {error}") from None
        parts = _parts(self._raw, frame)
        unseen = np.concatenate([self._raw.lacks_level(rows) for rows in parts])
        return frame.select(list(self._raw.schema)), _stacked(parts), unseen

    def at_means(self) -> scipy.sparse.csr_array | None:
        """The one row in which each number has its mean, if the terms read only numbers."""
        if any(kind not in ("number", "date") for kind in self.axes.values()):
            return None
        numbers = replace(self._raw, columns=tuple(Column(name, "number") for name in self._means), derived=())
        return _encoded(numbers, pl.DataFrame(self._means))

    def _follows_raw(self, column: Column) -> bool:
        first, *others = self._raw.inputs([column.name])
        return column.kind == "number" and not others and first in self._raw.extents

    def _cells(self) -> list[pl.DataFrame]:
        """The levels of each category, or of a cross the cells that occur."""
        frames, covered = [], set[str]()
        for factor in sorted(self._plain.factors, key=lambda factor: -len(factor.columns)):
            if fresh := [name for name in factor.columns if name not in covered]:
                parts = separated(pl.Series(factor.levels, dtype=pl.String), len(factor.columns))
                cells = pl.DataFrame(dict(zip(factor.columns, parts, strict=True)))
                frames.append(cells.select(pl.nth(factor.columns.index(n)).replace(GAP, None) for n in fresh))
                frames[-1] = frames[-1].unique(maintain_order=True)
                covered.update(fresh)
        return frames

    def _spaced(self, name: str, count: int, held: Mapping[str, Any]) -> np.ndarray:
        """Spread half the points evenly, and half by how fast the columns change, which resolves a skewed number."""
        points = np.linspace(*self.extents[name], count)
        if points[0] == points[-1]:
            return points[:1]
        for _ in range(_REFINEMENTS):
            rows = _encoded(self._plain, pl.DataFrame({**held, name: points}))
            changes = abs(rows[1:] - rows[:-1]).sum(axis=1)
            steps = np.diff(points) / np.ptp(points) + changes / (changes.sum() or 1)
            points = np.interp(np.linspace(0, steps.sum(), count), np.r_[0, np.cumsum(steps)], points)
        return points


def _has_cells(factor: Factor) -> bool:
    return isinstance(factor, OneHot) or (isinstance(factor, Pair) and not factor.pooled)


def _verbatim(column: Column) -> Column:
    """Levels are fed back exactly as the model spells them."""
    return Column(column.name, "category", typed=True, declared=True) if column.kind == "category" else column


def _encoded(encoding: TableEncoding, frame: pl.DataFrame) -> scipy.sparse.csr_array:
    return _stacked(_parts(encoding, frame))


def _parts(encoding: TableEncoding, frame: pl.DataFrame) -> list[Rows]:
    return [block.rows for block, _ in encode(encoding, frame, Roles())]


def _stacked(parts: Sequence[Rows]) -> scipy.sparse.csr_array:
    return scipy.sparse.vstack([scipy.sparse.csr_array(as_matrix(rows)) for rows in parts], format="csr")


def _typed(values: pl.Series, kind: str) -> pl.Series:
    if kind == "date":
        return (values * MILLISECONDS_A_DAY).round().cast(pl.Int64).cast(pl.Datetime("ms"))
    return values.cast(pl.Boolean) if kind == "boolean" else values
