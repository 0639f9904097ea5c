"""Which columns of a cross add nothing to the terms before it. An unpenalised fit holds those at zero.

Every term keeps a column for each of its cells, so that a penalty treats all levels alike. A cell in which only the
categories S are away from their references measures their interaction, and is redundant if an earlier term with the
same numbers crosses all of S. This is R's rule, by which a category is fully coded only where its margin is absent.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from polyak.features.dataset import Crossing
from polyak.features.factors import Pair
from polyak.features.terms import Factor, Term


def crossings(spans: Iterable[tuple[Term, range]]) -> Iterator[Crossing]:
    earlier: defaultdict[tuple[str, ...], list[tuple[Term, range]]] = defaultdict(list)
    for term, span in spans:
        if isinstance(term, Factor) and (term.shrunk or term.absorbed):  # these keep all their levels
            continue
        alike = earlier[tuple(sorted(term.multipliers))]
        if term.factor and len(term.columns) > 1 and (departs := _departures(term.factor)) is not None:
            margins: dict[frozenset[str], range] = {}  # the first term that spans each margin, unless a larger one does
            for other, own in alike:
                margins.setdefault(frozenset(term.factor.columns).intersection(_categories(other)), own)
            redundant, columns = np.zeros(len(span), bool), [span]
            for margin, own in margins.items():
                if not any(margin < larger for larger in margins):
                    redundant |= ~departs[[name not in margin for name in term.factor.columns]].any(axis=0)
                    columns.append(own)
            if redundant.any():
                yield Crossing(np.concatenate(columns), span.start + np.flatnonzero(redundant))
        alike.append((term, span))


def reference_cells(term: Term) -> np.ndarray:
    """Mark the cells of a cross in which some category is at its reference. A margin could make any one redundant."""
    departs = _departures(term.factor) if term.factor and len(term.columns) > 1 else None
    return np.zeros(term.width, bool) if departs is None else np.asarray(~departs.all(axis=0))


def has_reference(factor: Factor) -> bool:
    """Say whether its first cell is the one that an intercept makes redundant."""
    if isinstance(factor, Pair) and not (factor.pooled or factor.at_reference(pl.Series(factor.levels[:1])).all()):
        return False
    return not (factor.shrunk or factor.absorbed)


def _categories(term: Term) -> tuple[str, ...]:
    return term.factor.columns if term.factor else ()


def _departures(factor: Factor) -> np.ndarray | None:
    """Mark, for each category, the cells that are not at its reference. Cells that are hashed or pooled do not show."""
    if isinstance(factor, Pair):
        return None if factor.pooled else ~factor.at_reference(pl.Series(factor.levels))
    return np.arange(factor.width)[None] > 0 if len(factor.columns) == 1 else None
