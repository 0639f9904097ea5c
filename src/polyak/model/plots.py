"""Figures of runs, coefficients and penalty paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyak.errors import InputError, require
from polyak.model.fitted import Fitted
from polyak.model.summary import Summary
from polyak.model.text import printable

_MARKED_POINTS = 30  # more markers than this would run together
_ROUNDING = np.finfo(float).eps  # stands for a gap of 0, which a log axis cannot show
_DRAWN_CURVES, _NAMED_CURVES = 50, 8  # of a path: more would hide each other, and outnumber the legend's colours


def new_figure(columns: int = 1, size: tuple[float, float] = (6.4, 4.2), rows: int = 1) -> tuple[Any, Any]:
    figure, axes = require("matplotlib.pyplot", "plots").subplots(rows, columns, figsize=size, layout="constrained")
    for panel in np.ravel(axes):
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def literal(text: str) -> str:
    """Matplotlib reads $…$ as mathematics, and leaves a label that starts with _ out of the legend."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def _label(summary: Summary, output: int, name: str) -> str:
    """Name a coefficient, and for softmax its class."""
    return literal(printable(": ".join(filter(None, [summary.class_name(output), name]))))


def plot_histories(models: Sequence[Fitted], labels: Sequence[str] | None) -> Any:
    """f* is taken as the least that any converged run implies. With none converged, the objective itself is drawn."""
    if labels is not None and len(labels) != len(models):
        raise InputError(f"there are {len(models)} models but {len(labels)} labels")
    figure, axes = new_figure()
    best = min((model.objective / (1 + model.gap / 2) for model in models if model.converged), default=0.0)
    for model, label in zip(models, labels or [model.method for model in models], strict=True):
        passes, values = model.history.passes, model.history.objective
        heights = np.where(values == best, _ROUNDING, (values - best) / best) if best > 0 else values
        kept = (passes > 0) & (heights > 0)
        axes.loglog(
            passes[kept], heights[kept], marker="." if kept.sum() < _MARKED_POINTS else None, label=literal(label)
        )
    axes.set(xlabel="passes over the data", ylabel="(f − f*)/f*" if best > 0 else "objective")
    axes.legend(frameon=False)
    return figure


def plot_coefficients(summary: Summary) -> Any:
    """The intercept is left out, as is the size of a separated coefficient: either would squash the others."""
    lines = summary.lines
    shown = np.flatnonzero(lines.column).tolist()
    if not shown:
        raise InputError("the model has no coefficients to draw")
    figure, axes = new_figure(size=(7, 1.2 + 0.22 * len(shown)))
    labels = []
    for height, i in enumerate(shown):
        note = lines.note[i]
        labels.append(_label(summary, lines.output[i], f"{lines.name[i]}{note and f' ({note})'}"))
        if note != "separated":
            axes.plot([lines.lower[i], lines.upper[i]], [height, height], color="C0")
            axes.plot(lines.estimate[i], height, "o", color="C0", markersize=4, fillstyle="none" if note else "full")
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.set_yticks(range(len(shown)), labels, fontsize="small")
    label = f"estimate and {100 * summary.level:g}% interval" if summary.model.errors else "estimate"
    axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel=label, title=summary.omission)
    return figure


def plot_path(path: Any) -> Any:
    figure, axes = new_figure(1 if path.cv_loss is None else 2, (6.4 if path.cv_loss is None else 10, 4.2))
    panels, names, summary = np.ravel(axes), path.models[0].encoding.names(), Summary(path.models[0])
    coefs = np.array([model.theta[:, 1:].ravel() for model in path.models])
    for rank, j in enumerate(np.argsort(-np.abs(coefs).max(axis=0))[:_DRAWN_CURVES]):
        output, column = divmod(j, len(names))
        label = _label(summary, output, names[column])
        style = {"label": label} if rank < _NAMED_CURVES else {"color": "0.75", "zorder": 1}
        panels[0].plot(path.strengths, coefs[:, j], linewidth=1.2, **style)
    panels[0].set_ylabel("coefficient")
    panels[0].legend(frameon=False, fontsize="small")
    if path.cv_loss is not None:
        panels[1].plot(path.strengths, path.cv_loss)
        panels[1].fill_between(path.strengths, path.cv_loss - path.cv_error, path.cv_loss + path.cv_error, alpha=0.2)
        panels[1].axvline(path.strengths[np.argmin(path.cv_loss)], color="0.4", linestyle=":")
        panels[1].set_ylabel("held-out loss, ± one standard error")
    for panel in panels:
        panel.set(xscale="log", xlabel=path.penalty)
        panel.invert_xaxis()
    return figure
