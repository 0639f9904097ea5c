"""`polyak.guarantee`: a fit by SGD, the bound on its error, and the error observed."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyak import bounds
from polyak.api.combinations import Face
from polyak.api.fit import open_task
from polyak.api.guarantees.measure import measure
from polyak.api.guarantees.posing import Posed, covered_method, pose_run
from polyak.api.guarantees.report import DataConstants
from polyak.api.options import Options, takes_options
from polyak.api.solving import new_monitor
from polyak.bounds.checks import count, risk_of
from polyak.bounds.theorems import QUANTITIES, is_averaged, is_gap
from polyak.errors import InputError
from polyak.model.fitted import history_of
from polyak.model.model import Model
from polyak.model.plots import new_figure
from polyak.solvers.monitor import Monitor
from polyak.solvers.textbook.run import Run, Watcher
from polyak.solvers.textbook.settings import SGD
from polyak.solvers.textbook.stochastic import run_method

_CHECKPOINTS = 25  # enough for a smooth curve, and each costs every replication a pass


@dataclass(frozen=True, repr=False, eq=False)
class Guarantee:
    """This is a fit, with a bound on the error of fits like it."""

    model: Model
    method: SGD  # as it ran, with any steps that were planned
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

    @property
    @np.errstate(all="ignore")
    def stderr(self) -> np.ndarray:
        """This is the standard error of `observed`, which can pass a sharp bound by about that much."""
        return self.errors.std(axis=0) / np.sqrt(len(self.errors) - 1)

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
        runs, last = len(self.errors), self.errors[:, -1]
        seen = f"{last.mean():.3g} ± {self.stderr[-1]:.2g} (mean of {runs})"
        if self.bound.confidence or not np.isfinite(self.stderr[-1]):
            seen = f"{last.max():.3g} (worst of {runs})"
        steps = "" if callable(self.method.step) else f"; C = {self.method.step:.6g}, alpha = {self.method.decay:.6g}"
        lines = f"{self.constants.heading}{steps}", f"{self.bound.statement}; observed {seen}", *self.bound.warnings
        return "\n".join(lines)


@takes_options(Face.GUARANTEE)
def guarantee(
    data: Any,
    y: Any = None,
    *,
    method: str | SGD = "sgd",
    quantity: str | None = None,
    confidence: float | None = None,
    replications: int = 10,
    **options: Any,
) -> Guarantee:
    """Fit by SGD for a set number of `passes`, with a bound on the error that is fixed before the run.

    Args:
        method: "sgd" takes the steps that make the bound least, on whitened columns with importance sampling. An `SGD`
            object runs as it stands, and a step of "auto" is the best for its decay.
        quantity: as for `polyak.bounds.bound`. By default the gap in the objective, at what the method returns.
        confidence: bound a single run, with at least this probability. By default the bound is on the mean of runs.
        replications: how many runs to observe the error on. They take consecutive seeds.

    Raises:
        InputError: naming the assumption, if the fit does not meet those of any theorem.
    """
    settings = replace(Options.of(y, options, Face.GUARANTEE), inference=None)
    replications = count("replications", replications)
    by_name, method = isinstance(method, str), covered_method(method)
    risk_of(confidence)
    if settings.passes is None:
        raise InputError("the theorems assume a number of steps fixed in advance, so give `passes`")
    if quantity in QUANTITIES and by_name:
        method = replace(method, average=is_averaged(quantity))
    if quantity in QUANTITIES and is_averaged(quantity) != method.average:
        raise InputError(f"{quantity} needs a method with average={not method.average}")
    with open_task(data, settings) as (task, progress):
        design = task.problem.design
        if not design.in_memory:
            raise InputError(
                "the theorems assume independent draws from all the rows, but data too large for memory is drawn "
                "a block at a time; polyak.constants can still measure it"
            )
        posed = pose_run(task, progress, method)
        known, steps = measure(posed), _checkpoints(method, settings.passes * -(-design.size // method.batch))
        n = steps + method.include_newest
        batch = design.size % method.batch or method.batch  # a pass's last is noisiest
        asked: dict[str, Any] = {"quantity": quantity, "batch": batch, "confidence": confidence}
        asked["average_from"] = method.first_averaged
        if method.step == "auto":
            best = bounds.plan(known.assumptions, n=n[-1], alpha=None if by_name else method.decay, **asked)
            method = replace(method, step=best.C, decay=best.alpha)
        sizes = method.step if callable(method.step) else (float(method.step), method.decay)
        curve = replace(bounds.curve(known.assumptions, sizes, n, **asked), remedy=_remedy(posed.method, confidence))
        posed = posed._replace(method=method)
        errors = [_errors(posed, settings.seed + k, steps, curve.quantity) for k in range(replications)]
        return Guarantee(_fit(posed, new_monitor(task, progress)), method, known, curve, np.array(errors))


def _remedy(method: SGD, confidence: float | None) -> str:
    if not method.precondition:
        return 'Use method="sgd", which sets precondition=True, samples by importance and plans the steps.'
    changes = ["Take more `passes`"] + ['leave `step` at "auto"'] * (method.step != "auto")
    return ", or ".join(changes + ["lower the `confidence`"] * bool(confidence)) + "."


def _checkpoints(method: SGD, steps: int) -> np.ndarray:
    skipped = method.first_averaged - method.include_newest
    if steps <= skipped:
        raise InputError(f"the run has {steps:,} steps, so `average_from` = {method.average_from:,} leaves no average")
    return skipped + np.unique(np.geomspace(1, steps - skipped, _CHECKPOINTS).round()).astype(int)


def _errors(posed: Posed, seed: int, steps: np.ndarray, quantity: str) -> np.ndarray:
    """Take the run that `fit` takes with this seed, and measure it after so many steps. An overflow is infinite."""
    block, errors, method = posed.working.design.visit(0).block, np.full(len(steps), np.inf), posed.method

    def measure_error(run: Run) -> None:
        errors[steps == run.steps] = posed.error(run.result, quantity)

    assert not isinstance(method.step, str)
    run = Run(replace(posed.working, seed=seed), method, method.step, posed.start, [Watcher(steps, measure_error)])
    while run.steps < steps[-1] and run.advance(block, *run.draw(block)):
        pass
    return errors


def _fit(posed: Posed, monitor: Monitor) -> Model:
    """Give every pass to steps on the problem that was measured, and put the result in the optimum's place."""
    monitor.goal.tol = 0.0  # the bound is for all the steps, so nothing may end the run early
    solution = run_method(posed.problem, posed.method, monitor)
    shared = ("objective", "converged", "gap", "certified", "reason", "method", "details")
    return replace(
        posed.optimum,
        theta=posed.problem.design.centring.uncentred(solution.theta),
        passes=monitor.passes,
        history=history_of(monitor.history),
        plan=["sgd, because the theorems cover it."],
        **{name: getattr(solution, name) for name in shared},
    )
