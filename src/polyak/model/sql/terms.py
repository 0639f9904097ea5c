"""A model's terms in SQL, each written out from its shapes, and their sum through the link."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from polyak.errors import InputError
from polyak.features.columns import Column
from polyak.features.encoding import TableEncoding
from polyak.features.factors import Hashed, Pair
from polyak.features.formula.variables import Named, Variable, derived_schema
from polyak.features.levels import GAP, JOINT
from polyak.features.one_row import RowEncoder, row_offset
from polyak.features.shapes import GapMark, Pieces, Slope
from polyak.features.terms import Factor, Number, Term
from polyak.features.text.term import Words
from polyak.model.fitted import Fitted
from polyak.model.prediction import as_fitted
from polyak.model.serving import link_of
from polyak.model.sql.columns import choice, numeric
from polyak.model.sql.syntax import ONE, ZERO, all_of, any_of, case, guarded, identifier, number, total

_MOST_COEFFICIENTS = 200_000  # some tens of megabytes of SQL, which already take a database a minute to plan
_NEXT_TERM = "\n  + "


def to_sql(model: Fitted, offset: Any, exposure: Any) -> str:
    """Write what `predict` gives. For softmax that is a list of expressions, each named after its class."""
    model.refuse_kernel("`to_sql`")
    if (link := link_of(model.loss)) is None:
        raise InputError(f"`to_sql` cannot write the link of your own loss, {model.loss.name}")
    terms = _TermWriter(model)
    if link == "softmax":
        return ",\n".join(
            f"1 / {total([f'EXP({terms.margin(j, less=k)})' if j != k else ONE for j in range(len(model.theta))])}"
            f" AS {identifier(f'prediction_{label}')}"
            for k, label in enumerate(model.classes.tolist())  # type: ignore[union-attr]
        )
    given = as_fitted(model.loss, model.roles, offset, exposure)
    z = terms.margin(0)
    if given["offset"] is not None:
        z = f"({z} + {terms.role('offset', given['offset'])})"
    mean = {"identity": z, "log": f"EXP({z})", "logit": f"(1 / (1 + EXP(- {z})))"}[link]
    return mean if given["exposure"] is None else f"({terms.role('exposure', given['exposure'])} * {mean})"


class _TermWriter:
    def __init__(self, model: Fitted) -> None:
        self.model, self.encoding = model, _as_table(model)
        self.schema = derived_schema(self.encoding.variables.values(), RowEncoder(self.encoding).schema)
        self.numeric = cache(lambda name: numeric(self._variable(name), self.schema))
        self._refuse_what_cannot_be_written()

    def margin(self, output: int, less: int | None = None) -> str:
        """Write one output's margin, or its lead over another's. A row with a gap may have coefficients of its own."""
        model = self.model
        usual, at_gaps = (
            None if theta is None else self._sum(theta[output] - (0 if less is None else theta[less]))
            for theta in (model.theta, model.gap_theta)
        )
        if at_gaps is None:
            return str(usual)
        flags = np.isin(np.arange(-1, self.encoding.width), model.gap_columns) * 1.0
        return case([(f"{self._sum(flags)} > 0", at_gaps)], usual)

    def role(self, role: str, given: Any) -> str:
        """Write an offset or an exposure, which is a number or the name of a column."""
        if not isinstance(given, str):
            constant = row_offset({}, {}, **{"offset": None, "exposure": None, role: given})
            return number(constant if role == "offset" else float(given))
        known = {column.name: column for column in (*self.encoding.columns, *self.encoding.roles)}
        own = numeric(Named(given), {given: Column(given, "number")} | known)
        return guarded([own], own.value, "NULL")

    def _sum(self, theta: np.ndarray) -> str:
        starts = self.encoding.starts
        parts = zip(self.encoding.terms, np.split(theta[1:], starts[1:-1]), strict=False)
        return total([number(theta[0]), *(self._term(term, own) for term, own in parts if own.any())], _NEXT_TERM)

    def _term(self, term: Term, coefficients: np.ndarray) -> str:
        table = coefficients.reshape([factor.width for factor in term.factors] + [curve.width for curve in term.curves])
        value = self._looked_up(term.factors, term.curves, table)
        value = guarded([self.numeric(own.column) for own in term.curves if np.isnan(own.fill)], value, ZERO)
        if filled := [self.numeric(own.column) for own in term.curves if not np.isnan(own.fill)]:
            value = case([(all_of(any_of([x.is_gap, x.is_readable]) for x in filled), value)])
        return " * ".join([value, *map(self._slope, term.slopes)])

    def _slope(self, slope: Slope | GapMark) -> str:
        x = self.numeric(slope.column)
        if isinstance(slope, GapMark):
            return case([(x.is_gap, ONE)], ZERO)
        filled = guarded([x], x.value, number(slope.fill))
        return filled if (slope.origin, slope.unit) == (0, 1) else _measured(filled, slope.origin, slope.unit)

    def _looked_up(self, factors: Sequence[Factor], curves: Sequence[Pieces], table: np.ndarray) -> str:
        """`table` has an axis for each of the factors and then for each of the curves."""
        if not factors:
            return self._along(curves, table)
        factor = factors[0]
        results = {
            level: self._looked_up(factors[1:], curves, own) for level, own in zip(factor.levels, table, strict=True)
        }
        if not (isinstance(factor, Pair) and factor.pooled):
            return self._cells(factor.parts, results)
        at_reference = total([self._cells([part], {part.levels[0]: ONE}) for part in factor.parts])
        return case([(f"{at_reference} > 0", results.pop(GAP, ZERO))], self._cells(factor.parts, results))

    def _cells(self, parts: Sequence[Factor], results: dict[str, str]) -> str:
        """Choose among the cells of a cross by one of its categories after another."""
        at = min(range(len(parts)), key=lambda k: len(parts[k].levels))  # the others are read again for each level
        part, [name], others = parts[at], parts[at].columns, [*parts[:at], *parts[at + 1 :]]
        if others:
            groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
            for cell, result in results.items():
                levels = cell.split(JOINT, len(others))
                level = levels.pop(at)
                groups[level][JOINT.join(levels)] = result
            results = {level: self._cells(others, own) for level, own in groups.items()}

        def spell(key: str) -> str | None:
            return level if (level := part.level({name: key}, self.schema)) in part.places else None

        return choice(self._variable(name), self.schema, results, spell)

    def _along(self, curves: Sequence[Pieces], table: np.ndarray) -> str:
        """On each piece the sum of the splines is one polynomial, whose coefficients may vary along the next curve."""
        if not curves:
            return number(float(table))
        x, knots, splines = self.numeric(curves[0].column).value, curves[0].knots, curves[0].polynomials
        sums = [np.tensordot(own, table[k : k + len(own)], (0, 0)) for k, own in enumerate(splines)]
        branches = [(f"{x} < {number(knots[0])}", self._along(curves[1:], sums[0][0]))]
        if at_gap := curves[0].entries({curves[0].column: np.nan}):
            filled = np.asarray(sum(share * table[j] for j, share in at_gap))
            branches.insert(0, (self.numeric(curves[0].column).is_gap, self._along(curves[1:], filled)))
        for low, high, powers in zip(knots, knots[1:], sums, strict=False):
            *lower, value = (self._along(curves[1:], own) for own in powers)
            for coefficient in reversed(lower):
                value = f"({value} * {_measured(x, low, high - low)} + {coefficient})"
            branches.append((f"{x} < {number(high)}", value))
        return case(branches, self._along(curves[1:], sums[-1].sum(axis=0)))

    def _variable(self, name: str) -> Variable:
        return self.encoding.variables.get(name) or Named(name)

    def _refuse_what_cannot_be_written(self) -> None:
        encoding, outputs = self.encoding, len(self.model.theta)
        for term in encoding.terms:
            if isinstance(term, Words) or any(isinstance(factor, Hashed) for factor in term.factors):
                needs = "split text into words" if isinstance(term, Words) else "hash levels as `hash_bits` does"
                raise InputError(f"`to_sql` cannot write the term {term.label(encoding.written)}: SQL cannot {needs}")
        if (size := int(self.model.theta.any(axis=0).sum()) * max(1, outputs * (outputs - 1))) > _MOST_COEFFICIENTS:
            widest = max(encoding.terms, key=lambda term: term.width).label(encoding.written)
            raise InputError(
                f"`to_sql` would write {size:,} coefficients, and the limit is {_MOST_COEFFICIENTS:,}: the largest "
                f"term is {widest}, whose levels `effects` gives as a table to join"
            )
        seen: dict[str, str] = {}
        for name in encoding.schema:
            if (other := seen.setdefault(name.lower(), name)) != name:
                raise InputError(f"`to_sql` cannot write the columns {other!r} and {name!r}, as SQL ignores their case")


def _measured(x: str, origin: float, unit: float) -> str:
    return f"(({x} - {number(origin)}) / {number(unit)})"


def _as_table(model: Fitted) -> TableEncoding:
    """The columns of a matrix are called x0 and so on, and nothing fills their gaps."""
    if isinstance(model.encoding, TableEncoding):
        return model.encoding
    if model.encoding.width > _MOST_COEFFICIENTS:
        raise InputError(f"`to_sql` cannot write a matrix of over {_MOST_COEFFICIENTS:,} columns")
    names = model.encoding.names()
    return TableEncoding(
        tuple(Column(name, "number") for name in names), tuple(Number(name, math.nan) for name in names)
    )
