"""Predictions for one row at a time, in microseconds. A worker that was forked can make them, as no frame is built."""

import math
import warnings
from collections.abc import Callable, Mapping
from operator import mul
from typing import Any, Literal

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import Logistic, Softmax
from polyak.engine.rows import Dense
from polyak.errors import InputError
from polyak.features.apply import SURPRISES, unflagged_numbers, watched_factors
from polyak.features.columns import Column
from polyak.features.encoding import TableEncoding
from polyak.features.kernels.expansion import Expansion
from polyak.features.levels import JOINT
from polyak.features.narrowing import NarrowedEncoding, whole_of
from polyak.features.one_row import RowEncoder, check_row, row_offset
from polyak.features.terms import Factor
from polyak.io.block import Block
from polyak.model.fitted import Fitted
from polyak.model.plain_sum import plain_sum
from polyak.model.prediction import as_fitted

Link = Literal["identity", "log", "logit", "softmax"]
_LARGEST_EXPONENT = 709.0  # beyond which `math.exp` may raise an error where NumPy gives infinity


class RowPredictor:
    """It warns of each column's surprises once, as a server would otherwise repeat them for ever."""

    def __init__(self, model: Fitted) -> None:
        self.model, self.mean = model, mean_of_one(model.loss)
        self._kernel = model.encoding if isinstance(model.encoding, Expansion) else None
        self._inner = inner = self._kernel.inner if self._kernel else model.encoding
        self._encoder = None
        if isinstance(inner, TableEncoding):
            self._encoder = RowEncoder(inner, unseen=self._unseen, unusual=self._unusual)
            self._watched, self._unflagged = watched_factors(inner), unflagged_numbers(inner)
        self._roles = {column.name: column for column in getattr(inner, "roles", ())}
        self._has_offset = bool(model.roles.keys() & {"offset", "exposure"})
        self._gap_columns = frozenset(() if model.gap_theta is None else model.gap_columns.tolist())
        self._outputs, self._gap_outputs = (_outputs(theta) for theta in (model.theta, model.gap_theta))
        self._plain_sum = None
        if self._encoder and isinstance(model.encoding, TableEncoding) and len(model.theta) == 1:
            self._plain_sum = plain_sum(model.encoding, self._encoder, model.theta[0], self._gap_columns)
        self._warned: set[tuple[str, str]] = set()

    def margin(self, row: Any, offset: Any, exposure: Any) -> Any:
        """Return a float, or for softmax an array with one for each class."""
        shift = 0.0
        if self._has_offset or offset is not None or exposure is not None:
            given = as_fitted(self.model.loss, self.model.roles, offset, exposure)
            shift = row_offset(row, self._roles, **given)
        if self._plain_sum and type(row) is dict and (z := self._plain_sum(row)) is not None:
            return z + shift
        if encoder := self._encoder:
            columns, values = encoder.entries(encoder.read(row if type(row) is dict else check_row(row)))
        else:
            columns, values = self._by_position(row, {offset, exposure})
        if self._kernel:
            margins = self._through_kernel(self._kernel, columns, values)
            return margins[0].item() + shift if len(margins) == 1 else margins
        outputs = self._outputs
        if self._gap_columns and not self._gap_columns.isdisjoint(columns):
            outputs = self._gap_outputs
        if len(outputs) > 1:
            return np.array([sum(map(mul, map(slope, columns), values), intercept) for intercept, slope in outputs])
        [(intercept, slope)] = outputs
        return sum(map(mul, map(slope, columns), values), intercept + shift)

    def _by_position(self, row: Any, roles: set[Any]) -> tuple[list[int], list[float]]:
        """A model that was fitted on a matrix has no names to match."""
        if isinstance(row, Mapping):
            row = [Column(str(key), "number").number(value) for key, value in row.items() if key not in roles]
        width, shapes = whole_of(self._inner).width, [(), (1,)] if hasattr(row, "tocsr") else [()]
        try:
            row = row.tocoo() if hasattr(row, "tocsr") else np.asarray(row, np.float64)
            columns, values = (row.coords[-1], row.data) if hasattr(row, "tocsr") else (row.nonzero()[0], row[row != 0])
            is_sound = row.shape[-1] == width and row.shape[:-1] in shapes and np.isfinite(values).all()
        except (TypeError, ValueError, IndexError):
            is_sound = False
        if not is_sound:
            raise InputError(f"the model was fitted on a matrix, so a row must be {width} finite numbers: {row!r:.80}")
        if isinstance(self._inner, NarrowedEncoding):
            places = np.searchsorted(self._inner.columns, columns)
            known = self._inner.columns.take(places, mode="clip") == columns
            columns, values = places[known], values[known]
        return columns.tolist(), values.tolist()

    def _through_kernel(self, kernel: Expansion, columns: list[int], values: list[float]) -> np.ndarray:
        row = np.zeros((1, self._inner.width))
        row[0, columns] = values
        return kernel.margins(Block(Dense(row), np.zeros(1)), self.model.theta)[0]

    def _unseen(self, _: int, factor: Factor, level: str) -> None:
        if name := self._watched.get(factor.columns):
            self._warn("unseen", name, level.replace(JOINT, ":") or None)

    def _unusual(self, name: str, number: float) -> None:
        if not math.isnan(number):
            self._warn("far", name, number)
        elif name in self._unflagged:
            self._warn("gaps", name, None)

    def _warn(self, kind: str, name: str, example: Any) -> None:
        if (kind, name) not in self._warned:
            problem, warning = SURPRISES[kind]
            warnings.warn(f"{problem}: {name!r}" + f", such as {example!r:.60}" * (kind != "gaps"), warning, 2)
            self._warned.add((kind, name))


def _outputs(theta: np.ndarray | None) -> list[tuple[float, Callable[[int], float]]]:
    """Give each output's intercept, and a function from a column to its coefficient, which copies none of them."""
    return [] if theta is None else [(float(own[0]), memoryview(own[1:]).__getitem__) for own in theta]


def link_of(loss: Loss) -> Link | None:
    """Name the link, unless a user's own loss brings another."""
    links: dict[Any, Link] = {Loss.mean: "log" if loss.log_link else "identity", Logistic.mean: "logit"}
    return "softmax" if type(loss).mean is Softmax.mean else links.get(type(loss).mean)


def mean_of_one(loss: Loss) -> Callable[[Any], Any]:
    """Return what turns one row's margin into its prediction. NumPy would take longer than all the rest."""
    match link_of(loss):
        case "identity":
            return float
        case "log":
            return lambda z: math.exp(z) if z < _LARGEST_EXPONENT else math.inf
        case "logit":
            return lambda z: 1 / (1 + math.exp(-z)) if z > -_LARGEST_EXPONENT else 0.0
    return lambda z: loss.mean(np.array([z]))[0]
