"""`polyak.guarantee`: a fit by SGD, the bound on its error, and the error observed."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyak import bounds
from polyak.api.assemble import listed
from polyak.api.combinations import Face
from polyak.api.fit import fit_task, open_task
from polyak.api.guarantees.measure import find_optimum, measure
from polyak.api.guarantees.report import DataConstants
from polyak.api.options import Options, takes_options
from polyak.api.progress import Progress
from polyak.api.task import Task
from polyak.bounds.checks import count
from polyak.bounds.theorems import QUANTITIES, is_averaged, is_gap, select
from polyak.errors import InputError
from polyak.model.model import Model
from polyak.model.plots import new_figure
from polyak.objective.problem import Problem
from polyak.solvers.textbook.run import Run, Watcher
from polyak.solvers.textbook.settings import SGD

_CHECKPOINTS = 25  # enough for a smooth curve, and each costs every replication a pass


@dataclass(frozen=True, repr=False, eq=False)
class Guarantee:
    """This is a fit, with a bound on the expected error of fits like it."""

    model: Model
    constants: DataConstants
    curve: bounds.Curve  # the bound along the run
    errors: np.ndarray  # [replication, position in curve.n]; the first replication is `model`'s own run

    @property
    def bound(self) -> bounds.Bound:
        return self.curve[-1]

    @property
    def observed(self) -> np.ndarray:
        """This is the mean error at each of `curve.n`."""
        return self.errors.mean(axis=0)

    def plot(self) -> Any:
        """Draw the bound over the observed errors, and return the figure."""
        figure, axes = new_figure()
        n, theorems = self.curve.n, " or ".join(map(str, np.unique(self.curve.theorems)))
        axes.loglog(n, self.curve.values, color="#CC3311", label=f"bound (Theorem {theorems})")
        axes.loglog(n, self.errors[:20].T, color="#0072B2", alpha=0.2, linewidth=0.7)
        axes.loglog(n, self.observed, color="#0072B2", label=f"observed, mean of {len(self.errors)}")
        theta = r"\bar\theta_n" if is_averaged(self.curve.quantity) else r"\theta_n"
        error = f"$f({theta}) - f^*$" if is_gap(self.curve.quantity) else rf"$\Vert{theta} - \theta^*\Vert^2$"
        axes.set(xlabel="steps $n$", ylabel=error)
        axes.legend(frameon=False)
        return figure

    def __repr__(self) -> str:
        return f"{self.bound}; observed {self.observed[-1]:.3g} (mean of {len(self.errors)})"


@takes_options(Face.GUARANTEE)
def guarantee(
    data: Any, y: Any = None, *, quantity: str | None = None, replications: int = 10, **options: Any
) -> Guarantee:
    """Fit with `method=polyak.SGD(...)` and `passes`, and bound the expected error.

    Args:
        quantity: as for `polyak.bounds.bound`. By default the gap in the objective, at what the method returns.
        replications: how many runs to observe the error on. They take consecutive seeds.

    Raises:
        InputError: naming the assumption, if the fit does not meet those of any theorem.
    """
    settings = replace(Options.of(y, options, Face.GUARANTEE), inference=None)
    replications = count("replications", replications)
    method = _covered_method(settings)
    quantity = quantity or ("gap_avg" if method.average else "gap_last")
    if quantity in QUANTITIES and is_averaged(quantity) != method.average:
        raise InputError(f"{quantity} needs a method with average={not method.average}")
    with open_task(data, settings) as (task, progress):
        if not task.problem.design.in_memory:
            raise InputError(
                "the theorems assume independent draws from all the rows, but data too large for memory is drawn "
                "a block at a time; polyak.constants can still measure it"
            )
        problem, optimum = find_optimum(task, progress)
        known = measure(problem, optimum, method.radius)
        select(known.assumptions.constants(), None, quantity)  # refuse before the run, not after it
        if method.step == "auto":  # chosen with a seed of its own, so that it is independent of the runs' draws
            pilot = _fit(task, progress, optimum, method, problem.seed + replications, passes=1)
            method = replace(method, step=pilot.details["step"])
        model = _fit(task, progress, optimum, method, problem.seed, settings.passes)
        if not np.array_equal(model.aliased, optimum.aliased):  # a short fit has no pass to spare for finding them
            aliased = np.isin(np.arange(problem.design.width + 1), 1 + optimum.aliased)
            raise InputError(f"the optimum is not unique: add an `l2`, or drop the aliased {listed(task, aliased)}")

        n = _checkpoints(method, int(model.details["steps"]))
        curve = bounds.curve(
            known.assumptions,
            method.step if callable(method.step) else (float(method.step), method.decay),
            n,
            quantity=quantity,
            batch=problem.design.size % method.batch or method.batch,  # a pass may end on a smaller, noisier batch
            average_from=method.average_from,
        )
        seeds = range(problem.seed, problem.seed + replications)
        errors = [_errors(replace(problem, seed=seed), optimum, method, n, quantity) for seed in seeds]
    return Guarantee(model, known, curve, np.array(errors))


def _covered_method(options: Options) -> SGD:
    method = options.stochastic
    if not isinstance(method, SGD):
        name = "auto" if method is None else method.name
        raise InputError(f"the theorems cover plain SGD, not the method {name}: pass method=polyak.SGD(...)")
    broken = {
        'independent, uniform draws (sampling="replacement")': method.sampling != "replacement",
        "steps in the data's own coordinates (precondition=False)": method.precondition,
        "explicit steps (implicit=False)": method.implicit,
        "an average with equal weights (average_power=0)": method.average_power,
        "a number of steps fixed in advance (give `passes`)": options.passes is None,
    }
    if any(broken.values()):
        raise InputError(f"the theorems assume {' and '.join(what for what in broken if broken[what])}")
    return method


def _fit(task: Task, progress: Progress, optimum: Model, method: SGD, seed: int, passes: int | None) -> Model:
    """Fit the objective that `optimum` minimises, with a tolerance too small to end the run early."""
    options = replace(task.options, method=method, passes=passes, l2=optimum.l2, l1=0.0, tol=1e-300, seed=seed)
    problem = replace(task.problem, loss=optimum.loss, seed=seed)
    return fit_task(replace(task, options=options, problem=problem, notes=list(task.notes)), progress)


def _checkpoints(method: SGD, steps: int) -> np.ndarray:
    if steps <= method.average_from:
        raise InputError(f"the run has {steps:,} steps, so `average_from` = {method.average_from:,} leaves no average")
    counts = np.geomspace(1, steps - method.average_from, _CHECKPOINTS).round()
    return method.average_from + np.unique(counts).astype(int)


@np.errstate(all="ignore")
def _errors(problem: Problem, optimum: Model, method: SGD, n: np.ndarray, quantity: str) -> np.ndarray:
    """Take the run that `fit` takes with this seed, and measure it after each n steps. An overflow is infinite."""
    block, errors = problem.design.visit(0).block, np.full(len(n), np.inf)

    def measure_error(run: Run) -> None:
        if is_gap(quantity):
            error = max(problem.evaluate(run.result, gradient=False).value - optimum.objective, 0.0)
        else:
            error = float(np.sum((run.result - optimum.theta) ** 2))
        errors[n == run.steps] = np.fmin(error, np.inf)

    assert not isinstance(method.step, str)
    run = Run(problem, method, method.step, np.zeros(problem.free.shape), [Watcher(n, measure_error)])
    while run.steps < n[-1] and run.advance(block, *run.draw(block)):
        pass
    return errors
