"""What a fit found, as plain data. Predictions, summaries, tests, plots and files are all made from this record."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from polyak.engine.loss import Loss
from polyak.errors import InputError, check_level
from polyak.features.dataset import Encoding
from polyak.features.kernels.expansion import Expansion
from polyak.features.narrowing import NarrowedEncoding, whole_of
from polyak.inference.anytime import anytime_critical
from polyak.inference.error_bars import ErrorBars

HISTORY = np.dtype([(name, np.float64) for name in ("passes", "seconds", "objective", "gap")])


@dataclass(kw_only=True, frozen=True)
class Likelihood:
    """Sums over the rows of a fit, for a loss that has a deviance."""

    deviance: float
    null_deviance: float
    saturated: float  # the part of the log-likelihood that involves neither the fitted means nor a dispersion
    observations: float
    pearson: float  # for the gamma and Tweedie losses; otherwise NaN
    fingerprint: list[float]  # the sums of the weights, the squared targets and the targets, which tell rows apart
    offsets: float  # their weighted sum, or that of the exposures, which tells one offset from another
    clustered: bool
    reweighted: bool  # whether weights do not count observations, or a law's targets do not count events


@dataclass(kw_only=True, repr=False, eq=False)
class Fitted:
    """The record of a fit, with its estimates laid out as the user sees them. `Model` adds the actions."""

    loss: Loss
    encoding: Encoding
    theta: np.ndarray  # [output, intercept and then every encoded column]
    classes: np.ndarray | None
    l2: float | np.ndarray  # as used; passing these two back to `fit` gives the same model
    l1: float | np.ndarray
    has_intercept: bool
    bounded: bool = False  # whether the coefficients had bounds
    references: np.ndarray  # encoded columns that are reference levels, and so not listed in `names` or `coef`
    aliased: np.ndarray  # encoded columns held at zero because others determine them
    # Those columns and the others in their dependencies, whose coefficients would change if another were held instead.
    dependent: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    separated: np.ndarray  # encoded columns whose optimum is infinite, and which a weak prior keeps finite
    roles: dict[str, str | None]  # target, offset, exposure and named weights: the column, or None for an array
    weighting: str = ""  # the kinds of weights that the rows had, in words
    # If theta is that of the complete rows: the columns that only other rows had, and what predicts a row with one.
    gap_columns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    gap_theta: np.ndarray | None = None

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
    plan: list[str] = field(default_factory=list)  # each solver that ran, and why
    details: dict[str, float] = field(default_factory=dict)  # such as the chosen step or the progressive loss
    shrinkage: dict[str, dict[str, float]] = field(default_factory=dict)  # df, sd and p of each s() and re() term
    absorbed: dict[str, int] = field(default_factory=dict)  # the df of each term behind the formula's |
    notes: list[str] = field(default_factory=list)
    # Of the summed loss, for the columns less `centre`: what a stream needs in order to go on. See `api/start.py`.
    curvature: np.ndarray | None = None
    centre: np.ndarray | None = None
    likelihood: Likelihood | None = None
    errors: ErrorBars | None = None
    why_no_errors: str = "they were not computed"  # empty if there are some

    @cached_property
    def shown(self) -> np.ndarray:
        """The encoded columns that `names` and `coef` list. Absorbed levels are left to `effects`."""
        listed = np.ones(self.encoding.width, bool)
        listed[self.references] = False
        for category in self.encoding.categories if self.absorbed else ():
            listed[category.start : category.stop] &= not category.absorbed
        return np.flatnonzero(listed)

    @cached_property
    def names(self) -> list[str]:
        names = whole_of(self.encoding).names()
        return [names[j] for j in self.shown] if len(self.shown) < self.encoding.width else names

    @property
    def formula(self) -> str | None:
        """What was fitted, whoever chose it. It is None for a matrix, whose columns have no names."""
        encoding = self.encoding.inner if isinstance(self.encoding, Expansion) else self.encoding
        return encoding.formula(self.roles.get("target"), self.has_intercept)

    @cached_property
    def estimated(self) -> np.ndarray:
        """Mark the encoded columns that are not held at zero by construction."""
        marks = np.ones(self.encoding.width, bool)
        marks[np.r_[self.references, self.aliased, self.gap_columns].astype(np.intp)] = False
        return marks

    @cached_property
    def column_df(self) -> np.ndarray:
        """Each encoded column's degrees of freedom: NaN under a ridge. A shrunk or absorbed term's first has all."""
        counts = self.estimated * max(len(self.theta) - 1.0, 1.0)
        if np.any(self.l1) or np.any(self.l2):  # then even the references of exempt terms are listed, at zero
            counts *= self.theta[:, 1:].any(axis=0)
        counts = np.where(np.asarray(self.l1) > 0, np.count_nonzero(self.theta[:, 1:], axis=0), counts)
        counts[self.estimated & (np.asarray(self.l2) > 0)] = np.nan
        known = self.absorbed | {label: term["df"] for label, term in self.shrinkage.items()}
        for term in self.encoding.term_spans() if known else ():
            if term.label in known:
                counts[term.span.start : term.span.stop], counts[term.span.start] = 0, known[term.label]
        return counts

    def refuse_kernel(self, purpose: str) -> None:
        if self.has_kernel:
            raise InputError(f"{purpose} is for models that are a sum of terms, and a kernel mixes all the columns")

    @property
    def has_kernel(self) -> bool:
        return isinstance(self.encoding, Expansion)

    @property
    def coef(self) -> np.ndarray:
        """One value for each of `names`; for softmax, a row of them for each class."""
        return self._like_coef(self.theta, 0.0)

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
        """The covariance of the intercept and then `coef`, class by class for softmax. It is NaN where unknown."""
        count, size = self.theta.shape
        listed = (np.arange(count)[:, None] * size + np.r_[0, self.shown + 1]).ravel()
        if self.errors is None or not len(self.errors.root):
            return np.broadcast_to(np.nan, (len(listed), len(listed)))  # a view, as a wide model's would not fit
        return self.errors.covariance(listed)

    def intervals(self, level: float = 0.95, *, anytime: bool = False) -> np.ndarray:
        """Return confidence intervals for `coef`, with a last axis of (lower, upper).

        With `anytime`, each holds at this level however often it is looked at as rows are added.
        """
        return self._like_coef(self.theta_intervals(level, anytime))

    def intercept_interval(self, level: float = 0.95, *, anytime: bool = False) -> np.ndarray:
        bounds = self.theta_intervals(level, anytime)[:, 0]
        return bounds if len(bounds) > 1 else bounds[0]

    def theta_intervals(self, level: float, anytime: bool = False) -> np.ndarray:
        check_level(level)
        if anytime and "half_life" in self.details:
            raise InputError("anytime intervals are for one fixed truth, so they cannot be had with a `half_life`")
        bars, reach = self.errors, self._stderr
        if bars and anytime:
            observations = self.details.get("total_weight", self.rows) if "frequency" in self.weighting else self.rows
            reach = reach * np.where(reach > 0, anytime_critical(bars, level, observations), 1)
        elif bars:
            reach = reach * bars.critical(level, bars.df)
        return np.stack([self.theta - reach, self.theta + reach], axis=-1)

    def set_errors(self, errors: ErrorBars | str) -> None:
        """Attach error bars, or the reason why there are none."""
        self.errors, self.why_no_errors = (None, errors) if isinstance(errors, str) else (errors, "")

    def require_errors(self, purpose: str, covariance: bool = False) -> ErrorBars:
        if self.errors is None:
            raise InputError(f"{purpose} needs error bars, and this model has none: {self.why_no_errors}")
        if covariance and not len(self.errors.root):
            raise InputError(f"{purpose} needs a covariance, and random scaling treats each coefficient alone")
        return self.errors

    @property
    def _stderr(self) -> np.ndarray:
        return self.errors.stderr if self.errors else np.full(self.theta.shape, np.nan)

    def _like_coef(self, values: np.ndarray, if_empty: float = np.nan) -> np.ndarray:
        listed = values[:, 1:][:, self.shown] if len(self.references) or self.absorbed else values[:, 1:]
        if isinstance(self.encoding, NarrowedEncoding):
            listed = self.encoding.spread(listed, if_empty)
        return listed if len(listed) > 1 else listed[0]

    def _like_intercept(self, values: np.ndarray) -> float | np.ndarray:
        return values[:, 0] if len(values) > 1 else float(values[0, 0])


def history_of(records: Any) -> np.recarray:
    """Turn rows of (passes, seconds, objective, gap) into a table with those fields."""
    table = np.array(records, np.float64, order="C").reshape(-1, len(HISTORY.names or ()))
    return np.recarray(len(table), HISTORY, buf=table.data)
