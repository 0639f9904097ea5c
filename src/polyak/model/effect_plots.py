"""Figures of a model's terms, and of its calibration."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.dataset import Roles, TermSpan
from polyak.model.calibration import calibration, has_rates
from polyak.model.effects import Effect, effect_of, exponentiated
from polyak.model.fitted import Fitted
from polyak.model.page import shortened_apart
from polyak.model.plots import literal, new_figure
from polyak.model.terms import find_terms, fitted_terms, ratio_name
from polyak.model.text import number_text, printable

_MOST_PANELS, _ACROSS, _PANEL = 24, 3, (3.6, 2.8)  # the last is in inches
_MOST_LEVELS, _MOST_CURVES = 24, 10  # whose names fit a panel, and that the colours tell apart
_LABEL, _TITLE = 26, 40  # the characters that fit beside a panel, and above it
_TICKS = 5  # more numbers than this would touch under a panel
_SKEWED = 20  # a positive number gets a log axis if it ends this many times above a quarter of its points
_Z_95 = 1.96  # the standard errors that a 95% interval reaches
_LONE_PANEL = 1.5  # how many times larger a panel is if it has the figure to itself
_CLASS_SPREAD = 0.6  # the share of a level's row over which its classes' dots are spread


def plot_effects(model: Fitted, terms: Any, level: float, exp: bool) -> Any:
    name, wanted = ratio_name(model) if exp else "effect", [terms] if isinstance(terms, str) else terms
    if wanted is None:
        panels = [[term] for term in fitted_terms(model, "`plot_effects`")]
    else:
        panels = [find_terms(model, term, "`plot_effects`") for term in wanted]
    if not panels:
        raise InputError("there are no terms to draw")
    if wanted is None and len(panels) > _MOST_PANELS and not model.encoding.has_units:
        raise InputError(f"the model has {len(panels):,} terms; name some, or use `plot_coefficients`")
    effects = [effect_of(model, own, level, centred=True) for own in panels]
    shown = range(len(panels)) if wanted else np.sort(np.argsort([-_spread(e) for e in effects])[:_MOST_PANELS])
    across = min(len(shown), 2 if len(shown) == 4 else _ACROSS)
    down = math.ceil(len(shown) / across)
    scale = _LONE_PANEL if len(shown) == 1 else 1
    figure, axes = new_figure(across, (scale * _PANEL[0] * across, scale * _PANEL[1] * down), down)
    titles = _texts((" + ".join(term.label for term in own) for own in panels), _TITLE)
    for panel, k in zip(np.ravel(axes), shown, strict=False):
        _EffectDrawing(panel, model, exponentiated(model, effects[k]) if exp else effects[k], name).draw()
        panel.set_title(titles[k] + _caveat(model, panels[k]), fontsize="medium")
    for panel in np.ravel(axes)[len(shown) :]:
        panel.remove()
    if len(shown) < len(panels):
        figure.suptitle(f"The {len(shown)} of {len(panels):,} terms whose effects range furthest")
    return figure


def _caveat(model: Fitted, terms: Iterable[TermSpan]) -> str:
    """A figure travels without the summary, so it must say for itself what the rows did not determine."""
    columns = np.concatenate([np.asarray(term.span) for term in terms])
    if np.isin(np.r_[model.aliased, model.dependent], columns).any():
        return "\n(aliased: arbitrary in whole or part)"
    return "\n(separated: partly from a prior)" * bool(np.isin(model.separated, columns).any())


def _spread(effect: Effect) -> float:
    return float(np.ptp(np.r_[0, np.nan_to_num(effect.values[0]).ravel()]))


def _texts(values: Iterable[Any], longest: int = _LABEL) -> list[str]:
    """Different values get different labels, which is also how their points are told apart."""
    names = [printable("(missing)" if value is None else str(value)) for value in values]
    return [literal(name) for name in shortened_apart(names, longest)]


class _EffectDrawing:
    """Draws one effect as curves, a surface or levels, according to the kinds of its columns."""

    def __init__(self, axes: Any, model: Fitted, effect: Effect, name: str) -> None:
        self.axes, self.name, self.neutral = axes, name, float(name != "effect")
        outputs = range(len(model.theta) > 1 and not model.theta[0].any(), len(model.theta))  # not the base class
        self.classes = _texts(model.classes[k] for k in outputs) if len(model.theta) > 1 else [""]  # type: ignore[index]
        self.points, self.values = effect.points, effect.values[:, outputs]
        self.numbers = [s.name for s in self.points if s.dtype.is_numeric() or s.dtype.is_temporal()]

    def draw(self) -> None:
        labels = self.points.drop(self.numbers)
        keys = [", ".join(row) for row in zip(*map(_texts, labels), strict=True)] or [""] * self.points.height
        if not self.numbers:
            self._levels(keys)
        elif len(self.numbers) == 1:
            self._curves(np.array(keys))
        elif len(self.numbers) == 2 and not labels.width and len(self.classes) == 1:
            self._surface()
        else:  # curves along the first number, at the ends and the middle of the others
            others = [self.points[name].unique().sort() for name in self.numbers[1:]]
            kept = np.all([self.points[s.name].is_in(s[[0, len(s) // 2, -1]].implode()) for s in others], axis=0)
            self.points = self.points.filter(kept)
            self.points = self.points.with_columns(_named(self.points[s.name]) for s in others)
            self.values, self.numbers = self.values[..., kept], self.numbers[:1]
            self.draw()

    def _curves(self, keys: np.ndarray) -> None:
        x = self.points[self.numbers[0]].to_numpy()
        curves = [
            (", ".join(filter(None, [name, key])), x[keys == key], self.values[:, k, keys == key])
            for k, name in enumerate(self.classes)
            for key in dict.fromkeys(keys.tolist())
        ]
        named = len(curves) <= _MOST_CURVES
        for label, along, (estimate, lower, upper) in curves:
            style = {"label": label} if named else {"color": "C0", "alpha": 0.4, "linewidth": 0.8}
            (line,) = self.axes.plot(along, estimate, **style)
            if named:
                self.axes.fill_between(along, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
        if named and len(curves) > 1:
            self.axes.legend(frameon=False, fontsize="x-small")
        self._number_axis(self.axes.xaxis, self.numbers[0])
        self.axes.axhline(self.neutral, color="0.4", linewidth=0.8)
        self.axes.set(ylabel=self.name, ylim=self._limits(self.values))

    def _surface(self) -> None:
        from matplotlib.colors import CenteredNorm, LogNorm

        x, y = (self.points[name].unique(maintain_order=True).to_numpy() for name in self.numbers)
        heights = self.values[0, 0].reshape(len(x), len(y)).T
        reach = max(heights.max(), 1 / heights.min()) if self.neutral else 0
        norm = LogNorm(1 / reach, reach) if self.neutral else CenteredNorm()
        mesh = self.axes.pcolormesh(x, y, heights, shading="gouraud", cmap="RdBu_r", norm=norm)
        ticks = np.geomspace(1 / reach, reach, _TICKS) if self.neutral else None
        self.axes.figure.colorbar(mesh, label=self.name, ticks=ticks, format="%.3g").minorticks_off()
        self.axes.grid(False)
        for axis, name in zip((self.axes.xaxis, self.axes.yaxis), self.numbers, strict=True):
            self._number_axis(axis, name)

    def _levels(self, keys: list[str]) -> None:
        shown = np.arange(len(keys))
        if len(keys) > _MOST_LEVELS:
            estimates = np.nan_to_num(self.values[0], nan=self.neutral)
            strongest = np.take_along_axis(estimates, np.abs(estimates - self.neutral).argmax(axis=0)[None], 0)[0]
            shown = np.argsort(-strongest)[np.r_[: _MOST_LEVELS // 2, -_MOST_LEVELS // 2 : 0]]
        for k, name in enumerate(self.classes):
            estimate, lower, upper = self.values[:, k, shown]
            heights = np.arange(len(shown)) + _CLASS_SPREAD * ((k + 0.5) / len(self.classes) - 0.5)
            (dots,) = self.axes.plot(estimate, heights, "o", markersize=3, label=name)
            self.axes.hlines(heights, lower, upper, color=dots.get_color(), linewidth=1)
        if 1 < len(self.classes) <= _MOST_CURVES:
            self.axes.legend(frameon=False, fontsize="x-small")
        size = "small" if len(shown) <= _MOST_LEVELS // 2 else "xx-small"
        self.axes.set_yticks(range(len(shown)), [keys[i] for i in shown], fontsize=size)
        self.axes.locator_params("x", nbins=_TICKS)
        self.axes.axvline(self.neutral, color="0.4", linewidth=0.8)
        label = self.name + f", at both ends of {len(keys):,}" * (len(shown) < len(keys))
        self.axes.set(xlabel=label, xlim=self._limits(self.values[..., shown]), ylim=(len(shown) - 0.5, -0.5))

    def _number_axis(self, axis: Any, name: str) -> None:
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        axis.set_label_text(*_texts([name]))
        points = self.points[name].unique().sort()
        if points.dtype.is_temporal():
            axis.set_major_locator(AutoDateLocator(minticks=2, maxticks=_TICKS + 1))
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))
        elif points[0] > 0 and _SKEWED * points[len(points) // 4] < points[-1]:
            self.axes.set(**{f"{axis.axis_name}scale": "log"})

    def _limits(self, values: np.ndarray) -> tuple[float, float]:
        """A very wide band, as at the end of a long tail, may run off the panel and so not flatten the estimates."""
        estimates, ends = (np.r_[self.neutral, part[np.isfinite(part)]] for part in (values[0], values))
        widths = (values[2] - values[1])[np.isfinite(values[1:]).all(axis=0)]
        reach = max(np.ptp(estimates), np.median(widths) if len(widths) else 0) or 1.0
        low, high = max(ends.min(), estimates.min() - reach), min(ends.max(), estimates.max() + reach)
        margin = (high - low or 1.0) / 20
        return low - margin, high + margin


def _named(values: pl.Series) -> pl.Series:
    """Write the few values at which curves are drawn, finely enough to tell them apart."""
    distinct = values.unique().sort()
    if values.dtype.is_temporal():
        by_day = distinct.dt.date().n_unique() == len(distinct)
        shown = values.dt.strftime("%Y-%m-%d" if by_day else "%Y-%m-%d %H:%M:%S%.f").to_list()
    else:
        least_gap = float(np.diff(distinct).min(initial=math.inf))
        shown = [number_text(value, 10 * least_gap) for value in values]  # to that gap's second digit
    return pl.Series(values.name, [f"{values.name}={text}" for text in shown])


def plot_calibration(model: Fitted, data: Any, roles: Roles, groups: int) -> Any:
    found = calibration(model, data, roles, groups)
    figure, axes = new_figure(size=(4.8, 4.4))
    labels = _texts(model.classes) if len(found) > 1 else [""]  # type: ignore[arg-type]
    for label, (predicted, observed, stderr) in zip(labels, found, strict=True):
        axes.errorbar(predicted, observed, _Z_95 * stderr, marker="o", markersize=4, linewidth=1, label=label)
    if 1 < len(found) <= _MOST_CURVES:
        axes.legend(frameon=False, fontsize="small")
    start = float(found[0].predicted[0])
    axes.axline((start, start), slope=1, color="0.4", linestyle=":", linewidth=1)
    mean = "rate" if has_rates(model, roles) else "mean" if model.classes is None else "probability"
    seen = mean if model.classes is None else "share"
    axes.set(xlabel=f"predicted {mean}", ylabel=f"observed {seen}, with 95% interval")
    return figure
