"""`polyak.path`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import tee
from numbers import Integral
from typing import Any

import numpy as np

from polyak.api.assemble import assemble
from polyak.api.combinations import Face
from polyak.api.fit import open_task
from polyak.api.folds import Folds, folds_of
from polyak.api.options import Options, one_of, takes_options
from polyak.api.penalties import Columns, stated_penalty
from polyak.api.sample import Spread
from polyak.api.search import CrossValidation, Family, has_mixed_units, has_unlike_columns
from polyak.api.solving import new_monitor, with_huber_scale
from polyak.api.spelling import given_data
from polyak.api.task import Task
from polyak.engine.loss import VALUE
from polyak.errors import InputError
from polyak.features.narrowing import whole_of
from polyak.model.model import Model
from polyak.solvers.compress import compressed
from polyak.solvers.sequence import solve_sequence

_RATIOS = {"l1": (1e-4, 1e-2), "l2": (3e-8, 1e-5)}  # by default; with more columns than rows, weaker ones only overfit
_FOLDS = 5
_LOOSEST_FOLD = 1e-4  # a tolerance, beyond which the held-out losses of neighbouring strengths would be confused
_FALLING = 1e-4  # the share of the held-out loss that the last strength must save, to show that more would help


@dataclass(frozen=True, repr=False)
class Path:
    """Models from the strongest penalty to the weakest."""

    penalty: str  # "l1" or "l2"
    strengths: np.ndarray
    models: list[Model]
    cv_loss: np.ndarray | None = None  # mean held-out loss
    cv_error: np.ndarray | None = None  # its standard error over the folds, or over the validation rows
    still_falling: bool = False  # whether the held-out loss was, at the weakest of the strengths that polyak chose

    @property
    def coefs(self) -> np.ndarray:
        return np.array([model.coef for model in self.models])

    @property
    def intercepts(self) -> np.ndarray:
        return np.array([model.intercept for model in self.models])

    @property
    def best(self) -> Model:
        """The model with the least held-out loss."""
        if self.cv_loss is None:
            raise InputError("this path was not cross-validated; give `folds` a number")
        return self.models[int(np.argmin(self.cv_loss))]

    def plot(self) -> Any:
        """The coefficients and the held-out loss against the strength, as a Matplotlib figure."""
        from polyak.model.plots import plot_path

        return plot_path(self)

    def __repr__(self) -> str:
        first, last = self.strengths[[0, -1]]
        text = f"{len(self.models)} {self.models[0].loss.name} fits, {self.penalty} from {first:.3g} to {last:.3g}"
        if self.cv_loss is not None:
            at, coef = self.strengths[np.argmin(self.cv_loss)], self.best.theta[:, 1:]
            text += f"; least held-out loss {self.cv_loss.min():.5g} at {at:.3g}"
            text += f", with {np.count_nonzero(coef):,} of {coef.size:,} coefficients"
        return f"<polyak.Path: {text}{', and still falling: lower `ratio`' if self.still_falling else ''}>"


@takes_options(Face.PATH)
def path(
    data: Any = None,
    /,
    y: Any = None,
    *,
    penalty: str = "l1",
    strengths: int | Sequence[float] | np.ndarray = 100,
    ratio: float | None = None,
    folds: int | None = _FOLDS,
    standardize: bool | None = None,
    **options: Any,
) -> Path:
    """Fit a model at each strength of one penalty, each from the last.

    penalty: "l1" or "l2", the one that varies. The other may be given, for an elastic net.
    strengths: the values themselves, or how many to space evenly in logarithm from the strongest that matters.
    ratio: the weakest of those over the strongest. For l1 it is 1e-4, or 1e-2 with more columns than rows.
    folds: for cross-validation, or None for none. With `validation`, the loss is that of its rows instead.
    standardize: multiply each numeric column's l1 by its standard deviation, or its l2 by its variance. By default
        this is done for tables, narrow matrices and wide ones whose columns plainly share no unit, unless the
        strengths are given.
    """
    data = given_data(data, options)
    settings, counted = Options.of(y, options, Face.PATH), isinstance(strengths, Integral)
    _check(settings, penalty, strengths, ratio, folds)
    with open_task(data, settings) as (task, progress):
        monitor, columns = new_monitor(task, progress), Columns(task.dataset.encoding)
        monitor.goal.polish, monitor.listener = False, None
        stated = replace(task.problem, penalty=stated_penalty(settings, columns))
        task.problem = with_huber_scale(stated, monitor, penalty)
        design = task.problem.design
        mask = columns.penalised(settings.exempt)
        quick = compressed(Family.of(penalty, mask, np.ones(design.width)).at(task.problem, 1.0)) or task.problem
        units = np.ones(design.width)
        if standardize or (standardize is None and counted):
            is_weighted = settings.weights is not None or task.class_weights is not None
            spread = folds_of(task, np.inf).spread if is_weighted and not standardize else Spread.of(quick.design)
            if standardize or has_mixed_units(task) or has_unlike_columns(design, spread, mask):
                units = spread.units(design)
        family = Family.of(penalty, mask, units)
        grid = -np.sort(-np.atleast_1d(np.asarray(strengths, float)))
        if counted:
            ratio = ratio or _RATIOS[penalty][whole_of(task.dataset.encoding).width > design.size]
            grid = family.strongest(quick) * np.geomspace(1, ratio, int(grid[0]))

        models, validated = [], []
        posed, solved = tee(family.at(quick, strength) for strength in grid)
        for problem, solution in zip(posed, solve_sequence(solved, monitor), strict=True):
            models.append(assemble(task, replace(problem, design=design), solution, monitor))
            validated += [] if task.validation is None else [_validation_loss(task, solution.theta)]
            monitor.history.clear()
            progress.show("fitting the path", len(models) / len(grid))
        if not (folds or validated):
            return Path(penalty, grid, models)
        progress.show("cross-validating")
        tol = min(10 * monitor.goal.tol, _LOOSEST_FOLD)
        mean, error = np.transpose(validated) if validated else _cross_validated(task, family, grid, folds or 0, tol)
    if falling := bool(counted and len(mean) > 1 and mean[-1] < (1 - _FALLING) * mean[:-1].min()):
        models[-1].notes.append("The held-out loss was still falling at this, the weakest penalty; lower `ratio`.")
    return Path(penalty, grid, models, mean, error, falling)


def _cross_validated(task: Task, family: Family, grid: np.ndarray, folds: int, tol: float) -> np.ndarray:
    """Return the mean held-out loss at each strength, and its standard error over the folds."""
    dealt = Folds(task.problem, task.copies, np.inf, folds, class_weights=task.class_weights)
    validation = CrossValidation(task.problem, dealt, family, tol)
    if len(validation.held_out) < 2:
        raise InputError("there are too few distinct rows to cross-validate; pass folds=None")
    losses = validation.curves(grid)
    return np.array([np.average(losses, 0, validation.weights), losses.std(axis=0, ddof=1) / np.sqrt(len(losses))])


def _validation_loss(task: Task, theta: np.ndarray) -> tuple[float, float]:
    """Return the mean loss of the validation rows, and its standard error over them."""
    assert task.validation is not None
    rows = task.problem.design.rows(task.validation)
    losses, shares = rows.terms(task.problem.loss, theta)[VALUE, 0], rows.weights / rows.weights.sum()
    return float(losses @ shares), float(np.linalg.norm((losses - losses @ shares) * shares))


def _check(settings: Options, penalty: str, strengths: Any, ratio: float | None, folds: int | None) -> None:
    one_of("penalty", penalty, ("l1", "l2"))
    if getattr(settings, penalty) is not None:
        raise InputError(f"the path varies {penalty}: give its values as `strengths`")
    values = np.asarray(strengths, float)
    if not (
        values.size
        and np.isfinite(values).all()
        and (values > 0).all()
        and values.ndim == (not isinstance(strengths, Integral))
    ):
        raise InputError("`strengths` must be a count or a list of positive numbers")
    if ratio is not None and (values.ndim or not 0 < ratio < 1):
        raise InputError("`ratio` must lie between 0 and 1, and goes with a count of `strengths`")
    if settings.validation is not None and folds not in (None, _FOLDS):
        raise InputError("`folds` cannot be used with `validation`, whose rows take the place of the folds")
    if folds is not None and not (isinstance(folds, Integral) and 2 <= folds <= 100):
        raise InputError(f"`folds` must be None or from 2 to 100, not {folds!r}")
