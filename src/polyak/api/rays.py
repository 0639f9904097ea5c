"""A sequence of penalties, each solved from the last, and their cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from polyak.api.folds import Fold, Splits
from polyak.api.penalties import Columns, why_ridge
from polyak.api.ridge import choose_ridge
from polyak.api.task import Task, with_penalty
from polyak.errors import InputError
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import solve
from polyak.solvers.sequence import solve_sequence


@dataclass(frozen=True)
class Ray:
    """Penalties that differ in one number: `base`, with its l1 or l2 replaced by a strength times `shape`."""

    base: Penalty
    kind: str
    shape: np.ndarray

    def at(self, strength: float) -> Penalty:
        return replace(self.base, **{self.kind: strength * self.shape})

    def solutions(self, problem: Problem, strengths: np.ndarray, monitor: Monitor) -> Iterator[Solution]:
        return solve_sequence((with_penalty(problem, self.at(strength)) for strength in strengths), monitor)

    def grid(self, problem: Problem, count: int, ratio: float | None, monitor: Monitor) -> np.ndarray:
        """From where the l1 penalty zeroes everything, or the ridge nearly does, down to `ratio` times that."""
        held = self.shape > 0
        if not held.any():
            raise InputError("every column is exempt, so there is no penalty to vary")
        null = with_penalty(problem, self.at(1.0))
        null = replace(null, free=null.free & ~held)
        gradient = problem.evaluate(solve(null, monitor.aside(1e-9)).theta).gradient
        pull = np.abs(gradient[:, held])
        if self.kind == "l1":
            strongest = (pull / self.shape[held]).max() * (1 + 1e-6)
        else:  # the ridge that lets the objective fall by about a hundredth
            strongest = 50 * (pull**2 / self.shape[held]).sum() / max(null.evaluate(null.start()).value, 1e-300)
        wide = problem.design.width > problem.design.size
        ratio = ratio or ((1e-2 if wide else 1e-4) if self.kind == "l1" else (1e-5 if wide else 3e-8))
        return (strongest or 1.0) * np.geomspace(1, ratio, count)

    def held_out(self, folds: list[Fold], strengths: np.ndarray, monitor: Monitor) -> Iterator[np.ndarray]:
        """For each strength in turn, the held-out loss of every fold."""
        # A ridge stands for a prior, which counts for less among more rows. The lasso's threshold follows the noise.
        scaled = [strengths * fold.scale ** (1 if self.kind == "l2" else 0.5) for fold in folds]
        paths = [
            self.solutions(fold.training, own, monitor.aside(min(10 * monitor.goal.tol, 1e-4)))
            for fold, own in zip(folds, scaled, strict=True)
        ]
        for solutions in zip(*paths, strict=True):
            pairs = zip(folds, solutions, strict=True)
            yield np.array([fold.validation.evaluate(s.theta, gradient=False).mean_loss for fold, s in pairs])


def scaled_ray(task: Task, splits: Splits | None, kind: str, mask: float | np.ndarray) -> Ray:
    """With `splits`, the penalty on each numeric column follows its spread, so that units do not matter."""
    problem = task.problem
    units = splits.spread.units(problem) if splits else np.ones(problem.design.width)
    return Ray(problem.penalty, kind, np.r_[0, mask * (np.sqrt(units) if kind == "l1" else units)])


def standardises(task: Task) -> bool:
    """Tables and narrow matrices mix units. The columns of a wide matrix usually share one."""
    return task.dataset.encoding.has_units or why_ridge(task) is None


def choose_penalty(task: Task, kind: str, monitor: Monitor) -> Penalty:
    """Return the task's penalty with the l1 or l2 that has the least held-out loss."""
    mask = Columns(task.dataset.encoding).penalised(task.options.exempt)
    if kind == "l1":
        return choose_lasso(task, mask, monitor)
    return task.problem.penalty.with_l2(choose_ridge(task.problem, mask, not standardises(task), monitor))


def choose_lasso(task: Task, mask: float | np.ndarray, monitor: Monitor) -> Penalty:
    """The l1 penalty with the least held-out loss, stopping once that has clearly turned up again."""
    splits = Splits(task.problem, monitor)
    ray = scaled_ray(task, splits if standardises(task) else None, "l1", mask)
    folds = splits.folds(5000)
    if not folds:
        raise InputError("there are too few distinct rows to cross-validate; give `l1` a number")
    sample = task.problem.on(splits.block)
    strengths, weights = (
        ray.grid(sample, 41, 1e-4, monitor.aside(1e-4)),
        [fold.validation.design.weight for fold in folds],
    )
    losses: list[float] = []
    for row in ray.held_out(folds, strengths, monitor):
        losses.append(float(np.average(row, weights=weights)))
        if len(losses) - np.argmin(losses) > 5 and losses[-1] > 1.002 * min(losses):
            break
    return ray.at(strengths[np.argmin(losses)])
