"""The sampling error of a model's parameters, as it is kept and saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from polyak.errors import InputError, check_level
from polyak.solvers.textbook import scaling

KINDS = ("robust", "hc0", "classical", "cluster", "random_scaling")
LEAST_DF = 0.01  # fewer mean that part of an estimate rests on one row or cluster, which leaves no residual
_CANCELLED = 1e-6  # a sum that is this small beside its terms counts as zero
NORMAL_DF = 1e12  # SciPy's t takes no infinite df
_MATRICES = "root", "null", "bread", "scarcity", "crowding"
_no_matrix = partial(np.empty, (0, 0))

Product = Callable[[np.ndarray], np.ndarray]  # of some contrasts with a matrix that has a row for each parameter


def squared_lengths(product: Product, matrix: np.ndarray) -> np.ndarray:
    products = product(matrix)
    return np.asarray(np.vecdot(products, products))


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
    ABSORBED = 10
    SMALL_GROUPS = 11

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


# A parameter that lacks an interval for one of these reasons takes it from every contrast that involves it.
_SPOILING = Cause.SHRUNK, Cause.RARE, Cause.UNCONVERGED, Cause.ABSORBED, Cause.SMALL_GROUPS


@dataclass(frozen=True)
class Identified:
    """How the parameters that were fitted stand to those that are reported. Both are uncentred here."""

    basis: np.ndarray | None = None  # reported theta = fitted theta @ basis.T
    # Directions of the reported theta that the rows do not determine, as [direction, output, 1 + column].
    null: Mapping[Cause, np.ndarray] = field(default_factory=dict)


@dataclass(kw_only=True, repr=False, eq=False)
class ErrorBars:
    """`stderr`, `df` and `causes` are shaped like theta. The matrices have a row for each entry of theta, or are empty.

    They are square roots, so the variance of a contrast c is the squared length ‖c·root‖². That keeps twice the digits
    of cᵀ·covariance·c when columns are nearly dependent. Random scaling has none of them.
    """

    kind: str
    description: str  # the covariance by name
    stderr: np.ndarray  # 0 if fixed by construction, NaN if withheld
    df: np.ndarray  # of Student's t; infinite for the normal
    causes: np.ndarray  # a `Cause`, or 0
    root: np.ndarray = field(default_factory=_no_matrix)  # of the covariance
    null: np.ndarray = field(default_factory=_no_matrix)  # its columns are directions that are not determined
    # A contrast has about ‖c·bread‖²/‖c·scarcity‖² df, but no more than `most_df`. See `leverage.py`.
    bread: np.ndarray = field(default_factory=_no_matrix)
    scarcity: np.ndarray = field(default_factory=_no_matrix)
    crowding: np.ndarray = field(default_factory=_no_matrix)  # for `joint_df`; only the cluster jackknife gives it
    most_df: float = NORMAL_DF
    block_p: np.ndarray = field(default_factory=partial(np.empty, 0))  # the test of each term that has a prior
    noise: float | None = None  # how far above f* sampling alone puts the objective of the true parameters

    @property
    def stand_alone(self) -> np.ndarray:
        """Mark the parameters that have a standard error and no covariances, as the levels of a wide re() do."""
        return (self.stderr.ravel() > 0) & ~self.root.any(axis=1) if len(self.root) else np.zeros(self.df.size, bool)

    def withhold(self, parameters: np.ndarray, cause: Cause) -> None:
        fresh = parameters.reshape(self.causes.shape) & (self.causes == 0)
        self.causes[fresh], self.stderr[fresh] = cause, np.nan

    def of_contrasts(
        self, product: Product, magnitude: Product, squares: Product | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the standard errors and df of some contrasts. The df are NaN for those that the data does not support.

        `magnitude` is `product` for the contrasts' absolute values, and `squares` a quicker way to its squared lengths.
        A contrast may be well supported although its coefficients are not, as is the difference between two common
        levels when the reference level is rare.
        """
        biased = np.isin(self.causes, _SPOILING).reshape(-1, 1) | self.stand_alone[:, None]
        squares = squares or partial(squared_lengths, product)
        variances = squares(self.root)
        df = np.full(variances.shape, self.most_df, float)
        if biased.any():
            df[magnitude(1.0 * biased)[..., 0] > 0] = np.nan
        if self.null.size:
            df[(np.abs(product(self.null)) > _CANCELLED * magnitude(np.abs(self.null))).any(axis=-1)] = np.nan
        if self.scarcity.size:
            whole, scarce = squares(self.bread), squares(self.scarcity)
            df = np.minimum(df, np.divide(whole, scarce, out=df.copy(), where=scarce * self.most_df > whole))
        return np.sqrt(variances), np.where(df < LEAST_DF, np.nan, np.maximum(df, 1))

    def joint_df(self, contrasts: np.ndarray) -> float:
        """Bound from below the df in Hotelling's factor, for two or more independent contrasts. See `jackknife.py`."""
        if not self.crowding.size:
            return self.most_df
        triangle = np.linalg.qr((contrasts @ self.bread).T).R
        noise = np.square(np.linalg.solve(triangle.T, contrasts @ self.crowding)).sum()
        pairs = len(contrasts) * (len(contrasts) - 1)
        return float(pairs / max(noise, pairs / self.most_df))

    def critical(self, level: float, df: np.ndarray) -> np.ndarray:
        """The half-width of an interval at this level, in standard errors."""
        check_level(level)
        if self.kind == "random_scaling":
            return np.full(np.shape(df), scaling.critical_value(level))
        from scipy.special import stdtrit

        distinct, places = np.unique(np.minimum(df, NORMAL_DF), return_inverse=True)  # the quantile is slow
        return -stdtrit(distinct, (1 - level) / 2)[places]

    def p_values(self, ratios: np.ndarray, df: np.ndarray) -> np.ndarray:
        """Two-sided p-values, for estimates that lie these numbers of standard errors from zero."""
        if self.kind == "random_scaling":
            return scaling.tail_chance(ratios)
        from scipy.special import stdtr

        return 2 * stdtr(np.minimum(df, NORMAL_DF), -np.abs(ratios))

    def covariance(self, parameters: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The covariance of these entries of the flattened theta, with NaN for those that have no interval."""
        unknown = (self.causes.ravel() > 0) | self.stand_alone
        root = np.where(unknown[parameters, None], np.nan, self.root[parameters])
        return root @ root.T

    def to_state(self) -> dict[str, Any]:
        """Return the fields as JSON values and NumPy arrays. The matrices lose their zeros for absorbed levels."""
        state = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        return state | {name: state[name][: self._unabsorbed] for name in _MATRICES}

    def padded(self) -> "ErrorBars":
        """Give the matrices a row of zeros for each last parameter that they lack. Unwritten pages cost no memory."""
        for name in _MATRICES:
            if 0 < len(matrix := getattr(self, name)) < self.stderr.size:
                setattr(self, name, np.zeros((self.stderr.size, matrix.shape[1])))
                getattr(self, name)[: len(matrix)] = matrix
        return self

    @classmethod
    def from_state(cls, state: Any) -> "ErrorBars":
        if not isinstance(state, dict) or state.keys() != {entry.name for entry in fields(cls)}:
            raise InputError("the saved error bars lack some fields, or have unknown ones")
        bars = cls(**state)
        if not bars._is_sound():
            raise InputError("the saved error bars are damaged")
        return bars.padded()

    @property
    def _unabsorbed(self) -> int:
        """Absorbed levels come last. The intercept before them all may have their cause."""
        return int(self.causes.size - np.count_nonzero(self.causes.ravel()[1:] == Cause.ABSORBED))

    def _is_sound(self) -> bool:
        matrices = [getattr(self, name) for name in _MATRICES]
        return bool(
            self.kind in KINDS
            and isinstance(self.description, str)
            and all(isinstance(x, int | float) and 0 <= x < np.inf for x in (self.most_df, self.noise or 0))
            and all(array.dtype == np.float64 and array.ndim == 2 for array in (self.stderr, self.df, *matrices))
            and self.causes.dtype == np.uint8
            and self.stderr.shape == self.df.shape == self.causes.shape
            and all(len(matrix) in (0, self._unabsorbed) and np.isfinite(matrix).all() for matrix in matrices)
            and (self.kind == "random_scaling") == (not len(self.root))
            and len(self.bread) == max(len(self.scarcity), len(self.crowding))
            and (self.causes <= max(Cause)).all()
            and (self.df > 0).all()
            and ((self.stderr >= 0) == (self.causes == 0)).all()
        )
