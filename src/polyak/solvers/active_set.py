"""Newton's method for a lasso, on the coefficients that are off zero. It keeps its factor from penalty to penalty."""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import SLOPE
from polyak.engine.rows import Dense, frozen
from polyak.errors import InputError
from polyak.objective.certificate import Plane, can_certify, lower_bound
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Point, Problem
from polyak.solvers import costs
from polyak.solvers.driver import Iterate, Solver, drive
from polyak.solvers.face import FaceFactor
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import DIAGONAL_PASSES, MATRIX_LIMIT

_DAMPING = 0.01  # of its safe curvature for each row, so that a saturated row still holds its coefficients
_CONFINEMENT = 1e-9  # the share of an l1 term's own curvature that is added to the Hessian, where the loss is flat
_TALL = 4  # rows for each column, under which dense columns are multiplied only when they join the face
_FEWEST_ENTRANTS, _GROWTH = 20, 0.5  # that may join at once: in number, and as a share of the members
_USUAL_STEPS = 2  # for one penalty with a fresh Hessian. Further steps are charged to the Hessian's age.
_SAFETY = 10  # on the predicted fall, for a rough answer
_HOPEFUL = 4  # how far over its allowance the forecast of a proof may be, for the proof to be tried
_TRIALS, _RETREAT = 15, 0.3  # of a line search, and the factor on its length after each
_VALUE_ROUNDING, _LAST_DIGIT = 1e-13, 1e-28  # shares of the objective: its own error, and a fall that is only noise
_PATIENCE = 100  # passes, after which the surer solvers get their turn
_GUARD_REACH = 0.1  # how far a guard moves the intercept, as a share of the move that would double the objective


def prefers_active_set(problem: Problem, penalties: float) -> bool:
    """Whether it applies, and should beat a diagonal method when one Hessian serves this many penalties."""
    design, penalty = problem.design, problem.penalty
    if not penalty.has_l1 or penalty.has_bounds or penalty.blocks or problem.outputs > 1 or problem.loss.kinked:
        return False
    if has_few_dense_rows(problem):  # on which a diagonal method crawls
        return min(design.size, design.width) < MATRIX_LIMIT
    return design.width < MATRIX_LIMIT and _rebuild_steps(problem, design.width) < penalties * DIAGONAL_PASSES


def has_few_dense_rows(problem: Problem) -> bool:
    design = problem.design
    return design.in_memory and isinstance(design.storage, Dense) and design.size < _TALL * design.width


class _Curvature:
    """Parts of the loss's Hessian at one point."""

    def __init__(self, problem: Problem, theta: np.ndarray) -> None:
        hessian, self.whole = Hessian.at(problem, theta, _DAMPING), not has_few_dense_rows(problem)
        if self.whole:
            self.matrix = problem.design.reduce(hessian.whole)
        else:  # the Hessian is this matrix's product with itself
            self.matrix = (rows := problem.design.visit()).dense(hessian.curvatures(rows)[0])

    def rows(self, entrants: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the entrants' entries against the members, and against each other."""
        part = self.matrix.take(entrants, axis=int(not self.whole))
        if not (self.whole or len(members)):
            return part[:0].T, part.T @ part
        rows = part if self.whole else part.T @ self.matrix
        return rows.take(members, axis=1), rows.take(entrants, axis=1)


class _Guard(NamedTuple):
    """A tangent plane that tilts well along the intercept, so a trace of it levels one that tilts the other way."""

    theta: np.ndarray
    plane: Plane


class ActiveSet(Solver):
    """Each step takes one pass. The Hessian is rebuilt once the steps that its age has cost would have paid for it."""

    name = "Newton's method on the coefficients in use"
    minds_quiet_rows = True

    def __init__(self, problem: Problem, monitor: Monitor, theta: np.ndarray) -> None:
        super().__init__(problem, monitor)
        self.point = self.origin = self._evaluate(theta)
        if not np.isfinite(self.point.value):
            problem.design.check_finite()
            raise InputError("the loss overflows at the start: the target or the offset is too large for it")
        monitor.goal.set_floor_for(problem, self.point.value)
        self.face, self.guards = FaceFactor(theta.size), dict[bool, _Guard]()
        self.curvature: _Curvature | None = None
        self.overdue = 0.0  # the steps charged to this Hessian's age, less those that a new one costs
        self.looseness = 0.0  # the last proved gap over the root of the fall that was predicted there
        self.row_slopes: dict[bool, np.ndarray] = {}  # of the guards

    def retarget(self, problem: Problem, monitor: Monitor) -> None:
        """Go on from here with another penalty, which takes no pass."""
        old, new, point = self.problem.penalty, problem.penalty, self.point
        if not self.problem.loss.quadratic:  # the path will go on much as it came
            self.face.learn(point.theta[0] - self.origin.theta[0], point.gradient[0] - self.origin.gradient[0])
        if old.l2 is not new.l2 and not np.array_equal(old.l2, new.l2):
            point = point._replace(gradient=point.gradient + (new.l2 - old.l2) * point.theta)
            self.face.size = self.face.learnt = 0
        self.problem, self.monitor = problem, monitor
        self.point = self.origin = point._replace(value=point.mean_loss + new.value(point.theta))

    def iterates(self) -> Iterator[Iterate]:
        goal, l1, steps = self.monitor.goal, frozen(self.problem.penalty.l1), 0
        wants_proof = not goal.rough and can_certify(self.problem)
        while True:
            theta, value, gradient, mean_loss = self.point[:4]
            held_back = self._admit(l1, steps)
            target, fall = self.face.descend(theta[0], gradient[0], l1)
            allowance, root = goal.allowance(value, penalty=value - mean_loss), sqrt(fall)
            # With an old Hessian, only a gap that is of first order in the gradient, as a proof's is, is safe.
            gap = np.inf if held_back else max(_SAFETY * fall, 0.0 if goal.rough else root * sqrt(abs(value)))
            proved = np.inf
            if wants_proof and fall <= allowance and self.looseness * root <= _HOPEFUL * allowance:
                proved = self._proved_gap()
                self.looseness = proved / root if _LAST_DIGIT * value < fall and proved < np.inf else 0.0
            yield Iterate(theta, value, gap, allowance, proved, refining=wants_proof and proved > allowance)
            if not (held_back or fall > _LAST_DIGIT * value) or not self._move(target[None], fall):
                return
            steps += 1
            self.overdue += steps > _USUAL_STEPS and not self.problem.loss.quadratic

    def dual_slopes(self) -> np.ndarray:
        """Return each row's share of the plane that proves the gap, by which other columns can be priced."""
        tilt, slopes = float(self.point.gradient[0, 0]), self._slopes_at(self.point.theta)
        if not (tilt and (guard := self.guards.get(tilt > 0))):
            return slopes
        if (tilt > 0) not in self.row_slopes:
            self.row_slopes[tilt > 0] = self._slopes_at(guard.theta)
        return slopes + tilt / (tilt - guard.plane.tilt) * (self.row_slopes[tilt > 0] - slopes)

    def _slopes_at(self, theta: np.ndarray) -> np.ndarray:
        loss, design = self.problem.loss, self.problem.design
        parts = design.reduce(lambda rows: [rows.terms(loss, theta)[SLOPE, 0] * rows.weights])
        return np.concatenate(parts) / design.weight

    def _evaluate(self, theta: np.ndarray) -> Point:
        with np.errstate(all="ignore"):
            return self.problem.evaluate(theta)

    def _admit(self, l1: np.ndarray, steps: int) -> bool:
        """Let in the parameters that are off zero or pulled off it. Return whether some of the latter must wait."""
        problem, face, (theta, value, gradient) = self.problem, self.face, self.point[:3]
        if self.curvature is None or self.overdue > 0:
            self.curvature, face.size, face.learnt = _Curvature(problem, theta), 0, 0
            self.overdue = -_rebuild_steps(problem, int(np.count_nonzero(theta)))
        wanted = (np.abs(gradient[0]) > l1) | (theta[0] != 0)
        wanted[face.members] = False
        if not len(entrants := np.flatnonzero(wanted)):
            return False
        is_new = (theta[0, entrants] == 0) & (l1[entrants] > 0)
        room = max(_FEWEST_ENTRANTS, int(_GROWTH * np.count_nonzero(theta)))
        if not (steps or self.curvature.whole) and face.size > _FEWEST_ENTRANTS:
            room = 0
        if held_back := int(np.count_nonzero(is_new)) > room:
            pull = np.abs(gradient[0, entrants[is_new]]) / l1[entrants[is_new]]
            entrants = np.r_[entrants[~is_new], entrants[is_new][np.argsort(-pull)[:room]]]
        if len(entrants):
            with_members, among = self.curvature.rows(entrants, face.members)
            extra = problem.penalty.l2[entrants] + _CONFINEMENT * l1[entrants] ** 2 / max(value, 1e-100)
            among.flat[:: len(among) + 1] += extra + 1e-300
            face.admit(entrants, with_members, among)
        return held_back

    def _move(self, target: np.ndarray, fall: float) -> bool:
        """Go to the target, or to a lower point on the way there."""
        start, length = self.point, 1.0
        for _ in range(_TRIALS):
            point = self._evaluate(target if length == 1 else start.theta + length * (target - start.theta))
            if point.value <= start.value * (1 + _VALUE_ROUNDING) - length * fall / 10:
                if not self.problem.loss.quadratic:
                    self.face.learn(point.theta[0] - start.theta[0], point.gradient[0] - start.gradient[0])
                self.point, self.overdue = point, self.overdue if length == 1 else np.inf
                return True
            length *= _RETREAT
        return False

    def _proved_gap(self) -> float:
        problem, point = self.problem, self.point
        plane, guard = Plane.tangent(problem, point), None
        if plane.tilt and not (guard := self.guards.get(plane.tilt > 0)):
            assert self.curvature is not None
            theta, intercept = point.theta.copy(), np.zeros(1, np.intp)
            stiffness = self.curvature.rows(intercept, intercept[:0])[1].item()
            theta[0, 0] -= np.sign(plane.tilt) * _GUARD_REACH * sqrt(abs(point.value) / max(stiffness, 1e-300))
            guard = _Guard(theta, Plane.tangent(problem, self._evaluate(theta)))
            if guard.plane.tilt * plane.tilt < 0:
                self.guards[plane.tilt > 0] = guard
        gap = point.value - lower_bound(problem, plane, guard and guard.plane, point.value)
        return max(gap, 0.0) + self.monitor.goal.rounding


class WarmActiveSet:
    """Goes on from its last solution for as long as it is given the same design."""

    solver: ActiveSet | None = None

    def holds(self, problem: Problem) -> bool:
        return self.solver is not None and self.solver.problem.design is problem.design

    def __call__(self, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
        if self.solver and self.holds(problem):
            self.solver.retarget(problem, monitor)
        else:
            self.solver = ActiveSet(problem, monitor, problem.start() if start is None else start)
        solution = drive(self.solver, _PATIENCE)
        self.solver = self.solver if solution.converged else None
        return solution


def _rebuild_steps(problem: Problem, members: int) -> float:
    """What a new Hessian and its factor cost, in steps."""
    share = min(members / problem.design.width, 1) ** 2 if has_few_dense_rows(problem) else 1
    products = share * problem.design.size * costs.gram_per_row(problem)
    return 1 + (products + costs.cholesky(members)) / costs.one_pass(problem)
