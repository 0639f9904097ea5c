"""A model as a table to read: in a terminal, in a notebook, or as a data frame."""

from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from polyak.errors import InputError, check_level, require
from polyak.features.dataset import TermSpan
from polyak.inference.error_bars import Cause
from polyak.model.facts import facts, title
from polyak.model.fitted import Fitted
from polyak.model.page import Page, Printed, Section
from polyak.model.terms import ratio_name, term_table
from polyak.model.text import listing, number_text, p_text

_LIMIT, _LARGEST = 200, 40  # the lines that fit a screen or two, and those shown of a table that has more
_SMALL_TERM = 30  # columns, up to which a term stays whole in a long table
_FEW = 30  # degrees of freedom that widen an interval visibly
_RANKING_LEVEL = 0.999  # far enough out for few df to count against a coefficient, as they do in its p-value
_EXPLANATIONS = {
    Cause.ALIASED: "it is part of a dependency among the columns, so the rows do not determine it",
    Cause.SHRUNK: "the ridge moves it too far for an interval around it to cover the truth",
    Cause.UNDETERMINED: "the rows do not tell it apart from the other coefficients",
    Cause.ONE_ROW: "it rests on one row, whose noise cannot be measured",
    Cause.ONE_CLUSTER: "it rests on one cluster, whose noise cannot be measured",
    Cause.RARE: "too few of the rows that were examined bear on it; robust error bars with more passes may serve",
    Cause.UNCONVERGED: "the fit stopped too far from its optimum; allow more passes or a smaller tol",
    Cause.DRIFTING: "it had not settled by the end of the pass; it needs more rows or a larger step",
    Cause.SMALL_GROUPS: "the noise in the absorbed effects inflates it by more than an interval could allow for",
}


class Lines(NamedTuple):
    """Some of a model's parameters, each with all that is known of it."""

    output: np.ndarray
    column: np.ndarray  # of theta
    name: list[str]
    estimate: np.ndarray
    stderr: np.ndarray
    z: np.ndarray
    p: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    df: np.ndarray
    note: list[str]


class Summary(Printed):
    """Unless `fold` is off, a table that is over the limit gives each large term one line."""

    def __init__(
        self, model: Fitted, level: float = 0.95, limit: int | None = _LIMIT, exp: bool = False, fold: bool = True
    ) -> None:
        check_level(level)
        if not (limit is None or (isinstance(limit, Integral) and limit >= 1)):
            raise InputError(f"`limit` must be a whole number of at least 1, or None, not {limit!r}")
        if exp:
            model.refuse_kernel("`exp`")
        self.model, self.level, self.limit, self.fold = model, level, limit, fold
        self.ratio = ratio_name(model) if exp else None

    def to_dict(self, references: bool = False) -> dict[str, Any]:
        """A column for each field, and a row for the intercept and each of `model.names`; for softmax, by class.

        `references` adds a row for each reference level.
        """
        model, listed = self.model, np.ones(self.model.theta.shape, bool)
        listed[:, 0], listed[:, model.references + 1] = model.has_intercept, references
        for category in model.encoding.categories if model.absorbed else ():
            listed[:, category.start + 1 : category.stop + 1] &= not category.absorbed
        columns, terms = self._lines(np.flatnonzero(listed))._asdict(), model.encoding.term_spans()
        labels = np.array(["intercept", *(term.label for term in terms for _ in term.span)], object)
        levels = np.array([None, *(level for term in terms for level in term.levels)], object)
        outputs, places = columns.pop("output"), columns.pop("column")
        columns |= {"term": labels[places].tolist(), "level": levels[places].tolist()}
        if len(listed) == 1 or model.classes is None:
            return columns
        return {"class": model.classes[outputs].tolist(), **columns}

    def to_polars(self, references: bool = False) -> Any:
        import polars as pl

        return pl.DataFrame(self.to_dict(references), schema_overrides={"level": pl.String})

    def to_pandas(self, references: bool = False) -> Any:
        return require("pandas", "test").DataFrame(self.to_dict(references))

    to_frame = to_polars

    @cached_property
    def folded(self) -> list[TermSpan]:
        """The terms that take one line each. One that is shrunk or absorbed always does."""
        model = self.model
        if not model.encoding.has_units or model.has_kernel:
            return []
        terms, whole = model.encoding.term_spans(), {*model.shrinkage, *model.absorbed}
        lines = sum(len(term.span) for term in terms if term.label not in whole) * len(model.theta)
        is_long = self.fold and self.limit is not None and lines + model.has_intercept > self.limit
        return [term for term in terms if term.label in whole or (is_long and len(term.span) > _SMALL_TERM)]

    @cached_property
    def lines(self) -> Lines:
        """Those that are shown: all of them, reference levels included, or the foremost if they are over the limit."""
        places = self._listed
        if self.limit is not None and len(places) > self.limit:
            ranks = -self._ranking[1].ravel()[places]
            ranks[places % self.model.theta.shape[1] == 0] = -np.inf if len(self.model.theta) == 1 else 0
            count = min(self.limit, _LARGEST) if self.limit <= _LIMIT else self.limit
            largest = np.argpartition(ranks, count - 1)[:count]
            largest = largest[np.argsort(ranks[largest], kind="stable")]
            places = places[largest][np.argsort(places[largest] // self.model.theta.shape[1], kind="stable")]
        return self._lines(places)

    @property
    def omission(self) -> str:
        """What `lines` leaves out, if anything."""
        shown, total = len(self.lines.name), len(self._listed)
        return f"The {shown:,} {self._ranking[0]} of {total:,} coefficients" if shown < total else ""

    def class_name(self, output: int) -> str:
        return "" if len(self.model.theta) == 1 or self.model.classes is None else str(self.model.classes[output])

    @cached_property
    def _ranking(self) -> tuple[str, np.ndarray]:
        """What puts a coefficient first, and how much of it each has. Plain size would favour large units."""
        model, sizes = self.model, np.abs(self.model.theta)
        if (bars := model.errors) and (known := bars.stderr > 0).any():
            reach = bars.stderr * bars.critical(_RANKING_LEVEL, bars.df)  # in the order of p, which can underflow
            return "most significant", np.divide(sizes, reach, out=np.zeros(sizes.shape), where=known)
        # A penalty that we chose follows each column's spread. A column that is exempt is one that the user cares for.
        spreads = model.l1 if np.any(model.l1) else np.sqrt(model.l2)
        if np.ndim(spreads):
            sizes[:, 1:] = np.where(spreads > 0, sizes[:, 1:] * spreads, np.inf)
        return "largest", sizes

    @cached_property
    def _listed(self) -> np.ndarray:
        model, listed = self.model, np.ones(self.model.theta.shape, bool)
        listed[:, 0] = model.has_intercept
        listed[:, model.gap_columns + 1] = False
        for term in self.folded:
            listed[:, term.span.start + 1 : term.span.stop + 1] = False
        listed[0] &= not self._has_base_class
        return np.flatnonzero(listed)

    @cached_property
    def _has_base_class(self) -> bool:
        theta = self.model.theta
        return len(theta) > 1 and not theta[0].any()

    @cached_property
    def _names(self) -> list[str]:
        return ["intercept", *self.model.encoding.names()]

    def _lines(self, places: np.ndarray) -> Lines:
        model, bars = self.model, self.model.errors
        outputs, columns = np.divmod(places, model.theta.shape[1])
        estimate, (stderr, df, z, p, reach) = model.theta.ravel()[places], np.full((5, len(places)), np.nan)
        causes = np.zeros(len(places), np.uint8)
        causes[np.isin(columns - 1, model.separated)] = Cause.SEPARATED
        causes[np.isin(columns - 1, np.r_[model.aliased, model.dependent])] = Cause.ALIASED
        fixed = np.isin(columns - 1, model.references) | ((outputs == 0) & self._has_base_class)
        if bars:
            causes, stderr = bars.causes.ravel()[places], np.where(fixed, np.nan, bars.stderr.ravel()[places])
            df = np.where(np.isnan(stderr), np.nan, bars.df.ravel()[places])
            with np.errstate(divide="ignore", invalid="ignore"):
                z = estimate / stderr
            p, reach = bars.p_values(z, df), stderr * bars.critical(self.level, df)
        labels = ["", *(cause.label for cause in Cause), "reference"]
        notes = [labels[code] for code in np.where(fixed, len(labels) - 1, causes).tolist()]
        names = [self._names[j] for j in columns.tolist()]
        lower, upper = estimate - reach, estimate + reach
        if self.ratio:
            with np.errstate(over="ignore", invalid="ignore"):
                estimate, lower, upper = np.exp([estimate, lower, upper])
                stderr = stderr * estimate  # by the delta method
        return Lines(outputs, columns, names, estimate, stderr, z, p, lower, upper, df, notes)

    def page(self) -> Page:
        model, lines = self.model, self.lines
        rows = [self._cells(*line) for line in zip(*lines[2:], strict=True)]
        header = ["", self.ratio or "estimate", ""]
        if model.errors:
            tail = 50 * (1 - self.level)
            ratio = "t" if model.errors.kind == "random_scaling" or np.isfinite(lines.df).any() else "z"
            header[2:2] = ["std. error", ratio, "p", f"{tail:.4g}%", f"{100 - tail:.6g}%"]
        sections = []
        for output in np.unique(lines.output):
            heading = self.class_name(output) and f"Class {self.class_name(output)}"
            heading += f" against {self.class_name(0)}" * self._has_base_class
            sections.append(Section(heading, [rows[i] for i in np.flatnonzero(lines.output == output)]))
        if folded := self._folded_rows():
            is_apart = len(model.theta) > 1 or not sections  # a term's test is for all classes at once
            last = Section("Whole terms" * bool(sections), []) if is_apart else sections.pop()
            sections.append(Section(last.heading, last.rows + folded))
        return Page(title(model), facts(model), header, sections, self._notes())

    def _folded_rows(self) -> list[list[str]]:
        rows, table = [], term_table(self.model, self.folded) if self.folded else {}
        for term, label, df, sd, p in zip(self.folded, *table.values(), strict=True):
            size = f"{len(term.span):,} {'levels absorbed' if label in self.model.absorbed else 'coefficients'}"
            remark = f"{df:.1f} effective df" if label in self.model.shrinkage else size
            numbers = ["", "", "", p_text(p), "", ""] if self.model.errors else [""]
            rows.append([label, *numbers, remark + f", sd {sd:.3g}" * bool(np.isfinite(sd))])
        return rows

    def _cells(self, name: str, *fields: Any) -> list[str]:
        (estimate, stderr, z, p, lower, upper, df), note = map(float, fields[:-1]), fields[-1]
        numbers = ["1" if self.ratio and estimate == 1 else number_text(estimate, stderr)]
        if self.model.errors:
            ratio = f"{z:.2f}" if abs(z) < 1e5 else f"{z:.1e}" if np.isfinite(z) else ""
            ends = [number_text(end, stderr) for end in (lower, upper)]
            numbers += [number_text(stderr, stderr), ratio, p_text(p), *ends]
        return [name, *numbers, note or (f"{df:.3g} df" if df < _FEW else "")]

    def _notes(self) -> list[str]:
        model, bars = self.model, self.model.errors
        for_all = "For all, use summary(limit=None), its data frame, or `polyak summary --all`."
        notes = [f"{self.omission} are shown. {for_all}"] if self.omission else []
        if any(term.label not in {*model.shrinkage, *model.absorbed} for term in self.folded):
            notes.append(f"A large term takes one line. {for_all}" if not notes else "A large term takes one line.")
        if bars is None:
            if names := [self._names[j + 1] for j in np.setdiff1d(model.dependent, model.aliased)]:
                notes.append(f'Arbitrary, for {listing(names)} ("aliased"): {_EXPLANATIONS[Cause.ALIASED]}.')
            return notes + model.notes
        for cause in (Cause(code) for code in np.unique(bars.causes) if code in _EXPLANATIONS):
            names = [self._names[j] for j in np.flatnonzero((bars.causes == cause).any(axis=0))]
            notes.append(f'No interval for {listing(names)} ("{cause.label}"): {_EXPLANATIONS[cause]}.')
        if (self.lines.df < _FEW).any():
            notes.append("Where df is given, little data bears on the standard error, which widens the interval.")
        if bars.kind == "random_scaling":
            reach = float(bars.critical(self.level, np.ones(())))
            notes.append(f"These standard errors are noisy, so an interval reaches {reach:.2f} of them each way.")
        return notes + model.notes
