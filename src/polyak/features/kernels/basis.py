"""A fixed set of functions to combine: the kernel at some centres, or random Fourier features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from polyak.errors import InputError
from polyak.features.kernels.functions import Kernel, Radial

_EXPLAINED = 1e-11  # the share of a centre's variance, beyond the earlier centres, that rounding could have left
_SINGLE_WHITENING = 300  # whose square magnifies float32's rounding to about a hundredth


@dataclass(frozen=True)
class Fourier(Kernel):
    """cos(ω·x + φ) between a point x and a wave (ω, φ), scaled so that `count` of them approximate a kernel."""

    count: int
    name = "fourier"

    def left(self, points: np.ndarray) -> np.ndarray:
        return np.column_stack([points, np.ones(len(points))])

    def between(self, xp: Any, left: Any, right: Any) -> Any:
        return xp.cos(left @ right.T) * (2 / self.count) ** 0.5


@dataclass(frozen=True, eq=False)
class Basis:
    """The functions kernel(·, vector). Combined with the coefficients `whitener`·w, their squared norm is ‖w‖²."""

    kernel: Kernel
    vectors: np.ndarray
    whitener: np.ndarray | None = None  # None for the identity

    @property
    def well_conditioned(self) -> bool:
        """Whether float32 can tell the functions apart."""
        return self.whitener is None or bool(self.whitener.diagonal().max() < _SINGLE_WHITENING)

    def coefficients(self, w: np.ndarray) -> np.ndarray:
        return w if self.whitener is None else self.whitener @ w

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """From a row of the functions' values to the row of features that w multiplies."""
        return values if self.whitener is None else values @ self.whitener


def nystrom(kernel: Kernel, centres: np.ndarray) -> Basis:
    """The centres, less those that the others explain to within rounding."""
    gram = kernel.matrix(centres, centres)
    if not np.isfinite(gram).all():
        raise InputError("the kernel gave NaN or infinity; check its function, or scale the columns")
    sizes = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    gram /= sizes
    gram /= sizes[:, None]
    factor, order, rank, _ = lapack.dpstrf(gram.T, tol=_EXPLAINED, overwrite_a=True)
    if not rank:  # the kernel is zero on these rows
        return Basis(kernel, centres[:1], np.zeros((1, 1)))
    kept = order[:rank] - 1
    return Basis(kernel, centres[kept], solve_triangular(factor[:rank, :rank], np.eye(rank)) / sizes[kept, None])


def random_features(kernel: Radial, count: int, width: int, rng: np.random.Generator) -> Basis:
    """Rahimi and Recht's features. Each frequency has a cosine and a sine, which makes the kernel's diagonal exact."""
    frequencies = np.repeat(kernel.frequencies(rng, -(-count // 2), width), 2, axis=0)[:count]
    phases = np.repeat(rng.uniform(0, 2 * np.pi, -(-count // 2)), 2)[:count] + np.arange(count) % 2 * np.pi / 2
    return Basis(Fourier(count), np.column_stack([frequencies, phases]))
