"""Put a solution in the user's terms."""

import numpy as np

from polyak.api.task import Task
from polyak.model.fitted import history_of
from polyak.model.model import Model
from polyak.model.text import listing
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution


def assemble(
    task: Task, problem: Problem, solution: Solution, monitor: Monitor, theta: np.ndarray | None = None
) -> Model:
    """Make a model with no error bars. `theta` is the solution in the user's columns, if the design has others."""
    options, none = task.options, np.zeros(0, np.intp)
    theta = problem.design.centring.uncentred(solution.theta) if theta is None else theta
    if problem.outputs > 1 and problem.free[:, 0].all():  # only differences between the intercepts matter
        theta = theta.copy()
        theta[:, 0] -= theta[:, 0].mean()
    roles = {name: getattr(options, name) for name in ("target", "offset", "exposure")}
    roles["weights"] = options.weights if isinstance(options.weights, str) else None
    total = {"total_weight": problem.design.weight} if problem.design.weight != problem.design.size else {}
    return Model(
        loss=problem.loss,
        encoding=task.dataset.encoding,
        theta=theta + 0.0,  # no negative zeros
        classes=task.classes,
        l2=_compact(problem.penalty.l2),
        l1=_compact(problem.penalty.l1),
        has_intercept=problem.design.has_intercept,
        bounded=bool(problem.penalty.has_bounds),
        references=none,
        aliased=none,
        separated=none,
        gap_columns=np.array(task.unused, np.intp),
        roles={name: value if isinstance(value, str) else None for name, value in roles.items() if value is not None},
        weighting=_weighting(task),
        rows=problem.design.size,
        dropped=task.dataset.dropped,
        objective=float(solution.objective),
        converged=bool(solution.converged),
        gap=float(solution.gap),
        certified=bool(solution.certified),
        passes=float(monitor.passes),
        reason=solution.reason,
        method=solution.method,
        plan=solution.plan,
        history=history_of(monitor.history),
        details={name: float(value) for name, value in (solution.details | total).items()},
        notes=list(task.notes),
    )


def listed(task: Task, parameters: np.ndarray) -> str:
    """The names of the marked parameters, or of the first few."""
    names = ["intercept", *task.dataset.encoding.names()]
    return listing([names[j] for j in np.flatnonzero(parameters)])


def _weighting(task: Task) -> str:
    options, parts = task.options, []
    if options.weights is not None:
        kind = "trials" if task.problem.loss.name == "binomial" else options.weight_kind
        kind = "inverse variances" if kind == "sampling" and options.inference == "classical" else kind
        parts.append(f"{options.weights} ({kind})" if isinstance(options.weights, str) else kind)
    return "; ".join(parts + ["by class"] * (task.class_weights is not None))


def _compact(vector: np.ndarray) -> float | np.ndarray:
    values = vector[1:]
    if not (values.strides[0] and len(values)):
        return 0.0
    return float(values[0]) if values.min() == values.max() else values.copy()
