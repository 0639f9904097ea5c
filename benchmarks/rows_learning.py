"""Predicting and then learning each dict of raw values, against river's pipeline. `learning.py` compares the losses."""

from clock import timed
from contest import Outcome, Row
from learning import examples, with_polyak, with_river
from rows_serving import TABLES

TIMED_ROWS = 30_000


def outcomes(wanted):
    for problem in filter(wanted, TABLES):
        rows, y = (part[:TIMED_ROWS] for part in examples(problem))
        with_polyak(rows[:5000], y[:5000])  # which loads the compiled loops
        ours, theirs = timed(lambda: with_polyak(rows, y))[0], timed(lambda: with_river(rows, y), most=1)[0]  # noqa: B023
        yield Outcome(problem, ours / len(rows), "river", theirs / len(rows))


ROWS = [Row("`predict_one` and then `update_one`", 1, outcomes)]
