"""Refinement to the optimum: one fused pass for each step that a guide proposes."""

from dataclasses import replace

import numpy as np

from polyak.errors import InputError
from polyak.objective.certificate import can_certify, forecast_gap, is_confined, proved_gap
from polyak.objective.problem import Point, Problem
from polyak.solvers import costs
from polyak.solvers.guide import Guide, Proposal
from polyak.solvers.line_search import parabola_bottom, search
from polyak.solvers.monitor import FLOOR, Monitor, Solution

_NEWTON_STEPS = 500  # each can cost a factorisation, and a run that needs more is not going to arrive


class Descent:
    """A line search, a stopping rule and a certificate around a guide.

    A loss with a kink is approached through smoothed ones, each narrower than the last.
    """

    def __init__(self, guide: Guide, theta: np.ndarray, expected: float = np.inf) -> None:
        """Start at theta, or at the model with no columns if theta is worse than `expected`."""
        self.guide = guide
        self.point = self._evaluate(theta)
        if not np.isfinite(self.point.value):
            self.problem.check_finite()
        if not self.point.value <= expected and self.monitor.remaining >= 2:
            self.point = self._evaluate(self.problem.start())
        if not (np.isfinite(self.point.value) and np.isfinite(self.point.gradient).all()):
            raise InputError("the loss overflows at the start: the target or the offset is too large for it")
        self.monitor.floor = self.monitor.floor or max(FLOOR * self.point.value, self._rounding_floor())
        self.previous: Point | None = None

    @property
    def problem(self) -> Problem:
        return self.guide.problem

    @property
    def monitor(self) -> Monitor:
        return self.guide.monitor

    @property
    def objective(self) -> float:
        return self.point.value + self.point.excess

    def retarget(self, problem: Problem) -> None:
        """Go on from here with another penalty or smoothing. A new l1 alone needs no pass."""
        old, (theta, value, *_) = self.problem, self.point
        self.guide.retarget(problem)
        self.previous = None
        if self.guide.stale:
            self.point = self._evaluate(theta)
        else:
            gradient = self.point.gradient + (problem.penalty.l2 - old.penalty.l2) * theta
            value += problem.penalty.value(theta) - old.penalty.value(theta)
            self.point = self.point._replace(value=value, gradient=gradient, surveyed=None)

    def run(self, patience: float) -> Solution:
        """Descend until converged, or stuck, or `patience` more passes are spent."""
        monitor, limit, failures = self.monitor, self.monitor.passes + patience, 0
        extra, steps = self._extra_steps(), 0
        while True:
            allowance = self._allowance()
            proposal = self.guide.propose(self.point, self.previous, allowance)
            gap = self._with_rounding(proposal.gap)
            monitor.record(self.objective, monitor.relative(gap, self.objective))
            monitor.keep(lambda: {"theta": self.point.theta})
            if gap <= allowance:
                proved = self._certified_gap(allowance) if extra else np.inf
                exact = self.objective <= monitor.floor and not self.problem.loss.quadratic
                polished = not monitor.polish or exact or proposal.fall <= 1e-16 * self.objective
                provable = extra > 1 and proposal.fall > 1e-21 * self.objective and self._awaits_bound(allowance)
                wanted = (proved > allowance and (provable or gap > allowance / 30)) or not polished
                if not (wanted and extra > 1 and monitor.remaining >= 2 and not failures):
                    return self._solution(proposal, gap, proved, "the gap is within the tolerance", True)
                extra -= 1
            elif not extra and proposal.gap_after <= 1e-3 * allowance * max(1 - proposal.fall / self.objective, 0) ** 2:
                return self._land(proposal)
            if self.objective <= monitor.good_enough:
                return self._solution(proposal, gap, np.inf, "the rows are separable", False)
            if monitor.remaining < 1:
                return self._solution(proposal, gap, np.inf, "the passes ran out", False)
            steps += 1
            if monitor.passes >= limit or (self.guide.sees_everything and steps > _NEWTON_STEPS):
                return self._solution(proposal, gap, np.inf, f"{monitor.passes:.0f} passes were not enough", False)
            if self._should_sharpen(proposal, allowance if gap > allowance else 0.0):
                self._sharpen(allowance)
            elif self._search(proposal):
                failures = 0
            elif (failures := failures + 1) > 2:
                close = gap <= monitor.allowance(self.objective)
                return self._solution(proposal, gap, np.inf, "rounding error stops any further progress", close)
            elif monitor.remaining >= 1:
                self.guide.distrust()
                self.point, self.previous = self._evaluate(self.point.theta), None

    def _rounding_floor(self) -> float:
        """An objective too small to be known to six digits, as it is a difference of terms the size of the targets."""
        loss, (weight, totals, squares, _) = self.problem.loss, self.problem.targets
        if loss.log_link:
            return 1e-7 * float(totals[0] / weight) ** (2 - getattr(loss, "power", 2 - loss.unit_dispersion))
        return 1e-22 * squares / weight * loss.quadratic

    def _land(self, proposal: Proposal) -> Solution:
        """Take a last step whose outcome is known, with no pass to confirm it."""
        theta, value = self.point.theta + proposal.step, self.point.value - proposal.fall
        loss = value - self.problem.penalty.value(theta)
        self.point = self.point._replace(theta=theta, value=value, gradient=0 * theta, mean_loss=loss)
        self.monitor.record(value, self.monitor.relative(proposal.gap_after, value))
        return self._solution(proposal, proposal.gap_after, np.inf, "the gap is within the tolerance", True)

    def _evaluate(self, theta: np.ndarray) -> Point:
        self.monitor.spend()
        with np.errstate(all="ignore"):
            return self.problem.evaluate(theta, self.guide.surveyor(theta))

    def _allowance(self) -> float:
        return self.monitor.allowance(self.objective, self.problem.loss.dispersion(self.point.mean_loss))

    def _extra_steps(self) -> int:
        """Steps to allow after the estimate is met, for a proof or a wide margin: always for a lasso, else if cheap."""
        if self.monitor.rough:
            return 0
        if self.problem.penalty.has_l1:
            return 200
        return (8 if self.guide.sees_everything else 80) * costs.is_cheap(self.problem)

    def _search(self, proposal: Proposal) -> bool:
        tries = int(min(25, self.monitor.remaining))
        found = search(self._evaluate, self.problem.penalty, self.point, proposal, tries)
        if found:
            self.previous, (self.point, length) = self.point, found
            self.guide.took(length)
            if self.problem.loss.quadratic and self.problem.penalty.smooth:
                self.point = parabola_bottom(self.problem.penalty, self.previous, self.point)
        return bool(found)

    def _with_rounding(self, gap: float) -> float:
        """From a gap in the smoothed objective to one in the exact objective, through the smoothed dual solution."""
        if not self.point.excess:
            return gap
        return gap + self.point.excess - max(np.sqrt(self.point.room) - np.sqrt(gap), 0) ** 2

    def _should_sharpen(self, proposal: Proposal, allowance: float) -> bool:
        rounding = self.point.excess - self.point.room
        return (
            self.problem.loss.kinked
            and rounding > allowance / 3 > 0
            and min(proposal.gap, 4 * proposal.fall) < rounding
        )

    def _sharpen(self, allowance: float) -> None:
        # The cost of rounding the kink falls with the square of its width.
        factor = min(max(np.sqrt(allowance / 5 / (self.point.excess - self.point.room)), 0.2), 0.6)
        loss = self.problem.loss
        self.retarget(replace(self.problem, loss=loss.smoothed(loss.width * factor)))  # type: ignore[attr-defined]

    def _awaits_bound(self, allowance: float) -> bool:
        """Whether more steps would give a proof or, where softmax's intercepts allow none, the forecast of one."""
        problem, moments = self.problem, self.guide.moments
        if can_certify(problem):
            return True
        return is_confined(problem) and moments is not None and forecast_gap(problem, self.point, moments) > allowance

    def _certified_gap(self, allowance: float) -> float:
        """A proved gap, or infinity. Levelling the intercept's slope takes a pass, so first see if it would pay."""
        problem, point, moments = self.problem, self.point, self.guide.moments
        if not can_certify(problem) or moments is None:
            return np.inf
        if problem.has_intercept and forecast_gap(problem, point, moments) > allowance:
            return np.inf
        return proved_gap(problem, point, moments[0, 0, 0], self.monitor)

    def _solution(self, proposal: Proposal, gap: float, proved: float, reason: str, converged: bool) -> Solution:
        certified = proved <= self._allowance()
        relative = self.monitor.relative(proved if certified else gap, self.objective)
        return Solution(
            self.point.theta,
            self.objective,
            relative,
            certified,
            converged,
            reason,
            self.guide.name,
            proposal.step,
            self.problem.loss,
        )
