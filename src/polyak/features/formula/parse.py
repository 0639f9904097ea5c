"""From the text of a formula to its variables. It can call only `FUNCTIONS` and those of `expressions`."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, get_args

import msgspec

from polyak.errors import InputError
from polyak.features.formula.algebra import Cross, Formula, Operation, Tree, expanded
from polyak.features.formula.arithmetic import CALENDAR, OF_NUMBERS, OF_PAIRS
from polyak.features.formula.categories import AbsorbedGroups, AsCategory, Bins, DatePart, Groups, as_category
from polyak.features.formula.expressions import Expression
from polyak.features.formula.poly import Poly
from polyak.features.formula.syntax import at_bar, sides, summands, tree_of, written
from polyak.features.formula.variables import Derived, Named, TermFunction, Variable
from polyak.features.smooth.calls import ShrunkCall, SmoothCall
from polyak.features.text.call import Text

FUNCTIONS: dict[str, type[Variable]] = {
    "C": AsCategory,
    "bins": Bins,
    "poly": Poly,
    "s": SmoothCall,
    "re": ShrunkCall,
    "text": Text,
}
# What users of R and statsmodels will try, and what to write here.
_ELSEWHERE = {
    "offset": "give an offset as the option `offset`, or as `exposure` if it is a logarithm",
    "cbind": "give the proportion on the left side, and the trials as `weights`",
    "Q": "put a name in backquotes, as in `unit price`",
    "cut": "write bins(x, [18, 30, 65])",
    **dict.fromkeys(["factor", "as.factor", "relevel", "Treatment", "i"], "write C(x), or C(x, ref='b')"),
    **dict.fromkeys(["bs", "ns", "cr", "rcs", "lo"], "write s(x) for a curve, whose smoothness is chosen"),
    **dict.fromkeys(["te", "ti", "t2"], "write s(x) + s(z) + s(x, z) for a surface"),
    **dict.fromkeys(["scale", "center", "standardize"], "columns need no scaling; for other units write I(x / 10)"),
}
_CATEGORIES = AsCategory, Bins, DatePart
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


@lru_cache(maxsize=8)  # one fit asks several times
def parse(text: str) -> Formula:
    left, right = sides(text)
    right, behind_bar = at_bar(right)
    trees, intercept, mentioned = [], True, list[str]()
    for sign, term in summands(right):
        if term in ("0", "1"):
            intercept = (term == "1") == (sign == "+")
            continue
        with _pointing_at(term):
            trees.append((sign, _tree(tree_of(term), mentioned)))
    formula = Formula(trees, _response(left) if left else None, intercept, list(dict.fromkeys(mentioned)))
    formula = formula if behind_bar is None else _absorbing(formula, behind_bar)
    return _checked(replace(formula, restated=_restated(formula), groups=_groups(formula)))


def variable(label: str) -> Variable:
    """Read back the label of one variable."""
    with _pointing_at(label):
        return _variable(tree_of(label))


@contextmanager
def _pointing_at(term: str) -> Iterator[None]:
    try:
        yield
    except (InputError, RecursionError) as error:
        problem = error if isinstance(error, InputError) else "it is nested too deeply"
        raise InputError(f"the formula's term {term!r:.200} is faulty: {problem}") from None


def _response(text: str) -> Variable:
    with _pointing_at(text):
        if not isinstance(tree := tree_of(text), ast.Name | ast.Call):
            raise InputError("the left side is one column or one call, so put arithmetic inside I()")
        if isinstance(response := _variable(tree), TermFunction) or response.reference is not None:
            raise InputError("it can stand only on the right side")
    return _as_column(response) or response


def _tree(node: ast.expr, mentioned: list[str]) -> Tree:
    """Read the operators that combine terms. A colon has been respelt as `** ~`."""
    match node:
        case ast.Constant(value) if value is ...:
            return None
        case ast.BinOp(left, ast.Pow(), ast.UnaryOp(ast.Invert(), right)):
            return Operation(":", _tree(left, mentioned), _tree(right, mentioned))
        case ast.BinOp(left, ast.Pow() as power, ast.BinOp(order, ast.Pow(), ast.UnaryOp(ast.Invert()) as right)):
            return _tree(ast.BinOp(ast.BinOp(left, power, order), power, right), mentioned)  # (a + b)^2:c
        case ast.BinOp(ast.Name() | ast.Call(), ast.Pow()):
            raise InputError(f"a power of a column is written I({written(node)})")
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(order))) if order > 0:
            return Operation("^", _tree(left, mentioned), order)
        case ast.BinOp(left, operator, right) if type(operator) in _SYMBOLS:
            return Operation(_SYMBOLS[type(operator)], _tree(left, mentioned), _tree(right, mentioned))
        case ast.BoolOp(ast.Or()):
            raise InputError("write re(g) for random effects of g, or end the formula with | g for fixed ones")
        case ast.Call(ast.Name("re")):
            return _shrunk(node, mentioned)
        case ast.Name() | ast.Call():
            mentioned += (found := _variable(node)).columns
            return [(found,)]
    raise InputError("terms are joined by + - : * / and ^, so put arithmetic and comparisons inside I()")


def _shrunk(call: ast.Call, mentioned: list[str]) -> list[Cross]:
    """Each term inside re() is shrunk by itself, so re(a/b) is re(a) + re(a:b)."""
    if len(call.args) != 1 or call.keywords:
        raise InputError("it is called as re(g), or as re(g:h) for a cross")
    crosses = expanded(_tree(call.args[0], mentioned), [()])
    if not all(crosses) or any(isinstance(variable, TermFunction) for cross in crosses for variable in cross):
        raise InputError("re() takes the names of categories, or calls that give one")
    return [(ShrunkCall(*cross),) for cross in crosses]


def _absorbing(formula: Formula, text: str) -> Formula:
    """Add the terms behind the bar. Each is a category, even if another term reads its column as a number."""
    trees, mentioned = [], list(formula.mentioned)
    if not text:
        raise InputError("the formula names nothing to absorb after its |")
    if not formula.intercept:
        raise InputError("absorbed effects hold an intercept, so it cannot be removed from a formula that has a |")
    for sign, term in summands(text):
        with _pointing_at(term):
            if "^" in term and isinstance(node := tree_of(term), ast.BinOp) and isinstance(node.right, ast.Name):
                raise InputError("a cross is written g:h")
            trees.append((sign, _tree(tree_of(term), mentioned)))
    behind = Formula(trees)
    if behind.has_dot or any(isinstance(variable, TermFunction) for variable in behind.stated):
        raise InputError(f"after | come the names of categories, or calls that give one, and not {text!r:.200}")
    barred = {name for variable in formula.stated if not _as_column(variable) for name in variable.columns}

    def category(variable: Variable) -> Variable:
        is_one = variable.name not in barred if isinstance(variable, Named) else isinstance(variable, _CATEGORIES)
        return variable if is_one else as_category(variable)

    terms: list[Cross] = [(AbsorbedGroups(*map(category, cross)),) for cross in behind.terms([])]
    columns = [own.name for variable in behind.stated if isinstance(own := _as_column(variable) or variable, Named)]
    summed, mentioned = [*formula.summands, ("+", terms)], list(dict.fromkeys(mentioned))
    return replace(formula, summands=summed, mentioned=mentioned, absorbed=columns)


def _variable(node: ast.expr) -> Variable:
    found: Variable
    match node:
        case ast.Name(name):
            return Named(name)
        case ast.Call(ast.Name("re")):
            raise InputError(f"{written(node)} makes several columns, so it can stand only as a term")
        case ast.Call(ast.Name(name)) if name in FUNCTIONS:
            found = _called(name, node)
        case ast.Call(ast.Name(name)) if name in CALENDAR:
            found = DatePart(node, name)
        case ast.Call(ast.Name(name)) if name in OF_NUMBERS or name in OF_PAIRS:
            found = Expression(node)
        case ast.Call(function):
            raise InputError(_unknown(written(function)))
        case _:  # arithmetic as the argument of a call
            return _variable(ast.Call(ast.Name("I"), [node], []))
    found.label = found.name = written(node)
    return found


def _called(name: str, call: Any) -> Variable:
    """Bind the arguments to the function's signature. Each is a variable or a literal, as its annotation says."""
    signature = inspect.signature(FUNCTIONS[name])
    usage = ", ".join(
        f"{own.name}=…" if own.default is not own.empty else own.name for own in signature.parameters.values()
    )
    try:
        bound = signature.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})
    except TypeError as error:
        raise InputError(f"{error}; it is called as {name}({usage})") from None
    for key, node in bound.arguments.items():
        kind = signature.parameters[key].annotation
        bound.arguments[key] = _argument(node) if Variable in (kind, *get_args(kind)) else _literal(key, node, kind)
    found = FUNCTIONS[name](*bound.args, **bound.kwargs)
    found.arguments = tuple(value for value in bound.arguments.values() if isinstance(value, Variable))
    return found


def _argument(node: ast.expr) -> Variable:
    if isinstance(argument := _variable(node), TermFunction):
        raise InputError(f"{argument.label} makes several columns, so it cannot be an argument")
    return argument


def _literal(key: str, node: Any, kind: Any) -> Any:
    if isinstance(node, ast.Call) and written(node.func) in _ELSEWHERE:
        raise InputError(_ELSEWHERE[written(node.func)])
    try:
        return msgspec.convert(ast.literal_eval(node), kind)
    except msgspec.ValidationError as error:
        raise InputError(f"`{key}` cannot be {written(node)}: {str(error).replace('Expected', 'expected')}") from None
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"`{key}` must be a number, a list or text in quotes, not {written(node)}") from None


def _unknown(name: str) -> str:
    known = [*OF_NUMBERS, *OF_PAIRS, *CALENDAR, *FUNCTIONS]
    close = get_close_matches(name.removeprefix("np."), known, 1)
    hint = f"did you mean {close[0]}()?" if close else f"there are only {', '.join(known)}"
    return _ELSEWHERE.get(name, f"there is no function {name}(); {hint}")


def _as_column(variable: Variable) -> Named | None:
    """Return the column itself, if this is C() of one."""
    if isinstance(variable, AsCategory) and isinstance(column := variable.arguments[0], Named):
        return Named(column.name, variable.label, variable.reference)
    return None


def _restated(formula: Formula) -> dict[str, Variable]:
    """Where a column appears only in C(), it is read as a category from the start, and so keeps its spelling."""
    columns = {variable.label: _as_column(variable) for variable in formula.stated}
    others = [
        variable for variable in [*formula.stated, formula.response] if variable and not columns.get(variable.label)
    ]
    barred, chosen = {name for variable in others for name in variable.columns}, dict[str, Named]()
    for column in filter(None, columns.values()):
        first = chosen.setdefault(column.name, column)
        if None not in (first.reference, column.reference) and first.reference != column.reference:
            raise InputError(f"the formula gives {column.name!r} two references: {first.label} and {column.label}")
        if first.reference is None:
            chosen[column.name] = column
    return {label: chosen[own.name] for label, own in columns.items() if own and own.name not in barred}


def _groups(formula: Formula) -> list[str]:
    """List the columns that re() or | takes by name, unless another term might want them as numbers."""
    names, barred = list[str](), set[str]()
    for variable in formula.stated:
        is_grouped = isinstance(variable, Groups)
        for own in variable.arguments if is_grouped else [variable]:
            if is_grouped and isinstance(own, Named):
                names.append(own.name)
            elif not _as_column(own):
                barred.update(own.columns)
    return [name for name in dict.fromkeys(names) if name not in barred]


def _checked(formula: Formula) -> Formula:
    response, derived = formula.response, [v for v in [*formula.stated, formula.response] if isinstance(v, Derived)]
    if response and response.name in {variable.name for variable in formula.stated}:
        raise InputError(f"{response.label} is on both sides of the formula")
    if clash := {variable.name for variable in derived}.intersection(formula.mentioned):
        raise InputError(f"the formula has both the call {min(clash)} and a column of that name")
    return formula
