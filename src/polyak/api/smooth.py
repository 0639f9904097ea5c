"""`smooth=True`: write the formula of an additive model for a table, with the pairs of columns that help it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from heapq import heappop, heappush
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from polyak.api.options import Options
from polyak.api.progress import Progress
from polyak.api.task import Task
from polyak.engine.loss import CURVATURE, SLOPE
from polyak.engine.rows import Dense
from polyak.engine.select import select_columns
from polyak.errors import InputError
from polyak.features.dataset import TermSpan
from polyak.features.encoding import TableEncoding
from polyak.features.smooth.terms import Smooth
from polyak.features.terms import Factor, GapFlag, Number
from polyak.io.arrays import matrix_rows
from polyak.io.read import can_reread, is_matrix
from polyak.model.fitted import Fitted
from polyak.model.text import listing
from polyak.objective.evidence import Evidence
from polyak.objective.rows import DesignRows
from polyak.solvers.marginal import has_log_scale
from polyak.solvers.smoothing import rounded

_GLANCE_ROWS, _PAIR_ROWS = 5000, 100_000  # to see whether a number has more than two values, and to score pairs
_WEEK, _YEAR = 7, 365  # days; a calendar term needs more than one turn of its cycle to be told from the trend
_MOST_PAIRS, _MOST_COLUMNS = 12, 30  # the pairs that are added, and the strongest columns that they are sought among
_MOST_PARAMETERS, _MOST_CELLS = 2000, 600  # in the whole model once it has pairs, and in one pair
_AXIS_CELLS = 12  # along a number, at most
_LEAST_GAIN = 2.0  # in log marginal likelihood; a pair of noise that reaches it is shrunk to little
_PRIOR_ROWS = 4.0 ** np.arange(1, 7)  # the strengths, in rows a cell, at which a pair is scored
_TAKEN = 0.5  # of a chosen pair's effects; all would take its cells' noise too, and hide the pairs that overlap it
_ROUGH = 1e-4  # the tolerance of the fit whose residuals are searched
_DAMPING = 0.01
_LONE_LEVEL, _RARE_LEVEL = 3, 5  # levels with fewer observations than these are lone, and rare
_CONSTANT_SHARE, _RARE_SHARE = 0.95, 0.01  # of the observations: the least in one level, and the most in rare ones
_CURVE_ROWS = 20  # with fewer away from its usual value, a number's curve would pass through each and swing between
_FARTHEST = 3.0  # deviations of the noise that a residual counts for, so that one outlier cannot choose a pair
_SLIGHT = 0.05  # a share of the noise's variance, whose loss adds 2.5% to the error


def as_table(data: Any) -> Any:
    """A formula needs names, so a matrix gets those that its coefficients would have."""
    if is_matrix(data):
        if not isinstance(rows := matrix_rows(data), Dense):
            raise InputError("`smooth` is for tables and dense matrices, and this matrix is sparse")
        return {f"x{j}": column for j, column in enumerate(rows.matrix.T)}
    if not can_reread(data):
        raise InputError("`smooth` reads the data three times, which a pipe or an iterator cannot give: save it first")
    return data


def choose_formula(
    opened: Callable[[Options], AbstractContextManager[tuple[Task, Progress]]],
    fit: Callable[[Task, Progress], Fitted],
    options: Options,
) -> tuple[Options, list[str]]:
    """Return the options with a formula in place of `smooth`, and notes for the model.

    One reading finds the columns, and another the pairs.
    """
    with opened(replace(options, smooth=False, validation=None)) as (task, _):
        variables = _main_terms(task)

    def stating(terms: Iterable[str], **changes: Any) -> Options:
        return replace(options, smooth=False, formula="~ " + (" + ".join(terms) or "1"), **changes)

    if len(variables) < 2:
        return stating(variables), []
    rough = stating(variables, inference=None, cluster=None, tol=_ROUGH, start=None, validation=None)
    with opened(rough) as (task, progress):
        model = fit(task, progress)
        left = _Residuals.of(task, model)
        spans = [span for span in model.encoding.term_spans() if span.label in variables]
        mains = list(filter(None, (_Main.of(span, left, model) for span in spans)))
        unsafe = [variables.pop(main.label) for main in mains if main.is_unsafe and len(variables) > 1]
        pairs = _helpful_pairs(task, model, left, [main for main in mains if main.label in variables], variables)
    notes = [f"Left out, as only a few rows of rare levels would set their effects: {listing(unsafe)}."] * bool(unsafe)
    return stating([*variables, *pairs], start=model if options.start is None else options.start), notes


def _main_terms(task: Task) -> dict[str, str]:
    """A term for each column of a table that was read with the default formula, and how its variable is written."""
    encoding, terms = task.dataset.encoding, {}
    if not isinstance(encoding, TableEncoding):
        raise InputError("`smooth` needs a table or a matrix in memory, and these rows have no named columns")
    block, count = task.problem.design.sample(_GLANCE_ROWS).block, len(encoding.numbers)
    numbers = DesignRows.uncentred(block._replace(rows=select_columns(block.rows, np.arange(count)))).dense()[:, 1:]
    copies, least_unusual = task.copies(block), min(_RARE_SHARE, _CURVE_ROWS / task.observations)
    for label, span, _, (term, *_) in encoding.term_spans():
        if isinstance(term, Number):
            values = np.setdiff1d(
                numbers[:, span.start], [term.fill] * any(g.column == span.start for g in encoding.gaps)
            )
            places = np.unique(numbers[:, span.start], return_inverse=True)[1]
            can_bend = 1 - np.bincount(places, copies).max() / copies.sum() >= least_unusual
            terms[f"s({label})" if len(values) > 2 and can_bend else label] = label
            if encoding.schema[term.column].kind == "date" and len(values):
                terms |= {f"re({part}({label}))": f"{part}({label})" for part in _calendar_parts(values)}
        elif not isinstance(term, GapFlag):
            terms[f"re({label})" if isinstance(term, Factor) else label] = label
    return terms


class _Residuals(NamedTuple):
    """What the main terms leave over in a sample of the rows. The slopes and curvatures are weighted."""

    rows: DesignRows
    slopes: np.ndarray
    curvatures: np.ndarray
    dispersion: float
    copies: np.ndarray  # the observations that each row stands for
    has_outliers: bool

    @classmethod
    def of(cls, task: Task, model: Fitted) -> "_Residuals":
        problem = rounded(task.problem)
        rows, loss = problem.design.sample(_PAIR_ROWS), model.loss.smoothed(getattr(problem.loss, "width", 0))
        terms = rows.terms(loss, rows.centring.centred(model.theta), _DAMPING)
        slopes, curvatures = terms[SLOPE] * rows.weights, terms[CURVATURE] * rows.weights
        dispersion = np.vdot(slopes, slopes) / max(curvatures.sum(), 1e-300)
        # Of classes or counts, a large residual is a rare event, and no prior can be wide enough to fit one exactly.
        if has_outliers := not (has_log_scale(problem) or loss.classifies):
            reach = _FARTHEST * np.sqrt(np.average(terms[SLOPE, 0] ** 2, weights=rows.weights))
            slopes = np.clip(terms[SLOPE], -reach, reach) * rows.weights
        copies = task.copies(rows.block)
        return cls(rows, slopes, curvatures, dispersion, copies * task.observations / copies.sum(), has_outliers)

    def rests_on_lone_rows(self, levels: np.ndarray, shares: np.ndarray) -> bool:
        """Whether a category is all but constant, has a level of a row or two, and does little outside its rare levels.

        An outlier in such a level makes the prior so wide that it is fitted exactly. It then no longer holds back the
        curves, and new rows like it, or of the other rare levels, get wild predictions.
        """
        sizes = np.bincount(levels, self.copies)[levels]
        total, is_rare = self.copies.sum(), sizes < _RARE_LEVEL
        return bool(
            self.has_outliers
            and sizes.min() < _LONE_LEVEL
            and sizes.max() > _CONSTANT_SHARE * total
            and self.copies @ is_rare < _RARE_SHARE * total
            and np.mean(~is_rare * (shares - shares[sizes.argmax()]) ** 2 * self.curvatures) < _SLIGHT * self.dispersion
        )


def _helpful_pairs(
    task: Task, model: Fitted, left: _Residuals, mains: list["_Main"], variables: dict[str, str]
) -> list[str]:
    """The pairs whose cells best explain what the main terms leave over, as terms of a formula."""
    problem, slopes, curvatures, dispersion = task.problem, left.slopes.copy(), left.curvatures, left.dispersion
    mains = sorted(mains, key=lambda main: (-main.effect, main.label))[:_MOST_COLUMNS]
    wide = [category.start for category in task.problem.design.categories if category.is_wide]
    width = min(wide, default=model.encoding.width - sum(map(len, model.encoding.vocabularies)))
    chosen, room = list[str](), _MOST_PARAMETERS / problem.outputs - width
    # A pair's gain falls as others take their share of the slopes, so only the best so far need be scored again.
    queue = [(-np.inf, j, k) for j, k in combinations(range(len(mains)), 2)] * bool(dispersion > 0)
    while queue and len(chosen) < _MOST_PAIRS:
        _, j, k = heappop(queue)
        a, b = mains[j], mains[k]
        if a.cells * b.cells > min(room, _MOST_CELLS):
            continue
        cells = a.codes * (b.codes.max() + 1) + b.codes
        gain, effects = _cell_effects(cells, slopes, curvatures, dispersion)
        if gain > _LEAST_GAIN and queue and gain < -queue[0][0]:
            heappush(queue, (-gain, j, k))
        elif gain > _LEAST_GAIN:
            chosen.append(f"s({variables[a.label]}, {variables[b.label]})")
            room -= a.cells * b.cells
            slopes -= _TAKEN * curvatures * effects[:, cells]
    return chosen


class _Main(NamedTuple):
    label: str
    codes: np.ndarray  # each row's level, or its bin along a number
    cells: int  # that it would have along its side of a pair
    effect: float  # the variance of its share of the margins
    is_unsafe: bool

    @classmethod
    def of(cls, span: TermSpan, left: _Residuals, model: Fitted) -> "_Main | None":
        """Weighting a term's columns by their positions gives each row's level, or its place among the knots."""
        (term, *_), own = span.terms, slice(span.span.start + 1, span.span.stop + 1)
        if not isinstance(term, Smooth | Number | Factor):
            return None
        theta = np.zeros((2, model.theta.shape[1]))
        theta[0, own], theta[1, own] = np.arange(len(span.span)) + isinstance(term, Number), model.theta[-1, own]
        places, shares = DesignRows.uncentred(left.rows.block).products(theta)
        if isinstance(term, Number):
            codes, cells = places > places.min(), 2
        elif isinstance(term, Smooth):
            bins, cells = min(_AXIS_CELLS, term.width), min(_AXIS_CELLS, len(term.axes[0].knots))
            codes = places * (bins / term.width)
        else:
            codes, cells = places, term.width
        codes = codes.astype(np.intp)
        is_unsafe = isinstance(term, Factor) and left.rests_on_lone_rows(codes, shares)
        return cls(span.label, codes, cells, float(shares.var()), is_unsafe)


def _cell_effects(
    cells: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray, dispersion: float
) -> tuple[float, np.ndarray]:
    """The log marginal likelihood of an independent effect in each cell, at its best strength, and those effects."""
    scores, information = (np.array([np.bincount(cells, own) for own in sums]) for sums in (slopes, curvatures))
    a_row = np.full(scores.size, information.sum() / curvatures.size)
    evidence = Evidence(np.empty(0), information.ravel(), a_row, scores.ravel())  # the cells are its axes already
    gains = evidence.log_likelihood(_PRIOR_ROWS, dispersion)
    return float(gains.max()), evidence.estimates(_PRIOR_ROWS)[gains.argmax()].reshape(scores.shape)


def _calendar_parts(days: np.ndarray) -> Iterator[str]:
    span = days.max() - days.min()
    if span > _YEAR:
        yield "month"
    if span > _WEEK:
        yield "weekday"
    if span > 1 and np.ptp(days % 1) > 0:
        yield "hour"
