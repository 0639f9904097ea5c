"""The default method when every row may be a centre: stochastic dual ascent by batches, with averaged iterates.

Each step solves the problem exactly on a batch of rows. That preconditions the step by the batch's own kernel matrix,
which flattens about as many of the kernel's leading eigenvalues as the batch has rows, and leaves no step size to
choose. Every row's margin is kept up to date, so the duality gap is known after each step. It is a sum over rows,
and batches favour the rows with large terms: rows that the model already gets right never become centres.

An intercept is a constant added to the kernel. Its penalty pulls towards its last value and not towards zero, which
is the method of multipliers, and so vanishes at the optimum.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE
from polyak.errors import InputError
from polyak.features.kernels.products import Products
from polyak.objective.problem import Problem
from polyak.solvers.driver import Iterate, Solver, Stop, drive
from polyak.solvers.kernel.batch import block_terms, damped_terms, solve_batch
from polyak.solvers.monitor import Monitor, Solution

_FADING = 10  # e-foldings in a pass, of a row's chance of being drawn
_PATIENCE = 30  # passes without halving the gap
_MEMORY = 1 / 8  # the passes that the average looks back over
_INTERCEPT_SCALE = 10  # the constant added to the kernel, over its diagonal: enough for the intercept to settle at once
_DOUBT = 0.1  # the least share of the gap that is kept when averaging has lowered the objective
_BATCH_GAP, _WHOLE_GAP = 0.02, 1e-3  # what a solve may leave: of a batch's gap, or of the allowance if it has every row
_FOCUS = 0.75  # the power of its gap that gives a row's chance; under 1, so that no row is starved

# Under a faint ridge a batch of labels is fitted by a function that is wild on other rows. So C starts no higher than
# the first of these, and grows by the second in each pass.
_EASY, _EASING = 300, 4


def ascend(
    problem: Problem, points: np.ndarray, products: Products, l2: float, batch: int, monitor: Monitor
) -> Solution:
    """theta[output] is the intercept and a coefficient for each row. The rows must be in memory."""
    solver = _BatchAscent(problem, monitor, points, products, l2, batch)
    return replace(drive(solver), details={"penalty": solver.penalty})


class _BatchAscent(Solver):
    name = "batch dual ascent"
    gives_up = Stop.SLOW

    def __init__(
        self, problem: Problem, monitor: Monitor, points: np.ndarray, products: Products, l2: float, batch: int
    ) -> None:
        super().__init__(problem, monitor)
        self.points, self.products, self.l2, self.batch = points, products, l2, batch
        self.step_passes, self.penalty = batch / problem.design.size, 0.0

    def iterates(self) -> Iterator[Iterate]:
        problem, monitor, points, products = self.problem, self.monitor, self.points, self.products
        loss, kernel, rows, l2, batch = (
            problem.loss,
            products.kernel,
            problem.design.visit(0).block,
            self.l2,
            self.batch,
        )
        size, weights, C = rows.size, rows.full_weights(), 1 / (l2 * problem.design.weight)
        rng, left, exact = np.random.default_rng(problem.seed), products.left(points), Products(kernel)

        # The state is a[row, output] with the intercepts as a last row, and z[row, output], the margins that it gives.
        a = np.vstack([np.zeros((size, problem.outputs)), problem.start()[:, 0]])
        z = np.tile(a[-1], (size, 1))
        mean_a, mean_z = a.copy(), z.copy()
        slopes, conjugates = np.zeros((problem.outputs, size)), np.zeros(size)  # the dual point
        terms = block_terms(loss, rows, z)
        monitor.goal.set_floor(float(weights @ terms[VALUE, 0]) / problem.design.weight)
        stiffness = C * batch * float(np.mean(weights * damped_terms(loss, rows, z)[CURVATURE]))
        constant = (
            _INTERCEPT_SCALE
            * (kernel.diagonal(points[:batch]).mean() + 1 / max(stiffness, 1e-6))
            * problem.design.has_intercept
        )

        def objective(a: np.ndarray, z: np.ndarray, terms: np.ndarray) -> tuple[float, float]:
            penalty = l2 * float(np.vdot(a[:-1], z - a[-1])) / 2
            return float(weights @ terms[VALUE, 0]) / problem.design.weight + penalty, penalty

        unsolved, recent, record, record_at = np.zeros(size), np.zeros(size), np.inf, 0.0
        eases = loss.classifies and batch < size
        easy = _EASY / (np.mean(weights) * kernel.diagonal(points[:batch]).mean() or 1.0) if eases else C
        while True:
            gaps = weights * np.maximum(terms[VALUE, 0] + conjugates - (slopes * terms[MARGIN]).sum(axis=0), 0)
            gaps += unsolved
            latest, averaged = objective(a, z, terms), objective(mean_a, mean_z, block_terms(loss, rows, mean_z))
            value, self.penalty = min(latest, averaged)
            imbalance = constant * l2 * float(np.sum(a[:-1].sum(axis=0) ** 2)) / 2
            gap = float(gaps.sum()) / problem.design.weight + imbalance
            gap = max(gap - (latest[0] - value), _DOUBT * gap)  # the dual's value is inexact
            if not np.isfinite(value + gap):
                raise InputError("the kernel gave NaN or infinity; check its function, or scale the columns")
            theta = np.roll(a if latest <= averaged else mean_a, 1, axis=0).T
            yield Iterate(theta, value, gap, monitor.goal.allowance(value, penalty=self.penalty))
            if gap < record / 2:
                record, record_at = gap, monitor.passes
            if monitor.passes > record_at + _PATIENCE:
                return

            # Solving for a row clears its gap and passes it to a close neighbour. Unless the first keeps its chance
            # for a while, the two are never in one batch, and hand the gap back and forth for ever.
            recent = np.maximum(gaps, recent * np.exp(-_FADING * batch / size))
            picks = _draw(recent, batch, rng)
            part, right = problem.design.visit(batch).block.take(picks), exact.right(points[picks])
            gram = exact.matrix(exact.left(points[picks]), right)
            gram += constant
            pull = constant * a[:-1].sum(axis=0)
            enough = (  # a looser solve than the best gap so far could undo it
                _BATCH_GAP * min(gaps[picks].sum(), record * problem.design.weight)
                if batch < size
                else _WHOLE_GAP * monitor.goal.allowance(value) * problem.design.weight
            )
            # A solve under a stronger ridge gives a dual point of this problem too, once its slopes are scaled down.
            share, easy = min(1.0, easy / C), min(C, easy * _EASING ** (batch / size))
            solved, margins, left_over = solve_batch(loss, part, gram, share * C, a[picks], z[picks] + pull, enough)
            unsolved[picks] = share * left_over / batch
            reached = block_terms(loss, part, margins)
            slopes[:, picks] = share * reached[SLOPE]
            conjugates[picks] = share * ((reached[SLOPE] * reached[MARGIN]).sum(axis=0) - reached[VALUE, 0])

            change = solved - a[picks]
            shift = pull + constant * change.sum(axis=0)
            z += products.times(left, products.right(points[picks]), change)
            z += shift
            a[picks], a[-1] = solved, a[-1] + shift
            for mean, current in ((mean_a, a), (mean_z, z)):
                mean += min(batch / size / _MEMORY, 0.5) * (current - mean)
            terms = block_terms(loss, rows, z)


def _draw(gaps: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct rows, with chances that grow with their gaps: the first `count` to finish an exponential race."""
    if count >= len(gaps):
        return np.arange(len(gaps))
    times = rng.standard_exponential(len(gaps)) / (gaps + 1e-9 * gaps.mean() + 1e-300) ** _FOCUS
    return np.sort(np.argpartition(times, count)[:count])
