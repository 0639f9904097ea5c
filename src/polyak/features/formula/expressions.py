"""Arithmetic on columns, as in `log(x)` or `I(x**2 / z)`. The tree is walked here, and only these tables are called."""

import ast
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import Column, Schema, Values, refuse_infinite
from polyak.features.dates import parse_dates
from polyak.features.formula.syntax import written
from polyak.features.formula.variables import Derived, Named, WrongKind
from polyak.features.levels import GAP, are_one_word, factorise
from polyak.io.batch import Batch

_MILLISECONDS_A_DAY = 86_400_000  # days in a float64 keep no finer time exactly

CALENDAR = ("hour", "weekday", "month", "year")
OF_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "I": np.asarray,
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")},
    **{name: getattr(np, name) for name in ("sin", "cos", "floor", "ceil")},
}
OF_PAIRS: dict[str, Callable[[Any, Any], Any]] = {"pmin": np.minimum, "pmax": np.maximum}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power,
    ast.FloorDiv: np.floor_divide, ast.Mod: np.mod, ast.USub: np.negative, ast.UAdd: np.positive,
    ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not,
}  # fmt: skip


class Expression(Derived):
    """A number, or a truth if its last step is a comparison. A row has a gap if any of its inputs has."""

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

    def derive(self, series: Values, schema: Schema, batch: Batch) -> tuple[Column, pl.Series]:
        rows = _Evaluation(self, series, schema, batch)
        with np.errstate(all="ignore"):
            values = np.where(rows.gaps, np.nan, rows.numbers(self.tree))
        return Column(self.name, "boolean" if self.is_truth else "number"), pl.Series(values)


def _columns(node: ast.expr) -> Iterator[str]:
    """List the columns that a tree reads, and refuse whatever else it holds that is not arithmetic."""
    match node:
        case ast.Name(name):
            yield name
        case ast.Constant(int() | float() as number) if abs(number) < 1e308:
            pass
        case ast.Compare(left, operators, others) if all(type(operator) in _OPERATORS for operator in operators):
            for side in (left, *others):
                yield from () if _text(side) is not None else _columns(side)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            yield from (*_columns(left), *_columns(right))
        case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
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


def _text(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


class _Evaluation:
    """One expression on one batch."""

    def __init__(self, expression: Expression, series: Values, schema: Schema, batch: Batch) -> None:
        self.label, self.series, self.schema, self.batch = expression.label, series, schema, batch
        self.columns = expression.columns
        self.gaps = reduce(np.logical_or, map(self._gaps, self.columns))

    def numbers(self, node: Any) -> Any:
        match node:
            case ast.Constant(number):
                return float(number)  # type: ignore[arg-type]
            case ast.Name(name) if self.schema[name].kind == "category":
                raise WrongKind(f"{self.label} needs numbers, but column {name!r} is a category: see `numeric`")
            case ast.Name(name):
                return self.series[name].to_numpy()
            case ast.Call(ast.Name(part), [operand]) if part in CALENDAR:
                return self._calendar(part, operand)
            case ast.Compare(left, operators, others):
                return reduce(np.logical_and, map(self._compare, [left, *others], operators, others)) * 1.0
            case ast.BoolOp(operator, operands):
                return reduce(_OPERATORS[type(operator)], map(self.numbers, operands)) * 1.0
            case ast.Call(ast.Name(name), operands):
                values = (OF_NUMBERS | OF_PAIRS)[name](*map(self.numbers, operands))
            case _:
                operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
                values = _OPERATORS[type(node.op)](*map(self.numbers, operands))
        if (undefined := ~(np.isfinite(values) | self.gaps)).any():
            name = next(_columns(node), self.columns[0])
            self.batch.refuse(undefined, self.series[name], f"where {written(node)} is not a finite number")
        return np.asarray(values, np.float64)

    def _gaps(self, name: str) -> np.ndarray:
        if self.schema[name].kind == "category":
            return self._has_level(name, GAP)
        refuse_infinite(self.series[name], self.batch)
        return np.isnan(self.series[name].to_numpy())

    def _has_level(self, name: str, wanted: str) -> np.ndarray:
        column, (codes, keys) = self.schema[name], factorise(self.series[name])
        levels = column.levels(keys)
        alike = levels.filter(levels.str.to_lowercase() == wanted.lower()).to_list()
        same = [level for level in alike if level == wanted or (not column.declared and are_one_word([level, wanted]))]
        return levels.is_in(same).to_numpy()[codes]

    def _compare(self, left: ast.expr, operator: ast.cmpop, right: ast.expr) -> Any:
        for column, other in ((left, right), (right, left)):
            if self._kind(column) == "category" and isinstance(other, ast.Constant):
                if not isinstance(operator, ast.Eq | ast.NotEq):
                    raise WrongKind(f"{self.label} puts levels in order, but they can only be tested with == or !=")
                name = column.id  # type: ignore[attr-defined]
                return self._has_level(name, self.schema[name].level(str(other.value))) == isinstance(operator, ast.Eq)
        return _OPERATORS[type(operator)](self._side(left, right), self._side(right, left))

    def _side(self, node: ast.expr, other: ast.expr) -> Any:
        """Text stands for a date if it is compared with a column of them."""
        if (text := _text(node)) is None:
            return self.numbers(node)
        if self._kind(other) != "date":
            raise WrongKind(f"{self.label} compares a number with the text {text!r}")
        if not text[:4].isdigit() or (days := parse_dates(pl.Series([text]), False, None, None)[0]) is None:
            raise InputError(f"{self.label} needs a date such as '2024-01-31' in place of {text!r}")
        return days

    def _calendar(self, part: str, operand: ast.expr) -> np.ndarray:
        if self._kind(operand) != "date":
            raise WrongKind(f"{self.label} needs a column of dates, which {written(operand)} is not: see `date_format`")
        ticks = pl.Series(np.rint(self.numbers(operand) * _MILLISECONDS_A_DAY)).cast(pl.Int64, strict=False)
        return getattr(ticks.cast(pl.Datetime("ms")).dt, part)().cast(pl.Float64).to_numpy()

    def _kind(self, node: ast.expr) -> str:
        return self.schema[node.id].kind if isinstance(node, ast.Name) else "number"
