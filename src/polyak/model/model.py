"""The result of a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.rows import Dense
from polyak.engine.threads import in_parallel
from polyak.errors import InputError
from polyak.features.dataset import Encoding, Roles
from polyak.features.load import encode
from polyak.features.matrix import MatrixEncoding, attach
from polyak.inference.error_bars import ErrorBars
from polyak.io.arrays import check_finite, is_by_columns
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.objective.problem import block_margins
from polyak.solvers.monitor import Record
from polyak.solvers.textbook.scaling import check_level

if TYPE_CHECKING:
    from polyak.model.summary import Summary
    from polyak.model.wald import WaldTest

_CACHED_VALUES = 50_000


@dataclass(kw_only=True, repr=False, eq=False)
class Model:
    loss: Loss
    encoding: Encoding
    theta: np.ndarray  # [output, intercept and then every encoded column]
    classes: np.ndarray | None
    l2: float | np.ndarray  # as used; passing these two back to `fit` gives the same model
    l1: float | np.ndarray
    has_intercept: bool
    references: np.ndarray  # encoded columns that are reference levels, and so not listed in `names` or `coef`
    aliased: np.ndarray  # encoded columns held at zero because earlier ones determine them
    separated: np.ndarray  # encoded columns whose optimum is infinite
    roles: dict[str, str | None]  # target, offset and exposure, if used: the column's name, or None for an array

    rows: int
    dropped: int  # rows left out for want of a target
    objective: float
    converged: bool
    gap: float  # (f − f*)/f*; NaN if the passes allowed no measurement
    certified: bool  # whether `gap` is a proved bound and not an estimate
    passes: float
    reason: str  # why the run stopped
    method: str
    history: np.recarray  # with fields passes, seconds, objective and gap
    details: dict[str, float] = field(default_factory=dict)  # such as the chosen step or the progressive loss
    notes: list[str] = field(default_factory=list)
    errors: ErrorBars | None = None
    why_no_errors: str = "they were not computed"  # empty if there are some

    @cached_property
    def shown(self) -> np.ndarray:
        """The encoded columns that `names` and `coef` list."""
        return np.delete(np.arange(self.encoding.width), self.references)

    @cached_property
    def names(self) -> list[str]:
        names = self.encoding.names()
        return [names[j] for j in self.shown] if len(self.references) else names

    @property
    def coef(self) -> np.ndarray:
        """One value for each of `names`; for softmax, a row of them for each class."""
        return self._like_coef(self.theta)

    @property
    def intercept(self) -> float | np.ndarray:
        return self._like_intercept(self.theta)

    @property
    def stderr(self) -> np.ndarray:
        """The standard errors of `coef`: NaN where there is no valid interval, for the reason that `summary` gives."""
        return self._like_coef(self._stderr)

    @property
    def intercept_stderr(self) -> float | np.ndarray:
        return self._like_intercept(self._stderr)

    @property
    def covariance(self) -> np.ndarray:
        """Of the intercept and then `coef`; for softmax, of one class after another. NaN where it is not known."""
        count, size = self.theta.shape
        listed = (np.arange(count)[:, None] * size + np.r_[0, self.shown + 1]).ravel()
        if self.errors is None or not self.errors.matrix.size:
            return np.broadcast_to(np.nan, (len(listed), len(listed)))  # a view, as a wide model's would not fit
        return self.errors.covariance()[np.ix_(listed, listed)]

    def intervals(self, level: float = 0.95) -> np.ndarray:
        """Confidence intervals for `coef`, with a last axis of (lower, upper)."""
        return self._like_coef(self.theta_intervals(level))

    def intercept_interval(self, level: float = 0.95) -> np.ndarray:
        bounds = self.theta_intervals(level)[:, 0]
        return bounds if len(bounds) > 1 else bounds[0]

    def theta_intervals(self, level: float) -> np.ndarray:
        check_level(level)
        reach = self._stderr * (self.errors.critical(level, self.errors.freedom) if self.errors else 1)
        return np.stack([self.theta - reach, self.theta + reach], axis=-1)

    def wald(self, hypothesis: Any, value: Any = 0.0) -> "WaldTest":
        """Test that some coefficients, or linear combinations of them, equal `value`.

        `hypothesis` is the name of a column or of a whole category, a mapping from names to their factors in a
        contrast, a list of such, or a matrix whose columns are those of `covariance`.
        """
        from polyak.model.wald import wald_test

        return wald_test(self, hypothesis, value)

    def predict_interval(self, data: Any, level: float = 0.95, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """Confidence intervals for the mean that `predict` gives, with a last axis of (lower, upper)."""
        from polyak.model.bands import Bands

        bands = Bands(self, level)
        batches = self.batches(data, Roles(offset=offset, exposure=exposure))
        return np.concatenate([bands.around(block, z) for block, _, z in batches])

    def set_errors(self, errors: ErrorBars | str) -> None:
        """Attach error bars, or the reason why there are none."""
        self.errors, self.why_no_errors = (None, errors) if isinstance(errors, str) else (errors, "")

    def require_errors(self, purpose: str, covariance: bool = False) -> ErrorBars:
        if self.errors is None:
            raise InputError(f"{purpose} needs error bars, and this model has none: {self.why_no_errors}")
        if covariance and not self.errors.matrix.size:
            raise InputError(f"{purpose} needs a covariance, and random scaling treats each coefficient alone")
        return self.errors

    def predict(self, data: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """The mean response: P(classes[1]) for logistic, a column for each class for softmax, the margin for hinges."""
        return to_means(self.loss, self.margins(data, offset, exposure))

    def classify(self, data: Any, offset: Any = None) -> np.ndarray:
        """The most likely label of each row."""
        if self.classes is None:
            raise InputError(f"a model with the {self.loss.name} loss has no classes; use predict")
        return self.classes[class_codes(self.margins(data, offset))]

    def margins(self, data: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """x·w + b + offset."""
        parts = [z for _, _, z in self.batches(data, Roles(offset=offset, exposure=exposure), with_rows=False)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def batches(
        self, data: Any, roles: Roles, with_rows: bool = True
    ) -> Iterator[tuple[Block, np.ndarray | None, np.ndarray]]:
        """Stream new data as (block, target as given, margins), in constant memory.

        Without `with_rows`, a block may have no columns.
        """
        completed = {name: self._as_fitted(name, getattr(roles, name)) for name in ("offset", "exposure")}
        roles = Roles(roles.target, roles.weights, **completed)
        if not with_rows and (z := self._by_columns(data)) is not None:
            block, target = attach(Dense(np.empty((len(z), 0))), roles)
            yield block, target, z + block.offsets if len(block.offsets) else z
            return
        # A kernel's encoding takes the rows of an inner one straight to margins, and never holds their features.
        inner, margins = getattr(self.encoding, "inner", self.encoding), getattr(self.encoding, "margins", _margins)
        for block, target in encode(inner, data, roles):
            z = margins(block, self.theta)
            if not np.isfinite(z).all():
                check_finite(block)
            yield block, target, z if len(self.theta) > 1 else z[:, 0]

    def score(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None, exposure: Any = None
    ) -> dict[str, float]:
        """Named metrics on new data. A table's target column is found by the name it had in the fit."""
        from polyak.model.metrics import score

        return score(self, data, Roles(self.roles.get("target") if y is None else y, weights, offset, exposure))

    def summary(self, level: float = 0.95, limit: int | None = 200) -> "Summary":
        """The table of coefficients. One with over `limit` lines shows its foremost; its data frame has them all."""
        from polyak.model.summary import Summary

        return Summary(self, level, limit)

    def plot(self, *others: "Model", labels: Sequence[str] | None = None) -> Any:
        """The gap against passes on log axes, for this run and any others on the same problem, as a figure."""
        from polyak.model.plots import plot_histories

        return plot_histories([self, *others], labels)

    def plot_coefficients(self, level: float = 0.95, limit: int = 40) -> Any:
        """The coefficients with their intervals, or the foremost `limit` of them, as a figure."""
        from polyak.model.plots import plot_coefficients

        return plot_coefficients(self.summary(level, limit))

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file that `polyak.load` reads. It replaces an existing one only once it is complete."""
        from polyak.model.store import save

        save(self, path)

    def __repr__(self) -> str:
        state = "converged" if self.converged else f"stopped: {self.reason}"
        return f"<polyak.Model: {self.loss.name}, {self.rows:,} rows, {len(self.shown):,} columns, {state}>"

    @property
    def _stderr(self) -> np.ndarray:
        return self.errors.stderr if self.errors else np.full(self.theta.shape, np.nan)

    def _like_coef(self, values: np.ndarray) -> np.ndarray:
        listed = values[:, 1:][:, self.shown] if len(self.references) else values[:, 1:]
        return listed if len(listed) > 1 else listed[0]

    def _like_intercept(self, values: np.ndarray) -> float | np.ndarray:
        return values[:, 0] if len(values) > 1 else float(values[0, 0])

    def _by_columns(self, data: Any) -> np.ndarray | None:
        """The margins of a matrix stored by columns, which would take longer to turn into rows than to multiply."""
        plain = isinstance(self.encoding, MatrixEncoding)
        if not (plain and is_by_columns(data) and data.shape[1] == self.encoding.width):
            return None
        with np.errstate(all="ignore"):
            z = data @ self.coef.T + self.intercept
        return z if np.isfinite(z).all() else None

    def _as_fitted(self, role: str, given: Any) -> Any:
        """An offset or exposure is needed for new data exactly when the fit had one."""
        if given is None and role in self.roles:
            if self.roles[role] is None:
                raise InputError(f"the model was fitted with an {role}, so pass `{role}` for the new rows too")
            return self.roles[role]
        if given is not None and role == "exposure" and not self.loss.log_link:
            raise InputError(f"`exposure` needs a log link, but the loss is {self.loss.name}")
        if given is not None and len(self.theta) > 1:
            raise InputError("one `offset` for all classes would cancel out of the softmax")
        return given


def _margins(block: Block, theta: np.ndarray) -> np.ndarray:
    parts = list(in_parallel(lambda part: block_margins(part, theta), MemorySource(block).blocks()))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def to_means(loss: Loss, z: np.ndarray) -> np.ndarray:
    """Turn margins into predictions in place, a cacheful at a time."""

    def convert(part: np.ndarray) -> None:
        part[:] = loss.mean(part)

    list(in_parallel(convert, np.array_split(z, 1 + z.size // _CACHED_VALUES) if z.size > _CACHED_VALUES else [z]))
    return z


def class_codes(margins: np.ndarray) -> np.ndarray:
    return margins.argmax(axis=1) if margins.ndim == 2 else (margins > 0).astype(np.intp)


def history_of(records: Any) -> np.recarray:
    table = np.array(records, np.float64).reshape(-1, len(Record._fields))
    return table.view([(name, np.float64) for name in Record._fields])[:, 0].view(np.recarray)
