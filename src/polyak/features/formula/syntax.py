"""From the text of a formula to syntax trees, which are only ever read and never run.

The parser is Python's own `ast`. Formulaic's does not fit: importing it loads pandas and `scipy.stats`, which takes
longer than most fits, and it keeps each call as source text for `eval`, so calls would need a second parser anyway.
All that is done here is to respell the few tokens that R has and Python lacks.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from copy import deepcopy
from itertools import accumulate

from polyak.errors import InputError
from polyak.features.formula.variables import BARE_NAME, KEYWORDS, quoted

_TOKEN = re.compile(
    rf"""(?P<name>{BARE_NAME}|`(?:[^`\\]|\\.)*`)
    |(?P<literal>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<symbol>\*\*|//|%/%|%%|[<>=!]=|[-+*/%^:~|&!<>=,.()\[\]])
    |(?P<stray>\S)""",
    re.VERBOSE | re.DOTALL,
)
# A colon binds tighter than a star, as only a power does in Python. The tilde tells it from a real power.
# Likewise @ tells R's remainder from Python's.
_IN_PYTHON = {":": "** ~", "^": "**", ".": "...", "%%": "@", "&": "and", "|": "or", "!": "not", **KEYWORDS}
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}
_QUOTE_IT = "a name with spaces or symbols in it goes in backquotes, as in `unit price`"


def sides(text: str) -> tuple[str, str]:
    """Split a formula at its tilde. One with none is all right side."""
    tildes = [token for token in _TOKEN.finditer(text) if token[0] == "~"]
    if len(tildes) > 1:
        raise InputError(f"a formula has one ~, but {text!r:.200} has {len(tildes)}")
    return (text[: tildes[0].start()].strip(), text[tildes[0].end() :].strip()) if tildes else ("", text.strip())


def at_bar(side: str) -> tuple[str, str | None]:
    """Split a right side into its terms and what it absorbs, if it has a | outside all brackets."""
    tokens = list(_TOKEN.finditer(side))
    depths = accumulate(_NESTING.get(token[0], 0) for token in tokens)
    bars = [token for token, depth in zip(tokens, depths, strict=True) if token[0] == "|" and not depth]
    if len(bars) > 1:
        raise InputError(f"a formula has one | at most, as in y ~ x | g + h, but {side!r:.200} has {len(bars)}")
    return (side[: bars[0].start()].strip(), side[bars[0].end() :].strip()) if bars else (side, None)


def summands(side: str) -> Iterator[tuple[str, str]]:
    """Split a side at its outermost signs, so that an error can quote one term and a formula can have thousands."""
    sign, start, depth = "+", 0, 0
    for token in _TOKEN.finditer(side):
        depth += _NESTING.get(token[0], 0)
        if token[0] in ("+", "-") and not depth:
            if text := side[start : token.start()].strip():
                yield sign, text
            sign, start = token[0] if text or sign == "+" else "+" if token[0] == "-" else "-", token.end()
    if not (text := side[start:].strip()):
        raise InputError(f"the formula lacks a term at the end of {side[-200:]!r}; write 1 for an intercept alone")
    yield sign, text


def tree_of(text: str) -> ast.expr:
    """Parse one term. Each name in the tree is that of a column or a function, exactly as the table spells it."""
    names: dict[str, str] = {}
    code = []
    for token in _TOKEN.finditer(text):
        if token["stray"]:
            problem = "is never closed" if token[0] in "`'\"" else f"has no meaning; {_QUOTE_IT}"
            raise InputError(f"its {token[0]} {problem}")
        if token[0] == "%/%":
            raise InputError(
                "R's %/% is written //, which binds only as tightly as *, as in I(a // 5) or I(b * (a // 5))"
            )
        if token["name"] and token[0] not in KEYWORDS:
            code.append(f"_{len(names)}")
            names[code[-1]] = re.sub(r"\\([`\\])", r"\1", token[0][1:-1]) if token[0][0] == "`" else token[0]
        else:
            code.append(_IN_PYTHON.get(token[0], token[0]))
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes in strings
            tree = ast.parse(" ".join(code), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        is_open = sum(_NESTING.get(token, 0) for token in code)
        raise InputError("its brackets do not match" if is_open else f"it cannot be read; {_QUOTE_IT}") from None
    for node in reversed(list(ast.walk(tree))):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            _bind_remainder(node)
        elif isinstance(node, ast.Name):
            node.id = names[node.id]
        elif isinstance(node, ast.keyword) and node.arg:
            node.arg = names[node.arg]
    return tree


def _bind_remainder(node: ast.BinOp) -> None:
    """R reads a * b %% c as a * (b %% c). A left side that starts where the whole does has no brackets."""
    node.op, left = ast.Mod(), node.left
    if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mult | ast.Div) and left.col_offset == node.col_offset:
        node.left, node.op, node.right = left.left, left.op, ast.BinOp(left.right, node.op, node.right)


def written(tree: ast.expr) -> str:
    """Write a tree in the one spelling by which it is known, and which `tree_of` reads back."""
    tree = deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted(node.id)
    return ast.unparse(tree)
