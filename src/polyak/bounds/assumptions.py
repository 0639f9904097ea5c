"""What is known about a problem: the constants that the theorems are stated in."""

import math
from dataclasses import dataclass, replace

from polyak.bounds.checks import count, non_negative, positive
from polyak.errors import InputError

MEANINGS = {
    "mu": "strong convexity",
    "L": "smoothness",
    "sigma": "the gradient noise at the optimum",
    "B": "a limit on every gradient's norm",
    "M": "the Lipschitz constant of the Hessian, 0 for least squares",
    "tau": "the fourth moment of the gradient noise",
}


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """Constants of a convex objective f = E fₖ with minimiser θ*. `None` means unknown.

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
        w0: E‖θ₀ − θ*‖⁴. Defaults to delta0², which is right unless the start is random.
        smooth_samples: False if `L` holds only in mean square, as for least squares with Gaussian features.
        projected: each step ends with a projection on a ball that holds θ₀ and θ*.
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
    smooth_samples: bool = True
    projected: bool = False

    def __post_init__(self) -> None:
        for name in ("delta0", "mu", "L", "sigma", "B", "M", "tau", "trace", "w0"):
            value = getattr(self, name)
            if value is not None or name == "delta0":
                check = positive if name == "L" else non_negative
                object.__setattr__(self, name, check(name, value))
        if self.mu is not None and self.L is not None and self.mu > self.L:
            raise InputError(f"mu = {self.mu:g} exceeds L = {self.L:g}: the least curvature cannot pass the greatest")

    def constants(self, batch: int = 1) -> "Constants":
        """The constants of the mean of `batch` independent gradients, with the defaults filled in."""
        batch = count("batch", batch)
        B = _or_infinity(self.B)
        tau = B if self.tau is None else self.tau
        sigma = min(tau, B) if self.sigma is None else self.sigma
        single = Constants(
            delta0=self.delta0,
            mu=self.mu or 0.0,
            L=_or_infinity(self.L),
            sigma=sigma,
            B=B,
            M=_or_infinity(self.M),
            tau=tau,
            trace=_or_infinity(self.trace),
            w0=self.delta0 * self.delta0 if self.w0 is None else self.w0,
            smooth_samples=self.smooth_samples,
            projected=self.projected,
        )
        if self.trace is None and single.mu:
            single = replace(single, trace=(sigma / single.mu) * (sigma / single.mu))
        return single.batched(batch)


@dataclass(frozen=True, kw_only=True)
class Constants:
    """`Assumptions` as plain numbers. An unknown constant takes the value that claims nothing: 0 for mu, else ∞."""

    delta0: float
    mu: float
    L: float
    sigma: float
    B: float
    M: float
    tau: float
    trace: float
    w0: float
    smooth_samples: bool
    projected: bool

    def knows(self, name: str) -> bool:
        return self.mu > 0 if name == "mu" else math.isfinite(getattr(self, name))

    def batched(self, size: int) -> "Constants":
        """Averaging shrinks the noise at θ*, which has mean zero. It leaves L, B and M valid."""
        tau = self.tau
        if 0 < tau < math.inf:
            # Expanding the fourth power of a sum of b such terms leaves at most b·τ⁴ + 3b(b − 1)·σ⁴.
            tau *= ((1 + 3 * (size - 1) * min(self.sigma / tau, 1.0) ** 4) / size**3) ** 0.25
        return replace(self, sigma=self.sigma / math.sqrt(size), tau=tau, trace=self.trace / size)


def _or_infinity(value: float | None) -> float:
    return math.inf if value is None else value
