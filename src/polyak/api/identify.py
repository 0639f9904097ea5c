"""State what the data left undetermined: in the model's notes for the user, and as null spaces for the error bars."""

from dataclasses import replace

import numpy as np

from polyak.api.assemble import assemble, listed
from polyak.api.rank import Rank
from polyak.api.separation import Separation
from polyak.api.task import Task
from polyak.inference.error_bars import Cause, Identified
from polyak.model.model import Model
from polyak.solvers.monitor import Monitor, Solution


def identified_model(
    task: Task, rank: Rank, solution: Solution, separation: Separation | None, monitor: Monitor
) -> Model:
    """The model in the user's columns, with those that are aliased or separated named."""
    problem, notes, separated = rank.problem, list(task.notes), np.zeros_like(rank.aliased)
    if rank.aliased.any():
        notes.append(f"Aliased, so held at zero (a combination of other columns): {listed(task, rank.aliased)}.")
    if separation:
        solution = replace(solution, theta=separation.theta, objective=separation.objective, certified=False)
        separated = np.asarray(rank.restated(separation.null).any(axis=(0, 1)))
        notes.append(
            f"Some of the {'classes' if problem.loss.classifies else 'zeros'} are separable, so a weak prior gives "
            f"these coefficients a finite value: {listed(task, separated)}."
        )
    elif solution.objective <= monitor.goal.good_enough:
        separated = problem.movable
        notes.append("The classes are separable, so the unpenalised coefficients have no finite optimum.")
    is_own = problem.penalty.is_prior or bool(problem.design.vocabularies)  # a penalty that some terms bring
    unlisted = ~(problem.movable | rank.aliased) & (problem.penalty.exempt.all() or is_own)
    model = assemble(task, problem, solution, monitor, rank.to_user(solution.theta))
    model.references, model.aliased, model.separated = (
        marks[1:].nonzero()[0] for marks in (unlisted, rank.aliased, separated)
    )
    model.dependent, model.notes = np.flatnonzero(rank.null[:, 1:].any(axis=0)), notes
    return model


def null_spaces(rank: Rank, separation: Separation | None) -> Identified:
    """The directions in which no interval can be given."""
    null, free = {}, rank.problem.free
    if len(rank.null):  # each dependency holds for every class
        null[Cause.ALIASED] = np.kron(np.eye(len(free))[free.any(axis=1), :, None], rank.null[:, None])
    if separation:
        null[Cause.SEPARATED] = rank.restated(separation.null)
    return Identified(rank.basis, null)
