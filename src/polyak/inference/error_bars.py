"""The sampling error of a model's parameters, as it is kept and saved."""

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

import numpy as np

from polyak.errors import InputError, check_level
from polyak.solvers.textbook import scaling

KINDS = ("robust", "hc0", "classical", "cluster", "random_scaling")


class Cause(IntEnum):
    """Why a parameter has no interval. Where several apply, the first is given."""

    ALIASED = 1
    SEPARATED = 2
    SHRUNK = 3
    UNDETERMINED = 4
    ONE_ROW = 5
    ONE_CLUSTER = 6
    RARE = 7
    UNCONVERGED = 8
    DRIFTING = 9

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Cause.ALIASED: "earlier columns determine it, so it is held at zero",
    Cause.SEPARATED: "its optimum is infinite",
    Cause.SHRUNK: "the ridge moves it too far for an interval around it to cover the truth",
    Cause.UNDETERMINED: "the rows do not tell it apart from the other coefficients",
    Cause.ONE_ROW: "it rests on one row, whose noise cannot be measured",
    Cause.ONE_CLUSTER: "it rests on one cluster, whose noise cannot be measured",
    Cause.RARE: "too few of the rows that were examined bear on it; robust error bars with more passes may serve",
    Cause.UNCONVERGED: "the fit stopped too far from its optimum; allow more passes or a smaller tol",
    Cause.DRIFTING: "it had not settled by the end of the pass; it needs more rows or a larger step",
}


@dataclass(kw_only=True, repr=False, eq=False)
class ErrorBars:
    """`stderr`, `freedom` and `causes` are shaped like theta. Random scaling has no `matrix` or `shift`."""

    kind: str
    description: str  # the covariance by name
    stderr: np.ndarray  # 0 if fixed by construction, NaN if withheld
    freedom: np.ndarray  # of Student's t; infinite for the normal
    causes: np.ndarray  # a `Cause`, or 0
    # The covariance of the flattened theta for the columns (1, x − shift), in which predictions keep their digits.
    matrix: np.ndarray = field(default_factory=lambda: np.empty(0))
    shift: np.ndarray = field(default_factory=lambda: np.empty(0))
    noise: float | None = None  # how far above f* sampling alone puts the objective of the true parameters

    def withhold(self, parameters: np.ndarray, cause: Cause) -> None:
        fresh = parameters & (self.causes == 0)
        self.causes[fresh], self.stderr[fresh] = cause, np.nan

    def critical(self, level: float, freedom: np.ndarray) -> np.ndarray:
        """The half-width of an interval at this level, in standard errors."""
        check_level(level)
        if self.kind == "random_scaling":
            return np.full(np.shape(freedom), scaling.critical_value(level))
        from scipy.special import stdtrit

        return -stdtrit(np.minimum(freedom, 1e12), (1 - level) / 2)

    def p_values(self, ratios: np.ndarray, freedom: np.ndarray) -> np.ndarray:
        """Two-sided, for estimates that lie these numbers of standard errors from zero."""
        if self.kind == "random_scaling":
            return scaling.tail_chance(ratios)
        from scipy.special import stdtr

        return 2 * stdtr(np.minimum(freedom, 1e12), -np.abs(ratios))

    def covariance(self) -> np.ndarray:
        """Of the flattened theta, in the data's own units."""
        matrix = uncentred(uncentred(self.matrix, self.shift).T, self.shift)
        matrix = (matrix + matrix.T) / 2
        np.fill_diagonal(matrix, self.stderr.ravel() ** 2)
        withheld = self.causes.ravel() > 0
        matrix[withheld] = matrix[:, withheld] = np.nan
        return matrix

    def to_state(self) -> dict[str, Any]:
        """JSON values and NumPy arrays only."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @classmethod
    def from_state(cls, state: Any) -> "ErrorBars":
        if not isinstance(state, dict) or state.keys() != {entry.name for entry in fields(cls)}:
            raise InputError("the saved error bars lack some fields, or have unknown ones")
        bars = cls(**state)
        if not bars._is_sound():
            raise InputError("the saved error bars are damaged")
        return bars

    def _is_sound(self) -> bool:
        numbers = self.stderr, self.freedom, self.matrix, self.shift
        if not (
            all(isinstance(text, str) for text in (self.kind, self.description))
            and self.kind in KINDS
            and (self.noise is None or (isinstance(self.noise, int | float) and 0 <= self.noise < np.inf))
            and all(isinstance(array, np.ndarray) for array in (*numbers, self.causes))
            and all(array.dtype == np.float64 for array in numbers)
            and self.causes.dtype == np.uint8
        ):
            return False
        if not (self.stderr.ndim == 2 and self.stderr.shape == self.freedom.shape == self.causes.shape):
            return False
        expected = (self.stderr.size, self.stderr.size), (self.stderr.shape[1] - 1,)
        return (self.matrix.shape, self.shift.shape) == (
            ((0,), (0,)) if self.kind == "random_scaling" else expected
        ) and bool(
            (self.causes <= max(Cause)).all()
            and (self.freedom > 0).all()
            and ((self.stderr >= 0) == (self.causes == 0)).all()
            and np.isfinite(self.matrix).all()
        )


def uncentred(matrix: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Rows that belong to the parameters of (1, x − shift), restated for those of (1, x). Only intercepts change."""
    parts = matrix.reshape(len(matrix) // (len(shift) + 1), len(shift) + 1, -1).copy()
    parts[:, 0] -= shift @ parts[:, 1:]
    return parts.reshape(matrix.shape)
