"""A few directions that hold most of a wide problem's correlation. A small Hessian along them saves many passes.

In a table they are the numeric columns, and in dense rows the leading principal components.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from polyak.engine.gram import expand, gram
from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Dense, Rows, frozen
from polyak.engine.select import select_columns
from polyak.io.block import Block
from polyak.objective.hessian import Picked
from polyak.objective.problem import Problem, column_extents
from polyak.solvers.metric import DiagonalMetric

_MOST_COLUMNS, _COMPONENTS = 300, 32
_SAMPLE_VALUES = 8_000_000


class Subspace(NamedTuple):
    sample: Picked
    columns: np.ndarray | slice  # the parameters that the directions involve
    basis: np.ndarray  # [direction, one of those parameters]
    rows: Rows  # the sample's coordinates along the directions
    shift: np.ndarray  # their centres

    @classmethod
    def of(cls, problem: Problem, metric: DiagonalMetric) -> "Subspace | None":
        few, source = problem.sample(20), problem.source
        if not problem.penalty.smooth:
            return None
        if isinstance(few.rows, Dense):
            size = min(_SAMPLE_VALUES // source.width, max(source.size // 3, 100))
            enough = min(size, source.size, source.width) > 2 * _COMPONENTS
            return cls._of_components(problem.sample(size), metric) if enough else None
        common = np.flatnonzero(column_extents(few)[0] >= 0.9 * few.size)
        if not 2 <= len(common) <= _MOST_COLUMNS:
            return None
        sample = problem.sample(max(1000, 30 * len(common)))
        rows, shift = select_columns(sample.rows, common), frozen(problem.shift[common])
        return cls(Picked.whole(sample), common + 1, np.eye(len(common)), rows, shift)

    @classmethod
    def _of_components(cls, sample: Block, metric: DiagonalMetric) -> "Subspace | None":
        """By two steps of subspace iteration, on centred and scaled columns."""
        picked, scale = Picked.whole(sample), np.sqrt(metric.inverse[:, 1:].min(axis=0))
        table = np.empty((sample.size, len(scale) + 1))
        expand(sample.rows, picked.picks, frozen(np.ones(sample.size)), frozen(metric.shift.mean(axis=0)), table)
        table = table[:, 1:]
        along = np.random.default_rng(0).normal(size=(sample.size, _COMPONENTS))
        for _ in range(2):
            basis = qr((along.T @ table * scale).T, mode="economic", check_finite=False)[0].T * scale
            along = table @ basis.T
        if not np.isfinite(along).all():
            return None
        return cls(picked, slice(1, None), basis, Dense(frozen(along)), frozen(np.zeros(_COMPONENTS)))

    def correct(self, metric: DiagonalMetric, theta: np.ndarray, caution: float) -> None:
        """Give the metric the true curvature along these directions, in place of its diagonal's."""
        problem, basis = metric.problem, self.basis
        weights = self.sample.terms(problem.loss, theta, caution)[CURVATURE] * self.sample.weights()
        ridge = basis * problem.penalty.l2[self.columns] @ basis.T
        for output, own in enumerate(weights / self.sample.block.total_weight):
            sums = gram(self.rows, self.sample.picks, own, self.shift)
            means = sums[0, 1:] / max(sums[0, 0], 1e-300) * problem.free[output, 0]
            inverse = metric.inverse[output, self.columns]
            assumed = basis * np.divide(1, inverse, out=np.zeros(len(inverse)), where=inverse > 0) @ basis.T
            measured = sums[1:, 1:] - np.outer(means, sums[0, 1:]) + ridge
            # Leave out a direction that cannot move, or whose curvature comes from rows that the sample lacks.
            kept = (measured.diagonal() > 0.3 * assumed.diagonal()) & ~basis[:, inverse == 0].any(axis=1)
            if kept.sum() > 1 and np.isfinite(measured).all():
                within = np.ix_(kept, kept)
                ratios, directions = _eigenpairs(measured[within], assumed[within])
                gains = max(ratios[0], 1) / np.maximum(ratios, 1e-10) - 1
                metric.corrections.append((output, self.columns, directions.T @ basis[kept], gains))


def _eigenpairs(matrix: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of matrix·v = ratio·weight·v, with vᵀ·weight·v = 1, over the directions that `weight` does not lose."""
    scale = 1 / np.sqrt(weight.diagonal())
    sizes, axes = np.linalg.eigh(weight * scale * scale[:, None])
    whiten = scale[:, None] * axes[:, sizes > 1e-10] / np.sqrt(sizes[sizes > 1e-10])
    ratios, turned = np.linalg.eigh(whiten.T @ matrix @ whiten)
    return ratios, whiten @ turned
