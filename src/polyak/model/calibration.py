"""Predicted against observed means, in groups of rows with like predictions. They are summed batch by batch."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.model.fitted import Fitted
from polyak.model.metrics import labelled_batches

_MOST_CELLS, _POOLED_CELLS = 200_000, 20_000  # beyond the first, neighbours are merged into the second


class Calibration(NamedTuple):
    """There is an entry for each group, in the order of the predictions."""

    predicted: np.ndarray
    observed: np.ndarray
    stderr: np.ndarray  # of their difference, if the predictions are right


def calibration(model: Fitted, data: Any, roles: Roles, groups: int) -> list[Calibration]:
    """Return one for each output. With an exposure, the means are rates and the groups have equal exposure."""
    loss = model.loss
    if loss.kinked or (loss.classifies and loss.name == "squared_hinge"):
        raise InputError(f"the {loss.name} loss predicts no mean or probability, so has none to calibrate")
    if not (isinstance(groups, Integral) and 2 <= groups <= _POOLED_CELLS):
        raise InputError(f"`groups` must be a whole number from 2 to {_POOLED_CELLS:,}, not {groups!r}")
    cells = [np.empty((5, 0))] * len(model.theta)
    for block, y, z in labelled_batches(model, data, roles):
        weights, means = block.full_weights(), loss.mean(z).reshape(len(y), -1)
        exposure = np.exp(block.offsets) if has_rates(model, roles) else 1.0
        for k, mean in enumerate(means.T):
            own = y == k if len(cells) > 1 else y
            sums = [mean / exposure, weights * exposure, weights * mean, weights * own, (weights * (own - mean)) ** 2]
            cells[k] = np.hstack([cells[k], sums])
            cells[k] = _pooled(cells[k], _POOLED_CELLS) if cells[k].shape[1] > _MOST_CELLS else cells[k]
    pooled = (_pooled(own, groups) for own in cells)
    return [Calibration(mean / size, total / size, np.sqrt(squares) / size) for _, size, mean, total, squares in pooled]


def has_rates(model: Fitted, roles: Roles) -> bool:
    return "exposure" in model.roles or roles.exposure is not None


def _pooled(cells: np.ndarray, count: int) -> np.ndarray:
    """Merge cells, which are a prediction and then some sums, into groups of about equal weight. Ties stay together."""
    _, places = np.unique(cells[0], return_inverse=True)
    weights = np.bincount(places, cells[1])
    shares = (np.cumsum(weights) - weights / 2) / weights.sum()
    group = np.unique((shares * count).astype(int), return_inverse=True)[1][places]
    sums = np.array([np.bincount(group, values) for values in cells[1:]])
    return np.vstack([sums[1] / sums[0], sums])
