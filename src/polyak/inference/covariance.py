"""From sums over the rows to error bars, leaving out every interval that would not hold."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyak.inference.error_bars import Cause, ErrorBars
from polyak.inference.inverse import Inverse
from polyak.inference.leverage import Influence, Leverage
from polyak.inference.sums import Scorer, Sums
from polyak.solvers.monitor import Solution

PRIOR_SHARE = 0.05  # of a variance that a ridge may supply
RIDGE_BIAS = 0.3  # in standard errors; a 95% interval then covers 94%
_FAR_ALONE, _FAR_TOGETHER = 0.75, 0.5  # distances from the optimum in standard errors: of one, and the root mean square
UNCONVERGED = "the fit stopped too far from the optimum; allow more passes or a smaller tol"


class Middle(NamedTuple):
    """The covariance in whitened coordinates, or a number if it is a multiple of the identity."""

    kind: str
    description: str
    matrix: np.ndarray | float
    freedom: np.ndarray | float = np.inf
    unsupported: np.ndarray | bool = False  # parameters that rest on one row or cluster


@dataclass
class Evidence:
    """What the rows say at theta. Vectors run over the flattened parameters, less softmax's first class."""

    scorer: Scorer
    sums: Sums
    inverse: Inverse
    ridge: np.ndarray  # in the units of the sums
    rounding: float = 0.0  # a dispersion for rounding error, or a perfect fit would find it significant

    def why_too_few(self, kind: str) -> str | None:
        """Why the rows are too few for so many parameters, if they are."""
        count, rank, loss = self.sums.count, self.inverse.rank, self.scorer.loss
        columns = rank / self.scorer.outputs
        scarce = f"{count:,.0f} observations are too few for {rank:,} parameters"
        if count <= columns or not rank or (loss.classifies and columns > 10 and count < 8 * columns):
            return scarce
        if kind != "classical" and count < 2 * columns:
            return f'{scarce} without assuming a model of the noise, as inference="classical" does'
        return None

    def whiten(self, products: np.ndarray) -> np.ndarray:
        return self.inverse.root.T @ products @ self.inverse.root

    def classical(self) -> Middle:
        sums = self.sums
        if self.scorer.loss.unit_dispersion:
            return Middle("classical", "classical (inverse information)", 1.0)
        freedom = sums.count - self.inverse.rank
        dispersion = sums.pearson / sums.information * sums.count / freedom
        return Middle("classical", f"classical (inverse information, dispersion {dispersion:.5g})", dispersion, freedom)

    def sandwich(self, kind: str, leverage: Leverage, influence: Influence) -> Middle:
        freedom, plain = leverage.freedom(self.sums, influence), self.sums.products
        if kind == "hc0":
            matrix = influence.products if plain is None else self.whiten(plain)
            return Middle(kind, "HC0 (sandwich, uncorrected)", matrix, np.inf, freedom < 1e-4)
        matrix = influence.products if plain is None else leverage.inflation * plain + influence.products
        matrix = matrix if self.inverse.from_rows else self.whiten(matrix)
        return Middle(kind, "robust (sandwich, HC2)", matrix, np.maximum(freedom, 1), freedom < 0.5)

    def error_bars(self, middle: Middle, aliased: np.ndarray, separated: np.ndarray) -> ErrorBars | str:
        """`aliased` and `separated` are shaped like theta. Convergence is checked if the sums hold the gradient."""
        inverse, theta = self.inverse, self.scorer.theta
        if isinstance(middle.matrix, np.ndarray):
            middle.matrix.flat[:: inverse.rank + 1] += self.rounding
            variances = np.vecdot(inverse.plain_root @ middle.matrix, inverse.plain_root)
            matrix, trace = inverse.root @ middle.matrix @ inverse.root.T, middle.matrix.trace()
        else:
            scale = middle.matrix + self.rounding
            variances, matrix = scale * inverse.diagonal, scale * (inverse.root @ inverse.root.T)
            trace = scale * inverse.rank
        if not (np.isfinite(matrix).all() and np.isfinite(variances).all()):
            return "the covariance overflows; rescale the data"
        fixed = theta.size - len(matrix)
        bars = ErrorBars(
            kind=middle.kind,
            description=middle.description,
            stderr=self._shaped(np.sqrt(np.maximum(variances, 0)), 0.0),
            freedom=self._shaped(middle.freedom, np.inf),
            causes=np.zeros(theta.shape, np.uint8),
            matrix=np.pad(matrix, (fixed, 0)) if fixed else matrix,
            shift=np.array(self.scorer.shift),
            noise=max(float(trace), 0.0) / (2 * self.sums.weight),
        )
        bars.withhold(aliased, Cause.ALIASED)
        bars.withhold(separated, Cause.SEPARATED)
        pull = self.ridge * theta.ravel()[fixed:]
        if self.ridge.any():
            bias = self._shaped(np.abs(pull @ inverse.response), 0.0)
            bars.withhold(self._leans_on(self.ridge) | (bias > RIDGE_BIAS * bars.stderr), Cause.SHRUNK)
        bars.withhold(self._leans_on(inverse.prior) | self._shaped(inverse.unseen, False), Cause.UNDETERMINED)
        lone = Cause.ONE_CLUSTER if middle.kind == "cluster" else Cause.ONE_ROW
        bars.withhold(self._shaped(middle.unsupported, False), lone)
        if self.sums.gradient is None:
            return bars

        steps = self._shaped(inverse.plain_root @ ((self.sums.gradient + pull) @ inverse.root), 0.0)
        distances = np.divide(np.abs(steps), bars.stderr, out=np.zeros(theta.shape), where=bars.stderr > 0)
        # The median stands in for the root mean square, so that one stray coefficient does not spoil the table.
        if (bars.stderr > 0).any() and np.median(distances[bars.stderr > 0]) > 0.6745 * _FAR_TOGETHER:
            return UNCONVERGED
        bars.withhold(distances > _FAR_ALONE, Cause.UNCONVERGED)
        return bars

    def _leans_on(self, prior: np.ndarray) -> np.ndarray:
        """The parameters that owe more than a little of their precision to this addition to the Hessian."""
        owed = prior @ self.inverse.response**2 if prior.any() else 0.0
        return self._shaped(owed > PRIOR_SHARE * self.inverse.diagonal, False)

    def _shaped(self, values: np.ndarray | float, first_class: float) -> np.ndarray:
        out = np.full(self.scorer.theta.shape, first_class)
        out.reshape(-1)[-len(self.ridge) :] = values
        return out


def estimated(array: np.ndarray) -> np.ndarray:
    """Something shaped like theta, flattened, without softmax's first class."""
    return array[len(array) > 1 :].ravel()


def is_too_far(solution: Solution, noise: float) -> bool:
    """The gap over the sampling noise is the mean squared distance from the optimum, in standard errors."""
    return solution.objective * solution.gap / (1 + solution.gap) > _FAR_TOGETHER**2 * noise
