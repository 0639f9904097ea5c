"""A floor under the sandwich for small groups, where the residuals are so skewed that a few rows hold the noise.

A group that happens to lack such a row has both a low mean and a low scatter, so it passes for a sure effect. Residuals
of skewness γ behave like counts with one event in γ² rows, and a group with few of those borrows the pooled variance,
unless it is quieter than bad luck could make it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyak.inference.bread import Bread
from polyak.inference.leverage import FEW_EVENTS, Meat
from polyak.inference.sums import Skew
from polyak.objective.centring import Centring

SAMPLE_ROWS = 20_000  # that show the bulk of the residuals
_MILD_SKEW = 2  # squared. The floor begins there, and is whole from twice that, which is an exponential's.
_FLOOR = 0.5  # of the pooled variance; lucky groups keep a larger one, so with more a joint test would never reject
_MOST_MISSED = 7  # large rows that a group can lack by chance, once in a thousand times
_FAINT_BULK = 0.05  # of the pooled variance, which the fitted means alone may give to rows with equal targets
_RARE = 0.1  # a share of the rows; a normal column's coefficient has the degrees of freedom of a third
_WHOLE = 0.25  # how far the jackknife can part two sums over clusters that would be equal
_SAME_SUMS = 1e-5  # the relative rounding of float32 products
_RAISED = ", raised for small groups as the noise is skewed"


class SmallGroups(NamedTuple):
    """Combinations of the centred columns, each of which is large in only a few rows."""

    directions: np.ndarray  # [parameter, group]
    shares: np.ndarray  # of the rows, of the curvature and of `Sums.expected`, as [kind, group]


def is_skewed(skew: Skew) -> bool:
    return skew.rows_an_event > _MILD_SKEW


def of_clusters(skew: Skew, totals: np.ndarray) -> Skew:
    """Take each cluster for one row. A group's share of them is about its share of the rows."""
    return skew._replace(observations=len(totals), squares=float(totals @ totals), cubes=float(totals**2 @ totals))


def flags_in(hessian: np.ndarray, centring: Centring) -> np.ndarray:
    """Return the direction of the lesser side of each flag, a column whose square sums to the same as it does."""
    centre, total = centring.centre, hessian[0, 0]
    sums = hessian[0, 1:] + centre * total
    squares = hessian.diagonal()[1:] + centre * (hessian[0, 1:] + sums)
    is_flag = (np.abs(squares - sums) <= _SAME_SUMS * sums) & (sums > 0) & (sums < (1 - _SAME_SUMS) * total)
    columns = np.flatnonzero(is_flag)
    signs = np.where(sums[columns] > total / 2, -1.0, 1.0)
    flags = np.zeros((len(hessian), len(columns)))
    flags[columns + 1, np.arange(len(columns))], flags[0] = signs, signs * centre[columns] + (signs < 0)
    return flags


@dataclass(frozen=True)
class SkewFloor:
    plain: np.ndarray  # the Hessian, before any levels were partialled out
    centring: Centring
    is_precise: bool  # whether the weights are precisions
    skew: Skew
    pulls: np.ndarray  # the weighted slopes of a sample of the rows, or the sum of each cluster's
    copies: np.ndarray
    is_of_clusters: bool = False

    def under(self, meat: Meat, hessian: np.ndarray, bread: Bread) -> Meat:
        """Return the meat with its floor, and say so if that raises it. With clusters, its df do not count rows."""
        if not isinstance(meat.matrix, np.ndarray):
            return meat
        added = self._shortfall(hessian, meat.matrix, bread.response, np.inf if meat.kind == "cluster" else meat.df)
        description = meat.description.removesuffix(_RAISED) + _RAISED if added.any() else meat.description
        return meat._replace(matrix=meat.matrix + added, description=description)

    def _shortfall(self, hessian: np.ndarray, meat: np.ndarray, response: np.ndarray, df: Any) -> np.ndarray:
        """For each group that falls short, add as if one more row lay at its mean."""
        directions, (rows, curvatures, expected) = self._groups(response, df)
        means, size = hessian @ directions, self.skew.observations
        left = np.vecdot(directions.T, means.T)
        own = np.vecdot(directions.T, directions.T @ meat)
        pooled = left * self.skew.squares / self.plain[0, 0] * (1 if self.is_precise else expected / curvatures)
        events, stiffness = rows * size / self.skew.rows_an_event, curvatures / rows
        heights = min(self.skew.rows_an_event / _MILD_SKEW - 1, 1) * np.clip(FEW_EVENTS / events - 1, 0, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            unlucky = self._bulk(rows * size) - _FAINT_BULK
            scales = np.where(unlucky > 0, np.clip(np.fmax(own / pooled * stiffness / unlucky, 1 / events), 0, 1), 1)
        # Counts are less overdispersed where they are small, which a low curvature for each row shows.
        wanted = _FLOOR * heights * np.minimum(scales, np.sqrt(np.minimum(stiffness, 1))) * pooled - own
        if self.is_of_clusters:  # only a group of whole clusters has their totals for its own; a lone one has none
            wanted *= (np.abs(meat[0] @ directions - own) < _WHOLE * own) & (own > _SAME_SUMS * pooled)
        whole = np.vecdot(directions.T, directions.T @ self.plain)
        short = np.flatnonzero((wanted > 0) & (left > _SAME_SUMS * whole))
        short = short[np.argsort(rows[short], kind="stable")]
        means, wanted = means[:, short] / left[short], wanted[short]
        for k, overlaps in enumerate(means.T @ directions[:, short]):  # what one gains counts for those that hold it
            wanted[k + 1 :] -= max(wanted[k], 0) * overlaps[k + 1 :] ** 2
        return np.asarray((means * np.maximum(wanted, 0)) @ means.T)

    def _groups(self, response: np.ndarray, df: Any) -> SmallGroups:
        """List the flags, and the other coefficients that rest on few rows, such as that of a rare dose."""
        skew, flags = self.skew, flags_in(self.plain, self.centring)
        sizes = np.array([own if np.ndim(own) else self.plain[0] for own in (skew.rows, self.plain[0], skew.expected)])
        shares = np.maximum(sizes @ flags / sizes[:, :1], np.finfo(float).eps)
        # Sampling weights leave the others' shares unknown, and a stream's coefficients are not its columns'.
        if np.shape(df) != flags.shape[:1] or (np.ndim(skew.expected) and not self.is_precise):
            return SmallGroups(flags, shares)
        rows = (df + 1) / skew.observations
        others = (rows < _RARE) & ~np.r_[False, flags[1:].any(axis=1)]
        return SmallGroups(np.c_[flags, response[:, others]], np.c_[shares, np.tile(rows[others], (3, 1))])

    def _bulk(self, rows: np.ndarray) -> np.ndarray:
        """Return the share of the pooled variance that groups of these sizes keep even if they lack their largest."""
        order = np.argsort(np.abs(self.pulls))
        pulls, copies = self.pulls[order], self.copies[order]
        counts, sums, squares = np.cumsum([copies, copies * pulls, copies * pulls**2], axis=1)
        variances = (squares - sums**2 / counts) / counts[-1] * self.skew.observations / self.skew.squares
        kept = np.searchsorted(counts, counts[-1] * (1 - _MOST_MISSED / rows), "right")
        return np.asarray(np.r_[0, variances][kept])
