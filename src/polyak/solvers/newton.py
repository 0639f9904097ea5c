"""The curvature of a narrow problem: a factorised Hessian, corrected by L-BFGS between rebuilds."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyak.engine.classes import LEAST_LOG
from polyak.objective.cholesky import Cholesky
from polyak.objective.design import Collector
from polyak.objective.hessian import Hessian, LeverageSampler, over_sample
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows
from polyak.solvers import costs
from polyak.solvers.curvature import CurvatureModel, Proposal
from polyak.solvers.lbfgs import Lbfgs
from polyak.solvers.metric import MatrixMetric
from polyak.solvers.proximal import ProximalMetric

MATRIX_LIMIT = 4000  # parameters beyond which no Hessian is ever formed
_SMALL_MATRIX = 500  # parameters whose Hessian is allowed however few the rows
# A penalised softmax beyond these gets a block for each class. An unpenalised one may have twice the parameters.
_WHOLE_PARAMETERS, _WHOLE_CLASSES = 1000, 30
DIAGONAL_PASSES, SMOOTHING_PASSES = 60, 200  # that L-BFGS usually takes, and that closing in on a kink does
_USUAL_REBUILDS = 4

_SAFETY = 2.5  # down an exponential tail, the true gap is twice what Newton's method predicts
_TAIL_STRIDE = 3  # Newton's steps down such a tail are all too short, by more than this
_FAR, _FURTHEST = (
    0.03,
    0.45,
)  # falls in the objective that are worth a rebuild: for each pass that it costs, and at most
_FREE_REBUILD = 3  # passes' worth, under which an exact Hessian is rebuilt at every point
_ALL_BUT = 1.3  # a sample within this factor of the rows might as well be all of them
_PROGRESS = 0.1  # the share of a predicted fall that may remain after a step, beyond what sampling explains
_BLOCKED = 0.1  # a step cut to under this has met rows that the sample lacks
_CRAWLING = 15  # steps on one problem that show coordinate descent to be failing
_MEMORY = 20  # pairs for L-BFGS
_SAMPLE_VALUES = 8_000_000  # the most that a sample copied out of a file may hold
_FIRST_ROWS = 1000  # of an even sample, whose Hessian guides the first draw by leverage
# float32 repays a possible second try from these columns, nanoseconds a row and rows.
_SINGLE_COLUMNS, _SINGLE_COST, _SINGLE_ROWS = 200, 300, 1000
_SINGLE_RANGE, _SINGLE_EIGENVALUE = 1e25, 1e-7  # the largest entry and the least scaled eigenvalue that it can hold
_MATRIX_ROUNDING, _VALUE_ROUNDING = 1e-13, 1e-14  # relative errors of a float64 Hessian and of the objective


def allows_matrix(problem: Problem, smallest: int = _SMALL_MATRIX) -> bool:
    """A Hessian may be as large as the data, or have `smallest` rows and columns whatever the data."""
    size, largest = problem.design.width + 1, min(MATRIX_LIMIT, max(problem.design.size, smallest))
    return size <= largest and problem.outputs * size**2 <= MATRIX_LIMIT**2


def splits_by_output(problem: Problem, thorough: bool = False) -> bool:
    """Whether a softmax drops the coupling between its classes. If `thorough`, it does so only where it must."""
    limit = MATRIX_LIMIT if thorough else _WHOLE_PARAMETERS * (2 if problem.penalty.is_prior else 1)
    return problem.outputs > 1 and (problem.free.size > limit or (problem.outputs > _WHOLE_CLASSES and not thorough))


def rebuild_cost(problem: Problem, thorough: bool = False) -> float:
    """The cost of a first Hessian, in passes."""
    return costs.Rebuild.of(problem, splits_by_output(problem, thorough)).passes()


def tries_single(problem: Problem) -> bool:
    """Whether a Hessian is costly enough to try summing it in float32 first."""
    return problem.design.width >= _SINGLE_COLUMNS and costs.gram_per_row(problem) * problem.outputs > _SINGLE_COST


def sums_whole_gram(problem: Problem) -> bool:
    """Whether the solver will want the design's Gram matrix in full precision."""
    if not (problem.loss.quadratic and problem.design.in_memory) or tries_single(problem):
        return False
    return costs.Rebuild.of(problem, False).rows >= problem.design.size


def prefers_matrix(problem: Problem) -> bool:
    """Whether a factorised Hessian should beat a diagonal one."""
    if not allows_matrix(problem):
        return False
    rebuilds = 1 if problem.loss.quadratic else _USUAL_REBUILDS
    affordable = SMOOTHING_PASSES if problem.loss.kinked else DIAGONAL_PASSES
    return problem.penalty.is_prior or rebuilds * rebuild_cost(problem) < affordable


class NewtonModel(CurvatureModel):
    """The Hessian is exact where that is cheap, and otherwise sampled; a sample that proves too small is enlarged."""

    def __init__(self, problem: Problem, may_read: bool = True, thorough: bool = False) -> None:
        """Without `may_read`, as under a budget of passes, the Hessian never takes a pass of its own."""
        super().__init__(problem)
        self.may_read, self.by_output = may_read, splits_by_output(problem, thorough)
        self.couples_all, self.rebuild = not self.by_output, costs.Rebuild.of(problem, self.by_output)
        self.sample_size = self.rebuild.rows if may_read else self.rebuild.first_rows
        self.single = tries_single(problem) and self.sample_size > _SINGLE_ROWS
        if self._has_hessian:
            self.sample_size, self.single = problem.design.size, not problem.design.has_gram()
        self.built_size = self.sample_size  # that of the sample in use, which is smaller until an enlarged one is drawn
        self.lbfgs = Lbfgs(_MEMORY, rescale=self.by_output)
        self.sample: list[DesignRows] = []
        self.metric: MatrixMetric | ProximalMetric | None = None
        self.floor = 0.0  # see `_class_floor`, as of the last rebuild
        self.age = 0  # points since the last rebuild
        self.factor: Cholesky | None = None  # of the Hessian summed over outputs, for drawing the next sample

    @property
    def name(self) -> str:
        return "Newton's method" if self.exact else "quasi-Newton steps on a sampled Hessian"

    @property
    def exact(self) -> bool:
        design = self.problem.design
        if design.in_memory or self._has_hessian:
            return _ALL_BUT * self.sample_size >= design.size
        most = max(self.rebuild.first_rows, _SAMPLE_VALUES * design.size / max(design.stored, 1))
        return self.may_read and self.sample_size > most

    @property
    def _has_hessian(self) -> bool:
        """Whether it is the same at every point, and the design has summed it already."""
        return self.problem.loss.quadratic and self.problem.design.has_gram(self.single)

    @property
    def cost(self) -> float:
        """The cost of one rebuild, in passes."""
        return self.rebuild.passes(min(self.sample_size, self.problem.design.size))

    def collector(self, theta: np.ndarray) -> Collector | None:
        is_due = self.stale or self.sample_size > self.built_size
        if self.exact or not (is_due or self._is_outdated(self.values[-1] - self.fall)):
            return None
        problem, design = self.problem, self.problem.design
        if self.factor is None:
            few = design.sample(max(_FIRST_ROWS, 3 * design.width))
            few = replace(few, multipliers=design.size / max(few.size, 1))
            own = Hessian.at(problem, theta, self.damping).blocks(few)
            if not np.isfinite(own).all():
                design.check_finite()
            self._remember(own, True)
        assert self.moments is not None and self.factor is not None
        diagonal = (self.moments[:, 1] + problem.penalty.diagonal).sum(axis=0) * design.weight
        precision = np.minimum(1 / (diagonal + 1e-300), 1e100) * problem.movable
        probe = self.factor.draw(np.random.default_rng([problem.seed, len(self.values)])) / np.sqrt(design.weight)
        sizes, key = (self.sample_size, design.size), (problem.seed << 40) % 2**62
        return LeverageSampler(problem.outputs, precision, *sizes, self.damping, key, design.in_memory, probe)

    def inherit(self, pilot: "NewtonModel") -> None:
        """Draw the first sample by a pilot's Hessian."""
        self.moments, self.factor = pilot.moments, pilot.factor
        self.single &= pilot.single

    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        self.values.append(point.value)
        before, quadratic = None if self.moments is None else self.moments[:, 1], self.problem.loss.quadratic
        self._update(point, previous)
        step, fall = self._step(point)
        left, self.fall = fall / self.fall if self.fall > 0 else 0.0, fall  # what remains of the last predicted fall
        trusted = self.exact and (self.age == 0 or quadratic) and not (self.by_output or self.single)
        if self.by_output:
            gap = self.extrapolated_gap(fall)
        else:  # damping shortens the steps, and an old or sampled Hessian leaves a geometric series of them
            gap = _SAFETY * fall * (1 + 10 * self.damping) / (1 if trusted else max(1 - left, _PROGRESS))
        if gap <= allowance < (floored := self.floor * self.problem.outputs):  # what rows under the floor may gain
            gap, self.stale = floored, True
        expected = _PROGRESS + 2 * self.problem.free.shape[1] / self.sample_size
        if not trusted and left > expected and self.age >= max(1, self.cost) * (4 if self.by_output else 1):
            self._enlarge(1 if self.by_output else 2)
        if not isinstance(self.metric, MatrixMetric):
            centring = None
        elif trusted and quadratic and self.factor:  # the step lands on the optimum, but for rounding
            error = _MATRIX_ROUNDING / max(self.factor.smallest_eigenvalue(), 1e-16)
            return Proposal(step, fall, gap, gap_after=fall * error**2 + _VALUE_ROUNDING * point.value)
        else:
            centring = self.metric.centring
        if gap <= allowance and not quadratic and self.checks_hidden_gap:
            hidden = self.hidden_gap(point, before, self._diagonal(point))
            gap += float(hidden.sum())
            self.stale |= gap > allowance
            if gap > allowance and self.age == 0 and before is not None and self.problem.penalty.smooth:
                step[:, 1:] *= np.where(hidden[:, 1:] > allowance / hidden.size, _TAIL_STRIDE, 1)
        return Proposal(step, fall, gap, centring)

    def took(self, length: float) -> None:
        was_fully_damped = self.damping == 1
        super().took(length)
        if not self.exact and (length < _BLOCKED or (was_fully_damped and self.stale)):
            self._enlarge(2)

    def distrust(self) -> None:
        self.single = False
        self.lbfgs.forget()
        self._enlarge(4)

    def retarget(self, problem: Problem) -> None:
        old, was_stale = self.problem, self.stale
        super().retarget(problem)
        if isinstance(self.metric, ProximalMetric) and not problem.penalty.smooth and problem.loss == old.loss:
            self.metric.reweigh(problem.penalty)
            self.stale, self.values, self.fall = was_stale, [self.built_value], 0.0

    def total(self, task: Callable[[DesignRows], np.ndarray], row_cost: float = 0.0) -> np.ndarray:
        design = self.problem.design
        if not self.exact:
            return over_sample(self.sample, task, row_cost * self.sample_size)
        if not design.in_memory:
            return design.reduce(task)
        is_sample = design.size <= _ALL_BUT * self.rebuild.first_rows or not self.may_read  # so of bounded size
        return over_sample([design.sample(design.size) if is_sample else design.visit()], task, row_cost * design.size)

    def _is_outdated(self, value: float) -> bool:
        return self.moved_far(value, min(_FAR * max(self.cost, 1), _FURTHEST))

    def _enlarge(self, factor: int) -> None:
        self.stale = True
        if self.may_read or self.sample_size < 4 * self.rebuild.first_rows:
            wanted = min(factor * self.built_size, 4 * self.problem.design.size)
            self.sample_size = max(self.sample_size, wanted)

    def _update(self, point: Point, previous: Point | None) -> None:
        quadratic = self.problem.loss.quadratic
        self.sample, self.age = point.collected or self.sample, self.age + 1
        is_free = self.exact and self.cost < _FREE_REBUILD and not (quadratic or self.by_output)
        if self.stale or is_free or point.collected or self._is_outdated(point.value):
            self._rebuild(point)
        elif previous is None or (self.exact and quadratic and not self.single):
            return
        elif isinstance(self.metric, ProximalMetric):
            self.metric.learn(point.theta - previous.theta, point.gradient - previous.gradient)
        else:
            self.lbfgs.learn(previous, point)

    def measure_hessian(self, point: Point) -> np.ndarray:
        """The loss's Hessian, as one block or as one for each output, from the rows drawn on the way to this point."""
        self.sample = point.collected or self.sample
        self.built_size = self.sample_size if point.collected or self.exact else self.built_size
        hessian, (count, size) = Hessian.at(self.problem, point.theta, self.damping, self.single), point.theta.shape
        hessian = replace(hessian, floor=self.floor)
        if self._has_hessian or (self.problem.loss.quadratic and self.exact and self.may_read):
            blocks = own = self.problem.design.constant_hessian(self.problem.loss, self.single)[None]
        elif self.by_output:
            blocks = own = self.total(hessian.blocks, self.rebuild.per_row)
        else:
            blocks = self.total(hessian.whole, self.rebuild.per_row)[None]
            own = blocks if count == 1 else np.einsum("kikj->kij", blocks.reshape(count, size, count, size))
        shares_factor = count == 1 and self.problem.penalty.smooth
        self._remember(own, not shares_factor and (self.single or not self.exact))
        return blocks

    def _class_floor(self, point: Point) -> float:
        """The least curvature of a softmax's class in a row.

        A class that a rare level lacks has next to none, and a step for the others could fling it so far that no digit
        is left. So short steps bring a floor, which sinks with what is left to gain. It is never under the least
        probability that a gradient counts.
        """
        if (count := self.problem.outputs) == 1:
            return 0.0
        return max(self.alarm * min(self.fall, point.value) / count, math.exp(LEAST_LOG))

    def _rebuild(self, point: Point) -> None:
        self.floor = self._class_floor(point)
        if not self._factorise(self.measure_hessian(point), point.value):
            self.single = False
            self._rebuild(point)
        if not self.by_output or self._is_outdated(point.value):
            self.lbfgs.forget()
        self.built_value, self.age, self.stale = point.value, 0, False

    def _remember(self, own: np.ndarray, factorise: bool) -> None:
        self.moments = np.array([own[:, 0], own.diagonal(axis1=1, axis2=2)]).swapaxes(0, 1)
        if factorise and np.isfinite(self.moments).all():
            total = own.sum(axis=0)
            total.flat[:: len(total) + 1] += self.problem.penalty.diagonal * len(own)
            self.factor = Cholesky(total, self.problem.movable)

    def _factorise(self, blocks: np.ndarray, objective: float) -> bool:
        """Return False if float32 was too coarse, in range or in precision, for this matrix."""
        assert self.moments is not None
        used = self.moments[:, 1][self.moments[:, 1] != 0] if self.single else None
        if used is not None and not ((used > 1 / _SINGLE_RANGE) & (used < _SINGLE_RANGE)).all():
            return False
        if self.problem.penalty.smooth or self.by_output:
            self.metric = MatrixMetric(self.problem, list(blocks))
            factors = self.metric.factors
            self.factor = factors[0] if self.problem.outputs == 1 else self.factor
        else:
            self.metric = ProximalMetric(self.problem, blocks[0], objective)
            factors = [self.factor] if self.factor else []
        return not self.single or min((own.smallest_eigenvalue() for own in factors), default=0) > _SINGLE_EIGENVALUE

    def _step(self, point: Point) -> tuple[np.ndarray, float]:
        assert self.metric is not None
        if isinstance(self.metric, ProximalMetric):
            crawling = len(self.values) > _CRAWLING and point.value > 0
            return self.metric.step(point.theta, point.gradient, sure_within=point.value if crawling else None)
        return self.lbfgs.step(self.metric, self.problem.penalty, point)

    def _diagonal(self, point: Point) -> np.ndarray:
        assert self.moments is not None
        if self.age == 0:
            return self.moments[:, 1]
        task = Hessian.at(self.problem, point.theta, self.damping).moments
        return self.total(task, self.rebuild.a_pass / self.problem.design.size)[:, 1]
