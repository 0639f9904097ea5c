"""Minimise with the wide categories eliminated, and find the narrow columns that are aliased or separated."""

from dataclasses import dataclass, replace

import numpy as np

from polyak.api.assemble import assemble, listed
from polyak.api.rank import residual_vectors
from polyak.api.separation import PRIOR_DEVIATION
from polyak.api.solving import set_precision
from polyak.api.task import Task
from polyak.features.coding import reference_cells
from polyak.features.encoding import TableEncoding
from polyak.inference.error_bars import Cause, Identified
from polyak.model.model import Model
from polyak.objective.problem import Problem
from polyak.solvers.driver import drive
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.wide.levels import ROUNDING
from polyak.solvers.wide.newton import Elimination, first_system
from polyak.solvers.wide.system import WideSystem, narrow_penalty

# As shares of a column's sum of squares: a remainder that calls for every digit of the projection, one that rounding
# could have left, and the square root of that, under which a column plays no part in a dependency.
_DOUBTFUL, _NOTHING, _DUST = 1e-5, 1e-11, 1e-5
_LONG_STEP, _LOST_PRECISION = 0.2, 5  # in first standard errors, the last step and the last error of a separated column
_STEADY = 0.7  # the least ratio of one step to the last, down a tail with no optimum
PRIOR_TOL = 1e-8  # the objective is flat there, so a value to three digits takes this


@dataclass(frozen=True)
class Eliminated:
    """A solution, with the system at its last iterate. The marks and null vectors are for the narrow parameters.

    Error bars belong to that maximum of the likelihood, at which the separated rows have no say.
    """

    problem: Problem  # as it was stated, without the weak prior of separated columns
    system: WideSystem
    solution: Solution
    aliased: np.ndarray
    null: np.ndarray
    separated: np.ndarray
    theta: np.ndarray  # the solution's, but for the finite values that a weak prior gives to what is separated

    @property
    def free(self) -> np.ndarray:
        return self.system.free & self.problem.free[0, : len(self.aliased)] & ~self.aliased

    @property
    def identified(self) -> Identified:
        separated = np.eye(len(self.separated))[self.separated]
        return Identified(null={Cause.ALIASED: self.null[:, None], Cause.SEPARATED: separated[:, None]})

    def model(self, task: Task, monitor: Monitor, theta: np.ndarray) -> Model:
        """Make a model with no error bars and these uncentred parameters."""
        problem, size = self.problem, self.system.layout.narrow
        model = assemble(task, problem, self.solution, monitor, theta)
        model.references = np.flatnonzero(~problem.free[0, 1:size] & problem.penalty.is_prior)
        model.aliased, model.separated = np.flatnonzero(self.aliased[1:]), np.flatnonzero(self.separated[1:])
        model.dependent = np.flatnonzero(self.null[:, 1:].any(axis=0))
        if self.aliased.any():
            model.notes.append(f"Aliased, so held at zero (other terms determine them): {listed(task, self.aliased)}.")
        if self.separated.any():
            model.notes.append(f"Separable, so a weak prior keeps these finite: {listed(task, self.separated)}.")
        return model


def minimise_by_elimination(
    task: Task, problem: Problem, monitor: Monitor, start: np.ndarray | None, because: str
) -> Eliminated:
    """The problem has its final penalty, and the start is centred. `because` completes the model's plan."""
    set_precision(task, problem, monitor)
    monitor.history.clear()
    first = first_system(problem, monitor, start)
    references, aliased, null = _redundant(task, first)
    problem = replace(problem, free=problem.free & ~np.pad(references, (0, first.layout.levels)))
    free = first.free & ~references & ~aliased
    before, solver = standard_errors(task, first, free), Elimination(first, monitor, free)
    del first  # whose tables are large
    solution = drive(solver)
    theta, separated = solution.theta, _separated(task, solver.system, solution, monitor, free, before)
    if separated.any():  # Newton's step moves the separated rows' margins by about 1, which gives the prior its unit
        assert solution.step is not None
        l2, weight = problem.penalty.l2.copy(), task.prior_weight(max(solution.objective, monitor.goal.floor))
        l2[: len(free)][separated] = weight / (PRIOR_DEVIATION * solution.step[0, : len(free)][separated]) ** 2
        held = replace(problem, penalty=problem.penalty.with_l2(l2))
        aside = monitor.aside(PRIOR_TOL)
        theta = drive(Elimination(first_system(held, aside, theta), aside, separated)).theta
    solution.plan = [f"{solution.method}, because {because}."]
    return Eliminated(problem, solver.system, solution, aliased, null, separated, theta)


def _separated(
    task: Task, system: WideSystem, solution: Solution, monitor: Monitor, free: np.ndarray, before: np.ndarray
) -> np.ndarray:
    """Mark the narrow parameters that have lost their precision since the first iterate, and whose steps stay long.

    One that rests on a few events loses its precision too, but its next step is far shorter than its last.
    """
    if solution.step is None or not system.problem.loss.can_separate:
        return np.zeros(len(free), bool)
    step = np.abs(solution.step[0, : len(free)])
    if (marked := free & (standard_errors(task, system, free) > _LOST_PRECISION * before)).any():
        dispersion = task.prior_weight(max(solution.objective, monitor.goal.floor)) * task.observations
        marked &= step > _LONG_STEP * before * np.sqrt(dispersion)
    if marked.any():
        aside = monitor.aside(PRIOR_TOL)
        ahead = Elimination(first_system(system.problem, aside, solution.theta + solution.step), aside, free)
        if (following := next(ahead.iterates(), None)) and following.step is not None:
            marked &= np.abs(following.step[0, : len(free)]) > _STEADY * step
    return marked


def standard_errors(task: Task, system: WideSystem, free: np.ndarray) -> np.ndarray:
    """These are what the model itself implies for the narrow parameters, at a dispersion of 1."""
    factor, variances = system.factor(free), np.zeros(len(free))
    variances[factor.live] = factor.inverse(factor.live).diagonal() if len(factor.live) else 0
    return np.sqrt(variances / task.observations)


def _redundant(task: Task, system: WideSystem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mark the narrow parameters that become references and those that are aliased, and give the latter's null vectors.

    The levels may absorb a margin of a cross, as those of firms absorb `treated` in treated:C(year). The cross is then
    measured from its reference, as it would be if that margin were a term. The margin need not involve a cell that is
    aliased alone, such as the level of the never treated in treated:C(years_since).
    """
    encoding, size = task.dataset.encoding, system.layout.narrow
    assert isinstance(encoding, TableEncoding)
    terms = encoding.terms[: encoding.starts.index(size - 1)]
    owners = np.repeat(np.arange(-1, len(terms)), [1, *(term.width for term in terms)])
    at_reference = np.concatenate([[False], *map(reference_cells, terms)])
    aliased, null = _aliased_columns(system, np.lexsort([at_reference, owners]))
    is_margin, alone = at_reference[aliased], owners[aliased[np.count_nonzero(null, axis=1) == 1]]
    for k in np.flatnonzero(is_margin):
        owner, involved = owners[aliased[k]], owners[null[k] != 0]
        fewest = min(part.width for factor in terms[owner].factors for part in factor.parts)
        live = max(terms[owner].width - np.count_nonzero(alone == owner), 2)
        is_margin[k] = (involved == owner).all() and len(involved) >= min(fewest, live)
    references, aliased = (np.isin(np.arange(size), aliased[own]) for own in (is_margin, ~is_margin))
    return references, aliased, null[~is_margin]


def _aliased_columns(system: WideSystem, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the narrow parameters that the levels and those earlier in the order determine, each with a null vector."""
    candidates = order[(system.free & narrow_penalty(system.problem.penalty, system.layout).exempt)[order]]
    totals = system.hessian.diagonal()
    if (_remainders(system.schur, candidates, totals) <= _DOUBTFUL * totals[candidates]).any():
        system.eliminate(ROUNDING, system.step_tolerance)
    is_aliased = _remainders(schur := system.schur, candidates, totals) <= _NOTHING * totals[candidates]
    aliased = candidates[is_aliased]
    null = residual_vectors(schur, candidates[~is_aliased], aliased)
    matters = np.abs(null) * np.sqrt(np.abs(schur.diagonal())) > _DUST * np.sqrt(totals[aliased, None])
    null[~matters & (np.arange(len(totals)) != aliased[:, None])] = 0
    return aliased, null


def _remainders(matrix: np.ndarray, columns: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return Cholesky's squared pivots for these columns in their order, passing over each that leaves nothing."""
    matrix, pivots = matrix[np.ix_(columns, columns)], np.empty(len(columns))
    root = np.zeros(matrix.shape)
    for j, total in enumerate(totals[columns]):
        column = matrix[j, j:] - root[j:, :j] @ root[j, :j]
        pivots[j] = column[0]
        root[j:, j] = column / np.sqrt(column[0]) if column[0] > _NOTHING * total else 0
    return pivots
