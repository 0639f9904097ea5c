"""Wald tests of linear hypotheses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyak.errors import InputError
from polyak.inference.error_bars import ErrorBars
from polyak.model.fitted import Fitted
from polyak.model.text import listing, p_text

_FEWEST = 4  # degrees of freedom below which one level's heavy tails would drown the test of its whole category


@dataclass(frozen=True, eq=False)
class WaldTest:
    statistic: float  # chi-squared in a large sample
    df: int  # independent restrictions
    p: float  # of statistic/df under the F law with df and `freedom` degrees of freedom
    freedom: float
    estimate: np.ndarray  # of each contrast
    stderr: np.ndarray
    left_out: tuple[str, ...] = ()  # levels of a category that have too little support to take part

    def __repr__(self) -> str:
        text = f"Wald statistic {self.statistic:.4g} on {self.df} df, p {p_text(self.p, '= ')}"
        if len(self.estimate) == 1:
            text += f" (estimate {self.estimate[0]:.5g}, standard error {self.stderr[0]:.3g})"
        return text + (f"; left out for too little support: {listing(self.left_out)}" if self.left_out else "")


def wald_test(model: Fitted, hypothesis: Any, value: Any) -> WaldTest:
    from scipy.special import chdtrc, fdtrc

    bars = model.require_errors("a Wald test", covariance=True)
    contrasts, left_out = _Contrasts(model, bars).of(hypothesis)
    try:
        goal = np.broadcast_to(np.asarray(value, float), len(contrasts))
    except (TypeError, ValueError):
        raise InputError(f"`value` must be a number, or one for each of the {len(contrasts)} contrasts") from None
    if not (np.isfinite(contrasts).all() and np.isfinite(goal).all()):
        raise InputError("the contrasts and `value` must be finite")
    used = contrasts.any(axis=0)
    if (withheld := used & (bars.causes.ravel() > 0)).any():
        raise InputError(f"the test involves coefficients that have no error bar: {listing(_names(model, withheld))}")

    parts = contrasts.reshape(len(contrasts), *model.theta.shape).copy()
    parts[..., 1:] -= parts[..., :1] * bars.shift
    centred = parts.reshape(contrasts.shape)
    covariance, estimate = centred @ bars.matrix @ centred.T, contrasts @ model.theta.ravel()
    stderr = np.sqrt(np.maximum(covariance.diagonal(), 0))
    if not (len(stderr) and stderr.all()):
        raise InputError("the hypothesis is empty, or involves only parameters that are fixed or free of noise")
    sizes, directions = np.linalg.eigh(covariance / stderr / stderr[:, None])
    kept = sizes > 1e-13 * len(sizes)
    rank = int(kept.sum())
    if rank < len(sizes) and rank < np.linalg.matrix_rank(
        contrasts * np.nan_to_num(bars.stderr.ravel()) / stderr[:, None]
    ):
        raise InputError(f"the covariance supports only {rank} of these restrictions at once, as with too few clusters")
    misses = (estimate - goal) / stderr
    if np.abs(misses @ directions[:, ~kept]).max(initial=0) > 1e-5 * (1 + np.abs(misses).max()):
        raise InputError("the restrictions contradict each other")
    statistic = float(((misses @ directions[:, kept]) ** 2 / sizes[kept]).sum())
    freedom = _pooled(np.where(contrasts != 0, bars.freedom.ravel(), np.inf).min(axis=1))
    p = fdtrc(rank, freedom, statistic / rank) if freedom < 1e9 else chdtrc(rank, statistic)
    return WaldTest(statistic, rank, float(p), freedom, estimate, stderr, tuple(left_out))


def _pooled(freedoms: np.ndarray) -> float:
    """The F law whose mean is that of the mean of the squared t's (Fai & Cornelius 1996), if they have one."""
    if freedoms.min() <= 2 or freedoms.min() == np.inf:
        return float(freedoms.min())
    return float(2 + 1 / np.mean(1 / (freedoms - 2)))


def _names(model: Fitted, marked: np.ndarray) -> list[str]:
    names = ["intercept", *model.encoding.names()]
    return [names[j] for j in np.flatnonzero(marked.reshape(model.theta.shape).any(axis=0))]


class _Contrasts:
    """Turns a hypothesis into rows over the flattened theta. For softmax, a name stands for it in every class."""

    def __init__(self, model: Fitted, bars: ErrorBars) -> None:
        self.model, self.bars = model, bars
        self.places = {"intercept": 0} | {name: j for j, name in enumerate(model.encoding.names(), 1)}
        self.categories = {category.name: category for category in model.encoding.categories}
        self.outputs = range(len(model.theta) > 1, len(model.theta))

    def of(self, hypothesis: Any) -> tuple[np.ndarray, list[str]]:
        named = [hypothesis] if isinstance(hypothesis, str | Mapping) else hypothesis
        if not (isinstance(named, list | tuple) and named and all(isinstance(item, str | Mapping) for item in named)):
            return self._matrix(hypothesis), []
        rows, left_out = [], np.zeros(self.model.theta.shape, bool)
        for item in named:
            if isinstance(item, str) and item in self.categories:
                rows += self._levels(item, left_out)
            else:
                factors = {item: 1.0} if isinstance(item, str) else item
                rows += [self._row(k, {self._place(name): factors[name] for name in factors}) for k in self.outputs]
        return np.array(rows), _names(self.model, left_out)

    def _levels(self, name: str, left_out: np.ndarray) -> list[np.ndarray]:
        bars, category, levels = self.bars, self.categories[name], np.zeros(self.model.theta.shape, bool)
        levels[:, category.start + 1 : category.stop + 1] = True
        levels &= bars.stderr != 0
        usable = levels & (bars.causes == 0)
        if (steady := usable & (bars.freedom >= _FEWEST)).any():
            usable = steady
        if not usable.any():
            raise InputError(f"no level of {name!r} has an error bar")
        left_out |= levels & ~usable
        return [self._row(k, {j: 1.0}) for k, j in np.argwhere(usable)]

    def _place(self, name: Any) -> int:
        if name not in self.places:
            raise InputError(f"the hypothesis names {name!r}, which is not one of the model's coefficients")
        return self.places[name]

    def _row(self, output: int, factors: dict[int, Any]) -> np.ndarray:
        row = np.zeros(self.model.theta.shape)
        try:
            row[output, list(factors)] = list(factors.values())
        except (TypeError, ValueError):
            raise InputError("the factors of a contrast must be numbers") from None
        return row.ravel()

    def _matrix(self, given: Any) -> np.ndarray:
        model, listed = self.model, np.r_[0, self.model.shown + 1]
        try:
            matrix = np.array(given, float, ndmin=2)
        except (TypeError, ValueError):
            raise InputError("a hypothesis is a name, a mapping from names, a list of those, or a matrix") from None
        if matrix.ndim != 2 or matrix.shape[1] != len(model.theta) * len(listed):
            raise InputError(
                f"a contrast needs {len(model.theta) * len(listed)} factors, with the intercept's first, "
                f"but these have shape {matrix.shape}"
            )
        rows = np.zeros((len(matrix), *model.theta.shape))
        rows[..., listed] = matrix.reshape(len(matrix), len(model.theta), len(listed))
        return rows.reshape(len(matrix), model.theta.size)
