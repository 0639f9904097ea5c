"""Every option of a fit, with its default and its checks."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from os import PathLike
from typing import Any

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import LOSSES
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.solvers.textbook.settings import METHODS, Method, named_method


class UnknownOptionError(InputError, TypeError):
    """A keyword that no option has."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The objective

    loss: squared, logistic, softmax, poisson, gamma, tweedie, huber, quantile, hinge, squared_hinge, or a loss object
        such as Quantile(0.9). By default, logistic or softmax for labels and squared for measurements.
    l2, l1: a number, a vector, a mapping from column names, or "auto" to cross-validate. Giving one makes the other
        0. With neither, a narrow problem is unpenalised, and a wide or separable one gets l2="auto".
    exempt: columns, by name or position, that no penalty touches.
    lower, upper: bounds on the coefficients, in the same forms as l2. lower=0 makes them all non-negative.
    intercept: whether to fit one. It is never penalised.
    weights, offset, exposure: an array or a column name. Exposure multiplies the mean under a log link.
    class_weight: a mapping from label to weight, or "balanced".
    kernel: rbf, laplacian, matern, polynomial, linear, or a kernel object, for a model that is not linear.

    Error bars

    inference: robust, hc0, cr1, classical, random_scaling, or None. By default robust, where valid and affordable.
    weight_kind: "sampling", or "frequency" if a weight counts identical observations.
    cluster: an array or a column name that groups rows whose errors are related.

    Tables and files

    target: the column to predict.
    drop, categorical, numeric: columns to leave out, or whose kind to set.
    interactions: pairs of columns whose products to add.
    hash_bits: hash each category into at most 2^hash_bits columns.
    missing: what to do with gaps in numbers: auto, drop, fill or error.
    separator, decimal, encoding, header, na_values, date_format: how text is read, in place of what would be found.

    The run

    method: auto, sgd, momentum, gradient_averaging, adagrad, sag, saga, or a method object such as SGD(step=0.1).
    tol: stop once (f − f*)/f* is at most this. By default 1e-6, and in an unpenalised fit every coefficient is also
        within 0.05 standard errors of the optimum. A kernel model on many rows stops sooner by default.
    passes: the most reads of the data.
    start: a model with the same columns to start from.
    checkpoint: a file that holds the run's state, from which the same call resumes if it was interrupted.
    seed: for every random choice.
    threads: a cap on our threads and BLAS's; all cores by default.
    progress: whether to show a bar on standard error; by default, if that is a terminal.
    device: "cpu", or "cuda" for a kernel model.
    client: a Dask client, whose workers then hold the rows.
    """

    loss: str | Loss | None = None
    l2: Any = None
    l1: Any = None
    exempt: Sequence[str | int] = ()
    lower: Any = None
    upper: Any = None
    intercept: bool = True
    weights: Any = None
    offset: Any = None
    exposure: Any = None
    class_weight: Mapping[Any, float] | str | None = None
    kernel: Any = None

    inference: str | None = "auto"
    weight_kind: str = "sampling"
    cluster: Any = None

    target: Any = None
    drop: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    interactions: Sequence[tuple[str, str]] = ()
    hash_bits: int | None = None
    missing: str = "auto"
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    na_values: Sequence[str] | None = None
    date_format: str | None = None

    method: str | Method = "auto"
    tol: float | None = None
    passes: int | None = None
    start: Any = None
    checkpoint: str | PathLike[str] | None = None
    seed: int = 0
    threads: int | None = None
    progress: bool | None = None
    device: str = "cpu"
    client: Any = None

    @classmethod
    def of(cls, y: Any, given: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise UnknownOptionError(f"there is no option `{name}`{suggestion(name, known)}")
        if y is not None and given.get("target") is not None:
            raise InputError("give the target once: either y or `target`")
        return cls(**{**given, "target": given.get("target") if y is None else y})

    def __post_init__(self) -> None:
        if not isinstance(self.loss, Loss | None):
            one_of("loss", self.loss, LOSSES)
        if not isinstance(self.method, Method):
            one_of("method", self.method, ["auto", *METHODS])
        if self.inference is not None:
            one_of("inference", self.inference, ["auto", "robust", "hc0", "cr1", "classical", "random_scaling"])
        one_of("weight_kind", self.weight_kind, ["sampling", "frequency"])
        one_of("missing", self.missing, ["auto", "drop", "fill", "error"])
        if self.decimal is not None:
            one_of("decimal", self.decimal, [".", ","])
        if isinstance(self.na_values, str):
            object.__setattr__(self, "na_values", [self.na_values])
        if self.separator is not None and not (isinstance(self.separator, str) and len(self.separator.encode()) == 1):
            raise InputError(f"`separator` must be one ASCII character, not {self.separator!r}")
        one_of("device", self.device, ["cpu", "cuda"])
        if self.device != "cpu" and self.kernel is None:
            raise InputError("only kernel models run on a GPU; a linear fit is bound by reading the rows")
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 < self.tol < np.inf):
            raise InputError(f"`tol` must be a positive number, not {self.tol!r}")
        for name, least in (("passes", 1), ("threads", 1), ("seed", 0)):
            value = getattr(self, name)
            if not ((isinstance(value, Integral) and int(value) >= least) or (value is None and least)):
                raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}")
        for name, allowed in (
            ("intercept", (True, False)),
            ("progress", (True, False, None)),
            ("header", (True, False, None)),
        ):
            if not isinstance(getattr(self, name), bool | np.bool_ | None) or getattr(self, name) not in allowed:
                raise InputError(f"`{name}` must be True or False, not {getattr(self, name)!r}")
        if is_auto(self.l1) and is_auto(self.l2):
            raise InputError('only one of `l1` and `l2` can be "auto"; give the other a number')

    @property
    def roles(self) -> Roles:
        shared = {field.name for field in fields(Roles)} & {field.name for field in fields(self)}
        return Roles(**{name: getattr(self, name) for name in shared if getattr(self, name) is not None})

    @property
    def stochastic(self) -> Method | None:
        """The textbook method to run, or None for the automatic choice."""
        if isinstance(self.method, Method):
            return self.method
        return None if self.method == "auto" else named_method(self.method)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def one_of(name: str, value: Any, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}")


def suggestion(word: Any, choices: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(word), choices[:5000], 1)
    return f"; did you mean {close[0]!r}?" if close else ""
