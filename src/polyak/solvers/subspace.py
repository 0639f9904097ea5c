"""A few directions that hold most of a wide problem's correlation. A small Hessian along them saves many passes.

In a table they are the numeric columns, and in dense rows the leading principal components.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Dense, frozen
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.metric import DiagonalMetric

_MOST_COLUMNS, _COMPONENTS = 300, 32
_SAMPLE_VALUES = 8_000_000  # the most that the sample of dense rows may hold
_FEW_ROWS, _COMMON = 20, 0.9  # a sparse column counts as numeric if this share of a few rows store it
_FEWEST_ROWS, _ROWS_A_COLUMN = 1000, 30  # in the sample for such columns
_SEEN = 0.3  # the share of a direction's diagonal curvature that the sample must show
_SINGULAR = 1e-10  # an eigenvalue, at a unit diagonal, that rounding could have made


class Subspace(NamedTuple):
    sample: DesignRows
    columns: np.ndarray | slice  # the parameters that the directions involve
    basis: np.ndarray  # [direction, one of those parameters]
    along: DesignRows  # the sample's coordinates along the directions

    @classmethod
    def of(cls, problem: Problem, metric: DiagonalMetric) -> "Subspace | None":
        design = problem.design
        if not problem.penalty.smooth:
            return None
        if isinstance(design.storage, Dense):
            size = min(_SAMPLE_VALUES // design.width, max(design.size // 3, 100))
            enough = min(size, design.size, design.width) > 2 * _COMPONENTS
            return cls._of_components(design.sample(size), metric) if enough else None
        few = design.sample(_FEW_ROWS)
        common = np.flatnonzero(few.extents()[0] >= _COMMON * few.size)
        if not 2 <= len(common) <= _MOST_COLUMNS:
            return None
        sample = design.sample(max(_FEWEST_ROWS, _ROWS_A_COLUMN * len(common)))
        return cls(sample, common + 1, np.eye(len(common)), design.on(sample.block).select(common).visit())

    @classmethod
    def _of_components(cls, sample: DesignRows, metric: DiagonalMetric) -> "Subspace | None":
        """Find the leading components by two steps of subspace iteration, on centred and scaled columns."""
        scale, table = np.sqrt(metric.inverse[:, 1:].min(axis=0)), sample.dense()[:, 1:]
        table -= metric.centring.centre.mean(axis=0)
        along = np.random.default_rng(0).normal(size=(sample.size, _COMPONENTS))
        for _ in range(2):
            basis = qr((along.T @ table * scale).T, mode="economic", check_finite=False)[0].T * scale
            along = table @ basis.T
        if not np.isfinite(along).all():
            return None
        return cls(
            sample, slice(1, None), basis, DesignRows.uncentred(sample.block._replace(rows=Dense(frozen(along))))
        )

    def correct(self, metric: DiagonalMetric, theta: np.ndarray, damping: float) -> None:
        """Give the metric the true curvature along these directions, in place of its diagonal's."""
        problem, basis = metric.problem, self.basis
        weights = self.sample.terms(problem.loss, theta, damping)[CURVATURE] * self.sample.weights
        ridge = basis * problem.penalty.diagonal[self.columns] @ basis.T
        for output, own in enumerate(weights / self.sample.block.total_weight):
            sums = self.along.gram(own)
            means = sums[0, 1:] / max(sums[0, 0], 1e-300) * problem.free[output, 0]
            inverse = metric.inverse[output, self.columns]
            assumed = basis * np.divide(1, inverse, out=np.zeros(len(inverse)), where=inverse > 0) @ basis.T
            measured = sums[1:, 1:] - np.outer(means, sums[0, 1:]) + ridge
            # Leave out a direction that cannot move, or whose curvature comes from rows that the sample lacks.
            kept = (measured.diagonal() > _SEEN * assumed.diagonal()) & ~basis[:, inverse == 0].any(axis=1)
            if kept.sum() > 1 and np.isfinite(measured).all():
                within = np.ix_(kept, kept)
                ratios, directions = _eigenpairs(measured[within], assumed[within])
                gains = max(ratios[0], 1) / np.maximum(ratios, _SINGULAR) - 1
                metric.corrections.append((output, self.columns, directions.T @ basis[kept], gains))


def _eigenpairs(matrix: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve matrix·v = ratio·weight·v, with vᵀ·weight·v = 1, over the directions that `weight` does not lose."""
    scale = 1 / np.sqrt(weight.diagonal())
    sizes, axes = np.linalg.eigh(weight * scale * scale[:, None])
    whiten = scale[:, None] * axes[:, sizes > _SINGULAR] / np.sqrt(sizes[sizes > _SINGULAR])
    ratios, turned = np.linalg.eigh(whiten.T @ matrix @ whiten)
    return ratios, whiten @ turned
