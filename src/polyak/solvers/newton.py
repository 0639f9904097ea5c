"""The guide for narrow problems: a factorised Hessian, corrected by secants between rebuilds."""

from functools import partial

import numpy as np

from polyak.objective.factor import Factor
from polyak.objective.hessian import Curvature, LeverageSampler, Picked, over_all, over_sample
from polyak.objective.problem import Point, Problem, Surveyor
from polyak.solvers import costs
from polyak.solvers.guide import Guide, Proposal
from polyak.solvers.metric import MatrixMetric
from polyak.solvers.monitor import Monitor
from polyak.solvers.proximal import ProximalMetric
from polyak.solvers.secants import Secants

_SAFETY = 2.5  # down an exponential tail, the true gap is twice what Newton's method predicts
_FAR = 0.03  # a fall in the objective that is worth a pass's cost in measuring the Hessian again
_CRAWLING = 15  # steps on one problem that show coordinate descent to be failing
_SAMPLE_VALUES = 8_000_000  # the most that a sample copied out of a file may hold


class NewtonGuide(Guide):
    """The Hessian is exact where that is cheap, and otherwise sampled; a sample that proves too small is enlarged."""

    def __init__(self, problem: Problem, monitor: Monitor, by_output: bool = False) -> None:
        """`by_output` drops the coupling between classes, for softmax models too large to factorise whole."""
        super().__init__(problem, monitor)
        count, size = problem.free.shape
        self.by_output = by_output and count > 1
        self.sees_everything = not self.by_output
        self.row_cost = costs.gram_per_row(problem) * (min(count, 4) if by_output else count * (count + 1) / 2)
        self.factor_cost = count * costs.cholesky(size) if by_output else costs.cholesky(count * size)
        self.pass_cost = costs.one_pass(problem)
        # A sample of m rows shrinks the gap by about d/m a pass.
        affordable = (0.25 * self.pass_cost + 3 * costs.CALL) / self.row_cost
        self.first_size = self.sample_size = int(max(10 * size, min(affordable, 500 * size + 5000)))
        source = problem.source
        thin = source.resident and 2 * source.stored < size * source.size
        if problem.loss.quadratic and thin and source.size * self.row_cost < 11 * self.pass_cost:
            self.sample_size = source.size  # one exact Hessian solves a quadratic, and sparse rows make it cheap
        self.single = size > 200 and self.row_cost > 300 and self.sample_size > 1000
        self.secants = Secants(20, rescale=self.by_output)
        self.sample: list[Picked] = []
        self.metric: MatrixMetric | ProximalMetric | None = None
        self.age = 0  # points since the last rebuild
        self.factor: Factor | None = None  # of the Hessian summed over outputs, for drawing the next sample

    @property
    def name(self) -> str:
        return "Newton's method" if self.exact else "quasi-Newton steps on a sampled Hessian"

    @property
    def exact(self) -> bool:
        source = self.problem.source
        if source.resident:
            return 1.3 * self.sample_size >= source.size
        too_large = self.sample_size > max(self.first_size, _SAMPLE_VALUES * source.size / max(source.stored, 1))
        return too_large and self.monitor.budget == np.inf

    @property
    def cost(self) -> float:
        """Of one rebuild, in passes."""
        return (min(self.sample_size, self.problem.source.size) * self.row_cost + self.factor_cost) / self.pass_cost

    @property
    def far(self) -> float:
        return _FAR * min(max(self.cost, 1), 15)

    def surveyor(self, theta: np.ndarray) -> Surveyor | None:
        if self.exact or not (self.stale or self.moved_far(self.values[-1] - self.fall, self.far)):
            return None
        problem, source = self.problem, self.problem.source
        if self.factor is None:
            few = problem.sample(max(1000, 3 * source.width))
            rows = Picked.whole(few, source.size / max(few.size, 1))
            own = Curvature.at(problem, theta, self.caution).blocks(False, rows)
            if not np.isfinite(own).all():
                problem.check_finite()
            self._remember(own, True)
        assert self.moments is not None and self.factor is not None
        diagonal = (self.moments[:, 1] + problem.penalty.l2).sum(axis=0) * problem.weight
        precision = np.minimum(1 / (diagonal + 1e-300), 1e100) * problem.movable
        probe = self.factor.draw(np.random.default_rng([problem.seed, len(self.values)])) / np.sqrt(problem.weight)
        probe[0] -= probe[1:] @ problem.shift
        key, in_place = (problem.seed << 40) % 2**62, source.resident is not None
        sizes = self.sample_size, source.size
        return LeverageSampler(problem.outputs, problem.shift, precision, *sizes, self.caution, key, in_place, probe)

    def inherit(self, pilot: "NewtonGuide") -> None:
        """Draw the first sample by a pilot's Hessian."""
        self.moments, self.factor = pilot.moments, pilot.factor
        self.single &= pilot.single

    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        self.values.append(point.value)
        before = None if self.moments is None else self.moments[:, 1]
        quadratic = self.problem.loss.quadratic
        self.sample = point.surveyed or self.sample
        self.age += 1
        cheap = self.exact and self.cost < 3 and not (quadratic or self.by_output)
        if self.stale or cheap or point.surveyed or self.moved_far(point.value, self.far):
            self._rebuild(point)
        elif previous is not None:
            self._learn(previous, point)
        step, fall = self._step(point)

        left = fall / self.fall if self.fall > 0 else 0.0  # how much of the last predicted fall remains
        self.fall = fall
        trusted = self.exact and (self.age == 0 or quadratic) and not (self.by_output or self.single)
        if self.by_output:
            gap = self.extrapolated_gap(fall)
        else:
            gap = _SAFETY * fall * (1 + 10 * self.caution) / (1 if trusted else max(1 - left, 0.1))
        expected = 0.1 + 2 * self.problem.free.shape[1] / self.sample_size
        if not trusted and left > expected and self.age >= max(1, self.cost) * (4 if self.by_output else 1):
            self._enlarge(1 if self.by_output else 2)

        if trusted and quadratic and self.factor and isinstance(self.metric, MatrixMetric):
            # The step lands on the optimum, but for rounding in the Hessian and in the objective.
            after = fall * (1e-13 / max(self.factor.smallest_eigenvalue(), 1e-16)) ** 2 + 1e-14 * point.value
            return Proposal(step, fall, gap, gap_after=after)
        if gap <= allowance and not quadratic and not self.monitor.rough:
            hidden = self.hidden_gap(point, before, self._diagonal(point))
            gap += float(hidden.sum())
            self.stale |= gap > allowance
            if gap > allowance and self.age == 0 and before is not None and self.problem.penalty.smooth:
                # What is left is on its way down an exponential tail, where Newton's steps are all too short.
                step[:, 1:] *= np.where(hidden[:, 1:] > allowance / hidden.size, 3, 1)
        return Proposal(step, fall, gap, None if isinstance(self.metric, ProximalMetric) else self.problem.shift)

    def measure(self, point: Point) -> float:
        """The estimated gap at a point that some other method reached."""
        before = None if self.moments is None else self.moments[:, 1]
        self.sample = point.surveyed or self.sample
        self._rebuild(point)
        self.stale = True
        gap = _SAFETY * self._step(point)[1] * (1 if self.exact else 1.5) * (10 if self.by_output else 1)
        if self.problem.loss.quadratic or gap > 1e-2 * point.value:
            return gap
        return gap + float(self.hidden_gap(point, before, self._diagonal(point)).sum())

    def took(self, length: float) -> None:
        super().took(length)
        if length < 0.1 and not self.exact:
            self._enlarge(2)

    def distrust(self) -> None:
        self.single = False
        self.secants.forget()
        self._enlarge(4)

    def retarget(self, problem: Problem) -> None:
        old, was_stale = self.problem, self.stale
        super().retarget(problem)
        if isinstance(self.metric, ProximalMetric) and not problem.penalty.smooth and problem.loss == old.loss:
            self.metric.reweigh(problem.penalty)
            self.stale, self.values, self.fall = was_stale, [self.built_value], 0.0

    def _enlarge(self, factor: int) -> None:
        self.stale = True
        if self.monitor.budget == np.inf or self.sample_size < 4 * self.first_size:  # a budget allows no extra reads
            self.sample_size = min(factor * self.sample_size, 4 * max(self.problem.source.size, self.first_size))

    def _sum(self, task: partial[np.ndarray], row_cost: float) -> np.ndarray:
        resident = self.problem.source.resident
        if not self.exact:
            return over_sample(self.sample, task, row_cost * self.sample_size)
        if self.monitor.budget == np.inf and self.problem.source.size > 1.3 * self.first_size:
            self.monitor.spend()  # no longer a bounded sample
        if resident:
            return over_sample([Picked.whole(resident)], task, row_cost * resident.size)
        return over_all(self.problem, task)

    def _rebuild(self, point: Point) -> None:
        curvature = Curvature.at(self.problem, point.theta, self.caution)
        task = partial(curvature.blocks if self.by_output else curvature.whole, self.single)
        blocks = self._sum(task, self.row_cost)
        count, size = self.problem.free.shape
        own = blocks if len(blocks) == count else np.einsum("kikj->kij", blocks.reshape(count, size, count, size))
        shares_factor = count == 1 and self.problem.penalty.smooth
        self._remember(own, not shares_factor and (self.single or not self.exact))
        assert self.moments is not None
        if not self._factorise(blocks, self.moments[:, 1], point.value):
            self.single = False
            self._rebuild(point)
        if not self.by_output or self.moved_far(point.value, self.far):
            self.secants.forget()
        self.built_value, self.age, self.stale = point.value, 0, False

    def _remember(self, own: np.ndarray, factorise: bool) -> None:
        self.moments = np.stack([own[:, 0], own.diagonal(axis1=1, axis2=2)], axis=1)
        if factorise and np.isfinite(self.moments).all():
            total = own.sum(axis=0)
            total.flat[:: len(total) + 1] += self.problem.penalty.l2 * len(own)
            self.factor = Factor(total, self.problem.movable)

    def _factorise(self, blocks: np.ndarray, diagonal: np.ndarray, objective: float) -> bool:
        """False if float32 was too coarse, in range or in precision, for this matrix."""
        if self.single and not ((diagonal == 0) | ((diagonal > 1e-25) & (diagonal < 1e25))).all():
            return False
        if not (self.problem.penalty.smooth or self.by_output):
            self.metric = ProximalMetric(self.problem, blocks[0], objective)
            return not self.single or (self.factor is not None and self.factor.smallest_eigenvalue() > 1e-7)
        self.metric = MatrixMetric(self.problem, blocks)
        self.factor = self.metric.factors[0] if self.problem.outputs == 1 else self.factor
        return not self.single or min(factor.smallest_eigenvalue() for factor in self.metric.factors) > 1e-7

    def _learn(self, previous: Point, point: Point) -> None:
        if self.exact and self.problem.loss.quadratic and not self.single:
            return
        if isinstance(self.metric, ProximalMetric):
            self.metric.learn(point.theta - previous.theta, point.gradient - previous.gradient)
        else:
            self.secants.learn(previous, point)

    def _step(self, point: Point) -> tuple[np.ndarray, float]:
        assert self.metric is not None
        if isinstance(self.metric, ProximalMetric):
            crawling = len(self.values) > _CRAWLING and point.value > 0
            return self.metric.step(point.theta, point.gradient, sure_within=point.value if crawling else None)
        return self.secants.step(self.metric, self.problem.penalty, point)

    def _diagonal(self, point: Point) -> np.ndarray:
        assert self.moments is not None
        if self.age == 0:
            return self.moments[:, 1]
        task = partial(Curvature.at(self.problem, point.theta, self.caution).moments)
        return self._sum(task, self.pass_cost / self.problem.source.size)[:, 1]
