"""The classes of a stream, which may be stated or, if there are two, learnt as they come."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polyak.api.task import MAX_CLASSES
from polyak.engine.loss import Loss
from polyak.engine.losses import Softmax
from polyak.errors import InputError
from polyak.model.fitted import Fitted

UNSEEN = "(unseen)"  # stands for the second of two text labels until it turns up


@dataclass(frozen=True)
class Labels:
    known: list[Any]  # the label that the solver calls 0, 1, …; None for one still to come
    backwards: bool = False  # whether the second to arrive sorted before the first, so that margins need negating

    @classmethod
    def of(cls, loss: Loss, classes: Any, start: Fitted | None) -> "Labels | None":
        if not loss.classifies:
            if classes is not None:
                raise InputError(f"`classes` needs a loss for classes, but the loss is {loss.name}")
            return None
        if start is not None and start.classes is not None:
            return cls._after(start.classes.tolist(), classes, isinstance(loss, Softmax))
        if classes is None and isinstance(loss, Softmax):
            raise InputError("the softmax loss needs `classes`, the list of all labels that the stream may have")
        if classes is None:
            return cls([None, None])
        given = np.asarray(classes, object)
        if given.ndim != 1 or not 2 <= len(set(given)) <= (MAX_CLASSES if isinstance(loss, Softmax) else 2):
            expected = f"2 to {MAX_CLASSES}" if isinstance(loss, Softmax) else "two (for more, use softmax)"
            raise InputError(f"`classes` must list distinct labels: {expected}, not {classes!r:.80}")
        return cls(_in_order([_label(label) for label in set(given)]))

    @classmethod
    def _after(cls, earlier: list[Any], classes: Any, may_grow: bool) -> "Labels":
        """A model from a stream that had shown one label has a stand-in for the other."""
        known = [None if label == UNSEEN or label != label else _label(label) for label in earlier]
        given = known if classes is None else list(map(_label, np.asarray(classes, object).flat))
        new = _in_order(list({*given} - {*known}))
        if {*known} - {*given, None} or len(new) > (MAX_CLASSES - len(known) if may_grow else known.count(None)):
            raise InputError(f"`classes` must {'include' if may_grow else 'be'} those of `start`: {earlier[:10]}")
        return cls(known + new) if may_grow else cls(known).code(np.array(new, object))[1]

    @classmethod
    def restored(cls, state: dict[str, Any], outputs: int) -> "Labels":
        _in_order([_label(label) for label in state["known"] if label is not None])
        if len(state["known"]) != max(2, outputs):
            raise ValueError("its classes are not those of its solver")
        return cls(list(state["known"]), state["backwards"] is True)

    @property
    def classes(self) -> np.ndarray:
        if None not in self.known:
            return np.array(self.known[::-1] if self.backwards else self.known)
        low, high = self.known
        if low is None and high is None:
            return np.array([0, 1])
        if low is None:
            return np.array([type(high)(0), high])
        usual = {0: type(low)(1), -1: 1}
        return np.array([low, UNSEEN if isinstance(low, str) else usual.get(low, np.nan)])

    @property
    def are_text(self) -> bool:
        return any(isinstance(label, str) for label in self.known)

    @cached_property
    def codes(self) -> dict[Any, float]:
        return {label: float(k) for k, label in enumerate(self.known) if label is not None}

    def code(self, y: np.ndarray, where: Callable[[int], str] | None = None) -> tuple[np.ndarray, "Labels"]:
        """The solver's number for each label, and the labels as they stand after these. `where` names a row."""
        if len(self.known) == 2 and None not in self.known:
            high = y == self.known[1]
            if np.count_nonzero(high) + np.count_nonzero(y == self.known[0]) == len(y):
                return high.astype(np.float64), self
        values, known, respelt = y.tolist(), list(self.known), {}
        for label in map(_label, _distinct(values)):
            if label in known:
                continue
            if isinstance(label, str) and (place := _place_as_read(label, known)) is not None:
                respelt[label] = float(place)
                continue
            if None not in known:
                row = f" in {where(values.index(label))}" if where else ""
                raise InputError(f"y has the label {label!r}{row}, but the classes are {sorted(known)[:10]}")
            _in_order([label, *(other for other in known if other is not None)])
            # The usual pairs, 0 and 1, −1 and 1, or False and True, come out in order whichever arrives first.
            known[1 if label == 1 and known[1] is None else known.index(None)] = label
        places = {label: float(k) for k, label in enumerate(known)} | respelt
        labels = Labels(known, None not in known and known[0] > known[1]) if None in self.known else self
        return np.fromiter(map(places.__getitem__, values), np.float64, len(values)), labels


def _distinct(values: list[Any]) -> Iterable[Any]:
    return dict.fromkeys(values) if all(isinstance(value, Hashable) for value in values[:1]) else values


def _place_as_read(text: str, known: list[Any]) -> int | None:
    """Find the label that a fit would have read this text as, as it reads " yes" as "yes" and "1.0" as 1."""
    from polyak.features.levels import tidy

    spellings = [label if label is None or isinstance(label, str) else str(label).lower() for label in known]
    return spellings.index(tidy(text)) if tidy(text) in spellings else None


def _label(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not np.isfinite(value)):
        raise InputError(f"a label must be text, a boolean or a finite number, not {value!r}")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**62 else value


def _in_order(labels: list[Any]) -> list[Any]:
    try:
        return sorted(labels)
    except TypeError:
        raise InputError(f"the labels mix text and numbers: {labels[:10]}") from None
