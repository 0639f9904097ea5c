"""Scores on new data, summed batch by batch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from polyak.data.dataset import Roles
from polyak.engine.loss import MARGIN, VALUE
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms
from polyak.errors import InputError
from polyak.model.model import class_codes

if TYPE_CHECKING:
    from polyak.model.model import Model

_RANK_CELLS = 2_000_000  # distinct margins kept for the AUC; beyond that, neighbours are merged


def score(
    model: "Model", data: Any, roles: Roles, on_progress: Callable[[int], None] | None = None
) -> dict[str, float]:
    """rows and loss always; accuracy, and auc for two classes; deviance for GLMs; rmse, mae and r2 for numbers."""
    loss, totals, ranks = model.loss, np.zeros(7), _Ranks()
    anchor = None
    for block, target, z in model.batches(data, roles):
        if target is None:
            raise InputError("there is no target to score against: pass y, or name its column")
        y = _numbers(target, loss.name) if model.classes is None else _class_numbers(target, model.classes)
        known = ~np.isnan(y) & (block.full_weights() > 0)
        y, z, weights = y[known], z[known], block.full_weights()[known]
        if not len(y):
            continue
        if y.min() < 0 or (y.min() == 0 and loss.name == "gamma"):
            loss.check(y.min(), np.inf)
        tile = np.empty((4, len(model.theta), len(y)))
        tile[MARGIN] = z.T
        fill_terms(loss.part, frozen(y), 0.0, tile)
        totals[:3] += len(y), weights.sum(), weights @ tile[VALUE, 0]
        if on_progress:
            on_progress(int(totals[0]))
        if model.classes is None:
            anchor = y[0] if anchor is None else anchor  # sums about a nearby value keep their digits
            errors = y - loss.mean(z)
            totals[3:] += [weights @ part for part in (errors**2, np.abs(errors), y - anchor, (y - anchor) ** 2)]
        else:
            totals[3] += weights @ (class_codes(z) == y)
            if len(model.classes) == 2:
                ranks.add(z if z.ndim == 1 else z[:, 1] - z[:, 0], weights * y, weights * (1 - y))
    if not totals[0]:
        raise InputError("no row has a target to score against")

    rows, (mean_loss, first, absolute, offset, squares) = int(totals[0]), (totals[2:] / totals[1]).tolist()
    metrics = {"rows": rows, "loss": mean_loss}
    if loss.unit_dispersion or loss.log_link or loss.quadratic:
        metrics["deviance"] = 2 * float(totals[2])
    if model.classes is not None:
        return metrics | {"accuracy": first} | ({"auc": ranks.auc()} if len(model.classes) == 2 else {})
    variance = squares - offset**2
    return metrics | {"rmse": first**0.5, "mae": absolute, "r2": 1 - first / variance if variance > 0 else np.nan}


def _numbers(target: np.ndarray, name: str) -> np.ndarray:
    try:
        y = target.astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(f"the {name} loss needs a numeric target, but this one holds text") from None
    if np.isinf(y).any():
        raise InputError("the target holds infinity")
    return y


def _class_numbers(target: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place among the classes, or NaN for a gap. A label that the fit never saw is an error."""
    places: dict[Any, float] = {None: np.nan}
    places |= {key: k for k, label in enumerate(classes.tolist()) for key in (label, str(label))}
    if target.dtype == object:
        labels, index = list(dict.fromkeys(target.tolist())), None
    else:
        distinct, index = np.unique(target, return_inverse=True)
        labels = distinct.tolist()
    unseen = [label for label in labels if label not in places and label == label]
    if unseen:
        shown = ", ".join(map(repr, unseen[:5]))
        raise InputError(
            f"the target has labels that the fit never saw ({shown}); the classes are {classes.tolist()[:10]}"
        )
    if index is None:
        return np.array([places.get(label, np.nan) for label in target.tolist()], float)
    return np.array([places.get(label, np.nan) for label in labels], float)[index]


class _Ranks:
    """The weight of each class at each distinct margin."""

    def __init__(self) -> None:
        self.parts: list[np.ndarray] = []

    def add(self, margins: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> None:
        self.parts.append(np.array([margins, positive, negative]))
        if len(self.parts) > 1 and sum(part.shape[1] for part in self.parts) > _RANK_CELLS:
            merged = self._merged()
            starts = np.arange(0, merged.shape[1], max(1, 4 * merged.shape[1] // _RANK_CELLS))
            middles = merged[0, (starts + np.r_[starts[1:], merged.shape[1]]) // 2]
            self.parts = [np.vstack([middles, np.add.reduceat(merged[1:], starts, axis=1)])]

    def auc(self) -> float:
        _, positive, negative = self._merged()
        pairs = positive.sum() * negative.sum()
        return float(positive @ (np.cumsum(negative) - negative / 2) / pairs) if pairs else np.nan

    def _merged(self) -> np.ndarray:
        margins, positive, negative = np.concatenate(self.parts, axis=1)
        distinct, index = np.unique(margins, return_inverse=True)
        return np.array([distinct, np.bincount(index, positive), np.bincount(index, negative)])
