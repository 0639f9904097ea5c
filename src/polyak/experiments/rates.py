"""Table 1: the rate that each theorem promises, beside the rate measured on a problem that meets its assumptions."""

from typing import Any, NamedTuple

import numpy as np

from polyak import bounds
from polyak.experiments.drawing import COLOURS, new_panels
from polyak.experiments.results import Check, Result, Scale
from polyak.experiments.scalar import Scalar, power

ALPHAS = (0.25, 0.4, 0.6, 0.8)  # one from each of the table's four ranges
_SHARE = 0.8  # of the promised rate: a slope over two decades is noisy, and not yet at its limit


def _bowl_gradient(theta: np.ndarray, rng: np.random.Generator) -> float:
    """The curvature runs from 1/2 to 3/2 and is lopsided about 0, which biases the average as Theorem 3 allows."""
    return theta[0] + (1 - np.cos(theta[0])) / 2 + 4 * rng.random() - 2


def _flat_gradient(theta: np.ndarray, rng: np.random.Generator) -> float:
    """This gradient is smooth and bounded, with no curvature at 0."""
    return 4 * min(max(theta[0], -1.0), 1.0) ** 3 + 4 * rng.random() - 2


_BOWL, _FLAT = Scalar(np.square, _bowl_gradient, start=1.0), power(4)._replace(gradient=_flat_gradient)
PROBLEMS = {"bowl": (_BOWL, None), "bowl in a ball": (_BOWL, 1.0), "flat": (_FLAT, None)}


class TableColumn(NamedTuple):
    theorem: int
    iterate: str
    assumes: str
    problem: str


COLUMNS = (
    TableColumn(1, "SGD", "mu, L", "bowl"),
    TableColumn(2, "SGD", "mu, B", "bowl in a ball"),
    TableColumn(4, "SGD", "L", "flat"),
    TableColumn(5, "SGD", "L, B", "flat"),
    TableColumn(3, "average", "mu, L", "bowl"),
    TableColumn(6, "average", "L", "flat"),
    TableColumn(7, "average", "B", "flat"),
)


def table1(scale: Scale, seed: int) -> Result:
    """A theorem speaks of the worst problem, so a measured rate may exceed it but should not fall short."""
    errors = {
        (name, alpha): problem.mean_errors(scale, seed, step=1.0, decay=alpha, radius=radius)
        for name, (problem, radius) in PROBLEMS.items()
        for alpha in ALPHAS
    }
    rows, checks = [], []
    for column in COLUMNS:
        for alpha in ALPHAS:
            promised = bounds.rate(column.theorem, alpha)
            measured = -errors[column.problem, alpha][column.iterate].slope()
            rows.append({**column._asdict(), "alpha": alpha, "promised": promised, "measured": measured})
            if promised is not None:
                label = f"Theorem {column.theorem}, alpha = {alpha}, {column.iterate}: rate ({promised:.2g} promised)"
                checks.append(Check(label, measured, low=_SHARE * promised))
    return Result("table1", "Table 1, the β in error ∝ n^−β", rows, _draw(rows), checks)


def _draw(rows: list[dict[str, Any]]) -> Any:
    figure, panels = new_panels(2, 4, 5.2, sharey=True)
    alphas = np.linspace(0, 1, 301)[1:-1]
    for panel, column in zip(panels.flat, COLUMNS, strict=False):
        promised = np.array([bounds.rate(column.theorem, alpha) for alpha in alphas], float)
        measured = [row["measured"] for row in rows if row["theorem"] == column.theorem]
        panel.plot(alphas, promised, color="0.25", label="promised by Table 1")
        panel.plot(ALPHAS, measured, "o", color=COLOURS[0], label="measured")
        panel.set(xlim=(0, 1), xlabel=r"$\alpha$", xticks=[0, 1 / 3, 1 / 2, 2 / 3, 1], xticklabels=list("0⅓½⅔1"))
        assumes = column.assumes.replace("mu", r"\mu")
        panel.set_title(f"Theorem {column.theorem}: {column.iterate}, ${assumes}$", fontsize="medium")
    for panel in panels[:, 0]:
        panel.set_ylabel(r"$\beta$ in error $\propto n^{-\beta}$")
    spare = panels[-1, -1]
    spare.set_axis_off()
    spare.legend(*panels[0, 0].get_legend_handles_labels(), loc="center", frameon=False)
    return figure
