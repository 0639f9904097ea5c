"""Stochastic gradient descent in the kernel's Hilbert space, as Bach and Moulines analyse it.

The iterate is f = Σ aᵢ k(xᵢ, ·). A step shrinks every coefficient by the ridge and changes those of the rows it sees,
so with the linear kernel it takes the very steps of linear SGD. Visits go in chunks: one block product gives the
margins at the start of a chunk, and the chunk's own kernel matrix corrects them as it goes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, tile_terms
from polyak.errors import DivergenceError, InputError
from polyak.features.kernels.products import Products
from polyak.io.block import Block
from polyak.objective.problem import Problem
from polyak.solvers.driver import Iterate, Solver, drive
from polyak.solvers.kernel.batch import block_terms
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.textbook.run import Run
from polyak.solvers.textbook.settings import SGD, Method

_CHUNK = 256  # visits whose kernel matrix stays in the cache
_PASSES = 20  # unless the user sets them
_EXPLOSION = 50  # a run that ends this many times above its start has diverged
_ADVICE = "Use a smaller step, or method='auto'"
_SCALE, _SCALE_SUM, _SHARES, _NORM = range(4)


def checked_method(method: str | Method) -> SGD:
    if method == "sgd":
        return SGD(decay=0.5, average_power=1, sampling="shuffle")
    if not isinstance(method, SGD):
        raise InputError(f"a kernel model takes the method auto or sgd, not {getattr(method, 'name', method)}")
    for name, refused in (
        ("implicit", True),
        ("precondition", True),
        ("sampling", "importance"),
        ("sampling", "stratified"),
    ):
        if getattr(method, name) == refused:
            raise InputError(f"exact kernel SGD has no `{name}={refused!r}`; method='auto' preconditions")
    if method.callback:
        raise InputError("a `callback` sees the coefficients of a linear model, so kernel SGD takes none")
    return method


def run_sgd(
    problem: Problem, points: np.ndarray, products: Products, l2: float, method: SGD, monitor: Monitor
) -> Solution:
    """theta[output] is the intercept and a coefficient for each row. The rows must be in memory."""
    rows = problem.design.visit(0).block
    weights = rows.full_weights() * (rows.size / problem.design.weight)
    lengths = products.kernel.diagonal(points) + problem.design.has_intercept
    if method.step == "auto":
        method = replace(method, step=_automatic_step(problem, rows, weights * lengths, l2))
    run = _KernelSgd(problem, monitor, points, products, l2, method)
    solution = drive(run, _PASSES if monitor.unlimited else np.inf)
    details = {"penalty": run.penalty, "sigma": float(np.sqrt(np.mean(weights**2 * lengths * run.noise)))}
    details |= {"steps": run.steps} | ({} if callable(method.step) else {"step": float(method.step)})
    gap = solution.gap if solution.gap < np.inf else np.nan
    return replace(solution, gap=gap, details=details | _constants(problem, weights, lengths, l2))


def _constants(problem: Problem, weights: np.ndarray, lengths: np.ndarray, l2: float) -> dict[str, float]:
    """What the theorems need. A row's loss has curvature at most loss''·k(x, x), so the diagonal is enough."""
    constants = {"R2": float(lengths.max()), "mu": 0.0 if problem.design.has_intercept else l2}
    if problem.loss.max_curvature is not None:
        constants["L"] = problem.loss.max_curvature * float((weights * lengths).max()) + l2
    if problem.loss.name in ("logistic", "hinge") and not l2:
        constants["B"] = float((weights * np.sqrt(lengths)).max())
    return constants


def _automatic_step(problem: Problem, rows: Block, smoothness: np.ndarray, l2: float) -> float:
    """1/L, the largest step that cannot overshoot on any one row."""
    curvature = problem.loss.max_curvature
    if curvature is None:
        terms = block_terms(problem.loss, rows, np.tile(problem.start()[:, 0], (rows.size, 1)))
        typical = 1 / (terms[VALUE, 0].mean() or 1.0)
        curvature = typical if problem.loss.kinked else max(terms[CURVATURE].max(), np.abs(terms[SLOPE]).max(), 1.0)
    return float(1 / max(curvature * smoothness.max() + l2, 1e-300))


class _Chunk(NamedTuple):
    """Consecutive visits. Arrays are [visit, output]; `changes` and `sums` have the intercepts as a last row."""

    gram: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    before: np.ndarray  # f at the start of the chunk, without its intercept
    changes: np.ndarray  # what the chunk has added to each visit's coefficient
    sums: np.ndarray  # the weighted sum of `changes` over the steps


class _KernelSgd(Solver):
    """Coefficients are [row, output], with the intercepts as a last row."""

    name = "sgd"

    def __init__(
        self, problem: Problem, monitor: Monitor, points: np.ndarray, products: Products, l2: float, method: SGD
    ) -> None:
        super().__init__(problem, monitor)
        self.rows = rows = problem.design.visit(0).block
        self.points, self.products, self.l2 = points, products, l2
        self.penalty, self.noise = 0.0, np.zeros(rows.size)  # when last measured; the noise is each row's squared slope
        self.method, self.steps = method, 0
        self.last, self.total = np.zeros((2, rows.size + 1, problem.outputs))
        self.scalars, self.weights = np.zeros(4), rows.full_weights() * (rows.size / problem.design.weight)
        self.right = products.right(points)

    @property
    def result(self) -> np.ndarray:
        return self.method.estimate(self.total, self.scalars[_SHARES], self.last, self.steps)

    def iterates(self) -> Iterator[Iterate]:
        problem, monitor, rows, batch = self.problem, self.monitor, self.rows, self.method.batch
        order = Run(problem, self.method, 1.0, np.zeros(problem.free.shape))  # so rows come as they do to a linear fit
        first = float(np.mean(self.weights * block_terms(problem.loss, rows, self.last[:-1])[VALUE, 0]))
        monitor.goal.set_floor(first)
        monitor.record(first)
        while True:
            visits, chunk = order.draw(rows)[0], batch * max(1, _CHUNK // batch)
            for start in range(0, rows.size, chunk):
                self.advance(visits[start : start + chunk])
            if monitor.remaining < 1 or monitor.unlimited:  # measuring costs more than the pass did
                value, gap = self.measure()
                if not value <= _EXPLOSION * first + 1e-300:
                    symptom = f"the objective rose from {first:.3g} to {value:.3g}"
                    raise DivergenceError(f"sgd diverged: {symptom}. {_ADVICE}")
                theta, allowance = (
                    np.roll(self.result, 1, axis=0).T,
                    monitor.goal.allowance(value, penalty=self.penalty),
                )
                yield Iterate(theta, value, gap if gap < value else np.inf, allowance)

    def advance(self, visits: np.ndarray) -> None:
        problem, method, products, scalars = self.problem, self.method, self.products, self.scalars
        part, left = problem.design.visit(len(visits)).block.take(visits), products.left(self.points[visits])
        changes, sums = np.zeros((2, len(visits) + 1, problem.outputs))
        changes[-1], scalars[[_SCALE, _SCALE_SUM]] = self.last[-1], (1, 0)
        gram = products.matrix(left, products.right(self.points[visits]))
        before = products.times(left, self.right, self.last[:-1])
        chunk = _Chunk(gram, part.y, self.weights[visits], part.offsets, before, changes, sums)
        assert not isinstance(method.step, str)
        schedule = method.schedule(method.step, self.steps, -(-len(visits) // method.batch))
        tile = np.empty((5, problem.outputs, min(method.batch, len(visits))))
        radius, intercept = float(method.radius or np.inf), float(problem.design.has_intercept)
        _take_steps(problem.loss.part, chunk, schedule, self.l2, radius, intercept, scalars, tile)
        if not np.isfinite(scalars[_NORM] + changes.sum()):
            raise DivergenceError(f"sgd diverged: the coefficients overflowed. {_ADVICE}")
        self.steps += schedule.shape[1]
        self.total[:-1] += scalars[_SCALE_SUM] * self.last[:-1]
        self.last[:-1] *= scalars[_SCALE]
        self.last[-1] = 0
        np.add.at(self.total, np.r_[visits, -1], sums)
        np.add.at(self.last, np.r_[visits, -1], changes)

    def measure(self) -> tuple[float, float]:
        """The objective, and a gap from strong convexity."""
        a, products, shares = self.result, self.products, self.weights / self.rows.size
        left = products.left(self.points)
        f = products.times(left, self.right, a[:-1])
        terms, gap = block_terms(self.problem.loss, self.rows, f + a[-1]), np.inf
        self.penalty, slopes = self.l2 * float(np.vdot(a[:-1], f)) / 2, (terms[SLOPE] * shares).T
        if self.l2:
            gradient = slopes + self.l2 * a[:-1]
            level = self.problem.design.has_intercept * float(np.sum(slopes.sum(axis=0) ** 2))
            gap = (float(np.vdot(gradient, products.times(left, self.right, gradient))) + level) / (2 * self.l2)
        self.noise = np.sum(terms[SLOPE] ** 2, axis=0)
        return float(shares @ terms[VALUE, 0]) + self.penalty, gap


@kernel
def _take_steps(
    loss: Any,
    chunk: _Chunk,
    schedule: np.ndarray,
    l2: float,
    radius: float,
    intercept: float,
    scalars: np.ndarray,
    tile: np.ndarray,
) -> None:
    """f is scalars[_SCALE] times what it was before the chunk, plus the chunk's `changes`."""
    changes, batch, values = chunk.changes, tile.shape[2], tile[-1]
    for s in range(schedule.shape[1]):
        size, share, first = schedule[0, s], schedule[2, s], s * batch
        count, keep = min(batch, len(chunk.y) - first), 1 - size * l2
        scalars[_SHARES] += share
        scalars[_SCALE_SUM] += share * scalars[_SCALE]
        for k in range(outputs(loss)):
            chunk.sums[-1, k] += share * changes[-1, k]
            for j in range(first):
                chunk.sums[j, k] += share * changes[j, k]
            for t in range(count):
                i = first + t
                value = scalars[_SCALE] * chunk.before[i, k]
                for j in range(first):
                    value += chunk.gram[i, j] * changes[j, k]
                values[k, t] = value
                tile[MARGIN, k, t] = value + changes[-1, k] + (chunk.offsets[i] if len(chunk.offsets) else 0.0)
        tile_terms(loss, chunk.y[first:], count, tile)

        norm, level = keep * keep * scalars[_NORM], 0.0
        for k in range(outputs(loss)):
            for t in range(count):
                i = first + t
                changes[i, k] = change = -size * chunk.weights[i] * tile[SLOPE, k, t] / count
                changes[-1, k] += intercept * change
                norm += change * (2 * keep * values[k, t] + change * chunk.gram[i, i])
                for j in range(first, i):
                    norm += 2 * change * changes[j, k] * chunk.gram[i, j]
            level += changes[-1, k] ** 2
        shrink = radius / np.sqrt(norm + level) if norm + level > radius * radius else 1.0
        scalars[_NORM] = norm * shrink * shrink
        scalars[_SCALE] *= keep * shrink
        for k in range(outputs(loss)):
            changes[-1, k] *= shrink
            for j in range(first + count):
                changes[j, k] *= keep * shrink if j < first else shrink
