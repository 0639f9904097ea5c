"""Scores on new data, summed batch by batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polyak.engine.loss import MARGIN, VALUE, Loss
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms
from polyak.engine.threads import in_parallel
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.io.arrays import counted_rows
from polyak.io.block import Block
from polyak.model.fitted import Fitted
from polyak.model.likelihood import has_deviance
from polyak.model.prediction import batches, class_codes
from polyak.model.text import listing

_RANK_CELLS = 2_000_000  # margins of a class that are kept for the AUC; beyond that, neighbours are merged
_TILE_MARGINS, _FEWEST_ROWS = 50_000, 64  # a tile stays in a core's cache, yet is long enough for vector loops


def score(model: Fitted, data: Any, roles: Roles, on_progress: Callable[[int], None] | None = None) -> dict[str, float]:
    """Give rows and loss always, accuracy for classes, auc for two, deviance for GLMs, and rmse, mae and r2."""
    loss, ranks, rows, anchor = model.loss, (_Ranks(), _Ranks()), 0, None
    sums: defaultdict[str, float] = defaultdict(float)
    for block, y, z in labelled_batches(model, data, roles):
        weights = block.full_weights()
        rows += len(y)
        sums["weight"] += weights.sum()
        sums["loss"] += _summed_loss(loss, y, z, weights)
        if on_progress:
            on_progress(rows)
        if model.classes is None:
            anchor = y[0] if anchor is None else anchor  # sums about a nearby value keep their digits
            errors, deviations = y - loss.mean(z), y - anchor
            for name, part in {"e²": errors**2, "|e|": np.abs(errors), "y": deviations, "y²": deviations**2}.items():
                sums[name] += weights @ part
        else:
            sums["correct"] += weights @ (class_codes(z) == y)
            if len(model.classes) == 2:
                margins = z if z.ndim == 1 else z[:, 1] - z[:, 0]
                for label, own in enumerate(ranks):
                    members = np.flatnonzero(y == label)
                    own.add(margins[members], weights[members])

    mean = {name: float(total / sums["weight"]) for name, total in sums.items()}
    metrics = {"rows": rows, "loss": mean["loss"]}
    if has_deviance(loss):
        metrics["deviance"] = 2 * sums["loss"]
    if model.classes is not None:
        return metrics | {"accuracy": mean["correct"]} | ({"auc": _auc(*ranks)} if len(model.classes) == 2 else {})
    r2 = 1 - mean["e²"] / variance if (variance := mean["y²"] - mean["y"] ** 2) > 0 else np.nan
    return metrics | {"rmse": mean["e²"] ** 0.5, "mae": mean["|e|"], "r2": r2}


def labelled_batches(
    model: Fitted, data: Any, roles: Roles, with_rows: bool = False
) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
    """Stream the rows that have a target and a weight, as (block, target as the loss takes it, margins)."""
    is_empty, roles = True, replace(roles, fitted_weights=model.roles.get("weights"))
    for block, target, z in batches(model, data, roles, with_rows):
        if target is None:
            raise InputError("there is no target to score against: pass y, or name its column")
        y = _numbers(target, model.loss.name) if model.classes is None else _class_numbers(target, model.classes)
        if not (known := ~np.isnan(y) & counted_rows(block, y)).all():
            block, y, z = block.take(np.flatnonzero(known)), y[known], z[known]
        if len(y):
            model.loss.check(y.min(), y.max() if y.max() > 1 else np.inf)  # a batch may hold only zeros, or only ones
            is_empty = False
            yield block, y, z
    if is_empty:
        raise InputError("no row has a target to score against")


def _summed_loss(loss: Loss, y: np.ndarray, z: np.ndarray, weights: np.ndarray) -> float:
    def over(part: slice) -> float:
        tile = np.empty((4, z[0].size, len(y[part])))
        tile[MARGIN] = z[part].T
        fill_terms(loss.part, frozen(y[part]), 0.0, tile)
        return float((weights[part] * tile[VALUE, 0]).sum())

    length = max(_FEWEST_ROWS, _TILE_MARGINS // z[0].size)
    return sum(in_parallel(over, (slice(start, start + length) for start in range(0, len(y), length))))


def _numbers(target: np.ndarray, name: str) -> np.ndarray:
    try:
        y = target.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(f"the {name} loss needs a numeric target, but this one holds text") from None
    if np.isinf(y).any():
        raise InputError("the target holds infinity")
    return y


def _class_numbers(target: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Find each label's place among the classes, or NaN for a gap. A label that the fit never saw is an error."""
    places: dict[Any, float] = {None: np.nan}
    places |= {key: k for k, label in enumerate(classes.tolist()) for key in (label, str(label))}
    distinct = None if target.dtype == object else np.unique(target)
    labels = list(dict.fromkeys(target.tolist())) if distinct is None else distinct.tolist()
    strangers = [label for label in labels if label not in places and isinstance(label, str)]
    if strangers and classes.dtype.kind == "U":
        from polyak.features.factors import OneHot  # which imports Polars

        spellings = zip(strangers, map(OneHot("", levels=classes.tolist()).respell, strangers), strict=True)
        places |= {label: places[spelt] for label, spelt in spellings if spelt in places}
    unseen = [label for label in labels if label not in places and label == label]
    if unseen:
        new, known = (listing(list(map(repr, some))) for some in (unseen, classes.tolist()))
        raise InputError(f"the target has labels that the fit never saw ({new}); the classes are {known}")
    if distinct is None:
        return np.array([places.get(label, np.nan) for label in target.tolist()], float)
    return np.array([places.get(label, np.nan) for label in labels], float)[np.searchsorted(distinct, target)]


class _Ranks:
    """The margins of one class, with their weights."""

    def __init__(self) -> None:
        self.parts: list[tuple[np.ndarray, np.ndarray]] = []
        self.size = 0

    def add(self, margins: np.ndarray, weights: np.ndarray) -> None:
        if self.size > _RANK_CELLS:
            ordered, totals = self.in_order()
            starts = np.arange(0, len(ordered), 4 * self.size // _RANK_CELLS)
            middles = ordered[(starts + np.r_[starts[1:], len(ordered)]) // 2]
            self.parts, self.size = [(middles, np.add.reduceat(totals, starts))], len(starts)
        self.parts.append((margins, weights))
        self.size += len(margins)

    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        margins, weights = (
            np.concatenate(side) if len(side) > 1 else side[0] for side in zip(*self.parts, strict=True)
        )
        if not len(weights) or weights.min() == weights.max():  # a plain sort is ten times as fast
            return np.sort(margins), weights
        order = np.argsort(margins)
        return margins[order], weights[order]


def _auc(negatives: _Ranks, positives: _Ranks) -> float:
    """Find the chance that a positive row ranks above a negative one. A tie counts half."""
    (lower, their_weights), (upper, weights) = negatives.in_order(), positives.in_order()
    below = np.r_[0, np.cumsum(their_weights)]
    beaten = sum(below[np.searchsorted(lower, upper, side)] for side in ("left", "right"))
    pairs = weights.sum() * below[-1]
    return float(weights @ beaten / 2 / pairs) if pairs else np.nan
