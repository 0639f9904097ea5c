"""What a formula's arithmetic means. One walk of its tree serves arrays, single rows and SQL, and calls only these."""

import ast
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from polyak.errors import InputError
from polyak.features.columns import Column, Schema
from polyak.features.dates import parse_date
from polyak.features.formula.syntax import written
from polyak.features.formula.variables import WrongKind
from polyak.features.levels import are_one_word, moment

T = TypeVar("T")


class Arithmetic(NamedTuple):
    of_arrays: Callable[..., Any]
    of_floats: Callable[..., Any]
    sql: str  # which is NULL where the result is a gap
    decisive: bool | None = None  # the truth with which one operand settles the result, though the other is a gap


def _test(
    of_arrays: Callable[..., Any], of_floats: Callable[..., Any], sql: str, decisive: bool | None = None
) -> Arithmetic:
    return Arithmetic(of_arrays, of_floats, f"(CAST({sql} AS INTEGER) * 1e0)", decisive)


CALENDAR = ("hour", "weekday", "month", "year")
_REMAINDER = "(MOD({0}, {1}) + CASE WHEN MOD({0}, {1}) * {1} < 0 THEN {1} ELSE 0 END)"  # with the sign of the divisor
OF_NUMBERS = {
    "I": Arithmetic(np.asarray, float, "{0}"),
    "log": Arithmetic(np.log, math.log, "LN({0})"),
    "log1p": Arithmetic(np.log1p, math.log1p, "LN(1 + {0})"),
    "abs": Arithmetic(np.abs, abs, "ABS({0})"),
    **{
        name: Arithmetic(getattr(np, name), getattr(math, name), name.upper() + "({0})")
        for name in ("log2", "log10", "exp", "sqrt", "sin", "cos", "floor", "ceil")
    },
}
OF_PAIRS = {
    "pmin": Arithmetic(np.minimum, min, "CASE WHEN {0} < {1} THEN {0} WHEN {0} >= {1} THEN {1} END"),
    "pmax": Arithmetic(np.maximum, max, "CASE WHEN {0} > {1} THEN {0} WHEN {0} <= {1} THEN {1} END"),
}
OPERATORS: dict[type, Arithmetic] = {
    ast.Add: Arithmetic(np.add, operator.add, "({0} + {1})"),
    ast.Sub: Arithmetic(np.subtract, operator.sub, "({0} - {1})"),
    ast.Mult: Arithmetic(np.multiply, operator.mul, "({0} * {1})"),
    ast.Div: Arithmetic(np.divide, operator.truediv, "({0} / {1})"),
    ast.Pow: Arithmetic(np.power, math.pow, "POWER({0}, {1})"),
    ast.FloorDiv: Arithmetic(np.floor_divide, operator.floordiv, "ROUND(({0} - " + _REMAINDER + ") / {1})"),
    ast.Mod: Arithmetic(np.mod, operator.mod, _REMAINDER),
    ast.USub: Arithmetic(np.negative, operator.neg, "(- {0})"),
    ast.UAdd: Arithmetic(np.positive, operator.pos, "{0}"),
    ast.Lt: _test(np.less, operator.lt, "{0} < {1}"),
    ast.LtE: _test(np.less_equal, operator.le, "{0} <= {1}"),
    ast.Gt: _test(np.greater, operator.gt, "{0} > {1}"),
    ast.GtE: _test(np.greater_equal, operator.ge, "{0} >= {1}"),
    ast.Eq: _test(np.equal, operator.eq, "{0} = {1}"),
    ast.NotEq: _test(np.not_equal, operator.ne, "{0} <> {1}"),
    ast.And: _test(np.logical_and, lambda a, b: bool(a and b), "{0} <> 0 AND {1} <> 0", False),
    ast.Or: _test(np.logical_or, lambda a, b: bool(a or b), "{0} <> 0 OR {1} <> 0", True),
    ast.Not: _test(np.logical_not, operator.not_, "{0} = 0"),
}


class Walk(Generic[T]):
    """Works out a tree from its leaves up. A subclass says what a value is, and what a gap is."""

    def __init__(self, label: str, schema: Schema) -> None:
        self.label, self.schema = label, schema

    def constant(self, number: float) -> T:
        raise NotImplementedError

    def column(self, name: str) -> T:
        raise NotImplementedError

    def has_level(self, name: str, level: str) -> T:
        raise NotImplementedError

    def calendar(self, part: str, name: str) -> T:
        raise NotImplementedError

    def apply(self, operation: Arithmetic, node: ast.expr, *operands: T) -> T:
        raise NotImplementedError

    def value(self, node: Any) -> T:
        match node:
            case ast.Constant(number):
                return self.constant(float(number))  # type: ignore[arg-type]
            case ast.Name(name) if self.schema[name].kind == "category":
                raise WrongKind(f"{self.label} needs numbers, but column {name!r} is a category: see `numeric`")
            case ast.Name(name):
                return self.column(name)
            case ast.Call(ast.Name(part), [operand]) if part in CALENDAR:
                if not isinstance(operand, ast.Name) or self._kind(operand) != "date":
                    problem = f"{self.label} needs a column of dates, which {written(operand)} is not"
                    raise WrongKind(f"{problem}: see `date_format`")
                return self.calendar(part, operand.id)
            case ast.Compare(left, operators, others):
                tests = (self._compare(node, *own) for own in zip([left, *others], operators, others, strict=False))
                return reduce(lambda a, b: self.apply(OPERATORS[ast.And], node, a, b), tests)
            case ast.BoolOp(kind, operands):
                return reduce(lambda a, b: self.apply(OPERATORS[type(kind)], node, a, b), map(self.value, operands))
            case ast.Call(ast.Name(name), operands):
                return self.apply((OF_NUMBERS | OF_PAIRS)[name], node, *map(self.value, operands))
        operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        return self.apply(OPERATORS[type(node.op)], node, *map(self.value, operands))

    def _compare(self, node: ast.expr, left: ast.expr, kind: ast.cmpop, right: ast.expr) -> T:
        for column, other in ((left, right), (right, left)):
            if isinstance(column, ast.Name) and self._kind(column) == "category" and isinstance(other, ast.Constant):
                if not isinstance(kind, ast.Eq | ast.NotEq):
                    raise WrongKind(f"{self.label} puts levels in order, but they can only be tested with == or !=")
                key = str(other.value).lower() if isinstance(other.value, bool) else str(other.value)
                test = self.has_level(column.id, self.schema[column.id].level(key))
                return test if isinstance(kind, ast.Eq) else self.apply(OPERATORS[ast.Not], node, test)
        return self.apply(OPERATORS[type(kind)], node, self._side(left, right), self._side(right, left))

    def _side(self, node: ast.expr, other: ast.expr) -> T:
        """Text stands for a date if it is compared with a column of them."""
        if (text := text_of(node)) is None:
            return self.value(node)
        if self._kind(other) != "date":
            raise WrongKind(f"{self.label} compares a number with the text {text!r}")
        if not text[:4].isdigit() or (days := parse_date(text, False, None, None)) is None:
            raise InputError(f"{self.label} needs a date such as '2024-01-31' in place of {text!r}")
        return self.constant(days)

    def _kind(self, node: ast.expr) -> str:
        return self.schema[node.id].kind if isinstance(node, ast.Name) else "number"


def text_of(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def is_same_level(level: str, wanted: str, column: Column) -> bool:
    """Say whether a test for the level `wanted` holds, as it does for another spelling of the same word or moment."""
    if level == wanted or column.declared:
        return level == wanted
    if time := moment(wanted):
        return moment(level) == time
    return level.lower() == wanted.lower() and are_one_word([level, wanted])
