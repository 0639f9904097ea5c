"""The result of a fit, and everything that a user does with it."""

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.model.bands import Bands
from polyak.model.fitted import Fitted
from polyak.model.likelihood import akaike, log_likelihood, recorded
from polyak.model.metrics import score
from polyak.model.plots import plot_coefficients, plot_histories
from polyak.model.prediction import batches, blank_margins, class_codes, to_means
from polyak.model.store import restore, save
from polyak.model.summary import Summary
from polyak.model.terms import fitted_terms, term_table
from polyak.model.wald import WaldTest, wald_test

if TYPE_CHECKING:
    import polars as pl

    from polyak.model.serving import RowPredictor


class Model(Fitted):
    """A fitted model. It predicts, tests, tabulates, draws and saves itself.

    Whatever reads new data also takes `separator`, `encoding` and `header`, for files laid out unlike the fit's.
    """

    def predict(self, data: Any, offset: Any = None, exposure: Any = None, **layout: Any) -> np.ndarray:
        """Return the mean response: P(classes[1]) for logistic, each class's for softmax, and the margin for hinges."""
        return to_means(self.loss, self.margins(data, offset, exposure, **layout))

    def predict_one(self, row: Any, offset: Any = None, exposure: Any = None) -> Any:
        """Return what `predict` gives for one row, which is a dict of raw values. An absent key is a gap.

        It takes microseconds and builds no frame, so it also works in a process that was forked.
        """
        predictor = self._row_predictor
        return predictor.mean(predictor.margin(row, offset, exposure))

    def classify(self, data: Any, offset: Any = None, **layout: Any) -> np.ndarray:
        """Return the most likely label of each row, or None for a blank row."""
        if self.classes is None:
            raise InputError(f"a model with the {self.loss.name} loss has no classes; use predict")
        margins = self.margins(data, offset, **layout)
        labels, blank = self.classes[class_codes(margins)], blank_margins(margins)
        return np.where(blank, np.array(None), labels) if blank.any() else labels

    def margins(self, data: Any, offset: Any = None, exposure: Any = None, **layout: Any) -> np.ndarray:
        """Return x·w + b + offset."""
        parts = [
            z for _, _, z in batches(self, data, _roles(layout, offset=offset, exposure=exposure), with_rows=False)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def predict_interval(
        self, data: Any, level: float = 0.95, offset: Any = None, exposure: Any = None, **layout: Any
    ) -> np.ndarray:
        """Return confidence intervals for the mean that `predict` gives, with a last axis of (lower, upper)."""
        bands = Bands(self, level)
        parts = batches(self, data, _roles(layout, offset=offset, exposure=exposure))
        return np.concatenate([bands.around(block, z) for block, _, z in parts])

    def score(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None, exposure: Any = None, **layout: Any
    ) -> dict[str, float]:
        """Return named metrics on new data. A table's target and weights are found by their names in the fit."""
        target = self.roles.get("target") if y is None else y
        return score(self, data, _roles(layout, target=target, weights=weights, offset=offset, exposure=exposure))

    def wald(self, hypothesis: Any, value: Any = 0.0) -> WaldTest:
        """Test that some coefficients, or linear combinations of them, equal `value`.

        `hypothesis` is the name of a coefficient or of a whole term, a mapping from names to their factors in a
        contrast, a list of such, or a matrix whose columns are those of `covariance`.
        """
        return wald_test(self, hypothesis, value)

    @property
    def deviance(self) -> float:
        """Twice the summed loss on the rows of the fit, without any penalty."""
        return recorded(self, "`deviance`").deviance

    @property
    def null_deviance(self) -> float:
        """The deviance with only the offset and, if the model has one, an intercept."""
        return recorded(self, "`null_deviance`", measured=False).null_deviance

    @property
    def loglik(self) -> float:
        """The log-likelihood, as R's `logLik` gives it."""
        return log_likelihood(self)

    @property
    def aic(self) -> float:
        """Akaike's criterion. It counts a dispersion, as R does, and the effective degrees of freedom of smooths."""
        return akaike(self)

    def summary(self, level: float = 0.95, limit: int | None = 200, *, exp: bool = False) -> Summary:
        """Tabulate the coefficients, or with `exp` the odds ratios or relativities.

        Beyond `limit` lines each large term takes one, and if that is not enough the foremost coefficients are shown.
        The table's data frame has them all.
        """
        return Summary(self, level, limit, exp)

    def terms(self) -> "pl.DataFrame":
        """List each term with its degrees of freedom, the deviation of its levels if it is re(), and its p-value."""
        import polars as pl

        return pl.DataFrame(term_table(self, fitted_terms(self, "`terms`")), schema_overrides={"term": pl.String})

    def effects(
        self,
        term: str | Sequence[str],
        level: float = 0.95,
        *,
        at: Any = None,
        relative_to: Any = None,
        exp: bool = False,
    ) -> "pl.DataFrame":
        """Return what a term adds to the margin along its columns, with lower and upper bounds.

        A list of terms gives their sum. `at` chooses the points, as in {"age": [20, 30]}, and `relative_to` is one
        point from which to measure, as in {"age": 40}. `exp` gives odds ratios or relativities.
        """
        from polyak.model.effects import effects

        return effects(self, term, level, at, relative_to, exp)

    def explain(self, data: Any, offset: Any = None, exposure: Any = None, **layout: Any) -> "pl.DataFrame":
        """Split each row's margin into the intercept, a share for each term, and the offset if there is one."""
        import polars as pl

        from polyak.model.effects import explanations

        return pl.concat(explanations(self, data, _roles(layout, offset=offset, exposure=exposure)))

    def plot_effects(self, terms: Any = None, level: float = 0.95, *, exp: bool = False) -> Any:
        """Draw a panel for each term, or for each of `terms`. Plain numbers are measured from their means."""
        from polyak.model.effect_plots import plot_effects

        return plot_effects(self, terms, level, exp)

    def plot_calibration(
        self,
        data: Any,
        y: Any = None,
        *,
        groups: int = 10,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        **layout: Any,
    ) -> Any:
        """Draw the observed against the predicted mean, in `groups` of rows with like predictions."""
        from polyak.model.effect_plots import plot_calibration

        target = self.roles.get("target") if y is None else y
        roles = _roles(layout, target=target, weights=weights, offset=offset, exposure=exposure)
        return plot_calibration(self, data, roles, groups)

    def plot(self, *others: Fitted, labels: Sequence[str] | None = None) -> Any:
        """Draw the gap against passes on log axes, for this run and any others on the same problem."""
        return plot_histories([self, *others], labels)

    def plot_coefficients(self, level: float = 0.95, limit: int = 40) -> Any:
        """Draw the coefficients with their intervals, or the foremost `limit` of them."""
        return plot_coefficients(Summary(self, level, limit, fold=False))

    def to_sql(self, offset: Any = None, exposure: Any = None) -> str:
        """Write `predict` as one SQL expression over the raw columns, or for softmax as one for each class.

        `offset` and `exposure` are each a number or the name of a column, if not the fit's.
        """
        from polyak.model.sql.terms import to_sql

        return to_sql(self, offset, exposure)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file that `polyak.load` reads. It replaces an existing one only once it is complete."""
        save(self, path)

    @cached_property
    def _row_predictor(self) -> "RowPredictor":
        from polyak.model.serving import RowPredictor

        return RowPredictor(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_row_predictor"}

    def __repr__(self) -> str:
        state = "converged" if self.converged else f"stopped: {self.reason}"
        return f"<polyak.Model: {self.loss.name}, {self.rows:,} rows, {len(self.shown):,} columns, {state}>"


def _roles(layout: dict[str, Any], **columns: Any) -> Roles:
    if unknown := layout.keys() - {"separator", "encoding", "header"}:
        raise TypeError(f"there is no option `{min(unknown)}` for new data")
    return Roles(**columns, **layout)


def load(path: str | PathLike[str]) -> Model:
    """Read the model in a file that `Model.save`, `Online.save` or `polyak fit --output` wrote."""
    return restore(Model, path)
