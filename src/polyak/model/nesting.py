"""The restrictions that turn a model into a smaller one, all of whose columns it has by name.

The added coefficients need not be what is restricted. `x:g` has a slope for each level, while `x + x:g` holds the first
of those at zero and calls it `x`. So the restrictions are those contrasts of the added coefficients that stay the same
however the dependencies among the columns are settled.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polyak.features.dataset import TermSpan
from polyak.features.factors import OneHot, Pair
from polyak.features.levels import JOINT
from polyak.features.product import Product
from polyak.features.terms import Factor, Number, PolyColumn
from polyak.inference.estimable import blind_contrasts
from polyak.model.fitted import Fitted


class Restrictions(NamedTuple):
    terms: list[TermSpan]  # that are zero as a whole, and so are tested as `terms` does it
    contrasts: list[dict[str, float]]


class _Cells(NamedTuple):
    """The columns of one term. Their places count the intercept's as 0."""

    categories: tuple[str, ...]
    levels: dict[int, dict[str, str]]  # of each category, at each place


def unshrunk_parameters(model: Fitted) -> float:
    spans = [term.span for term in model.encoding.term_spans() if term.label not in model.shrinkage]
    return float(model.has_intercept * _outputs(model) + sum(model.column_df[span].sum() for span in spans))


def restrictions(small: Fitted, large: Fitted) -> Restrictions | None:
    """Return None unless there is one for each added parameter, which shows that no dependency was missed."""
    shared = np.r_[small.has_intercept, large.encoding.positions_in(small.encoding) >= 0]
    estimated = np.r_[large.has_intercept, large.estimated]
    used = small.encoding.positions_in(large.encoding)[small.estimated] + 1
    references = large.references[~shared[large.references + 1]] + 1
    moves = list(aliasings := _aliasings(large, used, shared))
    if not estimated[used].all():
        moves += _dependencies(large)
    aliased = np.intersect1d(large.aliased + 1, np.flatnonzero(aliasings.any(axis=0) & ~shared))
    places = np.r_[references, aliased, np.flatnonzero(estimated & ~shared)]  # the first are preferred as anchors
    moves = [move[places] for move in moves]
    rows = blind_contrasts(np.reshape(moves, (len(moves), len(places))).T)[0][:, len(references) :]
    rows, places = rows[rows.any(axis=1)], places[len(references) :]
    if not 0 < len(rows) * _outputs(large) == unshrunk_parameters(large) - unshrunk_parameters(small):
        return None

    zero = np.zeros(len(estimated), bool)
    zero[places] = rows[np.count_nonzero(rows, axis=1) == 1].any(axis=0)
    spans = [term for term in large.encoding.term_spans() if zero[1:][term.span].any()]
    terms = [term for term in spans if (zero == estimated)[1:][term.span].all()]
    in_terms, names = (
        np.isin(places - 1, [j for term in terms for j in term.span]),
        ["intercept", *large.encoding.names()],
    )
    rest = rows[rows[:, ~in_terms].any(axis=1)]
    return Restrictions(terms, [{names[places[j]]: row[j] for j in np.flatnonzero(row)} for row in rest])


def _outputs(model: Fitted) -> int:
    return max(len(model.theta) - 1, 1)


def _aliasings(model: Fitted, used: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """Return the null vectors that no one term's test allows for: they free a `used` column, or join added terms."""
    size = model.theta.shape[1]
    if model.errors is None or not model.errors.null.size:
        return np.empty((0, size))
    null = model.errors.null[-size:].T
    moved = null[:, model.aliased + 1] != 0
    is_added = (null != 0) & ~shared
    added = is_added[:, 0] + sum(is_added[:, 1:][:, term.span].any(axis=1) for term in model.encoding.term_spans())
    return np.asarray(null[moved[:, np.isin(model.aliased + 1, used)].any(axis=1) | (moved.any(axis=1) & (added > 1))])


def _dependencies(model: Fitted) -> Iterator[np.ndarray]:
    """Yield the null vectors that the terms show. Two with the same numbers sum alike in each cell of their margin."""
    size = model.theta.shape[1]
    earlier = defaultdict[tuple[str, ...], list[_Cells]](list, {(): [_Cells((), {0: {}})] * model.has_intercept})
    for numbers, own in _cells(model):
        margins = {
            tuple(name for name in own.categories if name in other.categories): other for other in earlier[numbers]
        }
        for margin, other in margins.items():
            moves = defaultdict[tuple[str, ...], np.ndarray](lambda: np.zeros(size))
            for sign, cells in ((1, own), (-1, other)):
                for place, levels in cells.levels.items():
                    moves[tuple(levels[name] for name in margin)][place] = sign
            yield from moves.values()
        earlier[numbers].append(own)


def _cells(model: Fitted) -> Iterator[tuple[tuple[str, ...], _Cells]]:
    """Yield the numbers and the cells of each plain term. Cells that are hashed or pooled do not show their levels."""
    for span in model.encoding.term_spans():
        first = span.span.start + 1
        for term in span.terms:
            is_plain = span.label not in model.shrinkage and span.label not in model.absorbed
            if is_plain and isinstance(term, Number | PolyColumn | Product | Factor):
                factor = term.factor
                shows = isinstance(factor, OneHot) or (isinstance(factor, Pair) and not factor.pooled)
                categories = factor.columns if factor and shows else ()
                levels = enumerate(factor.levels if factor else [""], first)
                cells = {place: dict(zip(categories, level.split(JOINT), strict=False)) for place, level in levels}
                yield tuple(sorted(term.multipliers)), _Cells(categories, cells)
            first += term.width
