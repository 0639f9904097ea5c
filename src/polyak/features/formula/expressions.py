"""Arithmetic on columns, as in `log(x)` or `I(x**2 / z)`, for a batch and for one row."""

import ast
import datetime
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import Cells, Column, Schema, Values, has_gap_word, refuse_infinite
from polyak.features.dates import EPOCH, MILLISECONDS_A_DAY
from polyak.features.formula.arithmetic import (
    CALENDAR,
    OF_NUMBERS,
    OF_PAIRS,
    OPERATORS,
    Arithmetic,
    Walk,
    is_same_level,
    text_of,
)
from polyak.features.formula.syntax import written
from polyak.features.formula.variables import Derived, Deriver, Named, Variable, WrongKind
from polyak.features.levels import GAP, factorise, moment
from polyak.io.batch import Batch

_CYCLE_DAYS = 146_097  # the calendar repeats after 400 years, which keeps every date within Python's range


class Expression(Derived):
    """A number, or a truth if its last step is a comparison. A gap spreads, unless `&` or `|` has no need of it."""

    def __init__(self, tree: ast.expr) -> None:
        self.tree, self.arguments = tree, tuple(map(Named, dict.fromkeys(_columns(tree))))
        if not self.arguments:
            raise InputError("it names no column")
        match tree:
            case ast.Call(ast.Name("I"), [ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not())]):
                self.is_truth = True

    @property
    def is_logarithm(self) -> bool:
        match self.tree:
            case ast.Call(ast.Name("log")):
                return True
        return False

    @property
    def has_logic(self) -> bool:
        """Whether a row may have a value in spite of a gap."""
        return any(isinstance(node, ast.BoolOp) or len(getattr(node, "ops", ())) > 1 for node in ast.walk(self.tree))

    @property
    def quotes_gap_word(self) -> bool:
        """Whether it tests for a level, such as "NA", that a text file would have for a gap."""
        return has_gap_word(pl.Series(list(map(text_of, ast.walk(self.tree))), dtype=pl.String))

    def derive(self, series: Values, schema: Schema, batch: Batch) -> tuple[Column, pl.Series]:
        self._unit(self.tree, schema)
        rows = _OnArrays(self, series, schema, batch)
        with np.errstate(all="ignore"):
            values = np.where(rows.gaps, np.nan, rows.value(self.tree))
            if self.has_logic and rows.gaps.any():
                values = _OnArraysWithGaps(self, series, schema, batch).value(self.tree)
        return self._column(), pl.Series(values)

    def deriver(self, schema: Schema) -> tuple[Column, Deriver]:
        self._unit(self.tree, schema)
        walk = _OnCells(self.label, schema)
        value, gaps = walk.value(self.tree), list(map(walk.is_gap, self.columns))
        at_gap = (_OnCellsWithGaps(self.label, schema).value(self.tree)) if self.has_logic else lambda _: math.nan

        def derive(cells: Cells) -> float:
            for is_gap in gaps:
                if is_gap(cells):
                    return at_gap(cells)
            return value(cells)

        return self._column(), derive

    def _column(self) -> Column:
        return Column(self.name, "boolean" if self.is_truth else "number")

    def _unit(self, node: ast.expr, schema: Schema) -> str | None:
        """Say whether a value is still in a date's days or a duration's seconds, and refuse a step that mixes them."""
        match node:
            case ast.Name(name):
                column = schema[name]
                return "days" if column.kind == "date" else "seconds" if column.clock and not column.lenient else None
            case ast.Call(_, operands):
                pass
            case _:
                operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        units = {self._unit(operand, schema) for operand in operands} - {None}
        if len(units) > 1 and not isinstance(getattr(node, "op", None), ast.Mult | ast.boolop):
            problem = f"{self.label} mixes dates, which are counted in days, with a duration or a time in seconds"
            raise WrongKind(f"{problem}: put that in days, as in (duration / 86400)")
        match node:
            case ast.BinOp(op=ast.Add() | ast.Sub()) | ast.UnaryOp(ast.USub() | ast.UAdd()):
                return next(iter(units), None)
            case ast.Call(ast.Name("I" | "abs" | "floor" | "ceil" | "pmin" | "pmax")):
                return next(iter(units), None)
        return None


def expressions(variables: Iterable[Variable]) -> Iterator[Expression]:
    """List the arithmetic at any depth within these variables."""
    for variable in variables:
        yield from [variable] if isinstance(variable, Expression) else expressions(variable.arguments)


def _columns(node: ast.expr) -> Iterator[str]:
    """List the columns that a tree reads, and refuse whatever else it holds that is not arithmetic."""
    match node:
        case ast.Name(name):
            yield name
        case ast.Constant(int() | float() as number) if abs(number) < 1e308:
            pass
        case ast.Compare(left, operators, others) if all(type(operator) in OPERATORS for operator in operators):
            for side in (left, *others):
                yield from () if text_of(side) is not None else _columns(side)
        case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
            yield from (*_columns(left), *_columns(right))
        case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
            yield from _columns(operand)
        case ast.BoolOp(_, operands):
            yield from (name for operand in operands for name in _columns(operand))
        case ast.Call(ast.Name(name), operands, keywords) if name in (*OF_NUMBERS, *OF_PAIRS, *CALENDAR):
            if keywords or len(operands) != 1 + (name in OF_PAIRS):
                raise InputError(f"{name}() takes {'two arguments' if name in OF_PAIRS else 'one argument'}")
            yield from (column for operand in operands for column in _columns(operand))
        case ast.Call(function):
            known = ", ".join([*OF_NUMBERS, *OF_PAIRS, *CALENDAR])
            raise InputError(f"{written(function)}() cannot be used in arithmetic, which has only {known}")
        case ast.UnaryOp():
            raise InputError("a colon crosses terms; to multiply numbers, write *")
        case _:
            raise InputError(f"{written(node)} is not a number or a column")


class _OnArrays(Walk[Any]):
    """One expression on one batch."""

    def __init__(self, expression: Expression, series: Values, schema: Schema, batch: Batch) -> None:
        super().__init__(expression.label, schema)
        self.series, self.batch, self.columns = series, batch, expression.columns
        self.gaps = reduce(np.logical_or, map(self._gaps, self.columns))

    def constant(self, number: float) -> float:
        return number

    def column(self, name: str) -> np.ndarray:
        return self.series[name].to_numpy()

    def has_level(self, name: str, level: str) -> np.ndarray:
        column, (codes, keys) = self.schema[name], factorise(self.series[name])
        levels = column.levels(keys)
        alike = (levels if moment(level) else levels.filter(levels.str.to_lowercase() == level.lower())).to_list()
        return 1.0 * levels.is_in([own for own in alike if is_same_level(own, level, column)]).to_numpy()[codes]

    def calendar(self, part: str, name: str) -> np.ndarray:
        ticks = pl.Series(np.rint(self.column(name) * MILLISECONDS_A_DAY)).cast(pl.Int64, strict=False)
        return getattr(ticks.cast(pl.Datetime("ms")).dt, part)().cast(pl.Float64).to_numpy()

    def apply(self, operation: Arithmetic, node: ast.expr, *operands: Any) -> np.ndarray:
        values = operation.of_arrays(*operands)
        if (undefined := ~(np.isfinite(values) | self.gaps)).any():
            name = next(_columns(node), self.columns[0])
            self.batch.refuse(undefined, self.series[name], f"where {written(node)} is not a finite number")
        return np.asarray(values, np.float64)

    def _gaps(self, name: str) -> np.ndarray:
        if self.schema[name].kind == "category":
            return self.has_level(name, GAP) > 0
        refuse_infinite(self.series[name], self.batch)
        return np.isnan(self.column(name))


class _OnArraysWithGaps(_OnArrays):
    """The same with NaN for a gap at every step, so that `&` and `|` can tell which of their sides is known."""

    def has_level(self, name: str, level: str) -> np.ndarray:
        is_gap = super().has_level(name, GAP)
        return np.where(is_gap, np.nan, super().has_level(name, level))

    def apply(self, operation: Arithmetic, node: ast.expr, *operands: Any) -> np.ndarray:
        return _despite_gaps(operation, operands)


def _despite_gaps(operation: Arithmetic, operands: Sequence[Any]) -> np.ndarray:
    with np.errstate(all="ignore"):
        values = np.asarray(operation.of_arrays(*operands), np.float64)
    values = np.where(reduce(np.logical_or, map(np.isnan, operands), np.isinf(values)), np.nan, values)
    for operand in () if operation.decisive is None else operands:
        values = np.where(~np.isnan(operand) & ((operand != 0) == operation.decisive), operand != 0, values)
    return values


class _OnCells(Walk[Deriver]):
    """Turns an expression into nested functions of one row, so that its tree is walked only once."""

    def constant(self, number: float) -> Deriver:
        return lambda _: number

    def column(self, name: str) -> Deriver:
        return itemgetter(name)

    def has_level(self, name: str, level: str) -> Deriver:
        column = self.schema[name]
        return lambda cells: (
            1.0 * is_same_level(GAP if (key := cells[name]) is None else column.level(key), level, column)
        )

    def calendar(self, part: str, name: str) -> Deriver:
        def derive(cells: Cells) -> float:
            cycles, ticks = divmod(round(cells[name] * MILLISECONDS_A_DAY), _CYCLE_DAYS * MILLISECONDS_A_DAY)
            time = EPOCH + datetime.timedelta(milliseconds=ticks)
            return float(
                time.isoweekday() if part == "weekday" else getattr(time, part) + 400 * cycles * (part == "year")
            )

        return derive

    def apply(self, operation: Arithmetic, node: ast.expr, *operands: Deriver) -> Deriver:
        function, first, second = operation.of_floats, operands[0], operands[1] if operands[1:] else None

        def derive(cells: Cells) -> float:
            arguments = (first(cells), second(cells)) if second else (first(cells),)
            try:
                if math.isfinite(value := float(function(*arguments))):
                    return value
            except (ArithmeticError, ValueError):
                pass
            inputs = ", ".join(f"{name!r} is {cells[name]!r:.60}" for name in dict.fromkeys(_columns(node)))
            raise InputError(f"{written(node)} is not a finite number in a row where {inputs or 'it is needed'}")

        return derive

    def is_gap(self, name: str) -> Deriver:
        return (
            self.has_level(name, GAP) if self.schema[name].kind == "category" else lambda cells: math.isnan(cells[name])
        )


class _OnCellsWithGaps(_OnCells):
    def has_level(self, name: str, level: str) -> Deriver:
        is_gap, test = super().has_level(name, GAP), super().has_level(name, level)
        return lambda cells: math.nan if is_gap(cells) else test(cells)

    def calendar(self, part: str, name: str) -> Deriver:
        derive = super().calendar(part, name)
        return lambda cells: math.nan if math.isnan(cells[name]) else derive(cells)

    def apply(self, operation: Arithmetic, node: ast.expr, *operands: Deriver) -> Deriver:
        return lambda cells: float(_despite_gaps(operation, [operand(cells) for operand in operands]))
