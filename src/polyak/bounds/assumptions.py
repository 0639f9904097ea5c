"""What is known about a problem: the constants that the theorems are stated in."""

import math
from dataclasses import dataclass
from typing import Any

from polyak.bounds.checks import count, non_negative, positive
from polyak.errors import InputError

MEANINGS = {
    "mu": "strong convexity",
    "L": "smoothness",
    "sigma": "the gradient noise at the optimum",
    "B": "a limit on every gradient's norm",
    "M": "the Lipschitz constant of the Hessian, 0 for least squares",
    "tau": "the fourth moment of the gradient noise",
    "residual": "the gradient noise relative to the curvature",
    "dimension": "the number of parameters",
}
_SETTINGS = ("smooth_samples", "projected", "quantity")


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """These are the constants of a convex objective f = E fₖ with minimiser θ*. `None` means unknown.

    `mu` may be any lower bound on the true constant, and the others any upper bound.

    Attributes:
        delta0: E‖θ₀ − θ*‖².
        mu: f is mu-strongly convex. 0 counts as unknown.
        L: every sampled gradient fₖ' is L-Lipschitz.
        sigma: E‖fₖ'(θ*)‖² ≤ sigma². Defaults to the lesser of `tau` and `B`.
        B: ‖fₖ'(θ)‖ ≤ B always: everywhere, or on the ball if `projected`.
        M: every sampled Hessian fₖ'' is M-Lipschitz.
        tau: E‖fₖ'(θ*)‖⁴ ≤ tau⁴. Defaults to `B`.
        trace: tr(H⁻¹ΣH⁻¹), for the Hessian H and the gradients' covariance Σ at θ*. Defaults to (sigma/mu)².
        w0: E‖θ₀ − θ*‖⁴, for a random start. Leaving it out says that the start is fixed, and then it is delta0².
        residual: Σ ≼ residual²·H. For least squares with noise of one size, it is that noise's standard deviation.
        dimension: the number of parameters.
        gap0: f(θ₀) − f(θ*). No theorem needs it; a bound on the gap is compared with it.
        smooth_samples: False if `L` holds only in mean square, as for least squares with Gaussian features.
        projected: each step ends with a projection on a ball that holds θ₀ and θ*.
        quantity: the error to bound when neither a quantity nor a theorem is named.
    """

    delta0: float
    mu: float | None = None
    L: float | None = None
    sigma: float | None = None
    B: float | None = None
    M: float | None = None
    tau: float | None = None
    trace: float | None = None
    w0: float | None = None
    residual: float | None = None
    dimension: float | None = None
    gap0: float | None = None
    smooth_samples: bool = True
    projected: bool = False
    quantity: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "delta0" or not (value is None or name in _SETTINGS):
                object.__setattr__(self, name, (positive if name == "L" else non_negative)(name, value))
        if self.mu is not None and self.L is not None and self.mu > self.L:
            raise InputError(f"mu = {self.mu:g} exceeds L = {self.L:g}: the least curvature cannot pass the greatest")

    def constants(self, batch: int = 1) -> "Constants":
        """Return the constants of the mean of `batch` independent gradients, with the defaults filled in.

        Averaging shrinks the noise at θ*, which has mean zero. It leaves L, B and M valid.
        """
        batch, mu = count("batch", batch), self.mu or 0.0
        stated = {name: value for name, value in vars(self).items() if value is not None}
        tau = stated.get("tau", stated.get("B", math.inf))
        sigma = stated.get("sigma", min(tau, stated.get("B", math.inf)))
        trace = stated.get("trace", (sigma / mu) * (sigma / mu) if mu else math.inf)
        if 0 < tau < math.inf:
            # Expanding the fourth power of a sum of b such terms leaves at most b·τ⁴ + 3b(b − 1)·σ⁴.
            tau *= ((1 + 3 * (batch - 1) * min(sigma / tau, 1.0) ** 4) / batch**3) ** 0.25
        filled: dict[str, Any] = {"mu": mu, "w0": self.delta0 * self.delta0} | stated
        filled |= {"sigma": sigma / math.sqrt(batch), "tau": tau, "trace": trace / batch}
        filled["residual"] = stated.get("residual", math.inf) / math.sqrt(batch)
        return Constants(**filled, random_start=self.w0 is not None)


@dataclass(frozen=True, kw_only=True)
class Constants:
    """These are `Assumptions` as plain numbers. An unknown one has the value that claims nothing: 0 for mu, else ∞."""

    delta0: float
    mu: float
    L: float = math.inf
    sigma: float
    B: float = math.inf
    M: float = math.inf
    tau: float
    trace: float
    w0: float
    residual: float
    dimension: float = math.inf
    gap0: float = math.inf
    smooth_samples: bool
    projected: bool
    random_start: bool
    quantity: str | None = None

    def knows(self, name: str) -> bool:
        return self.mu > 0 if name == "mu" else math.isfinite(getattr(self, name))

    @property
    def stationary_noise(self) -> float:
        """On a quadratic, steps of at most γ keep the iterates' variance below γ/(2 − γL) times this."""
        relative = self.residual * self.residual * self.dimension if self.knows("dimension") else math.inf
        return min(relative, self.sigma * self.sigma / self.mu if self.mu else math.inf)
