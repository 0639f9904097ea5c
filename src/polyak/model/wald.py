"""Wald tests of linear hypotheses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polyak.errors import InputError
from polyak.features.dataset import TermSpan
from polyak.inference.error_bars import NORMAL_DF, ErrorBars
from polyak.inference.estimable import blind_contrasts
from polyak.inference.leverage import KURTOSIS
from polyak.model.fitted import Fitted
from polyak.model.text import listing, p_text

_STEADY_DF = 4  # with fewer, one level's heavy tails would drown the test of its whole category
_ANCHORS = 10  # levels to try measuring the others from, if the reference level is too rare
_DF_SLACK = 0.1  # by which estimated df may fall short of the number of restrictions, as exact ones may equal it
_SINGULAR = 1e-13  # an eigenvalue of the contrasts' correlations that is rounding
_CONTRADICTION = 1e-5  # a relative miss, in a direction with no variance, that is more than rounding

_Named = str | Mapping | TermSpan


@dataclass(frozen=True, eq=False)
class WaldTest:
    statistic: float  # chi-squared in a large sample
    df: int  # independent restrictions
    p: float  # of statistic/df, less a sandwich's inflation, under the F law with `df` and `denominator_df`
    denominator_df: float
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
    df = _df(bars, contrasts)
    if np.isnan(df).any():
        names = listing(_names(model, contrasts[np.isnan(df)].any(axis=0) & (bars.causes.ravel() > 0)))
        raise InputError(f"the data does not support this contrast of coefficients that have no error bar: {names}")

    root, estimate = contrasts @ bars.root, contrasts @ model.theta.ravel()
    stderr = np.sqrt(np.vecdot(root, root))
    if not (len(stderr) and stderr.all()):
        raise InputError("the hypothesis is empty, or involves only parameters that are fixed or free of noise")
    sizes, directions = np.linalg.eigh(root @ root.T / stderr / stderr[:, None])
    kept = sizes > _SINGULAR * len(sizes)
    rank, units = int(kept.sum()), np.linalg.norm(bars.root, axis=1) / stderr[:, None]
    limit = bars.most_df if bars.kind == "cluster" else np.inf
    if rank > limit or (rank < len(sizes) and rank < np.linalg.matrix_rank(contrasts * units)):
        most = int(min(rank, limit))
        raise InputError(f"the covariance supports only {most} of these restrictions at once, as with too few clusters")
    misses = (estimate - goal) / stderr
    if np.abs(misses @ directions[:, ~kept]).max(initial=0) > _CONTRADICTION * (1 + np.abs(misses).max()):
        raise InputError("the restrictions contradict each other")
    statistic = float(((misses @ directions[:, kept]) ** 2 / sizes[kept]).sum())
    inflation, pooled = _law(bars, directions[:, kept].T @ (contrasts / stderr[:, None]), df)
    p = fdtrc(rank, pooled, statistic / inflation / rank) if pooled < np.inf else chdtrc(rank, statistic)
    return WaldTest(statistic, rank, float(p), pooled, estimate, stderr, tuple(left_out))


def _law(bars: ErrorBars, independent: np.ndarray, df: np.ndarray) -> tuple[float, float]:
    """Return the statistic's inflation, and the denominator's df of its F law, from the df of each contrast.

    A sandwich estimates every covariance among the contrasts, and inverting that noise inflates the statistic.
    """
    rank = len(independent)
    if bars.kind == "cluster" and rank > 1:  # Hotelling (1931), for the clusters that bear on these contrasts
        joint = min(max(bars.joint_df(independent), _pooled(df)), bars.most_df)
        if joint < rank - _DF_SLACK:
            raise InputError(
                f"too few clusters bear on these {rank} restrictions to test them at once, as they give only "
                f"{joint:.3g} degrees of freedom; test fewer, or their sum"
            )
        share = 1 - (rank - 1) / joint
        return 1 / share, share * _pooled(df)
    if bars.kind != "robust":
        return 1.0, _pooled(df)
    # Johansen (1980), which for one category is Welch's test. `noise` sums the rows' squared leverages among the
    # contrasts. A variance of ν df has a reciprocal of mean ν/(ν − 2), which a lone t allows for by itself.
    own = np.mean(1 / np.maximum(df - 2 * (1 - 1 / rank), 1))
    noise = float(rank * (own + (rank - 1) / (KURTOSIS * bars.most_df)))
    return 1 + 2 * noise * (rank - 1) / (rank * (rank + 2)), rank * (rank + 2) / (3 * noise) if noise else np.inf


def _df(bars: ErrorBars, contrasts: np.ndarray) -> np.ndarray:
    """Return each contrast's df, or NaN. A lone coefficient has its own, and others the better of two lower bounds."""
    sizes = np.abs(contrasts)
    stderr, df = bars.of_contrasts(contrasts.__matmul__, sizes.__matmul__)
    own, touched = np.where(bars.causes > 0, np.nan, bars.df).ravel(), sizes > 0
    # The rows' shares of a variance obey the triangle inequality in the fourth norm.
    with np.errstate(all="ignore"):
        from_parts = (stderr / (sizes @ (np.nan_to_num(bars.stderr) / bars.df**0.25).ravel())) ** 4
    df = np.where(touched @ np.isnan(own), df, np.maximum(df, np.fmin(from_parts, bars.most_df)))
    noisy = touched & bars.root.any(axis=1)  # which an aliased coefficient that is held at zero is not
    df = np.where((noisy.sum(axis=1) == 1) & (df > 0), bars.df.ravel()[noisy.argmax(axis=1)], df)
    return np.where(touched.sum(axis=1) == 1, own[touched.argmax(axis=1)], np.where(df >= NORMAL_DF, np.inf, df))


def _pooled(df: np.ndarray) -> float:
    """Find the F law whose mean is that of the mean of the squared t's (Fai & Cornelius 1996), if they have one."""
    return float(df.min() if df.min() <= 2 or df.min() == np.inf else 2 + 1 / np.mean(1 / (df - 2)))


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
        named = [hypothesis] if isinstance(hypothesis, _Named) else hypothesis
        if not (isinstance(named, list | tuple) and named and all(isinstance(item, _Named) for item in named)):
            return self._matrix(hypothesis), []
        rows, left_out = [], np.zeros(self.model.theta.shape, bool)
        for item in named:
            if isinstance(item, str) and item in self.categories:
                rows += self._levels(item, left_out)
            elif term := self._term(item):
                rows += self._whole(term, left_out)
            else:
                factors = {item: 1.0} if isinstance(item, str) else item
                rows += [self._row(k, {self._place(name): factors[name] for name in factors}) for k in self.outputs]
        return np.array(rows), _names(self.model, left_out)

    def _term(self, item: Any) -> TermSpan | None:
        if isinstance(item, str) and item not in self.places:
            return next((term for term in self.model.encoding.term_spans() if term.label == item), None)
        return item if isinstance(item, TermSpan) else None

    def _whole(self, term: TermSpan, left_out: np.ndarray) -> list[np.ndarray]:
        if term.label in self.model.shrinkage:
            raise InputError(f"{term.label} is shrunk, so its test is not Wald's; `terms` gives it")
        for category in self.categories.values():
            if range(category.start, category.stop) == term.span:
                return self._levels(category.name, left_out)
        if not self.model.estimated[term.span].any():
            raise InputError(f"the coefficients of {term.label} are all held at zero")
        columns = [j for j in term.span if self.model.estimated[j] or j in self.model.aliased]
        places = self._places(columns)
        if np.isin(columns, self.model.separated).any():  # the other columns would not stand for the term
            return list(self._spread(np.eye(len(places)), places))
        if not len(rows := self._spread(blind_contrasts(self._null(places))[0], places)):
            raise InputError(f"the data does not support a test of {term.label}, which other terms determine")
        left_out.flat[places] |= ~rows[:, places].any(axis=0)
        return list(rows)

    def _levels(self, name: str, left_out: np.ndarray) -> list[np.ndarray]:
        """Compare each level with an anchor: the reference, or for a nested category one within its outer level.

        An anchor that gives no steady contrast is replaced by the next level. If none does, unsteady ones serve.
        """
        category = self.categories[name]
        places = self._places(range(category.start, category.stop))
        places = places[self.bars.stderr.flat[places] != 0]
        references = self._places(self.model.references[self.model.references == category.reference])
        places, size = np.r_[references, places], self.model.theta.shape[1]
        null = np.column_stack([places[:, None] // size == references // size, self._null(places)])
        order, best, merit = np.arange(len(places)), (np.empty(0), np.empty(0, int)), (0, 0)
        for _ in range(_ANCHORS + 1):
            factors, anchors = blind_contrasts(null[order])
            rows = self._spread(factors, places[order])
            rows[:, references] = 0
            df = _df(self.bars, rows) if len(rows) else np.empty(0)
            steady = df >= _STEADY_DF
            unsteady = anchors & factors.any(axis=0) & ~factors[steady].any(axis=0)
            usable = steady | ((df > 0) & ~factors[:, anchors & ~unsteady].any(axis=1))
            if (own := (int(steady.sum()), int(usable.sum()))) > merit:
                best, merit = (rows[usable], order[factors[usable].any(axis=0)]), own
            if not unsteady.any():
                break
            order = np.r_[order[~unsteady], order[unsteady]]
        rows, used = best
        if not len(rows):
            raise InputError(f"no level of {name!r} has an error bar")
        left_out.flat[np.delete(places, used)] = True
        return list(rows)

    def _places(self, columns: ArrayLike) -> np.ndarray:
        """Find encoded columns in the flattened theta. Those held at zero come first, as they are the best anchors."""
        columns = np.asarray(columns, int)
        columns = columns[np.argsort(self.model.estimated[columns], kind="stable")]
        return (np.array(self.outputs)[:, None] * self.model.theta.shape[1] + columns + 1).ravel()

    def _null(self, places: np.ndarray) -> np.ndarray:
        return self.bars.null[places] if self.bars.null.size else np.empty((len(places), 0))

    def _spread(self, factors: np.ndarray, places: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(factors), self.model.theta.size))
        rows[:, places] = factors
        return rows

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
