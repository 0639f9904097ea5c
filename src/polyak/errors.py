"""The errors and warnings that polyak raises on purpose."""

import re
from importlib import import_module
from numbers import Real
from types import ModuleType


class PolyakError(Exception):
    """A failure that the user can act on. The command line prints these without a traceback."""


class InputError(PolyakError, ValueError):
    """The data or the options cannot be used as given."""


class DivergenceError(PolyakError, ArithmeticError):
    """The iterates blew up, so there is no model to return."""


class MissingExtraError(PolyakError, ImportError):
    """A feature needs an optional package."""


class ConvergenceWarning(UserWarning):
    """A fit that was meant to reach its tolerance stopped short of it."""


class UnseenLevelWarning(UserWarning):
    """New data has levels that the fit never saw."""


class UnusualValueWarning(UserWarning):
    """New data has gaps where the fit had none, or numbers far outside its range."""


class SkippedDataWarning(UserWarning):
    """Files, sheets or rows of new data were passed over, though they may hold data."""


def check_level(level: object) -> None:
    """Refuse a confidence level that is not a probability."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise InputError(f"the level must lie between 0 and 1, such as 0.95, not {level!r}")


def formula_hint(name: str) -> str:
    """End a message about a missing column or file, if its name looks like a formula."""
    is_formula = re.search(r"\s~|~\s|^[^/\\]+~[^/\\]+$", name)
    return f"; for a formula, write formula={name!r:.200}, or --formula on the command line" if is_formula else ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or name the extra that provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs the package {error.name}: install polyak with its `{extra}` extra, "
            f"as in pip install '.[{extra}]'"
        ) from error
