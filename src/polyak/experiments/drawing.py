"""The look that the figures share: a colour for each setting, solid for SGD and dashed for its average."""

from collections.abc import Sequence
from typing import Any

from polyak.errors import require
from polyak.experiments.results import ITERATES, Trace

COLOURS = ("#0072B2", "#009E73", "#E69F00", "#CC3311")  # distinct under the common kinds of colour blindness
_LINES = dict(zip(ITERATES, ("-", "--"), strict=True))


def new_panels(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Any, Any]:
    """Make a figure without pyplot, so that no window opens and nothing is left to close."""
    figure = require("matplotlib.figure", "plots").Figure(figsize=(10, height), layout="constrained")
    panels = figure.subplots(rows, columns, **sharing)
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, panels


def draw(panel: Any, title: str, traces: dict[Any, Trace], key: tuple[Any, ...], settings: Sequence[float]) -> None:
    """Draw the traces filed under (*key, setting, iterate)."""
    for setting, colour in zip(settings, COLOURS, strict=False):
        for iterate, line in _LINES.items():
            panel.loglog(*traces[*key, setting, iterate], color=colour, linestyle=line, linewidth=1.5)
    panel.set(title=title, xlabel="steps $n$")
    panel.margins(x=0)


def add_legend(figure: Any, settings: Sequence[str]) -> None:
    line = require("matplotlib.lines", "plots").Line2D
    keys = [
        line([], [], color=colour, linewidth=3, label=name) for name, colour in zip(settings, COLOURS, strict=False)
    ]
    keys += [line([], [], color="0.2", linestyle=style, label=name) for name, style in _LINES.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
