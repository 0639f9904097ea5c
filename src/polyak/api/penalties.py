"""From the penalty that the user described, or did not, to the one that is used."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from polyak.api.options import Options, is_auto
from polyak.api.sample import has_distinct_rows
from polyak.api.spelling import suggestion
from polyak.api.task import Task, with_penalty
from polyak.errors import InputError
from polyak.features.dataset import Encoding, are_many
from polyak.features.narrowing import NarrowedEncoding, whole_of
from polyak.objective.penalty import Penalty

_NARROW = 2000  # parameters, beyond which a model is for predicting, not for reading
FEW_COLUMNS = 20  # up to which a model is one that its user wrote out, and is fitted as written


class Columns:
    """Finds encoded columns by name or position. The name of a category or of a term stands for all its columns."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding

    @cached_property
    def _places(self) -> dict[str, Any]:
        groups = {category.name: slice(category.start, category.stop) for category in self.encoding.categories}
        terms = self.encoding.term_spans() if self.encoding.has_units else ()
        return (
            {term.label: slice(term.span.start, term.span.stop) for term in terms}
            | groups
            | {name: j for j, name in enumerate(self.encoding.names())}
        )

    def find(self, option: str, key: Any) -> Any:
        if isinstance(self.encoding, NarrowedEncoding) and (place := self.encoding.find(key)) is not None:
            return place
        if isinstance(key, int | np.integer) and not isinstance(key, bool) and 0 <= key < self.encoding.width:
            return key
        if key not in self._places:
            terms = self.encoding.term_spans() if self.encoding.has_units else ()
            if labels := [term.label for term in terms if key in term.inputs]:
                raise InputError(f"`{option}` names {key!r}, which has no coefficient of its own: name {labels[0]!r}")
            raise InputError(f"`{option}` names {key!r}, which is not a column{suggestion(key, list(self._places))}")
        return self._places[key]

    def vector(self, option: str, given: Any, default: float) -> float | np.ndarray:
        """Return an option's value as a number, or as one for each column."""
        width = self.encoding.width
        if given is None:
            return default
        try:
            if isinstance(given, Mapping):
                values = np.full(width, default)
                # A level's own entry overrides its category's.
                found = [(self.find(option, key), float(value)) for key, value in given.items()]
                for place, value in sorted(found, key=lambda pair: not isinstance(pair[0], slice)):
                    values[place] = value
            else:
                values = np.asarray(given, np.float64)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"`{option}` must be a number, a vector or a mapping by name, not {given!r}") from None
        whole = whole_of(self.encoding).width
        if isinstance(self.encoding, NarrowedEncoding) and values.shape == (whole,):
            values = values[self.encoding.columns]
        if values.shape not in ((), (width,)):
            raise InputError(
                f"`{option}` must have one value for each of the {whole} columns, not shape {values.shape}"
            )
        if np.isnan(values).any() or (default == 0 and not ((values >= 0) & (values < np.inf)).all()):
            raise InputError(f"`{option}` must be {'finite and not negative' if default == 0 else 'free of NaN'}")
        return values if values.ndim else float(values)

    def penalised(self, exempt: Any) -> float | np.ndarray:
        """Return 1 for each column that the penalty applies to, and 0 for the exempt."""
        keys = [exempt] if isinstance(exempt, str | int) else list(() if exempt is None else exempt)
        if not keys:
            return 1.0
        mask = np.ones(self.encoding.width)
        for key in keys:
            mask[self.find("exempt", key)] = 0
        return mask


def stated_penalty(options: Options, columns: Columns) -> Penalty:
    """Return the penalty as given, with 0 for a part that is still to be chosen."""
    mask = columns.penalised(options.exempt)
    l2, l1 = (
        0.0 if is_auto(given) else columns.vector(name, given, 0.0)
        for name, given in (("l2", options.l2), ("l1", options.l1))
    )
    if absorbed := [category.start for category in columns.encoding.categories if category.absorbed]:
        mask = mask * (np.arange(columns.encoding.width) < absorbed[0]) if np.any(l2) else 0.0
    lower, upper = columns.vector("lower", options.lower, -np.inf), columns.vector("upper", options.upper, np.inf)
    if np.count_nonzero((lower > upper) | (lower == np.inf) | (upper == -np.inf)):
        raise InputError("`lower` and `upper` leave no value for some coefficient")
    return Penalty.of(columns.encoding.width, l2 * mask, l1 * mask, lower, upper)


def ridged_words(task: Task) -> np.ndarray:
    """Return 1 for each column of text() that brings its own ridge. None does if a penalty was given."""
    mask, options = np.zeros(task.problem.design.width), task.options
    for words in task.dataset.encoding.vocabularies if options.l1 is None and options.l2 is None else ():
        mask[words] = 1
    return mask * Columns(task.dataset.encoding).penalised(options.exempt) if mask.any() else mask


def why_ridge(task: Task, for_error_bars: bool = False) -> str | None:
    """Say why the default is a ridge here. Return None for a narrow problem, which is left unpenalised.

    A category with many levels calls for one only where it could not become re(g), as with `passes` or in a path. The
    ridge then voids the intervals, so not if error bars were asked for.
    """
    design, outputs, observations = task.problem.design, task.problem.outputs, task.observations
    columns = int(with_penalty(task.problem, Penalty.of(design.width)).movable.sum())
    width = whole_of(task.dataset.encoding).width  # leaving out empty columns changes no default
    columns += width - task.dataset.encoding.width
    columns -= sum(map(len, design.vocabularies))  # which bring their own
    shrunk = {prior.span.start for prior in task.dataset.encoding.priors}
    for category in design.categories:
        levels = category.stop - category.start
        if category.absorbed or category.start in shrunk:
            columns -= levels
        elif not for_error_bars and are_many(levels, task.telling_observations):
            return f"{category.name} has {levels:,} levels"
    if (
        columns * max(1, outputs - 1) > _NARROW
        or columns > observations
        or (columns > FEW_COLUMNS and (2 * columns > observations or not has_distinct_rows(design, columns)))
    ):
        return f"there are {width:,} columns" + (f" for each of {outputs:,} classes" if outputs > 2 else "")
    return None
