"""Newton steps under an l1 penalty or bounds."""

import numpy as np

from polyak.engine.coordinates import cycle
from polyak.engine.rows import frozen
from polyak.objective.centring import Centring
from polyak.objective.cholesky import Cholesky
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.barrier import Kinks, central_path, coefficient_kinks
from polyak.solvers.metric import add_penalty

_CONFINEMENT = 1e-9  # the share of an l1 term's own curvature that is added to the Hessian
_ROUNDING = 1e-13  # the share of a diagonal entry that centring may lose
_SURPRISE, _FLAT = 100, 1e-4  # BFGS learns from no step that curves so far from the model, or so far under the diagonal
_ROUNDS, _SWEEPS = 30, 6  # each round is some sweeps of coordinate descent, and then a Newton step on the face
_COLUMNS_A_SWEEP = 15  # a factorisation costs as much as one sweep for each so many columns
# Shares of the fall so far that end the work: gained by a first sweep, by a later one, by a round, and left at most.
_EXACT, _CLOSE, _LITTLE, _SURE = 1e-12, 1e-6, 0.01, 1e-4


class ProximalMetric:
    """A whole Hessian, for steps that keep to an l1 penalty or to bounds. It learns from gradients by BFGS."""

    def __init__(self, problem: Problem, matrix: np.ndarray, objective: float) -> None:
        count, self.shape = problem.outputs, problem.free.shape
        add_penalty(problem, matrix)
        # Where the loss has gone flat, the l1 alone moves a coefficient, and must not fling it away.
        matrix.flat[:: len(matrix) + 1] += _CONFINEMENT * np.tile(problem.penalty.confinement(objective), count)
        self.live = np.flatnonzero(problem.free.ravel() & (matrix.diagonal() > 0))
        matrix = matrix[np.ix_(self.live, self.live)]
        uncentred = matrix.diagonal().copy()
        # Coordinate descent crawls unless each intercept is uncoupled from its columns, so centre them exactly.
        centre = np.zeros((count, self.shape[1] - 1))
        output, column = np.divmod(self.live, self.shape[1])
        for place in np.flatnonzero(column == 0):
            own = (output == output[place]) & (column > 0)
            means = own * matrix[place] / matrix[place, place]
            matrix -= np.outer(means, matrix[place])
            matrix -= np.outer(matrix[:, place], means)
            centre[output[place], column[own] - 1] = means[own]
        matrix.flat[:: len(matrix) + 1] += _ROUNDING * uncentred
        self.matrix, self.centring, self.l2 = matrix, Centring(centre), problem.penalty.l2[column]
        self.reweigh(problem.penalty)

    def reweigh(self, penalty: Penalty) -> None:
        """Keep the loss's curvature under another penalty."""
        column = self.live % self.shape[1]
        self.matrix.flat[:: len(self.matrix) + 1] += penalty.l2[column] - self.l2
        self.l2, self.l1, self.lower, self.upper = (
            frozen(side[column]) for side in (penalty.l2, penalty.l1, penalty.lower, penalty.upper)
        )

    def learn(self, step: np.ndarray, change: np.ndarray) -> None:
        step = self.centring.centred(step).ravel()[self.live]
        change = self.centring.centred_gradient(change).ravel()[self.live]
        expected = self.matrix @ step
        modelled, observed = step @ expected, step @ change
        # Along a nearly flat direction, rounding in the update could leave the matrix indefinite.
        if (
            1 / _SURPRISE < observed / max(modelled, 1e-300) < _SURPRISE
            and modelled > _FLAT * step**2 @ self.matrix.diagonal()
        ):
            self.matrix += np.outer(change, change / observed) - np.outer(expected, expected / modelled)

    def step(
        self, theta: np.ndarray, gradient: np.ndarray, *, sure_within: float | None = None
    ) -> tuple[np.ndarray, float]:
        """The step that minimises the quadratic model plus the penalty, and the fall that the model predicts.

        Coordinate descent usually finds it at once. Given `sure_within`, the most that could fall, interior points
        make sure of it.
        """
        start = theta.ravel()[self.live]
        slope = self.centring.centred_gradient(gradient).ravel()[self.live]
        point, residual = start.copy(), slope.copy()

        def fall(point: np.ndarray = point, residual: np.ndarray = residual) -> float:
            return float(-(point - start) @ (slope + residual) / 2 - self.l1 @ (np.abs(point) - np.abs(start)))

        def sweep(point: np.ndarray, residual: np.ndarray, enough: float, count: int = _SWEEPS) -> bool:
            return cycle(self.matrix, self.l1, self.lower, self.upper, point, residual, count, enough) <= enough

        for _ in range(1 if sure_within else _ROUNDS):
            before = fall()
            if sweep(point, residual, _EXACT * before):
                break
            worth = int(np.count_nonzero(point)) // _COLUMNS_A_SWEEP
            if worth > _SWEEPS and sweep(point, residual, _CLOSE * fall(), worth):
                break
            # The model is only a model: once a round adds little, the next pass is worth more than another.
            if not self._solve_face(point, residual) and fall() - before < _LITTLE * before:
                break
        if sure_within and len((model := _QuadraticKinks(self, start, slope, sure_within)).kink):
            for iterate, *_ in central_path(model, start, sure_within):
                inner = np.clip(iterate.point, self.lower, self.upper)
                if iterate.duality < _SURE * fall(inner, model.gradient(inner)) + _ROUNDING / 10 * sure_within:
                    break
            sweep(inner, pull := model.gradient(inner), 0.0)  # makes the zeros exact
            if fall(inner, pull) > fall():
                point[:], residual[:] = inner, pull
        step = np.zeros(self.shape)
        step.flat[self.live] = point - start
        return self.centring.uncentred(step), max(fall(), 0.0)

    def _solve_face(self, point: np.ndarray, residual: np.ndarray) -> bool:
        """Newton's step among coordinates at neither zero nor a bound, shortened until it helps. True if unhindered."""
        face = np.flatnonzero(((point != 0) | (self.l1 == 0)) & (self.lower < point) & (point < self.upper))
        at, l1, rows = point[face], self.l1[face], self.matrix[face]
        pull = residual[face] + l1 * np.sign(at)
        newton = -Cholesky(rows[:, face], np.ones(len(face), bool)).solve(pull)
        low = np.where((at > 0) & (l1 > 0), np.maximum(self.lower[face], 0), self.lower[face])
        high = np.where((at < 0) & (l1 > 0), np.minimum(self.upper[face], 0), self.upper[face])
        with np.errstate(divide="ignore", invalid="ignore"):
            first_wall = np.fmin.reduce(np.abs((np.where(newton > 0, high, low) - at) / newton), initial=1.0)
        for length in (1.0, max(0.25, first_wall), first_wall * (1 + 1e-12)):
            moved = np.clip(at + length * newton, low, high)
            change = (moved - at) @ rows
            if (moved - at) @ (pull + change[face] / 2) < 0:
                point[face] = moved
                residual += change
                break
        return bool(first_wall >= 1)


class _QuadraticKinks(Kinks):
    """The quadratic model about `start`, with the penalty's kinks."""

    def __init__(self, metric: ProximalMetric, start: np.ndarray, slope: np.ndarray, objective: float) -> None:
        self.matrix, self.start, self.slope = metric.matrix, start, slope
        wall = 10 * (np.abs(slope) + metric.l1 + np.sqrt(self.matrix.diagonal() * objective))
        self.columns, self.kink, self.low, self.high = coefficient_kinks(metric.l1, metric.lower, metric.upper, wall)

    def times(self, point: np.ndarray) -> np.ndarray:
        return point[self.columns]

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        return np.bincount(self.columns, slopes, len(self.start))

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return self.slope + self.matrix @ (point - self.start)

    def factor(self, stiffness: np.ndarray) -> Cholesky:
        return Cholesky(self.matrix + np.diag(self.transposed(stiffness)), np.ones(len(self.start), bool))
