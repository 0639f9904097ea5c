"""Figure 3: one pass of logistic regression, with C tuned on a tenth of the rows or set to 1/L."""

from itertools import product
from typing import Any

import numpy as np

import polyak
from polyak.experiments.datasets import Split, flights, synthetic
from polyak.experiments.drawing import add_legend, draw, new_panels
from polyak.experiments.results import ITERATES, Check, Result, Scale, Trace, fraction, log_spaced, tabulate
from polyak.experiments.scalar import ALPHAS, GAP

RULES = {"tuned": "tuned $C$", "1/L": "$C = 1/L$"}
_FIRST_POINT = 100  # rows: enough to hold both classes

# Too small to move any digit that is drawn. With no ridge at all, a fit to the first few rows would hold the columns
# that they cannot yet tell apart at zero, and so leave the path of the longer fits.
_NO_RIDGE = 1e-15
# This keeps the coefficient of a date with no late flights finite, and moves f* by far less than is drawn.
_FAINT_RIDGE = 1e-8


def figure3(scale: Scale, seed: int) -> Result:
    """Without strong convexity, steps that decay like 1/n fall far behind, and so does the cautious C = 1/L."""
    rng = np.random.default_rng(seed)
    figure, panels = new_panels(2, 2, 7.4, sharey="row")
    traces: dict[Any, Trace] = {}
    chosen, least = {}, {}
    sources = {"synthetic": (synthetic, scale.steps), "nycflights13": (flights, scale.rows)}
    for row, (name, (make, size)) in zip(panels, sources.items(), strict=True):
        data = make(size, rng)
        least[name] = 0.0 if data.separable else _least_test_loss(data)
        n, L = log_spaced(_FIRST_POINT, size, 4), float(np.vecdot(data.X, data.X).max()) / 4
        for rule, alpha, iterate in product(RULES, ALPHAS, ITERATES):
            C = chosen[name, rule, alpha, iterate] = _tuned(data, scale, alpha, iterate) if rule == "tuned" else 1 / L
            traces[name, rule, alpha, iterate] = Trace(n, _test_losses(data, alpha, iterate, [(C, k) for k in n]))
        gaps = {key: Trace(n, trace.error - least[name]) for key, trace in traces.items() if key[0] == name}
        for panel, rule in zip(row, RULES, strict=True):
            draw(panel, f"{name}, {data.X.shape[1]} columns: {RULES[rule]}", gaps, (name, rule), ALPHAS)
        row[0].set_ylabel(f"{GAP} on test rows")
    add_legend(figure, [rf"$\alpha$ = {fraction(alpha)}" for alpha in ALPHAS])
    labelled = {(*key, chosen[key]): trace for key, trace in traces.items()}
    rows = tabulate(["data", "rule", "alpha", "iterate", "C"], "test_loss", labelled)
    rows = [{**row, "gap": row["test_loss"] - least[row["data"]]} for row in rows]
    return Result("figure3", "Figure 3, logistic regression", rows, figure, _checks(traces))


def _least_test_loss(data: Split) -> float:
    """Find f*, where f is the loss on the test rows."""
    best = polyak.fit(data.test_X, data.test_y, loss="logistic", l2=_FAINT_RIDGE, intercept=False, progress=False)
    return float(_test_loss(data, best.coef))


def _test_loss(data: Split, coefs: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, (coefs @ data.test_X.T) * (1 - 2 * data.test_y)).mean(axis=-1)


def _tuned(data: Split, scale: Scale, alpha: float, iterate: str) -> float:
    trials = [(2.0**power, len(data.y) // 10) for power in scale.powers]
    return trials[int(_test_losses(data, alpha, iterate, trials).argmin())][0]


def _test_losses(data: Split, alpha: float, iterate: str, runs: list[tuple[float, int]]) -> np.ndarray:
    """For each (C, n), find the loss on the test rows after a step on each of the first n rows."""
    options = {"loss": "logistic", "l2": _NO_RIDGE, "intercept": False, "passes": 1, "progress": False}
    coefs, diverged = np.zeros((len(runs), data.X.shape[1])), np.zeros(len(runs), bool)
    for k, (C, n) in enumerate(runs):
        method = polyak.SGD(step=C, decay=alpha, average=iterate == "average", sampling="order")
        try:
            coefs[k] = polyak.fit(data.X[:n], data.y[:n], method=method, **options).coef
        except polyak.DivergenceError:
            diverged[k] = True
    return np.where(diverged, np.inf, _test_loss(data, coefs))


def _checks(traces: dict[Any, Trace]) -> list[Check]:
    """Compare last losses on the synthetic data. The paper's real data is not ours, so nothing is asked of that."""
    checks = []
    for alpha, iterate in product(ALPHAS[:2], ITERATES):
        good, setting = traces["synthetic", "tuned", alpha, iterate].final, f"alpha = {fraction(alpha)}, {iterate}"
        hasty, timid = (traces["synthetic", *key, iterate].final for key in (("tuned", 1.0), ("1/L", alpha)))
        checks.append(Check(f"{setting}: times worse with alpha = 1", hasty / good, low=4))
        checks.append(Check(f"{setting}: times worse with C = 1/L", timid / good, low=3))
    return checks
