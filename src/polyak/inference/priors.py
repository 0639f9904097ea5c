"""Error bars for terms that have a prior, such as smooth curves, and the test of whether such a term is needed.

A prior adds its precision to the Hessian, and its own spread to the meat, which allows for the bias of shrinking. The
bands then cover on average along a curve (Nychka 1988), and the other terms keep their usual sandwich.
"""

from collections.abc import Sequence

import numpy as np

from polyak.objective.evidence import Evidence
from polyak.objective.penalty import QuadraticBlock

_TESTED_DF = 5  # of the alternative; fixed, so that choosing the smoothness cannot flatter a term


def prior_sums(blocks: Sequence[QuadraticBlock], weight: float, size: int, outputs: int) -> np.ndarray:
    """What the blocks add to the Hessian and to the meat, in the units of sums over rows."""
    hessian, meat = added = np.zeros((2, size, size))
    for block in blocks:
        hessian[block.parameters, block.parameters] = weight * block.matrix
        meat[block.parameters, block.parameters] = weight**2 * block.noise * block.strength * block.shape
    return added if outputs == 1 else np.kron(np.eye(outputs)[None], added)


def p_value(block: QuadraticBlock, theta: np.ndarray, inverse: np.ndarray, covariance: np.ndarray, df: float) -> float:
    """Test that a term is zero, from its coefficients and its parts of the mean Hessian's inverse and the covariance.

    The statistic sums the rows' squared scores, weighted to favour smooth directions. Its law is a weighted sum of
    chi-squares, which is matched in three moments (Pearson 1959). `df` is that of the covariance.
    """
    from scipy.special import fdtrc

    evidence = Evidence.of(block, inverse, theta)
    strengths = evidence.strengths()
    strength = strengths[np.abs(evidence.degrees_of_freedom(strengths) - _TESTED_DF).argmin()]
    scale = 1 / np.sqrt(evidence.information + strength * evidence.prior)
    spread = evidence.axes.T @ covariance @ evidence.axes - np.diag(block.noise * block.strength * evidence.prior)
    weights = np.maximum(np.linalg.eigvalsh(spread * scale * scale[:, None]), 0)
    if not weights.any():
        return np.nan
    statistic, weights = np.sum((scale * evidence.scores) ** 2) / weights.max(), weights / weights.max()
    first, second, third = (float(np.sum(weights**power)) for power in (1, 2, 3))
    count = second**3 / third**2
    return float(fdtrc(count, df, max(1 + (statistic - first) / np.sqrt(second * count), 0)))
