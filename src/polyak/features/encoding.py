"""The columns of a model fitted on a table: a schema and a list of terms."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, compress, groupby
from typing import Any

import msgspec
import numpy as np

from polyak.engine.rows import Rows, Sparse, frozen
from polyak.errors import InputError
from polyak.features import coding
from polyak.features.columns import Column, Schema
from polyak.features.dataset import Category, Crossing, Encoding, Gap, TermPrior, TermSpan
from polyak.features.factors import Hashed, OneHot, Pair
from polyak.features.formula.categories import Bins
from polyak.features.formula.variables import Derived, Variable, derived_schema, quoted
from polyak.features.levels import GAP, JOINT
from polyak.features.product import Product
from polyak.features.smooth.terms import Smooth, Spline
from polyak.features.terms import Factor, GapFlag, Number, PolyColumn, Term
from polyak.features.text.term import Words
from polyak.io.reading import Layout

_FAR = 2  # fitted ranges beyond either end. New rows of a long-tailed column seldom get that far, but other units do.

# These are the terms that a model file may hold.
AnyTerm = Number | PolyColumn | GapFlag | OneHot | Pair | Hashed | Product | Smooth | Spline | Words


def storage_order(term: Term) -> tuple[bool, ...]:
    """Terms of one column come first, led by each `Number`, as `Coded` rows keep them. What may be wide comes last."""
    wide = (term.absorbed, term.shrunk) if isinstance(term, Factor) else (False, False)
    narrow = isinstance(term, Smooth), term.factor is not None, not isinstance(term, Number)
    return isinstance(term, Words), *wide, *narrow


@dataclass(frozen=True)
class TableEncoding(Encoding):
    """Its terms are in `storage_order`."""

    columns: tuple[Column, ...]  # those that new data must have, in the order of the input
    terms: tuple[AnyTerm, ...]
    roles: tuple[Column, ...] = ()  # how the weights, offset and exposure were read, and what `response` reads
    target: Column | None = None
    layout: Layout = field(default_factory=Layout)  # of the fit's text files, which holds for new ones too
    derived: tuple[Column, ...] = ()  # those that a formula works out from `columns`, each named by its call
    hidden: tuple[Number, ...] = ()  # numbers that other terms read, and that have no column of their own
    written: dict[str, str] = field(default_factory=dict)  # how a formula writes a column, if not by its name
    response: str | None = None  # the call that derives the target, if one does
    extents: dict[str, tuple[float, float]] = field(default_factory=dict)  # of the numbers that `derived` come from
    # What a stream that goes on from the model needs in order to tell a new column from an unwanted one.
    has_dot: bool | None = None  # whether the formula took whatever columns there were; None if that is not recorded
    left_out: tuple[str, ...] = ()  # the columns that were dropped, played a role or only identified the rows
    has_units = True

    @cached_property
    def schema(self) -> Schema:
        return {column.name: column for column in self.columns}

    @cached_property
    def whole_schema(self) -> Schema:
        return {column.name: column for column in (*self.columns, *self.derived)}

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """These derive the columns of `derived`."""
        return {column.name: _parsed(column.name) for column in self.derived}

    @cached_property
    def derived_target(self) -> Variable | None:
        return None if self.response is None else _parsed(self.response)

    @cached_property
    def numbers(self) -> list[Number]:
        """There is one for each column of numbers that a term reads. Those that are terms come first."""
        return [*(term for term in self.terms if isinstance(term, Number)), *self.hidden]

    @cached_property
    def factors(self) -> list[Factor]:
        """These are the factors of each term in turn."""
        return [factor for term in self.terms for factor in term.factors]

    @cached_property
    def singles(self) -> int:
        """So many of the terms have one column each."""
        return bisect_left(self.terms, True, key=lambda term: any(storage_order(term)[:-1]))

    @cached_property
    def priors(self) -> Sequence[TermPrior]:  # type: ignore[override]
        curves = [TermPrior(term.call, span, *term.prior(self.terms)) for term, span in self._spans(Smooth)]
        return curves + [TermPrior(term.label(self.written), span) for term, span in self._spans(Factor) if term.shrunk]

    @cached_property
    def texts(self) -> list[Words]:
        return [term for term in self.terms if isinstance(term, Words)]

    @cached_property
    def without_text(self) -> "TableEncoding":
        return replace(self, terms=self.terms[: -len(self.texts)])

    @cached_property
    def vocabularies(self) -> Sequence[range]:  # type: ignore[override]
        return [span for _, span in self._spans(Words)]

    @cached_property
    def starts(self) -> list[int]:
        """Each term's first column is listed, and then the width."""
        return list(accumulate((term.width for term in self.terms), initial=0))

    @cached_property
    def width(self) -> int:  # type: ignore[override]
        return self.starts[-1]

    @cached_property
    def categories(self) -> Sequence[Category]:  # type: ignore[override]
        """Which of the re() terms are too wide for a matrix, and so count as `shrunk`, is for a fit to say."""
        return [
            Category(":".join(term.columns), span.start, span.stop, reference, absorbed=term.absorbed)
            for term, span in self._spans(Factor)
            for reference in [span.start if coding.has_reference(term) else None]
        ]

    @cached_property
    def gaps(self) -> Sequence[Gap]:  # type: ignore[override]
        numbers = {term.column: (j, term.fill) for j, term in enumerate(self.numbers)}
        return [Gap(numbers[t.column][0], span.start, numbers[t.column][1]) for t, span in self._spans(GapFlag)]

    @cached_property
    def gap_levels(self) -> Sequence[int]:  # type: ignore[override]
        """A category that is only ever crossed has its gaps in the cells of the crosses."""
        levels, covered = list[int](), set[str]()
        for term, span in self._spans(Term):
            if (factor := term.factor) and not covered.issuperset(factor.columns):
                levels += _cells_with_gaps(factor, span)
                covered.update(factor.columns if term is factor else ())
        for smooth, span in self._spans(Smooth):
            if not covered.issuperset(name for group in smooth.groups for name in group.columns):
                levels += [span[cell] for cell in smooth.cells_with_gaps()]
        return levels

    @cached_property
    def absorbed_gaps(self) -> Sequence[int]:  # type: ignore[override]
        return [j for term, span in self._spans(Factor) if term.absorbed for j in _cells_with_gaps(term, span)]

    @cached_property
    def binned_gaps(self) -> Sequence[int]:  # type: ignore[override]
        bands = {name for name, own in self.variables.items() if isinstance(own, Bins)}
        crossed = ((term.factor, span) for term, span in (self._spans(Term) if bands else ()) if term.slots == 1)
        return [j for factor, span in crossed if factor for j in _cells_with_gaps(factor, span, bands)]

    @cached_property
    def crossings(self) -> Sequence[Crossing]:  # type: ignore[override]
        has_crosses = any(len(term.columns) > 1 for term in self.terms)
        return list(coding.crossings(self._spans(Term))) if has_crosses else []

    @cached_property
    def usual_ranges(self) -> np.ndarray:
        """Each number has a lower and an upper bound, at which its values are far outside those of the fit."""
        ranges = _usual([term.extent or (-math.inf, math.inf) for term in self.numbers]).copy()
        # Access writes true as −1, and a survey may code it as 2.
        booleans = {column.name for column in self.columns if column.kind == "boolean"}
        ranges[[term.column in booleans for term in self.numbers]] = np.nextafter([0, 1], [-1, 2])
        return frozen(ranges)

    @cached_property
    def binned_ranges(self) -> dict[str, list[float]]:
        """These are the same bounds for the numbers that only `bins` reads."""
        binned = {own.arguments[0].name for own in self.variables.values() if isinstance(own, Bins)}
        names = sorted(binned.intersection(self.extents).difference(term.column for term in self.numbers if binned))
        return dict(zip(names, _usual([self.extents[name] for name in names]).tolist(), strict=True))

    def names(self) -> list[str]:
        names = [name for term in self.terms for name in term.names()]
        while len(set(names)) < len(names):  # a column called "a=b" may clash with level b of column a
            seen: Counter[str] = Counter()
            for j, name in enumerate(names):
                names[j] += "'" * seen[name]
                seen[name] += 1
        return names

    def sources(self) -> list[tuple[str, ...]]:
        return [inputs for term in self.terms for inputs in [self.inputs(term.columns)] * term.width]

    def inputs(self, names: Sequence[str]) -> tuple[str, ...]:
        """Put, in place of each derived column, those of the table that it reads."""
        return tuple(
            raw for name in names for raw in (self.variables[name].columns if name in self.variables else [name])
        )

    def term_spans(self) -> list[TermSpan]:
        found = []
        for label, group in groupby(self._spans(Term), lambda pair: pair[0].label(self.written)):
            terms, spans = zip(*group, strict=True)
            inputs = dict.fromkeys(name for term in terms for name in self.inputs(term.columns))
            found.append(TermSpan(label, range(spans[0].start, spans[-1].stop), tuple(inputs), terms))
        return found

    def formula(self, target: str | None, intercept: bool) -> str:
        left = "" if target is None else f"{self.written.get(target) or quoted(target)} "
        terms = [term for term in self.terms if not isinstance(term, GapFlag)]
        count = len(terms) - sum(category.absorbed for category in self.categories)
        front, back = (
            dict.fromkeys(term.label(self.written) for term in own) for own in (terms[:count], terms[count:])
        )
        return f"{left}~ {' + '.join(front) or '1'}{'' if intercept else ' - 1'}{' | ' * bool(back)}{' + '.join(back)}"

    def lacks_level(self, rows: Rows) -> np.ndarray:
        """A term with levels stores one entry in each row that it knows, and a smooth term's entries sum to 1."""
        if not isinstance(rows, Sparse):
            return super().lacks_level(rows)
        widths = np.diff(self.starts)
        smooth, keyed = np.array([(isinstance(term, Smooth), term.factor is not None) for term in self.terms]).T
        shares = np.where(smooth.repeat(widths)[rows.columns], rows.values, keyed.repeat(widths)[rows.columns])
        return np.rint(np.diff(np.r_[0, np.cumsum(shares, dtype=float)][rows.starts])) < np.sum(smooth | keyed)

    def with_text_target(self, labels: list[str]) -> "TableEncoding":
        """Read these labels as text, even from a file in which all happen to be digits, or one is "NA"."""
        target = Column("", "category", typed=True)
        is_like_gap = any(Column("", "category").level(label) == GAP for label in labels)
        return replace(self, target=target.for_all_sources() if is_like_gap else target)

    def to_state(self) -> dict[str, Any]:
        return {"kind": "table", **msgspec.to_builtins(self)}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "TableEncoding":
        """Raises ValueError if the state is damaged. Compiled loops trust the rows that the result makes."""
        encoding = msgspec.convert(state, TableEncoding)
        schema, terms, numbers = encoding.whole_schema, encoding.terms, encoding.numbers
        encoding._check_derived()
        read = {name for term in terms for name in term.columns}
        if schema.keys() - read - {*encoding.inputs(list(encoding.variables))}:
            raise ValueError("it has a column that no term reads")
        numeric = sorted(name for name in read & schema.keys() if schema[name].kind != "category")
        if sorted(term.column for term in numbers) != numeric:
            raise ValueError("its numbers are not its numeric columns")
        if len(schema) < len(encoding.columns + encoding.derived) or not all(math.isfinite(t.fill) for t in numbers):
            raise ValueError("a column appears twice, or its mean is not finite")
        if list(terms) != sorted(terms, key=storage_order):
            raise ValueError("its terms are out of order")
        for term in terms:
            keyed = [name for own in ([term] if isinstance(term, Words) else term.factors) for name in own.columns]
            if any(name not in schema or (schema[name].kind == "category") != (name in keyed) for name in term.columns):
                raise ValueError(f"the term {term.columns} reads a column that is unknown or of another kind")
            if any(len(factor.places) < factor.width for factor in term.factors):
                raise ValueError(f"the term {term.columns} has a level twice")
        return encoding

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without what is cached

    def _check_derived(self) -> None:
        if self.derived or self.response is not None:
            known = {column.name: column for column in self.roles} | dict(self.schema)
            found = derived_schema(filter(None, [*self.variables.values(), self.derived_target]), known)
            if any(found[column.name].kind != column.kind for column in self.derived):
                raise ValueError("a derived column is not of the kind that its call gives")

    def _spans(self, kind: Any) -> list[tuple[Any, range]]:
        """List the terms of a kind, each with its columns."""
        spans: zip[tuple[Term, range]] = zip(self.terms, map(range, self.starts, self.starts[1:]), strict=True)
        return [(term, span) for term, span in spans if isinstance(term, kind)]


def _usual(extents: list[tuple[float, float]]) -> np.ndarray:
    ranges = np.array([(a - _FAR * (b - a), b + _FAR * (b - a)) for a, b in extents]).reshape(-1, 2)
    return frozen(np.nextafter(ranges, [-np.inf, np.inf]))


def _cells_with_gaps(factor: Factor, span: range, only: Container[str] | None = None) -> list[int]:
    """List the cells that have a gap in any of the factor's columns, or `only` in some."""
    if not any(GAP in part.levels for part in factor.parts):
        return []
    counts = [only is None or name in only for name in factor.columns]
    return [j for j, cell in zip(span, factor.levels, strict=True) if GAP in compress(cell.split(JOINT), counts)]


def _parsed(label: str) -> Variable:
    from polyak.features.formula.parse import variable

    if not isinstance(found := variable(label), Derived) or found.name != label:
        raise InputError(f"{label!r:.200} does not derive a column")
    return found
