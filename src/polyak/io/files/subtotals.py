"""Totals at the top of a table and among its rows, as a pivot table has them. They need both a label and a sum."""

import numpy as np
import polars as pl

from polyak.io.batch import is_empty
from polyak.io.files.totals import LABEL, amounts_of, find_label, has_level, is_telling, labelled_slack
from polyak.io.reading import Reading


def subtotal_rows(frame: pl.DataFrame, filled: np.ndarray, reading: Reading) -> tuple[list[int], bool]:
    """Find labelled rows among those `filled` that mostly sum stretches of the others, and say whether all do."""
    ends = (cell for k in (*filled[:1], *filled[-1:]) for cell in frame.row(k))
    if not any(isinstance(cell, str) and find_label(cell) for cell in ends):  # which spares most tables the search
        return [], False
    table, is_total, is_repeated = frame[filled], np.zeros(len(filled), bool), False
    for values in table.select(pl.col(pl.String)):
        is_label = values.str.contains(LABEL).fill_null(False)
        if has_level((words := values.filter(is_label)).unique().to_list(), values.name, reading):
            return [], False
        is_total |= is_label.to_numpy()
        is_repeated |= words.filter(~words.str.contains("(?i)sub-?total")).is_duplicated().any()
    empty = np.column_stack([is_empty(values) for values in table])
    # Official statistics list Total beside Male and Female, in rows as whole as any other. There it is a level.
    is_level = is_repeated and not empty[is_total][:, ~empty[~is_total].any(axis=0)].any()
    if is_level or not is_total[:-1].any():
        return [], False
    share = max((_share_of_sums(own, is_total) for own in amounts_of(table)[1].T), default=0.0)
    return filled[is_total].tolist() if share > 0.5 else [], share == 1


def _share_of_sums(amounts: np.ndarray, is_total: np.ndarray) -> float:
    """Return the share of totals that sum the rows from them to another total or an end of the table, either way."""
    amounts = np.nan_to_num(amounts, posinf=0, neginf=0)
    totals, running = amounts[is_total], np.cumsum(amounts * ~is_total)
    here, slack = running[is_total], labelled_slack(amounts, totals)
    bounds, wanted = np.sort(np.r_[0, here, running[-1]]), np.array([here - totals, here + totals])
    is_met = (np.searchsorted(bounds, wanted - slack) < np.searchsorted(bounds, wanted + slack, "right")).any(axis=0)
    return float(is_met[totals != 0].mean()) if is_met[is_telling(totals)].any() else 0.0
