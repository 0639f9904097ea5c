"""Every option, declared once. The signatures, the help, the flags and the estimators' parameters all follow from here.

The command line's help reads this file, so it imports nothing heavy until a fit needs it.
"""
# ruff: noqa: RUF009  (each call among the defaults returns a `field`)

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from polyak.api import option_kinds as kinds
from polyak.api.combinations import ALL_ROWS, STREAMS, THEOREMS, Face, conflict, parsed
from polyak.api.spelling import refuse_unknown, value_hint
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.engine.loss import Loss
    from polyak.features.dataset import Roles
    from polyak.solvers.textbook.settings import Method

F = TypeVar("F", bound=Callable[..., Any])

SECTIONS = ("Columns", "Text files", "Objective", "Error bars", "Method", "Kernel", "Run")
_WIDTH = 80  # of the lines that `help` shows


class Option(NamedTuple):
    section: str
    default: Any
    kind: kinds.ValueKind
    help: str
    faces: Collection[Face] = ALL_ROWS  # the others refuse it


def _declare(*details: Any) -> Any:
    option = Option(*details)
    return field(default=option.default, metadata={"option": option})


_column, _file, _objective, _errors, _method, _kernel, _run = (partial(_declare, section) for section in SECTIONS)
_ALL, _FIT, _FIT_AND_PATH = tuple(Face), (Face.FIT,), (Face.FIT, Face.PATH)
_ALL_BUT_ONLINE, _ALL_BUT_PARTIAL_FIT = (*ALL_ROWS, Face.PARTIAL_FIT), (*ALL_ROWS, Face.STREAM)


@dataclass(kw_only=True, repr=False, eq=False)
class Parameters:
    """The options that are not tied to particular rows or files, which the scikit-learn estimators inherit."""

    formula: str | None = _column(
        None, kinds.FORMULA, 'The model, such as "log(price) ~ area * C(hood)". It is exact.', _ALL_BUT_PARTIAL_FIT
    )
    smooth: bool = _column(
        False, kinds.SWITCH, "Fit a curve for each number, shrink each category, and add pairs that help."
    )
    drop: Sequence[str] = _column((), kinds.COLUMNS, "Columns to leave out.", _ALL)
    categorical: Sequence[str] = _column(
        (), kinds.COLUMNS, "Columns to read as categories, even if they hold numbers.", _ALL
    )
    numeric: Sequence[str] = _column((), kinds.COLUMNS, "Columns to read as numbers; other text is a gap.", _ALL)
    interactions: Sequence[tuple[str, str]] = _column(
        (), kinds.PAIRS, "Pairs of columns whose products to add.", _ALL_BUT_PARTIAL_FIT
    )
    hash_bits: int | None = _column(None, kinds.whole(1), "Hash each category to a number of this many bits.", _ALL)
    missing: str = _column("auto", kinds.choice("auto", "drop", "fill", "error"), "What to do with gaps in numbers.")
    decimal: str | None = _column(None, kinds.MARK, "The decimal mark in text; by default it is found.", _ALL)
    na_values: Sequence[str] | None = _column(None, kinds.WORDS, "The words that mean a gap.", _ALL)
    date_format: str | None = _column(None, kinds.TEXT, "How dates are written, such as %d/%m/%Y.", _ALL)

    loss: "str | Loss | None" = _objective(
        None, kinds.LOSS, "What to minimise; by default chosen from the target.", _ALL
    )
    l2: Any = _objective(
        None, kinds.PENALTY, "The ridge; by default none, or cross-validated if the data is wide.", _ALL
    )
    l1: Any = _objective(None, kinds.PENALTY, "The lasso. Giving one penalty makes the other 0.", _ALL)
    exempt: Sequence[str | int] = _objective((), kinds.COLUMNS_OR_POSITIONS, "Columns that no penalty touches.")
    lower: Any = _objective(None, kinds.BOUND, "The least value of the coefficients.", _FIT_AND_PATH)
    upper: Any = _objective(None, kinds.BOUND, "The greatest value of the coefficients.", _FIT_AND_PATH)
    intercept: bool = _objective(True, kinds.SWITCH, "Fit an intercept, which is never penalised.", _ALL)

    inference: str | None = _errors(
        "auto",
        kinds.choice("auto", "robust", "hc0", "cr1", "classical", "random_scaling"),
        "The kind of error bars, or none. By default they are robust, where valid and affordable.",
        (Face.FIT, Face.PARTIAL_FIT),
    )
    weight_kind: str = _errors(
        "sampling", kinds.choice("sampling", "frequency"), "A frequency counts identical rows.", _FIT_AND_PATH
    )

    method: "str | Method" = _method(
        "auto", kinds.METHOD, "The optimiser. The default needs no learning rate.", (Face.FIT, *THEOREMS, *STREAMS)
    )
    passes: int | None = _method(None, kinds.whole(1), "The most reads of the data.", (Face.FIT, Face.GUARANTEE))

    kernel: Any = _kernel(None, kinds.KERNEL, "This makes a model that is not linear.", (Face.FIT, Face.STREAM))
    device: str = _kernel("cpu", kinds.choice("cpu", "cuda"), "Where a kernel model is fitted.", _FIT)

    tol: float | None = _run(
        None,
        kinds.POSITIVE,
        "Stop once (f - f*)/f* is at most this; 1e-6 by default for a linear model.",
        _FIT_AND_PATH,
    )
    seed: int = _run(0, kinds.whole(0), "The seed of every random choice.", _ALL_BUT_ONLINE)
    threads: int | None = _run(
        None, kinds.whole(1), "The most threads to use; by default OMP_NUM_THREADS, or every core.", _ALL_BUT_ONLINE
    )
    progress: bool | None = _run(None, kinds.SWITCH, "Show a bar on standard error; by default, on a terminal.")


@dataclass(kw_only=True, eq=False)
class Options(Parameters):
    """All the options of a call. `Options.of` checks them."""

    target: Any = _column(None, kinds.PER_ROW, "What to predict.")
    weights: Any = _column(None, kinds.PER_ROW, "A weight for each row.")
    offset: Any = _column(None, kinds.PER_ROW_OR_NUMBER, "This is added to each row's margin.")
    exposure: Any = _column(None, kinds.PER_ROW_OR_NUMBER, "This multiplies each row's mean, under a log link.")
    separator: str | None = _file(None, kinds.TEXT, "The character between fields; by default it is found.")
    encoding: str | None = _file(None, kinds.TEXT, "The encoding, such as latin-1; UTF-8 by default.")
    header: bool | None = _file(None, kinds.SWITCH, "The first line names the columns; by default this is found.")
    class_weight: Mapping[Any, float] | str | None = _objective(
        None, kinds.CLASS_WEIGHTS, "A weight for each class.", _ALL_BUT_ONLINE
    )
    validation: Any = _objective(
        None, kinds.DATA, "Choose penalties by the loss on these rows, such as a later period.", _FIT_AND_PATH
    )
    cluster: Any = _errors(None, kinds.CLUSTERS, "Groups of rows whose errors are related, in one way or two.", _FIT)
    start: Any = _method(
        None,
        kinds.MODEL,
        "An earlier model, matched by the names of its terms and levels. A stream adds to what it knows; a fit only "
        "sets out from its coefficients, or from an array.",
        (Face.FIT, Face.STREAM),
    )
    half_life: float | str | None = _method(
        None, kinds.HALF_LIFE, "Follow a drift: a row's weight halves with each so many later rows.", (Face.STREAM,)
    )
    checkpoint: str | PathLike[str] | None = _method(
        None, kinds.FILE, "Keep the run's state here, so that the same call resumes if it was stopped.", _FIT
    )
    client: Any = _run(None, kinds.CLIENT, "A Dask cluster, whose workers then read and hold the rows.")

    @classmethod
    def of(cls, y: Any, given: Mapping[str, Any], face: Face = Face.FIT) -> "Options":
        """Check each option's name and value, and that this face can honour them together."""
        refuse_unknown(given, list(OPTIONS))
        if y is not None and given.get("target") is not None:
            raise InputError("give the target once: either y or `target`")
        chosen = {name: _checked(name, value) for name, value in changed(given).items()}
        if reason := refusal(chosen, face):
            raise InputError(reason)
        return cls(**_with_formula(chosen | ({} if y is None else {"target": y})))

    @property
    def roles(self) -> "Roles":
        from polyak.features.dataset import Roles

        given = {role.name: getattr(self, role.name) for role in fields(Roles) if role.name in OPTIONS}
        if isinstance(self.cluster, tuple):
            given["cluster"], given["second_cluster"] = self.cluster
        given["formula"] = None if self.formula is None else parsed(self.formula)
        return Roles(**given)

    @property
    def may_add_ridge(self) -> bool:
        """A penalty that was given stands, and a formula is exact."""
        return self.l1 is None and self.l2 is None and self.formula is None

    @property
    def stochastic(self) -> "Method | None":
        """The textbook method to run, or None for the automatic choice."""
        from polyak.solvers.textbook.settings import named_method

        if not isinstance(self.method, str):
            return self.method
        return None if self.method == "auto" else named_method(self.method)


OPTIONS: dict[str, Option] = {entry.name: entry.metadata["option"] for entry in fields(Options)}


def taken_by(face: Face) -> dict[str, Option]:
    """Return the options that a face takes, section by section."""
    taken = ((name, option) for name, option in OPTIONS.items() if face in option.faces)
    return dict(sorted(taken, key=lambda entry: (SECTIONS.index(entry[1].section), entry[0] != "target")))


def changed(given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options that only repeat their defaults. None or an empty list is no list of columns."""

    def is_default(value: Any, default: Any) -> bool:
        if default == ():
            return value is None or (isinstance(value, Sized) and not isinstance(value, str) and not len(value))
        return type(value) is type(default) and value == default

    return {name: value for name, value in given.items() if not is_default(value, OPTIONS[name].default)}


def refusal(chosen: Mapping[str, Any], face: Face) -> str | None:
    """Say why a face cannot honour these options, which differ from their defaults. Return None if it can."""
    if reason := conflict(chosen, face):
        return reason
    for name, value in chosen.items():
        turned_off = value is None or (name == "progress" and not value)
        if not (face in OPTIONS[name].faces or turned_off):
            return f"`{name}` does not apply to {face}, only to {' or '.join(OPTIONS[name].faces)}"
    return None


def _checked(name: str, value: Any) -> Any:
    kind = OPTIONS[name].kind
    if not (kind.accepts(value) or (name == "inference" and value is None)):
        raise InputError(f"`{name}` must be {kind.expected}, not {value!r:.80}{value_hint(value, kind.accepts)}")
    return kind.tidy(value)


def _with_formula(chosen: dict[str, Any]) -> dict[str, Any]:
    """Set the options that a formula states: the target, the intercept, and the columns that it gives only to C()."""
    if "formula" not in chosen:
        return chosen
    formula = parsed(chosen["formula"])
    if formula.response and "target" in chosen:
        raise InputError(f"give the target once: the formula already has {formula.response.label} on its left side")
    if both := set(chosen.get("drop", ())).intersection(formula.columns):
        raise InputError(f"column {min(both)!r} is listed under `drop`, but the formula uses it")
    return chosen | {
        "target": formula.response.name if formula.response else chosen.get("target"),
        "intercept": formula.intercept and chosen.get("intercept", True),
        "categorical": [*chosen.get("categorical", ()), *formula.categorical],
    }


def takes_options(face: Face) -> Callable[[F], F]:
    """Spell out the `**options` of a function or class in its signature and docstring, for `help` and completion."""

    def document(function: F) -> F:
        call = partial(function.__init__, None) if inspect.isclass(function) else function
        signature, lines = inspect.signature(call), []
        parameters = {name: own for name, own in signature.parameters.items() if own.kind != own.VAR_KEYWORD}
        for name, option in taken_by(face).items():
            parameters.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default))
            lines += [] if option.section in lines else ["", option.section]
            lines += textwrap.wrap(f"{name} ({option.kind.expected}): {option.help}", _WIDTH, subsequent_indent="    ")
        function.__signature__ = signature.replace(parameters=[*parameters.values()])  # type: ignore[attr-defined]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *lines])
        return function

    return document


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def one_of(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")
