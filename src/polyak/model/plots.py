"""Figures of runs and penalty paths."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polyak.errors import InputError, require

if TYPE_CHECKING:
    from polyak.model.model import Model


def new_figure(columns: int = 1, size: tuple[float, float] = (6.4, 4.2)) -> tuple[Any, Any]:
    figure, axes = require("matplotlib.pyplot", "plots").subplots(1, columns, figsize=size, layout="constrained")
    for panel in np.ravel(axes):
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def literal(text: str) -> str:
    """Matplotlib reads $…$ as mathematics, and leaves a label that starts with _ out of the legend."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def plot_histories(models: Sequence["Model"], labels: Sequence[str] | None) -> Any:
    """f* is taken as the least that any converged run implies. With none converged, the objective itself is drawn."""
    if labels is not None and len(labels) != len(models):
        raise InputError(f"there are {len(models)} models but {len(labels)} labels")
    figure, axes = new_figure()
    best = min((model.objective / (1 + model.gap / 2) for model in models if model.converged), default=0.0)
    for model, label in zip(models, labels or [model.method for model in models], strict=True):
        passes, values = model.history.passes, model.history.objective
        heights = (values - best) / best if best > 0 else values
        kept = (passes > 0) & (heights > 0)
        axes.loglog(passes[kept], heights[kept], marker="." if kept.sum() < 30 else None, label=literal(label))
    axes.set(xlabel="passes over the data", ylabel="(f − f*)/f*" if best > 0 else "objective")
    axes.legend(frameon=False)
    return figure


def plot_path(path: Any) -> Any:
    figure, axes = new_figure(1 if path.cv_loss is None else 2, (6.4 if path.cv_loss is None else 10, 4.2))
    panels, names = np.ravel(axes), path.models[0].names
    coefs = path.coefs.reshape(len(path.strengths), -1)
    for rank, j in enumerate(np.argsort(-np.abs(coefs).max(axis=0))[:50]):
        named = {"label": literal(names[j % len(names)])} if rank < 8 else {"color": "0.75", "zorder": 1}
        panels[0].plot(path.strengths, coefs[:, j], linewidth=1.2, **named)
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
