"""Error bars."""

from polyak.fitting.task import Task
from polyak.methods.monitor import Monitor, Solution
from polyak.methods.problem import Problem
from polyak.model.model import Model


def refuse_invalid_inference(task: Task, problem: Problem) -> None:
    """Before any solving, raise InputError if the error bars that were asked for cannot be given."""


def add_error_bars(model: Model, task: Task, problem: Problem, solution: Solution, monitor: Monitor) -> None:
    """Attach error bars to the model, or the reason why it has none."""
