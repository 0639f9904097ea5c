"""The kernel problem on one batch of rows, whose kernel matrix is at hand, with all other coefficients held fixed.

With C = 1/(l2·Σv), it is to minimise Σ vᵢ loss(yᵢ, zᵢ) + aᵀKa/2C, where changing a by d moves the margins z by Kd.
The gradient in the kernel's own inner product is r = v·slope + a/C, and Newton's step is −(I/C + HK)⁻¹r. This is
taken output by output, and conjugate gradients supply what that leaves out of a softmax.
"""

import numpy as np
from scipy.linalg import lapack

from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, Loss
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms
from polyak.errors import InputError
from polyak.io.block import Block

_MOST_STEPS = 60


def loss_terms(loss: Loss, block: Block, margins: np.ndarray, caution: float = 0.0) -> np.ndarray:
    """The unweighted tile [layer, output, row] for margins [row, output] that do not yet include the offsets."""
    tile = np.empty((4, *margins.shape[::-1]))
    tile[MARGIN] = margins.T + block.offsets if len(block.offsets) else margins.T
    fill_terms(loss.part, frozen(block.y), caution, tile)
    return tile


def solve_batch(
    loss: Loss, batch: Block, gram: np.ndarray, C: float, held: np.ndarray, margins: np.ndarray, enough: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """From the coefficients `held`: better ones, their margins, and the decrement left, which aims to be `enough`."""
    weights, outputs = batch.full_weights()[:, None], margins.shape[1]
    caution = 0.0 if loss.classifies else 0.01
    a, z, direction, last = held.copy(), margins.copy(), 0.0, None
    for step in range(_MOST_STEPS + 1):
        terms = loss_terms(loss, batch, z, caution)
        residual = weights * terms[SLOPE].T + a / C
        if step == 0 or (not loss.quadratic and (outputs == 1 or step in (3, 10, 25))):
            factors, last = [_Factor(gram, h, C, outputs > 1) for h in weights.T * terms[CURVATURE]], None
        gradient = gram @ residual
        newton = np.column_stack([f.solve(r, g) for f, r, g in zip(factors, residual.T, gradient.T, strict=True)])
        if outputs > 1:  # adding one function to every class changes nothing but the penalty
            newton -= newton.mean(axis=1, keepdims=True)
        decrement = float(np.vdot(newton, gradient))
        if not decrement > 2 * enough * (step > 0) or step == _MOST_STEPS:
            break
        memory = 0.0 if last is None else max(0.0, (decrement - np.vdot(newton, last[0])) / last[1])
        direction, last = memory * direction - newton, (gradient, decrement)
        move = gram @ direction
        length = _line_search(loss, batch, z, move, np.vdot(a, move) / C, np.vdot(direction, move) / C)
        if not length:
            break
        a += length * direction
        z += length * move
    return a, z, abs(decrement) / 2


class _Factor:
    """(I/C + HK)⁻¹ for one output, through the Cholesky factor of I/C + √H·K·√H."""

    def __init__(self, gram: np.ndarray, curvatures: np.ndarray, C: float, may_drop: bool) -> None:
        self.C, self.rows = C, np.arange(len(gram))
        if may_drop and len(gram) > 100:
            # Most rows are far from any one class, and together have less curvature there than the penalty has.
            order = np.argsort(curvatures)
            spread = C * (gram.diagonal().mean() - gram[0].mean())
            self.rows = np.sort(order[min(np.searchsorted(np.cumsum(curvatures[order]) * spread, 2), len(gram) - 50) :])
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


def _line_search(loss: Loss, batch: Block, z: np.ndarray, move: np.ndarray, linear: float, quadratic: float) -> float:
    """The length along `move` at which the slope has fallen to a tenth. `linear` and `quadratic` are the penalty's."""
    weighted = move.T * batch.full_weights()

    def slope(length: float) -> float:
        value = np.vdot(loss_terms(loss, batch, z + length * move)[SLOPE], weighted) + linear + length * quadratic
        return float(value) if np.isfinite(value) else np.inf

    first = slope(0.0)
    low, at_low, high, at_high, length = 0.0, first, np.inf, np.inf, 1.0
    for _ in range(40 if first < 0 else 0):
        here = slope(length)
        if abs(here) <= -0.1 * first:
            return length
        low, at_low, high, at_high = (length, here, high, at_high) if here < 0 else (low, at_low, length, here)
        share = min(max(at_low / (at_low - at_high), 0.1), 0.9)
        length = 2 * low if high == np.inf else low + share * (high - low)
    return low
