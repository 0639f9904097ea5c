"""A lasso's face: the parameters that are off zero, with a Cholesky factor of their Hessian that follows them.

On a face the l1 terms are linear, so Newton's step is one solve. A parameter joins or leaves in time proportional to
the size of the factor, which is why a path need not factorise afresh at each penalty.
"""

import numpy as np
from scipy.linalg import lapack

from polyak.engine.jit import inline, kernel

# Shares of their diagonal that are added to new members until their pivots are positive. The step along a column
# that the others determine is then long but finite, and ends where one of them reaches zero and leaves.
_JITTERS = (1e-10, 1e-7, 1e-4, 1e-1)
_MEMORY = 8  # pairs for L-BFGS, which corrects a factor that was made at another point
_SIGN, _PULL, _INSIDE, _STEP, _PACKED = range(5)  # the rows of the scratch space


class FaceFactor:
    """The Hessian over `members` is RᵀR, for the upper triangle R in the corner of `root`."""

    def __init__(self, parameters: int) -> None:
        self.size, self.order, self.root = 0, np.empty(parameters, np.int64), np.empty((0, 0))
        self.pairs, self.learnt = np.empty((_MEMORY, 2, parameters)), 0
        self.scratch, self.shares = np.zeros((5, parameters)), np.empty((2, _MEMORY))

    @property
    def members(self) -> np.ndarray:
        return self.order[: self.size]

    def admit(self, entrants: np.ndarray, with_members: np.ndarray, among: np.ndarray) -> None:
        """Add parameters, given their rows of the Hessian: against the members, and against each other."""
        old, new, diagonal = self.size, self.size + len(entrants), among.diagonal().copy()
        if new > len(self.root):
            kept, self.root = self.root[:old, :old], np.empty((min(2 * new, len(self.order)),) * 2)
            self.root[:old, :old] = kept
        if old:
            self.root[:old, old:new] = border = lapack.dtrtrs(self.root[:old].T, with_members.T, lower=True)[0]
            among -= border.T @ border
        for jitter in _JITTERS:
            among.flat[:: len(among) + 1] += jitter * diagonal
            corner, failed = lapack.dpotrf(among.T, lower=True, clean=False)
            if not failed:
                self.root[old:new, old:new], self.order[old:new], self.size = corner.T, entrants, new
                return
        raise FloatingPointError("the Hessian is not finite")

    def learn(self, step: np.ndarray, change: np.ndarray) -> None:
        """Remember how the gradient changed over a step."""
        self.pairs[self.learnt % _MEMORY] = step, change
        self.learnt += 1

    def descend(self, theta: np.ndarray, gradient: np.ndarray, l1: np.ndarray) -> tuple[np.ndarray, float]:
        """Return where Newton's step ends and the fall that it predicts. Members that reach zero on the way leave."""
        point = theta.copy()
        self.size, fall = _descend(
            self.root, self.members, point, gradient, l1, self.pairs, self.learnt, self.shares, self.scratch
        )
        return point, fall


@kernel
def _descend(
    root: np.ndarray,
    members: np.ndarray,
    point: np.ndarray,
    gradient: np.ndarray,
    l1: np.ndarray,
    pairs: np.ndarray,
    learnt: int,
    shares: np.ndarray,
    scratch: np.ndarray,
) -> tuple[int, float]:
    signs, pull, inside, step = scratch[_SIGN], scratch[_PULL], scratch[_INSIDE], scratch[_STEP]
    for j in range(len(point)):
        inside[j] = pull[j] = 0.0
    for j in members:
        signs[j] = np.sign(point[j] if point[j] else -gradient[j]) if l1[j] else 0.0
        inside[j], pull[j] = 1.0, gradient[j] + l1[j] * signs[j]
    size, fall, length = len(members), 0.0, 0.0
    while length < 1:
        _newton_step(root, members[:size], pairs, learnt, shares, scratch)
        length, slope = 1.0, 0.0
        for j in members[:size]:
            slope += pull[j] * step[j]
            if signs[j] * step[j] < 0:
                length = min(length, -point[j] / step[j])
        if not slope < 0:
            break
        fall -= slope * length * (1 - length / 2)
        for place in range(size - 1, -1, -1):
            j = members[place]
            pull[j] *= 1 - length  # as Newton's step takes the model's gradient straight to zero
            if signs[j] * step[j] < 0 and -point[j] / step[j] <= length:
                point[j] = inside[j] = pull[j] = 0.0
                _remove(root, members[:size], place, scratch[_PACKED])
                size -= 1
            else:
                point[j] += length * step[j]
    return size, fall


@inline
def _newton_step(
    root: np.ndarray, members: np.ndarray, pairs: np.ndarray, learnt: int, shares: np.ndarray, scratch: np.ndarray
) -> None:
    """The two loops of L-BFGS, over the members' part of each pair, around a solve with the factor."""
    pull, inside, step, packed = scratch[_PULL], scratch[_INSIDE], scratch[_STEP], scratch[_PACKED]
    oldest = max(learnt - len(pairs), 0)
    for j in range(len(step)):
        step[j] = -pull[j]
    for age in range(learnt - 1, oldest - 1, -1):
        k = age % len(pairs)
        moved, change = pairs[k, 0], pairs[k, 1]
        curvature = _masked_dot(inside, moved, change)
        shares[0, k] = 1 / curvature if curvature > 0 else 0.0
        shares[1, k] = shares[0, k] * _masked_dot(inside, moved, step)
        _subtract(shares[1, k], change, step)
    for place, j in enumerate(members):
        packed[place] = step[j]
    _solve(root, packed[: len(members)])
    for place, j in enumerate(members):
        step[j] = packed[place]
    for age in range(oldest, learnt):
        k = age % len(pairs)
        _subtract(shares[0, k] * _masked_dot(inside, pairs[k, 1], step) - shares[1, k], pairs[k, 0], step)


@inline
def _solve(root: np.ndarray, vector: np.ndarray) -> None:
    """Replace the vector by (RᵀR)⁻¹ times it."""
    size = len(vector)
    for i in range(size):
        vector[i] /= root[i, i]
        _subtract(vector[i], root[i, i + 1 : size], vector[i + 1 :])
    for i in range(size - 1, -1, -1):
        row, known, total = root[i, i + 1 : size], vector[i + 1 :], 0.0
        for j in range(len(row)):
            total += row[j] * known[j]
        vector[i] = (vector[i] - total) / root[i, i]


@inline
def _remove(root: np.ndarray, members: np.ndarray, place: int, spare: np.ndarray) -> None:
    """Close the gap that a member leaves, and fold its row into those below it by Givens rotations."""
    size = len(members)
    for i in range(place + 1):
        row = root[i, place:size]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for j in range(place, size - 1):
        spare[j], members[j] = root[place, j], members[j + 1]
    for i in range(place, size - 1):
        row, below, rest = root[i, i : size - 1], root[i + 1, i + 1 : size], spare[i : size - 1]
        radius = np.sqrt(below[0] ** 2 + rest[0] ** 2)
        cosine, sine = below[0] / radius, rest[0] / radius
        for j in range(len(row)):
            row[j], rest[j] = cosine * below[j] + sine * rest[j], cosine * rest[j] - sine * below[j]


@inline
def _masked_dot(mask: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(mask)):
        total += mask[j] * a[j] * b[j]
    return total


@inline
def _subtract(factor: float, vector: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(vector)):
        out[j] -= factor * vector[j]
