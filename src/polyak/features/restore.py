"""A table's encoding from its saved state, which is trusted no more than any other file."""

import math
from typing import Any, get_args

from polyak.features.columns import Column, Kind
from polyak.features.encoding import Factor, Measure, TableEncoding
from polyak.features.hashing import MOST_HASH_BITS


def restore_table(state: dict[str, Any]) -> TableEncoding:
    """Raises KeyError, TypeError or ValueError if the state is damaged."""
    measures = tuple(map(_measure, _typed(state["measures"], list)))
    factors = tuple(map(_factor, _typed(state["factors"], list)))
    interactions = tuple((a, b) for a, b in map(_texts, _typed(state["interactions"], list)))
    encoding = TableEncoding(measures, factors, interactions, _typed(state["text_target"], bool))
    inputs = set(encoding.inputs)
    if len(inputs) < len(encoding.inputs):
        raise ValueError("a column appears twice")
    if not inputs.issuperset(name for pair in (*interactions, *(f.columns for f in factors)) for name in pair):
        raise ValueError("an interaction names an unknown column")
    return encoding


def _measure(state: dict[str, Any]) -> Measure:
    kind, fill = state["kind"], float(_typed(state["fill"], float, int))
    if kind == "category" or kind not in get_args(Kind) or not math.isfinite(fill):
        raise ValueError(f"column {state['name']!r} has an unknown kind or an infinite mean")
    day_first = _typed(state["day_first"], bool, type(None))
    column = Column(_typed(state["name"], str), kind, _typed(state["lenient"], bool), day_first)
    return Measure(column, fill, _typed(state["flagged"], bool))


def _factor(state: dict[str, Any]) -> Factor:
    columns, levels, pooled = (_texts(state[field]) for field in ("columns", "levels", "pooled"))
    bits = _typed(state["hash_bits"], int, type(None))
    if (len(columns), len(pooled)) not in ((1, 0), (2, 0), (2, 2)) or bits not in (None, *range(1, MOST_HASH_BITS + 1)):
        raise ValueError(f"category {columns} has impossible settings")
    if not levels or len(set(levels)) < len(levels):
        raise ValueError(f"category {columns} has no levels, or one twice")
    return Factor(columns, levels, bits, pooled)


def _texts(values: Any) -> tuple[str, ...]:
    if set(map(type, _typed(values, list))) - {str}:
        raise TypeError("a name or a level is not text")
    return tuple(values)


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"{value!r:.40} is not of type {types[0].__name__}")
    return value
