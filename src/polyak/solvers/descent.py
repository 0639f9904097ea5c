"""Descent to the optimum: one fused pass for each step that a model of the curvature proposes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.errors import InputError
from polyak.objective.certificate import can_certify, forecast_gap, proved_gap
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows
from polyak.solvers import costs, smoothing
from polyak.solvers.curvature import CurvatureModel, Proposal
from polyak.solvers.driver import Iterate, Solver
from polyak.solvers.line_search import Trial, search
from polyak.solvers.monitor import Monitor

_TRIALS, _FAILURES = 25, 3  # of a line search, and of line searches in a row
# Steps allowed after the estimate is met: for a lasso, whose zeros need a proof, and for cheap passes by the model.
_EXTRA_LASSO, _EXTRA_NEWTON, _EXTRA_DIAGONAL = 200, 8, 80
_WIDE_MARGIN = 30  # how far under its allowance an estimate must be to stand in for a proof
# Shares of the objective under which a step gains nothing in value, and nothing even for the gradient in a proof.
_LAST_DIGIT, _LAST_GRADIENT_DIGIT = 1e-16, 1e-21
_SURE_LANDING = 1e-3  # the share of the allowance that an unconfirmed last step may leave
_UNEQUAL = 4  # mean weight over least weight, up to which the safety in the gap covers the lightest rows
_FURTHEST = 10  # steps along a line, beyond which a parabola through two points is not believed


class Descent(Solver):
    """A line search and a certificate around a model of the curvature.

    A loss with a kink is approached through smoothed ones, each narrower than the last.
    """

    minds_quiet_rows = True

    def __init__(self, model: CurvatureModel, monitor: Monitor, theta: np.ndarray, expected: float = np.inf) -> None:
        """Start at theta, or at the model with no columns if theta is worse than `expected`."""
        super().__init__(model.problem, monitor)
        self.model = model
        self.point = self._evaluate(theta)
        if not np.isfinite(self.point.value):
            self.problem.design.check_finite()
        if not self.point.value <= expected and monitor.remaining >= 2:
            self.point = self._evaluate(self.problem.start())
        if not (np.isfinite(self.point.value) and np.isfinite(self.point.gradient).all()):
            raise InputError("the loss overflows at the start: the target or the offset is too large for it")
        monitor.goal.set_floor_for(self.problem, self.point.value)
        self.previous: Point | None = None

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def objective(self) -> float:
        return self.point.value + self.point.excess

    def retarget(self, problem: Problem) -> None:
        """Go on from here with another penalty or smoothing. A model that survives the change needs no pass."""
        old, self.problem, self.previous, theta = self.problem.penalty, problem, None, self.point.theta
        self.model.retarget(problem)
        if self.model.stale:
            self.point = self._evaluate(theta)
        else:
            gradient = self.point.gradient + problem.penalty.gradient(theta) - old.gradient(theta)
            value = self.point.value + problem.penalty.value(theta) - old.value(theta)
            self.point = self.point._replace(value=value, gradient=gradient, collected=None)

    def iterates(self) -> Iterator[Iterate]:
        extra, failures = self._extra_steps(), 0
        self.model.checks_hidden_gap = not self.monitor.goal.rough
        while failures < _FAILURES:
            allowance = self._allowance()
            proposal = self.model.propose(self.point, self.previous, allowance)
            gap = smoothing.exact_gap(self.point, proposal.gap)
            if gap <= allowance:
                allowance *= self._share_for_light_rows(proposal, gap / max(allowance, 1e-300))
            at = Iterate(self.point.theta, self.objective, gap, allowance, step=proposal.step, loss=self.problem.loss)
            if gap <= allowance and extra:
                proved, extra = self._proved_gap(allowance), extra - 1
                affordable = extra and not failures and self.monitor.remaining >= 2
                at = at._replace(proved=proved, refining=bool(affordable and self._wants_more(proposal, at, proved)))
            elif gap > allowance and not extra and self._lands(proposal, allowance):
                at = self._land(proposal, at)
            yield at

            if width := smoothing.sharpening(self.problem, self.point, proposal, allowance * (gap > allowance)):
                self.retarget(replace(self.problem, loss=self.problem.loss.smoothed(width)))
            elif self._search(proposal):
                failures = 0
            elif (failures := failures + 1) < _FAILURES and self.monitor.remaining >= 1:
                self.model.distrust()
                self.point, self.previous = self._evaluate(self.point.theta), None

    def _evaluate(self, theta: np.ndarray) -> Point:
        with np.errstate(all="ignore"):
            return self.problem.evaluate(theta, self.model.collector(theta))

    def _allowance(self) -> float:
        dispersion, penalty = (
            self.problem.loss.dispersion(self.point.mean_loss),
            self.point.value - self.point.mean_loss,
        )
        return self.monitor.goal.allowance(self.objective, dispersion, penalty)

    def _share_for_light_rows(self, proposal: Proposal, used: float) -> float:
        """The factor on the allowance that keeps coefficients which rest on light rows within their precision.

        Such a coefficient adds little to the gap, yet its standard error is no larger for that. No weighting beats
        the unweighted fit (Gauss-Markov), so the fall that the step would bring with equal weights is a safe measure.
        """
        design, monitor = self.problem.design, self.monitor
        lightness = design.targets.lightest * design.size / design.weight
        if monitor.goal.precision == np.inf or lightness > min(used, 1 / _UNEQUAL) or not proposal.fall > 0:
            return 1.0
        if monitor.remaining < 1:
            return lightness
        hessian = Hessian(self.problem.loss, self.point.theta, design.size)
        unweighted = float(self.model.total(partial(_unweighted_fall, hessian, proposal.step)))
        return min(1.0, max(proposal.fall / max(unweighted, 1e-300), lightness))

    def _extra_steps(self) -> int:
        if self.monitor.goal.rough:
            return 0
        if self.problem.penalty.has_l1:
            return _EXTRA_LASSO
        return (_EXTRA_NEWTON if self.model.couples_all else _EXTRA_DIAGONAL) * costs.is_cheap(self.problem)

    def _wants_more(self, proposal: Proposal, at: Iterate, proved: float) -> bool:
        """Whether a step past the allowance would bring a proof, a wide margin in its place, or wanted digits."""
        goal = self.monitor.goal
        is_exact = at.objective <= goal.floor and not self.problem.loss.quadratic
        if goal.polish and not is_exact and proposal.fall > _LAST_DIGIT * at.objective:
            return True
        if proved <= at.allowance:
            return False
        has_room = proposal.fall > _LAST_GRADIENT_DIGIT * at.objective
        return at.gap > at.allowance / _WIDE_MARGIN or (has_room and self._awaits_bound(at.allowance))

    def _awaits_bound(self, allowance: float) -> bool:
        """Whether more steps would give a proof or, where softmax's intercepts allow none, the forecast of one."""
        problem, moments = self.problem, self.model.moments
        if moments is None or not problem.penalty.confines(problem.free):
            return False
        return can_certify(problem) or forecast_gap(problem, self.point, moments) > allowance

    def _proved_gap(self, allowance: float) -> float:
        """A proved gap, or infinity. Levelling the intercept's slope takes a pass, so first see if it would pay."""
        problem, point, moments = self.problem, self.point, self.model.moments
        if not can_certify(problem) or moments is None:
            return np.inf
        if problem.design.has_intercept and (
            self.monitor.remaining < 1 or forecast_gap(problem, point, moments) > allowance
        ):
            return np.inf
        return proved_gap(problem, point, moments[0, 0, 0]) + self.monitor.goal.rounding

    def _lands(self, proposal: Proposal, allowance: float) -> bool:
        """Whether the step is sure to end well within the allowance, which will shrink with the objective."""
        left = min(max(1 - proposal.fall / self.objective, 0), 1)
        return proposal.gap_after <= _SURE_LANDING * allowance * left**2

    def _land(self, proposal: Proposal, at: Iterate) -> Iterate:
        """Take a last step whose outcome is known, with no pass to confirm it."""
        self.monitor.record(at.objective, self.monitor.goal.relative(at.gap, at.objective))
        theta, value = self.point.theta + proposal.step, self.point.value - proposal.fall
        loss = value - self.problem.penalty.value(theta)
        self.point = self.point._replace(theta=theta, value=value, gradient=0 * theta, mean_loss=loss)
        return at._replace(theta=theta, objective=value, gap=proposal.gap_after)

    def _search(self, proposal: Proposal) -> bool:
        """Move to a lower point along the proposed step, if there is one."""
        point, penalty, slope = self.point, self.problem.penalty, -2 * proposal.fall
        if penalty.has_l1 and proposal.centring is None:  # the model is no parabola, and may fall as slowly as a line
            kinks = penalty.slope_along(proposal.step, np.where(point.theta == 0, proposal.step, point.theta))
            slope = min(float(np.vdot(point.gradient, proposal.step)) + kinks, -proposal.fall)
        longest = min(1.0, 4 * abs(point.value) / max(-slope, 1e-300))  # the objective cannot fall below zero
        tries = int(min(_TRIALS, self.monitor.remaining))
        if not (trial := search(partial(self._try, proposal), point.value, slope, tries, longest)):
            return False
        self.previous, self.point = point, trial.found
        self.model.took(trial.length)
        if self.problem.loss.quadratic and penalty.smooth:
            self._slide_to_bottom(point)
        return True

    def _try(self, proposal: Proposal, length: float) -> Trial:
        start, penalty, direction = self.point.theta, self.problem.penalty, proposal.step
        theta = start + (direction if length == 1 else length * direction)
        if not penalty.smooth:
            unbounded, theta = theta, penalty.clip(theta)
            if proposal.centring is not None:
                theta = np.where((theta * start < 0) & (penalty.l1 > 0), 0, theta)
                theta[:, 0] = unbounded[:, 0] + proposal.centring.uncentred(theta - unbounded)[:, 0]
            direction = (theta - start) / length
        point = self._evaluate(theta)
        with np.errstate(all="ignore"):
            slope = float(np.vdot(point.gradient, direction))
            if penalty.has_l1:  # as the point is approached, not as it is left
                slope += penalty.slope_along(direction, np.where(theta == 0, start, theta))
        return Trial(length, point.value, slope, point)

    def _slide_to_bottom(self, before: Point) -> None:
        """Go to the lowest point on the last step's line, which for a quadratic needs no pass.

        With this, L-BFGS takes the same steps as conjugate gradients.
        """
        point = self.point
        step, change = point.theta - before.theta, point.gradient - before.gradient
        slope, curvature = float(np.vdot(point.gradient, step)), float(np.vdot(change, step))
        further = -slope / curvature if curvature > 0 else np.inf
        if abs(further) < _FURTHEST and -further * slope < point.value:
            theta, value = point.theta + further * step, point.value + further * slope / 2
            gradient, loss = point.gradient + further * change, value - self.problem.penalty.value(theta)
            self.point = point._replace(theta=theta, value=value, gradient=gradient, mean_loss=loss)


def _unweighted_fall(hessian: Hessian, step: np.ndarray, rows: DesignRows) -> np.ndarray:
    curvatures = hessian.curvatures(rows) * (rows.multipliers / rows.weights)
    return np.asarray(np.vdot(curvatures, rows.products(step) ** 2) / 2)
