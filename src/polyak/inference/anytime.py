"""Confidence sequences: intervals that hold for all sample sizes at once, and so however often one looks.

A value is left out once Student's likelihood ratio against it, averaged over normal alternatives, reaches
1/(1 − level). That average is a martingale, so by Ville's inequality it ever does so for the truth with at most that
chance. With a sandwich in place of the classical variance this holds as the ordinary intervals do: in large samples.
"""

import numpy as np

from polyak.errors import InputError
from polyak.inference.error_bars import ErrorBars

# What the alternatives' prior is worth. A 95% interval is then within twice the fixed one from 50 to 500,000 df.
_PRIOR_OBSERVATIONS = 50


def anytime_critical(bars: ErrorBars, level: float, observations: float) -> np.ndarray:
    """Return each parameter's half-width in standard errors, which is infinite while too few rows bear on it.

    Its df stand for the size of its sample, since they count the rows or clusters that its variance rests on.
    """
    if bars.kind == "random_scaling":
        raise InputError('anytime intervals need a covariance, which inference="random_scaling" does not give')
    df = np.minimum(bars.df, observations)
    prior_share = _PRIOR_OBSERVATIONS / (_PRIOR_OBSERVATIONS + df)
    growth = np.expm1(-np.log((1 - level) ** 2 * prior_share) / (df + 1))
    with np.errstate(divide="ignore"):
        return np.sqrt(df * growth / np.maximum(1 - prior_share * (1 + growth), 0))
