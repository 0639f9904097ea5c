"""The kernel problem on one batch of rows, whose kernel matrix is at hand, with all other coefficients held fixed.

With C = 1/(l2·Σv), it is to minimise Σ vᵢ loss(yᵢ, zᵢ) + aᵀKa/2C, where changing a by d moves the margins z by Kd.
The gradient in the kernel's own inner product is r = v·slope + a/C, and Newton's step is −(I/C + HK)⁻¹r. This is
taken output by output, and conjugate gradients supply what that leaves out of a softmax.
"""

from functools import cache, partial

import numpy as np
from scipy.linalg import lapack

from polyak.engine.loss import CURVATURE, SLOPE, VALUE, Loss
from polyak.errors import InputError
from polyak.io.block import Block
from polyak.objective.rows import loss_terms
from polyak.solvers.line_search import Trial, search

_MOST_STEPS, _TRIALS = 60, 40
_REFACTORISED = 3, 10, 25  # the steps at which softmax, for which it is dear, gets new factors
# Shares of the first slope after a whole step: as good as zero, the most to extrapolate from, and far from linear.
_FLAT, _MOST_LEFT, _STEEP = 0.1, 0.75, 10
_FEWEST_ROWS = 50  # that a class's factor keeps
_DAMPING = 0.01  # for a regression, whose curvature can vanish far from the targets


def block_terms(loss: Loss, block: Block, margins: np.ndarray, damping: float = 0.0) -> np.ndarray:
    """`loss_terms` for margins [row, output] that do not yet include the block's offsets."""
    return loss_terms(loss, block.y, margins.T + block.offsets if len(block.offsets) else margins.T, damping)


def damped_terms(loss: Loss, block: Block, margins: np.ndarray) -> np.ndarray:
    return block_terms(loss, block, margins, 0.0 if loss.classifies else _DAMPING)


def solve_batch(
    loss: Loss, batch: Block, gram: np.ndarray, C: float, held: np.ndarray, margins: np.ndarray, enough: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Improve the coefficients `held` until the decrement is `enough`. Return them, their margins and the rest."""
    weights, outputs = batch.full_weights()[:, None], margins.shape[1]
    a, z, direction, last = held.copy(), margins.copy(), 0.0, None
    for step in range(_MOST_STEPS + 1):
        terms = damped_terms(loss, batch, z)
        residual = weights * terms[SLOPE].T + a / C
        if step == 0 or (not loss.quadratic and (outputs == 1 or step in _REFACTORISED)):
            factors, last = [_BatchInverse(gram, h, C, outputs > 1) for h in weights.T * terms[CURVATURE]], None
        gradient = gram @ residual
        newton = np.column_stack([f.solve(r, g) for f, r, g in zip(factors, residual.T, gradient.T, strict=True)])
        if outputs > 1:  # adding one function to every class changes nothing but the penalty
            newton -= newton.mean(axis=1, keepdims=True)
        decrement = float(np.vdot(newton, gradient))
        if not decrement > 2 * enough * (step > 0) or step == _MOST_STEPS:
            break
        memory = 0.0 if last is None else max(0.0, (decrement - np.vdot(newton, last[0])) / last[1])
        if memory * np.sum(direction * gradient) > decrement / 2:  # the last line was left far from its bottom
            memory = 0.0
        direction, last = memory * direction - newton, (gradient, decrement)
        move = gram @ direction
        penalty = np.array([0, np.vdot(a, move), np.vdot(direction, move)]) / C
        value, slope = float(weights[:, 0] @ terms[VALUE, 0]), float(np.vdot(residual, move))
        along = cache(partial(_along, loss, batch, z, move, penalty))
        # Conjugate directions need the bottom of each line, which is near where the slope, taken as linear, is zero.
        left = along(1.0).slope / slope if slope < 0 else 0.0
        length = 1 / (1 - min(left, _MOST_LEFT)) if _FLAT < abs(left) < _STEEP else 1.0
        if not (trial := search(along, value, slope, _TRIALS, length)):
            break
        a += trial.length * direction
        z += trial.length * move
    return a, z, abs(decrement) / 2


class _BatchInverse:
    """(I/C + HK)⁻¹ for one output, through the Cholesky factor of I/C + √H·K·√H."""

    def __init__(self, gram: np.ndarray, curvatures: np.ndarray, C: float, may_drop: bool) -> None:
        self.C, self.rows = C, np.arange(len(gram))
        if may_drop and len(gram) > 2 * _FEWEST_ROWS:
            # Most rows are far from any one class, and together have less curvature there than the penalty has.
            order = np.argsort(curvatures)
            spread = C * (gram.diagonal().mean() - gram[0].mean())
            self.rows = np.sort(
                order[min(np.searchsorted(np.cumsum(curvatures[order]) * spread, 2), len(gram) - _FEWEST_ROWS) :]
            )
            gram = gram.take(self.rows, axis=0).take(self.rows, axis=1)
        self.roots = np.sqrt(curvatures[self.rows])
        scaled = gram * self.roots
        scaled *= self.roots[:, None]
        scaled.flat[:: len(scaled) + 1] += 1 / C
        self.factor, failed = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True, clean=False)
        if failed:
            raise InputError("the kernel is not positive semi-definite, or `l2` is too small for the rounding in it")

    def solve(self, residual: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """`gradient` is K·residual."""
        out = residual.copy()
        out[self.rows] -= self.roots * lapack.dpotrs(self.factor, self.roots * gradient[self.rows], lower=True)[0]
        return self.C * out


def _along(loss: Loss, batch: Block, z: np.ndarray, move: np.ndarray, penalty: np.ndarray, length: float) -> Trial:
    """`penalty` holds its own value, slope and curvature at the start of the move."""
    terms, weights = block_terms(loss, batch, z + length * move), batch.full_weights()
    value = weights @ terms[VALUE, 0] + penalty @ [1, length, length**2 / 2]
    return Trial(length, float(value), float(np.vdot(terms[SLOPE], move.T * weights) + penalty @ [0, 1, length]))
