"""Error bars: what was asked for, whether it can hold, and which route leads to it."""

from dataclasses import replace

import numpy as np

from polyak.api.request import is_explicit, kind_of, obstacle, refuse_contradictions
from polyak.api.task import Task
from polyak.errors import InputError
from polyak.inference.passes import Reader
from polyak.inference.running import RunningSums
from polyak.inference.scaled import scaled_error_bars, single_pass_method
from polyak.model.model import Model
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.textbook.stochastic import is_kept

__all__ = ["RunningSums", "add_error_bars", "refuse_invalid_inference"]


def refuse_invalid_inference(task: Task, problem: Problem, monitor: Monitor) -> RunningSums | None:
    """Before any solving, raise InputError if the error bars that were asked for cannot be given.

    Those that must be gathered during the run are arranged here.
    """
    options = task.options
    refuse_contradictions(task)
    if reason := obstacle(task, problem):
        if is_explicit(options):
            raise InputError(f"there can be no error bars: {reason}")
    elif options.inference == "random_scaling":
        task.options = replace(options, method=single_pass_method(options, problem), passes=1)
    elif options.passes is not None and not is_kept(problem):
        if options.cluster is not None and options.passes < 4:
            raise InputError("`cluster` needs two passes once the fit has converged; allow more passes")
        frequencies = options.weight_kind == "frequency"
        sums = RunningSums(
            problem.loss, problem.design.centring.centre, kind_of(options), frequencies, task.class_weights
        )
        monitor.onlooker = lambda block, theta: sums.add(block, problem.design.centring.uncentred(theta))
        return sums
    return None


def add_error_bars(
    model: Model, task: Task, problem: Problem, solution: Solution, monitor: Monitor, running: RunningSums | None
) -> None:
    """Attach error bars to the model, or the reason why it has none."""
    if problem.design.weight != model.rows:
        model.details["total_weight"] = float(problem.design.weight)  # for the deviance
    centring = problem.design.centring
    step = None if solution.step is None else centring.uncentred(solution.step)
    solution = replace(solution, theta=centring.uncentred(solution.theta), step=step)
    aliased, separated = np.zeros((2, *problem.free.shape), bool)
    aliased[:, model.aliased + 1] = separated[:, model.separated + 1] = True
    if len(model.separated) and solution.step is not None:  # the model does not record whether the intercept is
        separated[:, 0] = np.abs(solution.step[:, 0]) > 0.15
    aliased[0] &= problem.outputs == 1
    separated &= problem.free

    if reason := obstacle(task, problem):
        model.set_errors(reason)
    elif solution.objective <= monitor.goal.good_enough:
        model.set_errors("the classes are separable, so the optimum is infinite")
    elif task.options.inference == "random_scaling":
        model.set_errors(scaled_error_bars(problem, solution, aliased))
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            model.set_errors(Reader(task, problem, solution, monitor, aliased, separated, running).error_bars())
        model.passes = float(monitor.passes)
