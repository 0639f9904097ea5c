"""Figures 1 and 2: how the decay and the size of the steps matter, on functions of one variable."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

import polyak
from polyak.experiments.drawing import add_legend, draw, new_panels
from polyak.experiments.results import ITERATES, Check, Result, Scale, Trace, fraction, log_spaced, tabulate

ALPHAS = (1 / 3, 1 / 2, 2 / 3, 1.0)
GAP = r"$f(\theta_n) - f^*$"
_WORTH_COMPILING = 100_000  # steps in all

# For (q, alpha): log₁₀ of the last gap and the slope, for SGD and then for the average, as means over ten seeds of a
# separate simulation. None marks a number that rare excursions decide, so that no range would mean much.
FIGURE_1 = {
    (2, 1 / 3): ((-1.05, -0.38), (-4.38, -1.30)),
    (2, 1 / 2): ((-1.90, -0.51), (-4.40, -1.18)),
    (2, 2 / 3): ((-2.74, -0.68), (-4.39, -1.22)),
    (2, 1.0): ((-4.26, None), (None, None)),
    (4, 1 / 3): ((-1.34, -0.41), (-7.72, -1.60)),
    (4, 1 / 2): ((-2.20, -0.51), (-6.14, -1.03)),
    (4, 2 / 3): ((-3.01, -0.66), (-4.65, -0.70)),
    (4, 1.0): ((-3.52, -0.54), (-3.36, None)),
}
_MARGINS = ((0.4, 0.1), (0.5, 0.3))  # in the same order: about three standard deviations of one seed

# For (alpha, C): the exact last gap of SGD and of the average.
FIGURE_2 = {
    (1 / 2, 1 / 5): (1.588e-4, 6.250e-6),
    (1 / 2, 1.0): (7.924e-4, 5.013e-6),
    (1 / 2, 5.0): (3.985e-3, 5.002e-6),
    (1.0, 1 / 5): (0.3694, 0.5772),
    (1.0, 1.0): (5.000e-6, 1.000e-5),
    (1.0, 5.0): (1.389e-5, 5.556e-6),
}
FIGURE_2_PEAK = 6.94e4  # exact, for SGD with alpha = 1/2 and C = 5
_FACTOR = 1.8  # a mean of 100 runs varies by about 14%


class Scalar(NamedTuple):
    """This is a problem in one variable whose minimiser is 0."""

    error: Callable[[np.ndarray], np.ndarray]
    gradient: Callable[[np.ndarray, np.random.Generator], float]
    start: float

    def mean_errors(self, scale: Scale, seed: int, **settings: Any) -> dict[str, Trace]:
        """Run SGD with these settings, and return the errors of its last iterate and of its average."""
        gradient = _compiled(self.gradient) if scale.steps * scale.runs >= _WORTH_COMPILING else self.gradient
        n, method = log_spaced(1, scale.steps, 10), polyak.SGD(**settings)
        runs = polyak.minimize(
            gradient, self.start, method, scale.steps, replications=scale.runs, checkpoints=n, seed=seed
        )
        paths = zip(ITERATES, (runs.last_path, runs.x_path), strict=True)
        return {iterate: Trace(n, self.error(path[..., 0]).mean(axis=0)) for iterate, path in paths}


_compiled: Callable[[Any], Any] = cache(numba.njit)


def power(q: int) -> Scalar:
    """f is |θ|^q on [−1, 1], for even q, and its tangents beyond. The noise is normal, with deviation 4."""

    def gap(theta: np.ndarray) -> np.ndarray:
        return np.where(np.abs(theta) <= 1, theta**q, q * np.abs(theta) - q + 1)

    def gradient(theta: np.ndarray, rng: np.random.Generator) -> float:
        return q * min(max(theta[0], -1.0), 1.0) ** (q - 1) + 4 * rng.standard_normal()

    return Scalar(gap, gradient, start=1.0)


QUADRATIC = Scalar(lambda theta: theta**2 / 2, lambda theta, rng: theta[0] + rng.standard_normal(), start=10.0)


def figure1(scale: Scale, seed: int) -> Result:
    """Averaging frees a strongly convex problem from the choice of decay. A flat one stays sensitive to it."""
    traces, checks = {}, []
    problems = {q: power(q) for q in (2, 4)}
    for (q, alpha), expected in FIGURE_1.items():
        errors = problems[q].mean_errors(scale, seed, step=1.0, decay=alpha)
        for (iterate, trace), centres, margins in zip(errors.items(), expected, _MARGINS, strict=True):
            traces[q, alpha, iterate] = trace
            measured = {"log10 of the last gap": np.log10(trace.final), "slope": trace.slope()}
            for (what, value), centre, margin in zip(measured.items(), centres, margins, strict=True):
                if centre is not None:
                    label = f"q = {q}, alpha = {fraction(alpha)}, {iterate}: {what}"
                    checks.append(Check(label, value, centre - margin, centre + margin))

    figure, panels = new_panels(1, 2, 4.2)
    for panel, q in zip(panels, problems, strict=True):
        draw(panel, rf"$f(\theta) = |\theta|^{q}$ near 0, steps $n^{{-\alpha}}$", traces, (q,), ALPHAS)
    panels[0].set_ylabel(f"{GAP}, mean of {scale.runs} runs")
    add_legend(figure, [rf"$\alpha$ = {fraction(alpha)}" for alpha in ALPHAS])
    rows = tabulate(["q", "alpha", "iterate"], "gap", traces)
    return Result("figure1", "Figure 1, the decay of the steps", rows, figure, checks)


def figure2(scale: Scale, seed: int) -> Result:
    """With alpha = 1/2 the average forgives any C. With alpha = 1 a small C stalls, averaged or not."""
    traces, checks = {}, []
    for (alpha, C), expected in FIGURE_2.items():
        errors = QUADRATIC.mean_errors(scale, seed, step=C, decay=alpha)
        for (iterate, trace), exact in zip(errors.items(), expected, strict=True):
            traces[alpha, C, iterate] = trace
            label = f"alpha = {fraction(alpha)}, C = {fraction(C)}, {iterate}: last gap"
            checks.append(Check(label, trace.final, exact / _FACTOR, exact * _FACTOR))
    peak = traces[1 / 2, 5.0, "SGD"].error.max()
    checks.append(Check("alpha = 1/2, C = 5, SGD: highest gap", peak, FIGURE_2_PEAK / _FACTOR, FIGURE_2_PEAK * _FACTOR))

    figure, panels = new_panels(1, 2, 4.2, sharey=True)
    sizes = (1 / 5, 1.0, 5.0)
    for panel, alpha in zip(panels, (1 / 2, 1.0), strict=True):
        draw(panel, rf"$f(\theta) = \theta^2/2$, steps $C\,n^{{-{fraction(alpha)}}}$", traces, (alpha,), sizes)
    panels[0].set_ylabel(f"{GAP}, mean of {scale.runs} runs")
    add_legend(figure, [f"$C$ = {fraction(C)}" for C in sizes])
    rows = tabulate(["alpha", "C", "iterate"], "gap", traces)
    return Result("figure2", "Figure 2, the size of the steps", rows, figure, checks)
