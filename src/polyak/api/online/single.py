"""A learner's calls on one dict, in microseconds. No frame is built, so they also work in a process that was forked."""

import math
from typing import Any

import numpy as np

from polyak.api.online import checks
from polyak.api.online.chunks import refuse_target
from polyak.api.online.stream import Stream
from polyak.api.online.tables import FrameColumns
from polyak.engine.loss import Loss
from polyak.errors import InputError
from polyak.features.columns import sentinels
from polyak.features.growing.spellings import by_folding, respelt_row
from polyak.features.growing.targets import number_for
from polyak.features.one_row import Row, check_row, find, row_offset
from polyak.io.arrays import plain_value
from polyak.io.numbers import looks_like_number
from polyak.model.prediction import as_fitted, check_offsets
from polyak.model.serving import mean_of_one


class SingleRows:
    def __init__(self, stream: Stream, table: FrameColumns) -> None:
        """The table is the stream's, or becomes so with the first row that is learnt."""
        self.stream, self.table, self._loss = stream, table, stream.choice.loss
        self._mean, self._has_range = mean_of_one(self._loss), type(self._loss).check is not Loss.check
        self._gaps = sentinels(number_for(stream.roles.get("target") or "", table.encoder).na_values or ())

    def predict(self, row: Any, offset: Any, exposure: Any) -> Any:
        stream, shift = self.stream, 0.0
        row = row if type(row) is dict else check_row(row)
        if offset is not None or exposure is not None or "offset" in stream.roles or "exposure" in stream.roles:
            shift = self._shift(row, *as_fitted(self._loss, stream.roles, offset, exposure).values())
        margins = stream.margins_one(self.table.dicts.entries(row))
        return self._mean(stream.oriented(margins[0], shift) if len(margins) == 1 else margins)

    def learn(self, row: Any, y: Any, weight: Any, offset: Any, exposure: Any) -> None:
        stream, table, labels, roles = self.stream, self.table, self.stream.labels, self.stream.roles
        row, target = row if type(row) is dict else check_row(row), None
        if type(y) is str and y not in row and not self._may_be_value(y):
            row = respelt_row(row, (), by_folding([y]))
        if y is None or table.response or (type(y) is str and y in row and self._is_name(y, row[y])):
            target, y = self._named_target(row, y)
        if self._gaps and y in self._gaps:
            raise InputError(f"the row has no value for the target, as `na_values` lists {y!r}")
        if labels is None:
            code = checks.one_number(self._number(y, target) if target and type(y) is str else y, "y")
            if self._has_range:
                checks.check_range(code, code, self._loss)
        elif y.__hash__ is None or (code := labels.codes.get(y)) is None:  # type: ignore[assignment]
            (wrapped := np.empty(1, object))[0] = y
            [code], labels = labels.code(wrapped)
        if stream.weighting:
            stream.require_weights(weight)
        share, shift, may_change_roles = 1.0, 0.0, not roles
        if weight is not None:
            share = self._weight(row, weight)
            may_change_roles = may_change_roles or (isinstance(weight, str) and weight != roles.get("weights"))
        if offset is not None or exposure is not None or "offset" in roles or "exposure" in roles:
            offset, exposure = as_fitted(self._loss, roles, offset, exposure).values()
            shift, may_change_roles = self._offset(row, code if share else 0.0, offset, exposure), True
        if labels and labels.backwards:
            checks.check_orientation(labels, offset is not None or "offset" in roles)
        if not share or shift == -math.inf:
            return

        entries = table.dicts.grow(row, table.played, (target or roles.get("target"), weight, offset, exposure))
        stream.columns, stream.labels, encoder = table, labels, table.encoder
        if may_change_roles or (target and target != roles.get("target")):
            stream.note_roles({"target": target or code, "weights": weight, "offset": offset, "exposure": exposure})
        stream.learn_one(entries, encoder.width, encoder.centred, code, share, shift)

    def _may_be_value(self, text: str) -> bool:
        """Text that cannot be a target may yet name one in another letter case."""
        if (labels := self.stream.labels) is None:
            return bool(looks_like_number(text))
        return text in labels.codes or (None in labels.known and (labels.are_text or not labels.codes))

    def _is_name(self, key: str, value: Any) -> bool:
        """A column spam may have the label spam. Digits prove nothing, as features may be named and valued 0 and 1."""
        labels = self.stream.labels
        if not labels or key not in labels.codes or key == self.stream.roles.get("target"):
            return True
        return isinstance(value, str) and value in labels.codes and not key.isdigit()

    def _named_target(self, row: Row, name: Any) -> tuple[str, Any]:
        if name is not None and self.table.response:
            refuse_target(self.table, name)
        if (name := name or self.stream.roles.get("target")) is None:
            raise InputError("there is no target: pass y")
        response = self.table.response
        if (y := response.value(row) if response else plain_value(find(row, name, ()))) is None:
            raise InputError(f"the row has no value for the target {name!r}")
        return name, y

    def _number(self, value: Any, name: str) -> float:
        if math.isnan(number := number_for(name, self.table.encoder).number(value)):
            raise InputError(f"column {name!r} has {value!r:.60}, but the row needs a number there")
        return number

    def _shift(self, row: Row, offset: Any, exposure: Any) -> float:
        names = (name for name in (offset, exposure) if isinstance(name, str))
        return row_offset(row, {name: number_for(name, self.table.encoder) for name in names}, offset, exposure)

    def _weight(self, row: Row, weight: Any) -> float:
        given = self._number(find(row, weight, ()), weight) if isinstance(weight, str) else weight
        if (share := checks.one_number(given, "weight")) < 0:
            raise InputError(f"weight must not be negative, but is {share:g}")
        return share

    def _offset(self, row: Row, y: float, offset: Any, exposure: Any) -> float:
        check_offsets(self._loss, offset, exposure)
        if (shift := self._shift(row, offset, exposure)) > -math.inf:
            checks.check_offset(abs(shift), self._loss)
        elif y:
            raise InputError(f"y must be 0 where the exposure is 0, but is {y:g}")
        return shift
