"""How coarsely each column was rounded. A table is held in float64 whatever it was, so the values must tell."""

import numpy as np

from polyak.objective.design import Design
from polyak.objective.rows import DesignRows

_SAMPLE_ROWS = 200  # enough to show how many digits a column keeps
# Whole numbers are taken as they stand. So are halves, quarters and eighths, short of float32's last four bits.
_EXACT_STEP, _LAST_BITS = 1 / 8, 2.0**-20


def stored_values(design: Design) -> np.ndarray:
    """Return a few rows as [row, 1 + column], without the centring, which would change their digits."""
    return DesignRows.uncentred(design.sample(_SAMPLE_ROWS).block).dense()


def rounding_steps(values: np.ndarray) -> np.ndarray:
    """Return the worth of each column's last bit that is set, or 0 if all its values are taken as exact.

    It is that of a value at the column's root mean square, since the large values bring most of the rounding.
    """
    fractions, exponents = np.frexp(values)
    digits = np.ldexp(fractions, 53).astype(np.int64)
    steps = np.ldexp((digits & -digits).astype(float), exponents - 53)
    is_rounded = (steps > 0) & (steps < np.clip(_LAST_BITS * np.abs(values), _EXACT_STEP, 1))
    shares = np.ma.median(steps / np.ma.masked_array(np.abs(values), ~is_rounded), axis=0)
    return np.ma.filled(shares, 0.0) * np.hypot.reduce(values, axis=0) / np.sqrt(len(values))
