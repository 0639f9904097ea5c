"""The columns of a model fitted on a table: a schema and a list of terms, and the rows that they make."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
import polars as pl

from polyak.engine.rows import Coded, Dense, Rows, Sparse, frozen
from polyak.features.columns import Column, Schema
from polyak.features.dataset import Category, Crossing, Encoding, Gap
from polyak.features.levels import GAP
from polyak.features.terms import UNSEEN, AnyTerm, Factor, GapFlag, Number, Pair, Product, Term
from polyak.io.reading import Layout

_FAR = 2  # fitted ranges beyond either end. New rows of a long-tailed column seldom get that far, but other units do.
_BAND = 8192  # rows that stay in cache while one term after another reads its column of them


@dataclass(frozen=True)
class TableEncoding(Encoding):
    """The terms of one column come first, led by a `Number` for each numeric column, as `Coded` rows keep them."""

    columns: tuple[Column, ...]  # those that new data must have, in the order of the input
    terms: tuple[AnyTerm, ...]
    roles: tuple[Column, ...] = ()  # how the weights, the offset and the exposure were read
    target: Column | None = None
    layout: Layout = field(default_factory=Layout)  # of the fit's text files, which holds for new ones too
    has_units = True

    @cached_property
    def schema(self) -> Schema:
        return {column.name: column for column in self.columns}

    @cached_property
    def numbers(self) -> list[Number]:
        return [term for term in self.terms if isinstance(term, Number)]

    @cached_property
    def factors(self) -> list[Factor]:
        """There is one for each term that has levels."""
        return [term.factor for term in self.terms if term.factor is not None]

    @cached_property
    def starts(self) -> list[int]:
        """Each term's first column is listed, and then the width."""
        return list(accumulate((term.width for term in self.terms), initial=0))

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        return self.starts[-1]

    @cached_property
    def categories(self) -> Sequence[Category]:  # type: ignore[override]
        spans = self._spans(Factor)
        return [Category(":".join(term.columns), span.start, span.stop, span.start) for term, span in spans]

    @cached_property
    def gaps(self) -> Sequence[Gap]:  # type: ignore[override]
        numbers = {term.column: (span.start, term.fill) for term, span in self._spans(Number)}
        return [Gap(numbers[t.column][0], span.start, numbers[t.column][1]) for t, span in self._spans(GapFlag)]

    @cached_property
    def gap_levels(self) -> Sequence[int]:  # type: ignore[override]
        singles = [(term, span) for term, span in self._spans(Factor) if len(term.columns) == 1]
        return [span[term.places[GAP]] for term, span in singles if GAP in term.places]

    @cached_property
    def crossings(self) -> Sequence[Crossing]:  # type: ignore[override]
        mains, crossings = {term.columns: span for term, span in self._spans(Number | Factor)}, []
        for term, span in self._spans(Pair | Product):
            if isinstance(term, Pair) and not term.pooled:
                redundant = term.hold_reference(pl.Series(term.levels)).arg_true().to_numpy().astype(np.intp)
                columns = [*span, *mains[term.left.columns], *mains[term.right.columns]]
                crossings.append(Crossing(np.array(columns), span.start + redundant))
            elif isinstance(term, Product) and term.factor and len(span) == len(mains[term.right.columns]):
                crossings.append(Crossing(np.array([*span, *mains[term.left.columns]]), np.array([span.start])))
        return crossings

    @cached_property
    def usual_ranges(self) -> np.ndarray:
        """Each number has a lower and an upper bound, at which its values are far outside those of the fit."""
        extents = [term.extent or (-math.inf, math.inf) for term in self.numbers]
        ranges = np.array([(a - _FAR * (b - a), b + _FAR * (b - a)) for a, b in extents]).reshape(-1, 2)
        return frozen(np.nextafter(ranges, [-np.inf, np.inf]))

    def names(self) -> list[str]:
        names = [name for term in self.terms for name in term.names()]
        while len(set(names)) < len(names):  # a column called "a=b" may clash with level b of column a
            seen: Counter[str] = Counter()
            for j, name in enumerate(names):
                names[j] += "'" * seen[name]
                seen[name] += 1
        return names

    def sources(self) -> list[tuple[str, ...]]:
        return [columns for term in self.terms for columns in [term.columns] * term.width]

    def with_fills(self, fills: Mapping[str, float]) -> "TableEncoding":
        """Fill the gaps of these columns with other values. Products keep the fills that they had."""
        moved = [Number(t.column, fills.get(t.column, t.fill), t.extent) for t in self.numbers]
        return replace(self, terms=(*moved, *self.terms[len(moved) :]))

    def with_text_target(self) -> "TableEncoding":
        """Read labels as text, even from a file in which all happen to be digits."""
        return replace(self, target=Column("", "category", typed=True))

    def rows(self, numbers: np.ndarray, positions: Sequence[np.ndarray], *, complete: bool) -> Rows:
        """Make rows from a column for each of `numbers`, `complete` if free of NaN, and a position in each factor."""
        if not self.factors:
            return Dense(frozen(self._dense(numbers, complete)))
        if len(self.factors) > len(self.categories) or any(position.min() == UNSEEN for position in positions):
            return self.compressed(*self.entries(numbers, positions))
        codes = np.empty((len(numbers), len(positions)), np.int32)
        for k, category in enumerate(self.categories):
            np.add(positions[k], category.start, out=codes[:, k])
        return Coded(frozen(self._dense(numbers, complete)), frozen(codes.view(np.uint32)), self.width)

    def entries(self, numbers: np.ndarray, positions: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the column, or `UNSEEN`, and the value that each term gives each row."""
        count, by_name = len(self.terms) - len(positions), self._by_name(numbers)
        columns = np.empty((len(numbers), len(self.terms)), np.int32)
        values = np.empty(columns.shape)
        columns[:, :count], values[:, :count] = np.arange(count), self._dense(numbers, False)
        for k, position in enumerate(positions, count):
            columns[:, k] = np.where(position == UNSEEN, UNSEEN, position + self.starts[k])
            values[:, k] = self.terms[k].values(by_name)
        return columns, values

    def compressed(self, columns: np.ndarray, values: np.ndarray) -> Sparse:
        """This is the only storage in which a row can lack a level, or hold something other than 1 in it."""
        stored = columns != UNSEEN
        starts = np.concatenate([[0], np.cumsum(stored.sum(axis=1))])
        return Sparse(frozen(values[stored]), frozen(columns[stored], np.uint32), frozen(starts, np.uint64), self.width)

    def to_state(self) -> dict[str, Any]:
        return {"kind": "table", **msgspec.to_builtins(self)}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "TableEncoding":
        """Raises ValueError if the state is damaged. Compiled loops trust the rows that the result makes."""
        encoding = msgspec.convert(state, TableEncoding)
        schema, terms, numbers = encoding.schema, encoding.terms, encoding.numbers
        if sorted(term.column for term in numbers) != sorted(c.name for c in encoding.columns if c.kind != "category"):
            raise ValueError("its numbers are not its numeric columns")
        if len(schema) < len(encoding.columns) or not all(math.isfinite(term.fill) for term in numbers):
            raise ValueError("a column appears twice, or its mean is not finite")
        if list(terms) != sorted(terms, key=lambda term: (term.factor is not None, not isinstance(term, Number))):
            raise ValueError("its terms are out of order")
        for term in terms:
            keyed = term.factor.columns if term.factor else ()
            if any(name not in schema or (schema[name].kind == "category") != (name in keyed) for name in term.columns):
                raise ValueError(f"the term {term.columns} reads a column that is unknown or of another kind")
            if term.factor and len(term.factor.places) < term.width:
                raise ValueError(f"the term {term.columns} has a level twice")
        return encoding

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without what is cached

    def _dense(self, numbers: np.ndarray, complete: bool) -> np.ndarray:
        """Evaluate the terms that have one column each."""
        count, terms = numbers.shape[1], self.terms[: len(self.terms) - len(self.factors)]
        if complete and len(terms) == count:
            return numbers
        dense, fills = np.empty((len(numbers), len(terms))), np.array([term.fill for term in self.numbers])
        for start in range(0, len(numbers), _BAND):
            band, out = numbers[start : start + _BAND], dense[start : start + _BAND]
            out[:, :count], by_name = band, self._by_name(band)
            np.copyto(out[:, :count], fills, where=np.isnan(band))
            for j, term in enumerate(terms[count:], count):
                out[:, j] = term.values(by_name)
        return dense

    def _by_name(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        return {term.column: values for term, values in zip(self.numbers, numbers.T, strict=True)}

    def _spans(self, kind: Any) -> list[tuple[Any, range]]:
        """List the terms of a kind, each with its columns."""
        spans: zip[tuple[Term, range]] = zip(self.terms, map(range, self.starts, self.starts[1:]), strict=True)
        return [(term, span) for term, span in spans if isinstance(term, kind)]


def number_matrix(columns: Sequence[pl.Series], size: int) -> np.ndarray:
    """Put float64 columns side by side in C order, with NaN for gaps."""
    return frozen(pl.DataFrame(columns).to_numpy(order="c") if columns else np.empty((size, 0)))
