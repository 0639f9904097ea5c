"""What a ridge on levels does to the narrow coefficients beside them, and what is known of the levels.

The ridge is a prior, under which a level's effect has nothing to do with its rows' other columns. Where that holds, the
prior's spread only widens those columns' intervals. Where it does not, their coefficients take up part of the effects.
"""

from typing import NamedTuple

import numpy as np

from polyak.inference.error_bars import NORMAL_DF
from polyak.inference.priors import unshrinking, weighted_tail
from polyak.inference.sums import TINY
from polyak.objective.penalty import QuadraticBlock, Shrinkage
from polyak.solvers.wide.system import WideSystem

_FALSE_ALARMS = 0.05  # how often chance alone may pass for a move
_HARMFUL = 0.5  # standard errors, at which a 95% interval still covers 92%
_SOLVER_ERROR = 0.1  # standard errors, within which the rows' pull on a coefficient is no more than the fit left undone
_CONSTANT = 1e-9  # the share of a column's squares that lies within levels, under which it is only rounding
_RANGE, _HALVINGS = 30.0, 16  # of the search for the logarithm of the most information that a level can have
_FEWEST_EXTRA = 0.5  # levels that a finer term is taken to add for each of a coarser one


class ShrunkTerm(NamedTuple):
    """A shrunk term at the optimum. All is in the units of the mean loss."""

    prior: Shrinkage
    ridge: float
    levels: np.ndarray
    curvatures: np.ndarray
    projection: np.ndarray  # each narrow column's regression on the levels, as [level, 1 + column]
    beside: tuple[Shrinkage, ...]  # all such terms of the model
    residual_df: float  # of the noise

    @classmethod
    def all_of(cls, system: WideSystem, theta: np.ndarray) -> list["ShrunkTerm"]:
        penalty, size, diagonal = system.problem.penalty, system.layout.narrow, system.diagonal
        spans = (slice(term.parameters.start - size, term.parameters.stop - size) for term in penalty.shrunk)
        left = max(system.problem.design.size - sum(term.df for term in penalty.shrunk), 1.0)
        left = np.inf if system.problem.loss.unit_dispersion else left
        return [
            cls(term, ridge, theta[0, term.parameters], diagonal[span], system.projection[span], penalty.shrunk, left)
            for term, ridge, span in zip(penalty.shrunk, penalty.ridges, spans, strict=True)
        ]

    @property
    def trusts(self) -> np.ndarray:
        """The share of its own rows' mean that each level keeps."""
        return self.curvatures / (self.curvatures + self.ridge)

    def spread(self) -> np.ndarray:
        """What the prior adds to the meat, if the levels are independent."""
        return self.prior.noise * self.ridge * self.projection.T @ self.projection

    def describe(self) -> tuple[np.ndarray, float]:
        """Return each level's standard error, and the p-value of a test that there are no effects at all."""
        kept = self._kept_shares()
        return np.sqrt(self.prior.noise / (kept * self.curvatures + self.ridge)), self._p_value(kept)

    def _p_value(self, kept: np.ndarray) -> float:
        """Compare the levels' squares with what noise alone would give, which is trust·(1 − trust) for each.

        The noise is that of the rows and of any finer term, and both are estimated. In a balanced design this is the F
        test of an analysis of variance.
        """
        information = kept * self.curvatures
        weights = information * self.ridge / (information + self.ridge) ** 2
        if not weights.any():
            return np.nan
        taken = 1 - np.average(kept, weights=weights)
        # A variance is known to df²/levels degrees of freedom, and that of a nested term to at least its extra levels.
        counts = [(term.parameters.stop - term.parameters.start, max(term.df, TINY)) for term in self.beside]
        doubts = [(taken / df) ** 2 * count for count, df in counts if count > len(self.levels)]
        doubt = min(min(doubts, default=0.0), 1 / (_FEWEST_EXTRA * len(self.levels))) + 1 / self.residual_df
        statistic = self.ridge * float(self.levels @ self.levels) / self.prior.noise
        return weighted_tail(statistic, weights, 1 / max(doubt, 1 / NORMAL_DF))

    def _kept_shares(self) -> np.ndarray:
        """The share of each level's curvature that other terms leave it, such that its degrees of freedom come out.

        They are taken to add one variance to every level's mean, since more rows do not average their effects away.
        """
        low, high = np.log(self.ridge) + np.array([-_RANGE, _RANGE])
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            kept = 1 / (1 + self.curvatures * np.exp(-middle))
            information = kept * self.curvatures
            low, high = (
                (middle, high) if np.sum(information / (information + self.ridge)) < self.prior.df else (low, middle)
            )
        return kept


class Moved(NamedTuple):
    perhaps: np.ndarray  # with each coefficient tested alone
    clearly: np.ndarray  # allowing for how many were tested


def _between_levels(terms: list[ShrunkTerm], system: WideSystem) -> tuple[np.ndarray, np.ndarray]:
    """Return the score of the absorbed model, and the part of the narrow Hessian that absorbing would take away.

    Undoing each term's shrinkage separately is exact for one term and near enough for several, except for a column that
    is constant within some term's levels. Chance cannot move that one, so any error would pass for a bias.
    """
    size = system.layout.narrow
    score, between = np.zeros(size), np.zeros((size, size))
    for term in terms:
        pulls = term.ridge / np.maximum(term.trusts, 1e-300) * (term.curvatures > 0)
        score += (pulls * term.levels) @ term.projection
        between += (term.projection.T * pulls) @ term.projection
    for term in terms if len(system.layout.spans) > 1 else ():
        means = system.level_means(slice(term.prior.parameters.start - size, term.prior.parameters.stop - size))
        constant = term.curvatures @ means**2 > (1 - _CONSTANT) * system.hessian.diagonal()
        pulls = term.ridge * means[:, constant].T
        score[constant], between[constant] = pulls @ term.levels, pulls @ term.projection
        between[:, constant] = between[constant].T
    return score, between


def moved_by_shrinking(
    terms: list[ShrunkTerm], system: WideSystem, free: np.ndarray, stderr: np.ndarray, excused: np.ndarray
) -> Moved:
    """Mark the narrow coefficients that absorbing the levels would move, both beyond chance and far enough to matter.

    This is Hausman's test in its score form, which needs no second fit. The score of the absorbed model is the levels'
    pull, summed with their means of each column. `stderr` are those of the coefficients, and `excused` how far
    absorbing would move each even if the levels were unrelated to it.
    """
    size, factor, centring = len(free), system.factor(free), system.layout.centring
    (score, between), inverse = _between_levels(terms, system), np.zeros((size, size))
    inverse[np.ix_(factor.live, factor.live)] = factor.inverse(factor.live)
    response = centring.uncentred(inverse).T  # of each reported coefficient, to a pull on the centred ones
    variances = np.maximum(centring.uncentred(response).diagonal(), 1e-300)
    weighted = response @ between
    # These are the shares of each variance that the comparisons between levels bring, and that the move itself has.
    share = np.clip(np.vecdot(weighted, response) / variances, 0, 1 - 1e-9)
    chance = np.maximum(share - np.vecdot(weighted @ inverse, weighted) / variances, 1e-300)
    with np.errstate(all="ignore"):
        moves = (np.abs(response @ score) - excused * (1 - share)) / stderr
    return _verdict(moves, moves > np.maximum(_HARMFUL * (1 - share), _SOLVER_ERROR), chance, free, np.inf)


def moved_by_blocks(
    blocks: list[QuadraticBlock],
    weight: float,
    theta: np.ndarray,
    bread: np.ndarray,
    free: np.ndarray,
    stderr: np.ndarray,
    excused: np.ndarray,
) -> Moved:
    """Do the same for levels that are few enough to be in `bread`, a root of the summed loss's inverse Hessian."""
    levels, effects = (
        np.concatenate([np.sqrt(weight * block.strength) * whole[block.parameters] for block in blocks])
        for whole in (bread, theta)
    )
    gain = unshrinking(bread, levels)
    with np.errstate(all="ignore"):
        chance = np.vecdot(gain @ levels, bread) / np.vecdot(bread, bread)
        moves = (np.abs(gain @ effects) - excused) / stderr
    df = min(len(block.shape) for block in blocks) - 1  # to which the levels' deviation is known
    return _verdict(moves, free & (moves > _HARMFUL), np.maximum(chance, 0), free, df)


def _verdict(moves: np.ndarray, matters: np.ndarray, chance: np.ndarray, free: np.ndarray, df: float) -> Moved:
    """The moves are in standard errors, and `chance` is their variance."""
    from scipy.special import stdtrit

    limits = (-stdtrit(df, _FALSE_ALARMS / 2 / tests) * np.sqrt(chance) for tests in (1, max(int(free[1:].sum()), 1)))
    return Moved(*(matters & (moves > limit) for limit in limits))
