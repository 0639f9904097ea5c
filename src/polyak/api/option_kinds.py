"""The kinds of value that options take. The command line's help reads this file, so it imports nothing heavy."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from os import PathLike
from typing import Any, NamedTuple

_MOST_WAYS = 3  # a longer list under `cluster` has a label for each row


class ValueKind(NamedTuple):
    word: str  # what the command line calls such a value, which also decides how it reads one
    expected: str  # this completes "`option` must be"
    accepts: Callable[[Any], bool] = lambda value: True  # what only the data can show is checked when it is read
    tidy: Callable[[Any], Any] = lambda value: value


def choice(*words: str) -> ValueKind:
    return ValueKind("NAME", f"one of {', '.join(words)}", lambda value: isinstance(value, str) and value in words)


def whole(least: int) -> ValueKind:
    def accepts(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least

    return ValueKind("N", f"a whole number of at least {least}", accepts, int)


def _is_loss(value: Any) -> bool:
    from polyak.engine.losses import LOSSES, Loss

    return value in LOSSES if isinstance(value, str) else isinstance(value, Loss)


def _as_model(value: Any) -> Any:
    from polyak.model.model import Model
    from polyak.model.store import restore

    return restore(Model, value) if isinstance(value, str | PathLike) else getattr(value, "model", value)


def _is_method(value: Any) -> bool:
    from polyak.solvers.textbook.settings import METHODS, Method

    return value in ("auto", "diagonal", *METHODS) if isinstance(value, str) else isinstance(value, Method)


def _is_penalty(value: Any) -> bool:
    if isinstance(value, Real):
        return 0 <= float(value) < math.inf
    return value == "auto" if isinstance(value, str) else True


def _is_half_life(value: Any) -> bool:
    if isinstance(value, Real) and not isinstance(value, bool):
        return 1 <= float(value) < math.inf
    return isinstance(value, str) and value == "auto"


def _is_switch(value: Any) -> bool:
    import numpy as np

    return isinstance(value, bool | np.bool_)


def _is_name_or_list(value: Any) -> bool:
    return isinstance(value, Iterable | Real) and not isinstance(value, bytes | Mapping)


def _as_name(value: Any) -> Any:
    """pandas lets whole numbers name columns, which are known here by their text."""
    return str(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


def _are_ways(value: Any) -> bool:
    """Tell a list of clusterings from a list of the rows' clusters."""
    if not isinstance(value, list | tuple) or len(value) > _MOST_WAYS:
        return False
    return all(isinstance(way, str) or hasattr(way, "__len__") for way in value)


def _as_ways(value: Any) -> Any:
    """Two clusterings become a tuple, and nothing else is one."""
    if not _are_ways(value):
        return list(value) if isinstance(value, tuple) else _as_name(value)
    return tuple(value) if len(value) == 2 else value[0]


def _as_pairs(value: Any) -> Any:
    return [tuple(map(_as_name, pair)) if isinstance(pair, list | tuple) else pair for pair in value] or ()


def _as_names(value: Any) -> list[str]:
    return [str(value)] if isinstance(value, str | Real) else list(map(str, value))


_LOSSES = (
    "squared, logistic, binomial, softmax, poisson, gamma, tweedie, huber, quantile, hinge, squared_hinge, "
    "ridged_logistic"
)
_METHODS = "auto, sgd, momentum, gradient_averaging, adagrad, sag, saga"

LOSS = ValueKind("NAME", f"one of {_LOSSES}, or an object such as Quantile(0.9)", _is_loss)
METHOD = ValueKind("NAME", f"one of {_METHODS}, or an object such as SGD(step=0.1)", _is_method)
KERNEL = ValueKind("NAME", "one of rbf, laplacian, matern, polynomial, linear, or an object such as RBF(1.0)")
PENALTY = ValueKind("PENALTY", 'a number that is not negative, a vector, a mapping by column, or "auto"', _is_penalty)
BOUND = ValueKind("BOUND", "a number, a vector, or a mapping by column")
CLASS_WEIGHTS = ValueKind("WEIGHTS", 'a mapping by label, or "balanced"')
PER_ROW = ValueKind("COLUMN", "an array or a column's name", tidy=_as_name)
CLUSTERS = ValueKind(
    "COLUMNS",
    "an array or a column's name, or a list of two",
    lambda value: not _are_ways(value) or len(value) in (1, 2),
    _as_ways,
)
PER_ROW_OR_NUMBER = ValueKind("COLUMN|NUMBER", "an array, a column's name or a number")
COLUMNS = ValueKind("COLUMNS", "a list of columns' names", _is_name_or_list, _as_names)
COLUMNS_OR_POSITIONS = ValueKind("COLUMNS", "a list of columns' names or positions")
PAIRS = ValueKind("A:B", "a list of pairs of columns' names", lambda value: isinstance(value, Iterable), _as_pairs)
WORDS = ValueKind("WORDS", "a list of words", _is_name_or_list, _as_names)
TEXT = ValueKind("TEXT", "text", lambda value: isinstance(value, str))
FORMULA = ValueKind("FORMULA", "text", TEXT.accepts)
MARK = ValueKind("MARK", '"." or ","', choice(".", ",").accepts)
SWITCH = ValueKind("", "True or False", _is_switch, bool)
POSITIVE = ValueKind(
    "NUMBER", "a positive number", lambda value: isinstance(value, Real) and 0 < float(value) < math.inf
)
HALF_LIFE = ValueKind("ROWS", 'a number of rows that is at least 1, or "auto"', _is_half_life)
DATA = ValueKind("FILE", "a table, files, or a pair (X, y)")
FILE = ValueKind("FILE", "a path", lambda value: isinstance(value, str | PathLike))
MODEL = ValueKind("MODEL", "a model, its file, a learner, or an array", tidy=_as_model)
CLIENT = ValueKind("ADDRESS", "a Dask client")
