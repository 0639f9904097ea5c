"""Error bars for terms that have a prior, such as smooth curves, and the test of whether such a term is needed.

A prior adds its precision to the Hessian, and its own spread to the meat, which allows for the bias of shrinking. The
bands then cover on average along a curve (Nychka 1988), and the other terms keep their usual sandwich.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.inference.sums import TINY
from polyak.objective.evidence import Evidence
from polyak.objective.penalty import QuadraticBlock

_TESTED_DF = 5  # of the alternative; fixed, so that choosing the smoothness cannot flatter a term
_ROUGH_AXES, _ROUGH_ALARMS = 0.75, 0.1  # a second alternative has these shares of the axes, and of the false alarms
_NEGLIGIBLE = 0.05  # a share of a variance, which is not worth a column in its root
# The degrees of freedom that a curve may lack, and the share that they may add to a slope's variance unheeded.
_ROUGHER_DF, _MIMICKED = 5, 0.25
_WEAKER = 1e-2  # times the chosen strength, down to which the others are averaged at least
# The rows' share of the precision along an axis, under which it is mostly rounding: other terms mimic the axis, or the
# prior has flattened it. Beside so little information, any score would pass for proof of a weak prior.
_UNINFORMED = 1e-8
_UNINFORMED_LEVELS = 1e-6  # since unshrinking the coarser categories adds to the rounding


def prior_sums(blocks: Sequence[QuadraticBlock], weight: float, size: int, outputs: int) -> np.ndarray:
    """What the blocks add to the Hessian and to the meat, in the units of sums over rows."""
    hessian, meat = added = np.zeros((2, size, size))
    for block in blocks:
        hessian[block.parameters, block.parameters] = weight * block.matrix
        meat[block.parameters, block.parameters] = weight**2 * block.noise * block.strength * block.shape
    return added if outputs == 1 else np.kron(np.eye(outputs)[None], added)


def doubts(block: QuadraticBlock, evidence: Evidence) -> np.ndarray:
    """Return the axes along which other strengths would add variance, scaled by its square root.

    A faint curve is often shrunk to a line or to zero, and a band that took this for known would shrink with it. So the
    squared error is averaged over the strengths that the rows allow, with a flat prior on the term's deviation.

    A row in a robust loss's tail has a slope and no curvature, so in `evidence` it would prove that the curve is rough
    enough to reach it. The choice of the strength gave such rows a curvature, and its likelihood is used instead.
    """
    if not block.noise:
        return evidence.axes[:, :0]
    evidence = evidence.informed(_UNINFORMED)
    strengths = evidence.strengths(_WEAKER * block.strength if block.is_independent else np.inf)
    if block.likelihood_at:
        likelihoods = block.likelihood_at(strengths / block.noise)
    else:
        likelihoods = evidence.log_likelihood(strengths, block.noise)
    weights = np.exp(likelihoods - likelihoods.max()) / np.sqrt(strengths)
    variances = 1 / (evidence.information + np.outer(strengths, evidence.prior))  # over those at the chosen strength
    added = weights @ ((evidence.scores * (variances - 1)) ** 2 + block.noise * (variances - 1)) / weights.sum()
    matters = added > _NEGLIGIBLE * block.noise
    return evidence.axes[:, matters] * np.sqrt(added[matters])


def confounding(block: QuadraticBlock, evidence: Evidence, links: np.ndarray) -> np.ndarray:
    """Return further such axes for a curve that plain columns can mimic. `links` take its axes to those, whitened.

    The marginal likelihood then flattens the curve, since the columns cost no prior, and they take the credit for it.
    No choice of strength can tell, so along those directions alone they get the variance of a rougher curve.
    """
    is_informed = evidence.information > _UNINFORMED
    if block.is_independent or not (block.noise and is_informed.any()):
        return evidence.axes[:, :0]
    evidence, outputs = evidence.informed(_UNINFORMED), len(evidence.axes) // len(block.shape)
    rougher = min(evidence.strength_at(block.df + _ROUGHER_DF * outputs), block.strength)
    added = np.sqrt(np.maximum(1 / (evidence.information + rougher * evidence.prior) - 1, 0))
    _, sizes, turn = np.linalg.svd(links[:, is_informed] * added, full_matrices=False)
    turn, inflations = turn[sizes**2 > _MIMICKED], sizes[sizes**2 > _MIMICKED] ** 2
    variances = np.maximum((turn @ (added * evidence.scores)) ** 2, block.noise) * (1 - _MIMICKED / inflations)
    return (evidence.axes * added) @ turn.T * np.sqrt(variances)


def between_levels(root: np.ndarray, levels: np.ndarray, plain: np.ndarray, precision: float, df: float) -> np.ndarray:
    """Return the scarcity (see `leverage.py`) that a shrunk category causes, for the columns of the bread's `root`.

    A column that varies only between levels takes its variance from their deviation, which is known to `df` degrees of
    freedom however many rows they have. `levels` picks its parameters, and `plain` spans those with no prior.
    """
    spread = np.sqrt(precision) * root[levels]
    axes, sizes, _ = np.linalg.svd(spread @ plain, full_matrices=False)
    return spread.T @ axes[:, sizes**2 > _NEGLIGIBLE] / np.sqrt(max(df, 1))


class Neighbour(NamedTuple):
    """A shrunk category beside the term under test. Its deviation is estimated, and is part of that term's noise."""

    root: np.ndarray  # of what its prior adds to a covariance
    df: float  # to which its variance is known

    @classmethod
    def of(cls, levels: np.ndarray, precision: float, dispersion: float) -> "Neighbour":
        """From the levels' rows of the bread's root, in whose whitened coordinates the result is."""
        trusts = np.eye(len(levels)) - precision * levels @ levels.T
        return cls(np.sqrt(dispersion * precision) * levels.T, max(float(np.vdot(trusts, trusts)), TINY))

    def through(self, matrix: np.ndarray) -> "Neighbour":
        return self._replace(root=matrix @ self.root)


def unshrinking(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return how a term's estimates respond to other terms' levels, in prior deviations, when those lose their prior.

    The arguments are their rows of the bread's root, with the others' scaled by the root of their precision. This is
    Woodbury's identity, without the directions that plain columns mimic, which move no shrunk term.
    """
    trusts, axes = np.linalg.eigh(np.eye(len(others)) - others @ others.T)
    trusts, axes = trusts[trusts > _UNINFORMED], axes[:, trusts > _UNINFORMED]
    return (own @ others.T @ axes / trusts) @ axes.T


def p_value(
    block: QuadraticBlock, evidence: Evidence, covariance: np.ndarray, df: float, neighbours: Sequence[Neighbour]
) -> float:
    """Test that a term is zero, from what the rows say of it and its part of the covariance.

    A test against a smooth alternative is blind to a curve that turns many times, however plain. So a rough one is
    tried too, and the two share the false alarms by Bonferroni's rule. `df` is that of the covariance.
    """
    evidence = evidence.informed(_UNINFORMED_LEVELS if block.is_independent else _UNINFORMED)
    if not len(evidence.information):
        return np.nan
    against = partial(_p_against, block, evidence, covariance, df, neighbours)
    if block.is_independent:
        return against(_TESTED_DF)
    p, rough = against(_TESTED_DF) / (1 - _ROUGH_ALARMS), _ROUGH_AXES * len(evidence.information)
    return float(np.min([p, against(rough) / _ROUGH_ALARMS if rough > _TESTED_DF else 1, 1]))


def _p_against(
    block: QuadraticBlock,
    evidence: Evidence,
    covariance: np.ndarray,
    df: float,
    neighbours: Sequence[Neighbour],
    tested_df: float,
) -> float:
    """The statistic sums the rows' squared scores, weighted as a prior that leaves `tested_df` would weigh them.

    Each neighbour lowers it by Satterthwaite's rule, so that schools are judged against their classes, as in an ANOVA.
    """
    scale = 1 / np.sqrt(evidence.information + evidence.strength_at(tested_df) * evidence.prior)
    spread = evidence.axes.T @ covariance @ evidence.axes - np.diag(block.noise * block.strength * evidence.prior)
    weights = np.maximum(np.linalg.eigvalsh(spread * scale * scale[:, None]), 0)
    if not weights.any():
        return np.nan
    lent = np.array([np.sum(((evidence.axes * scale).T @ own.root) ** 2) for own in neighbours])
    shares = lent / max(weights.sum(), lent.sum())
    df = min(df, 1 / ((1 - shares.sum()) ** 2 / max(df, TINY) + np.sum(shares**2 / [own.df for own in neighbours])))
    return weighted_tail(float(np.sum((scale * evidence.scores) ** 2)), weights, df)


def weighted_tail(statistic: float, weights: np.ndarray, df: float) -> float:
    """The chance that a weighted sum of chi-squares, whose scale is known to `df`, exceeds the statistic.

    The sum's law is matched in three moments (Pearson 1959).
    """
    from scipy.special import fdtrc

    statistic, weights = statistic / weights.max(), weights / weights.max()
    first, second, third = (float(np.sum(weights**power)) for power in (1, 2, 3))
    count = second**3 / third**2
    return float(fdtrc(count, df, max(1 + (statistic - first) / np.sqrt(second * count), 0)))
