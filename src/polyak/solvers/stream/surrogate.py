"""What a single pass remembers of the loss: a quadratic model of most rows, and a few rows that have no good one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyak.engine.loss import SLOPE, VALUE
from polyak.engine.sweep import RowCurvatures
from polyak.io.block import Block
from polyak.objective.hessian import Hessian, LeverageSampler
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.metric import MatrixMetric
from polyak.solvers.proximal import ProximalMetric

_CAUTION = 0.01
_HELD_ROWS = 1000
_WATCHED_ROWS = 100_000  # by then, steps are short
_RARE = 100  # rows of a column, short of which its coefficient is too uncertain to take a quadratic model at


@dataclass(frozen=True)
class _Sifter(LeverageSampler):
    """Also reports each row's size, before the sampler turns it into a chance."""

    def digest(self, block: DesignRows, survey: RowCurvatures) -> Any:
        return [survey.sizes.copy()], super().digest(block, survey)


class Surrogate:
    """Sums over the rows so far, in the coordinates of (1, x − shift), with its minimum at `theta`.

    A quadratic model is only good near where it was taken, and a rare column's coefficient starts far from its end.
    So the rows of such columns are held, and enter with their exact loss until the column has become common.
    """

    def __init__(self, problem: Problem, theta: np.ndarray, pilot: Block) -> None:
        self.problem, self.theta, self.seen, self.rows = problem, theta, 0.0, 0
        self.unpenalised = replace(problem, penalty=Penalty.of(problem.design.width))
        # The pilot's rows come round again, so its curvature steadies the early steps and is then phased out.
        self.steadying, self.pilot_weight = self._hessian(self.problem.design.rows(pilot)), pilot.total_weight
        self.diagonal = self._own_diagonal(self.steadying) / self.pilot_weight  # of the mean loss
        self.hessian, self.gradient = np.zeros_like(self.steadying), np.zeros(theta.shape)
        self.held = pilot.between(0, 0)
        self.progressive = 0.0  # the summed loss of each batch before it was learnt
        if not problem.loss.quadratic:
            self._polish(pilot)

    def learn(self, batch: Block) -> bool:
        """Take in a batch and move to the new minimum. False if its loss overflows."""
        problem, weight, size = self.problem, batch.total_weight, self.theta.shape[1]
        with np.errstate(all="ignore"):
            precision = np.minimum(1 / ((self.diagonal + problem.penalty.l2) * weight), 1e100)
        precision *= problem.free.any(axis=0)
        wanted = min(batch.size, 30 * size + batch.size // 16)
        sifter = _Sifter(problem.outputs, precision, wanted, batch.size, _CAUTION, batch.first, True)
        local = self.unpenalised.on(batch)
        point = local.evaluate(self.theta, sifter)
        if not np.isfinite(point.value):
            return False
        self.progressive += point.mean_loss * weight
        self.seen, self.rows = self.seen + weight, self.rows + batch.size
        self.gradient += point.gradient * weight

        sizes, sample = np.concatenate(point.collected[0]), point.collected[1]
        # In these units a row of a flag that m rows have had so far has size about 1/m.
        bar = max(self.rows / _RARE, 8 * size) / (self.diagonal[0] * weight + 1e-300)
        bar = np.inf if problem.loss.quadratic else bar
        if self.held.size or (sizes > bar).any():
            kept = self._exchange(batch, sizes, bar, sifter)
            sample = [_without(rows, kept[rows.block.first - batch.first :]) for rows in sample]
        self.hessian += sum(map(self._hessian, sample))
        with np.errstate(all="ignore"):  # a trial step may overflow
            any(self._step() for _ in range(20))
            if self.rows <= _WATCHED_ROWS and not problem.loss.quadratic:
                self._rein_in(local, point)
        return True

    def _rein_in(self, batch: Problem, before: Point) -> None:
        """A quadratic model can send an exponential far past its minimum. The batch is still here to show it."""
        slack = self.theta.size * batch.loss.dispersion(before.mean_loss) / batch.design.size / 10
        for _ in range(20):
            saved = self.problem.penalty.value(before.theta) - self.problem.penalty.value(self.theta)
            if batch.evaluate(self.theta, gradient=False).value <= before.value + slack + max(saved, 0):
                return
            back = (before.theta - self.theta) / 2
            self.theta = self.theta + back
            self.gradient += (self.hessian @ back.ravel()).reshape(back.shape)

    def _polish(self, pilot: Block) -> None:
        """A pilot is shrunk for safety. Step on while that gains more than noise would, for early models last."""
        small, steadying, nothing = self.problem.on(pilot), self.steadying, self.held
        self.held, self.seen, self.rows, self.steadying = pilot, self.pilot_weight, pilot.size, steadying / 100
        value = small.evaluate(self.theta, gradient=False).value
        for _ in range(6):
            with np.errstate(all="ignore"):
                self._step()
            before, value = value, small.evaluate(self.theta, gradient=False).value
            if (before - value) * pilot.size < self.theta.size / 4 * small.loss.dispersion(value):
                break
        self.held, self.seen, self.rows, self.steadying = nothing, 0.0, 0, steadying

    def _exchange(self, batch: Block, sizes: np.ndarray, bar: float, sifter: _Sifter) -> np.ndarray:
        """Hold the largest rows, old and new, and model the others. Returns a mask of the batch's rows now held."""
        held = self.held
        old = np.concatenate(self.unpenalised.on(held).evaluate(self.theta, sifter).collected[0] if held.size else [[]])
        candidates = np.r_[old[old > bar], sizes[sizes > bar]]
        if len(candidates) > _HELD_ROWS:
            bar = np.sort(candidates)[-_HELD_ROWS - 1]
        if (old <= bar).any():
            released = self.problem.design.rows(held).take(old <= bar)
            self.gradient += self._exact(released, self.theta)[1]
            self.hessian += self._hessian(released)
        new = self.problem.design.rows(batch).take(sizes > bar)
        self.gradient -= self._exact(new, self.theta)[1]
        self.held = Block.join([held.take(np.flatnonzero(old > bar)), batch.take(new.picks)])
        return sizes > bar

    def _step(self) -> bool:
        """Newton's step, halved until it helps. True if it gained what was expected, so that another is not needed."""
        problem, penalty, theta, held = (
            self.problem,
            self.problem.penalty,
            self.theta,
            self.problem.design.rows(self.held),
        )
        before, gradient = 0.0, self.gradient
        hessian = self.hessian + self.steadying * (self.pilot_weight / (self.seen + self.pilot_weight))
        if self.held.size:
            before, slopes = self._exact(held, theta)
            curvature = self._hessian(held)
            gradient, hessian = gradient + slopes, hessian + curvature
        hessian /= self.seen
        self.diagonal = self._own_diagonal(hessian)
        mean_gradient = (gradient / self.seen + penalty.l2 * theta) * problem.free
        if penalty.smooth:
            step = -MatrixMetric(problem, [hessian]).solve(mean_gradient)
        else:
            step = ProximalMetric(problem, hessian, np.inf).step(theta, mean_gradient)[0]

        surprise = 0.0
        for _ in range(60):
            self.theta = penalty.clip(theta + step)
            move = (self.theta - theta).ravel()
            change = self.hessian @ move
            if not self.held.size:
                break
            exact = min(np.inf, self._exact(held, self.theta)[0] - before)  # NaN counts as infinite
            surprise = max(surprise, abs(exact - move @ (slopes.ravel() + curvature @ move / 2)))
            modelled = move @ (self.gradient.ravel() + change / 2)
            if exact + modelled + self.seen * (penalty.value(self.theta) - penalty.value(theta)) <= 0:
                break
            step /= 2
        self.gradient += change.reshape(theta.shape)
        return surprise <= 0.02 * problem.loss.dispersion(self.progressive / self.seen) * self.seen / self.rows

    def _exact(self, rows: DesignRows, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The rows' summed loss and gradient."""
        terms, weights = rows.terms(self.problem.loss, theta), rows.weights
        gradient = rows.transposed(terms[SLOPE] * weights)
        return float((terms[VALUE, 0] * weights).sum()), gradient

    def _hessian(self, rows: DesignRows) -> np.ndarray:
        return Hessian(self.problem.loss, self.theta, 1.0, _CAUTION).whole(rows)

    def _own_diagonal(self, hessian: np.ndarray) -> np.ndarray:
        return hessian.diagonal().reshape(self.theta.shape).sum(axis=0)


def _without(rows: DesignRows, dropped: np.ndarray) -> DesignRows:
    return rows.take(~dropped[rows.picks])
