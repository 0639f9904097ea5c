"""Totals at the top of a table, among its rows or above a footer. They need both a label and a sum."""

from itertools import takewhile

import numpy as np
import polars as pl

from polyak.io.batch import is_empty
from polyak.io.files.totals import (
    LABEL,
    Totals,
    amounts_of,
    find_label,
    has_level,
    is_statistic,
    is_telling,
    labelled_slack,
    with_restatements,
)
from polyak.io.reading import Reading

_LAST_ROWS = 16  # among which a label is looked for, which costs far less than looking for a sum
_GRAND_ROUNDING = 0.01  # within which a total that has been checked is that of all the rows above it


def labelled_totals(frame: pl.DataFrame, filled: np.ndarray, reading: Reading) -> Totals:
    """Find labelled rows among those `filled` that mostly sum stretches of the others, unless only the last is one."""
    ends = {k: frame.row(k) for k in (*filled[:1].tolist(), *filled[-_LAST_ROWS:].tolist())}
    labelled = [k for k, row in ends.items() if any(isinstance(cell, str) and find_label(cell) for cell in row)]
    if not labelled:  # which spares most tables the search
        return Totals()
    above = [k for k in reversed(ends) if k < labelled[-1]]  # Max may be a name, unless it is next to the total
    statistics = list(takewhile(lambda k: is_statistic(str(ends[k][0])), above))
    filled = filled[~np.isin(filled, statistics)]
    table, is_total, is_repeated = frame[filled], np.zeros(len(filled), bool), False
    for values in table.select(pl.col(pl.String)):
        is_label = values.str.contains(LABEL).fill_null(False)
        if has_level((words := values.filter(is_label)).unique().to_list(), values.name, reading):
            return Totals()
        is_total |= is_label.to_numpy()
        is_repeated |= words.filter(~words.str.contains("(?i)sub-?total")).is_duplicated().any()
    empty = np.column_stack([is_empty(values) for values in table])
    # Official statistics list Total beside Male and Female, in rows as whole as any other. There it is a level.
    is_level = is_repeated and not empty[is_total][:, ~empty[~is_total].any(axis=0)].any()
    if is_level or not (is_total[:-1].any() or (statistics and is_total.any())):
        return Totals()
    amounts = np.nan_to_num(amounts_of(table)[1], posinf=0, neginf=0)
    shares, places = np.array([_share_of_sums(own, is_total) for own in amounts.T]), np.flatnonzero(is_total).tolist()
    if shares.max() <= 0.5:
        return Totals()
    amounts, last = amounts[:, shares == shares.max()], places[-1]
    data = amounts[:last][~is_total[:last]]
    footnotes = []
    if last >= table.height - _LAST_ROWS and np.allclose(data.sum(axis=0), amounts[last], rtol=_GRAND_ROUNDING):
        places[-1:] = with_restatements(table, last, amounts, len(data))
        footnotes = [*statistics, *range(filled[-1] + 1, frame.height)]
    return Totals(sorted({*filled[places].tolist(), *footnotes}), bool(shares.max() == 1))


def _share_of_sums(amounts: np.ndarray, is_total: np.ndarray) -> float:
    """Return the share of totals that sum the rows from them to another total or an end of the table, either way."""
    totals, running = amounts[is_total], np.cumsum(amounts * ~is_total)
    here, slack = running[is_total], labelled_slack(amounts, totals)
    bounds, wanted = np.sort(np.r_[0, here, running[-1]]), np.array([here - totals, here + totals])
    is_met = (np.searchsorted(bounds, wanted - slack) < np.searchsorted(bounds, wanted + slack, "right")).any(axis=0)
    if len(totals) > 1 and is_total[-len(totals) :].all():  # a closing block may sum groups that are scattered above
        is_met |= abs(totals[~is_met].sum() - running[-1]) <= slack.sum()
    return float(is_met[totals != 0].mean()) if is_met[is_telling(totals)].any() else 0.0
