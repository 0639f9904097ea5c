"""A closing total, which shows itself by its numbers or by its label, and the summary rows that follow it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polyak.io.batch import Batch, is_empty
from polyak.io.numbers import NUMBER_PATTERNS, looks_like_number, parse_number, parse_numbers
from polyak.io.reading import Reading, answering

LAST_ROWS = 6  # of a table, among which a total is looked for
_WIDEST = 256  # columns; among more, a sum is likelier to be chance, and looking takes time
_FEWEST_TERMS = 10  # values above zero, of which a sum is hardly ever equalled by chance
_SAMPLED_ROWS = 300  # of a batch, which a total must outweigh before all are summed
_SMALL_COUNT = 100  # but a whole sum below this may be, so it needs a second sign
_SUM_ROUNDING, _MEAN_ROUNDING = 1e-5, 5e-3  # relative
_LABELLED_ROUNDING = 1e-3  # how far a total that says it is one may be from the sum of the printed values
# A spreadsheet sums digits that it does not show. Their errors do not cancel, as many rows may have one fixed amount.
_MOST_HIDDEN, _MOST_HIDDEN_ALONE = 1e-2, 1e-4  # of a sum, with a second sign and with none, lest a real row match
_MOST_COUNTED = 2  # times that the rows above a grand total hold each amount, once subtotals stand among them
_LEAST_SHARE = (1 - _MOST_HIDDEN) / _MOST_COUNTED
_MOST_DECIMALS = 6
LABEL = r"(?i)^\s*(grand |sub-?)?totals?\b|\b(sub-?)?totals?\W*$|^\s*sum\W*$"
find_label = re.compile(LABEL).search
is_statistic = re.compile(r"(?i)\s*(average|mean|median|count|min(imum)?|max(imum)?)\W*").fullmatch
_LONGEST_FOOTER = 100  # rows, most of which a spreadsheet may have left blank


class Totals(NamedTuple):
    rows: Sequence[int] = ()
    is_whole: bool = True  # whether these are all that the table has, and each has been checked


@dataclass
class ColumnSums:
    """What the batches so far add up to, in the columns that the reader has parsed and that are never negative."""

    sums: dict[str, float] = field(default_factory=dict)
    terms: dict[str, int] = field(default_factory=dict)  # counted only until there are enough
    rows: int = 0

    def add(self, frame: pl.DataFrame) -> None:
        if frame.width > _WIDEST or not frame.height:
            return
        earlier, self.sums = self.sums, {}
        for values in frame:
            name = values.name
            if values.dtype == pl.Float64 and (name in earlier or not self.rows) and not _has_negatives(values):
                self.sums[name] = earlier.get(name, 0.0) + float(values.sum())
                if self.terms.setdefault(name, 0) < _FEWEST_TERMS:
                    self.terms[name] += int((values > 0).sum())
        self.rows += frame.height

    def summary_rows(self, frame: pl.DataFrame, last: np.ndarray) -> Totals:
        """Find a total among the `last` rows of the next batch, and then those after it that are no observations."""
        if frame.width > _WIDEST or not len(last) or not (suspects := self._suspects(frame, last)):
            return Totals()
        names, amounts = amounts_of(frame[suspects])
        values = np.nan_to_num(amounts, posinf=0, neginf=0)
        above = np.cumsum(values, axis=0) - values + [self.sums.get(name, 0.0) for name in names]
        hidden = _hidden_by_rounding(values, self.rows + frame.height)
        for times in range(1, _MOST_COUNTED + 1):
            sums = above / times
            is_sum, is_sure = (
                (np.abs(values - sums) <= np.clip(hidden, _SUM_ROUNDING * sums, most * sums)) & (values > 0)
                for most in (_MOST_HIDDEN, _MOST_HIDDEN_ALONE)
            )
            for row in last[is_sum[last].any(axis=1)].tolist():
                terms = np.count_nonzero(values[:row], axis=0) + [self.terms.get(name, 0) for name in names]
                summed = is_sum[row] & (terms >= _FEWEST_TERMS) & (values[:row] >= 0).all(axis=0)
                if row:  # in a column that doubles, every value is about the sum of those above
                    summed &= ~np.isclose((1 + 1 / times) * values[row - 1], values[row], rtol=_MEAN_ROUNDING, atol=0)
                has_gap = _has_new_gap(frame, row)[0]
                summed &= is_sure[row] | (has_gap & is_telling(values[row]))
                if is_telling(values[row, summed]).any() or len(set(np.array(names)[summed])) + has_gap > 1:
                    counts = self.rows + np.count_nonzero(~np.isnan(amounts[:row, summed]), axis=0)
                    return Totals(with_restatements(frame, row, values[:, summed], counts), is_whole=times == 1)
        return Totals()

    def _suspects(self, frame: pl.DataFrame, last: np.ndarray) -> list[str]:
        """Name the columns in which one of these rows may be a total of the few above it. Most have none."""
        start = max(0, int(last[0]) - _FEWEST_TERMS)
        tail, places = frame[start : int(last[-1]) + 1], (last - start).tolist()
        suspects = self._outweighing(tail, places)
        if suspects and start > _SAMPLED_ROWS:  # a long tail often outweighs so few, and summing all of a text is slow
            sample = frame[suspects][:start].gather_every(start // _SAMPLED_ROWS)
            suspects = self._outweighing(pl.concat([sample, tail[suspects]]), [k + sample.height for k in places])
        return suspects

    def _outweighing(self, rows: pl.DataFrame, places: list[int]) -> list[str]:
        suspects = []
        for name, cells in zip(rows.columns, zip(*rows.rows(), strict=True), strict=True):
            if self.rows and name not in self.sums:
                continue
            readings: Any = [[cell if isinstance(cell, int | float) else 0 for cell in cells]]
            if any(isinstance(cell := cells[k], str) and looks_like_number(cell.strip()) for k in places):
                readings = [[(cell and parse_number(cell, mark)) or 0 for cell in cells] for mark in NUMBER_PATTERNS]
            for values in readings:
                above = list(accumulate(values, initial=self.sums.get(name, 0.0)))
                large = (k for k in places if values[k] > 0 and values[k] >= above[k] * _LEAST_SHARE)
                if any(min(values[: k + 1]) >= 0 for k in large):
                    suspects.append(name)
                    break
        return suspects


def with_restatements(frame: pl.DataFrame, row: int, amounts: np.ndarray, counts: np.ndarray | int) -> list[int]:
    """List a closing total, which sums so many of each column of amounts, and the later rows that are no data."""
    totals, below = amounts[row], amounts[row:]
    restates = np.isclose(below, totals / counts, _MEAN_ROUNDING, 0) | np.isclose(below, totals, _SUM_ROUNDING, 0)
    is_named = [isinstance(cell, str) and bool(is_statistic(cell)) for cell in frame[row:, 0]]
    return [row + int(k) for k in np.flatnonzero(_has_new_gap(frame, row) | restates.all(axis=1) | is_named)]


def footer_rows(frame: pl.DataFrame, reading: Reading) -> int:
    """Count the closing rows that are blank or hold one cell, such as a source, back to any that may be a total."""
    for count in range(min(frame.height, _LONGEST_FOOTER)):
        filled = sum(cell not in (None, "") for cell in frame.row(-1 - count))
        if filled > 1 or (
            (label := total_label(frame[: frame.height - count], reading)) and _is_bare(frame[-1 - count, label])
        ):
            return count
    return 0


def total_label(frame: pl.DataFrame, reading: Reading) -> str | None:
    """Find the column in which the last row's first word labels it as a total, unless that is a level of the model."""
    cells = zip(frame.columns, frame.row(-1), strict=True) if frame.height else ()
    words = ((name, cell) for name, cell in cells if isinstance(cell, str) and any(map(str.isalpha, cell)))
    column, word = next(words, ("", ""))
    return column if find_label(word) and not has_level([word], column, reading) else None


def has_level(words: list[str], column: str, reading: Reading) -> bool:
    """Say whether the model that reads this column knows any of these words as a level."""
    return any(answering(words, reading.levels[name]) for name in answering([column], reading.levels))


def ends_in_sums(frame: pl.DataFrame, label: str, is_whole: bool) -> bool:
    """Say whether the last row has a label of its own, and either a column's sum or a column's only empty cell.

    A label with other words, such as Total Wine, may be a name. So it needs a sum, and one that is no accident.
    """
    if (frame[label][:-1] == frame[-1, label]).any() or (is_whole and frame.height < 3):
        return False
    amounts = np.nan_to_num(amounts_of(frame)[1], posinf=0, neginf=0)
    last, above = amounts[-1], amounts[:-1].sum(axis=0)
    is_sum = np.abs(last - above) <= labelled_slack(amounts, above)
    if not _is_bare(frame[-1, label]):
        return is_whole and bool((is_sum & is_telling(last) & (np.count_nonzero(amounts[:-1], axis=0) > 1)).any())
    if (is_sum | ((last > above) & (above > 0) & (not is_whole)))[last != 0].any():
        return True
    return any(values[-1] in (None, "") and not values[:-1].has_nulls() for values in frame)


def noting_total(batch: Batch, reading: Reading) -> Batch:
    """A frame is taken as it is given, but it may have been read from a sheet with its total."""
    columns = batch.frame.get_columns() if batch.frame.height and batch.frame.width <= _WIDEST else []
    if not any(values.dtype == pl.String and find_label(values[-1] or "") for values in columns):
        return batch
    frame = pl.DataFrame([values for values in columns if values.dtype == pl.String or values.dtype.is_numeric()])
    is_total = (label := total_label(frame, reading)) is not None and ends_in_sums(frame, label, is_whole=True)
    return replace(batch, notes=batch.notes + ("The last row looks like a total, but was read as data.",) * is_total)


def is_telling(totals: np.ndarray) -> np.ndarray:
    """Mark the sums that a real row would hardly equal by chance."""
    return np.asarray((np.abs(totals) >= _SMALL_COUNT) | (totals != np.rint(totals)))


def labelled_slack(amounts: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Say how far from these sums of the amounts a row may be that is labelled as a total."""
    sizes = np.abs(sums)
    return np.asarray(
        np.clip(_hidden_by_rounding(amounts, len(amounts)), _LABELLED_ROUNDING * sizes, _MOST_HIDDEN * sizes)
    )


def _hidden_by_rounding(amounts: np.ndarray, count: int) -> np.ndarray:
    """Say for each column how far the digits that it does not show can move a sum of so many values."""
    last_place = np.zeros(amounts.shape[1:])
    for decimals in range(_MOST_DECIMALS, -1, -1):
        last_place = np.where((amounts.round(decimals) == amounts).all(axis=0), 10.0**-decimals, last_place)
    return np.asarray(last_place / 2 * count)


def _is_bare(label: str) -> bool:
    return not re.sub(LABEL, "", label).strip(" :")


def _has_negatives(values: pl.Series) -> bool:
    least: Any = values.min()
    return least is not None and least < 0


def amounts_of(frame: pl.DataFrame) -> tuple[list[str], np.ndarray]:
    """Return the columns as numbers, with their names. One of text comes twice, once for each decimal mark."""
    typed, written = [v for v in frame if v.dtype.is_numeric()], [v for v in frame if v.dtype == pl.String]
    parts = [np.empty((frame.height, 0)), *(values.to_numpy() for values in typed)]
    if written:
        text = pl.concat(written, rechunk=True)
        parts += [parse_numbers(text, mark).to_numpy().reshape(len(written), -1).T for mark in NUMBER_PATTERNS]
    return [values.name for values in typed + written + written], np.column_stack(parts)


def _has_new_gap(frame: pl.DataFrame, start: int) -> np.ndarray:
    """Mark, from this row on, those with an empty cell in a column that is full above it. Blank rows do not count."""
    empty = np.column_stack([is_empty(values) for values in frame])
    above = empty[:start][~empty[:start].all(axis=1)]
    return np.asarray(empty[start:, ~above.any(axis=0)].any(axis=1))
