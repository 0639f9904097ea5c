"""The forms in which a theorem can be evaluated, and the route from each form's name to its numbers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyak.bounds import strided, tails
from polyak.bounds.assumptions import Constants
from polyak.bounds.checks import Counts, Floats, nan_to_infinity
from polyak.bounds.closed import CLOSED
from polyak.bounds.course import Course, joined
from polyak.bounds.printed import PRINTED, PRINTED_C_FIXED
from polyak.bounds.recursions import RECURSIONS, paper_recursion
from polyak.bounds.steps import PowerLaw, Schedule, long_strides, single_steps
from polyak.errors import InputError

STRIDES = 1000  # keeps the strided form within a few per cent of the recursion
LONGEST_RECURSION = 10**10  # already minutes of work


class Form(NamedTuple):
    theorems: Mapping[int, Callable[..., Any]]  # a recursion or a formula for each
    guaranteed: bool


FORMS = {
    "recursion": Form(RECURSIONS, guaranteed=True),
    "strided": Form(RECURSIONS, guaranteed=True),
    "closed": Form(CLOSED, guaranteed=True),
    "recursion_H2": Form({1: lambda c, run: RECURSIONS[1](replace(c, smooth_samples=False), run)}, guaranteed=True),
    "recursion6": Form({1: paper_recursion}, guaranteed=True),
    "printed": Form(PRINTED, guaranteed=False),
    "printed_C_fixed": Form(PRINTED_C_FIXED, guaranteed=False),
}


def form_named(name: str, theorem: int | None, risk: float | None) -> Form:
    if name not in FORMS:
        raise InputError(f"unknown form {name!r}: choose from {', '.join(FORMS)}")
    form = FORMS[name]
    if risk and form.theorems is not RECURSIONS:
        raise InputError(f"the {name} form bounds only the mean; for `confidence`, use the recursion or strided form")
    if theorem is None and form.theorems not in (RECURSIONS, CLOSED):
        raise InputError(f"the {name} form is for comparison with the paper, so name a theorem")
    if theorem in RECURSIONS and theorem not in form.theorems:
        offered = ", ".join(other for other in FORMS if theorem in FORMS[other].theorems)
        raise InputError(f"Theorem {theorem} has no {name} form: choose from {offered}")
    return form


@np.errstate(all="ignore")
def evaluate(
    form: str, theorem: int, c: Constants, schedule: Schedule, n: Counts, average_from: int, risk: float | None
) -> Floats:
    """Return one theorem's bounds at the sorted, distinct step numbers `n`."""
    rule = FORMS[form].theorems[theorem]
    if form.startswith("recursion"):
        run = _stepwise_course(schedule, n, average_from)
        return tails.quantile(theorem, c, run, risk) if risk else joined(rule(c, run))
    if not isinstance(schedule, PowerLaw):
        raise InputError(f"the {form} form needs steps given as (C, alpha); the recursion takes any steps")
    if form == "strided":
        C, alpha = np.array([[schedule.C], [schedule.alpha]])
        return side_by_side(theorem, c, C, alpha, n, average_from, risk=risk)[0]
    if average_from:
        raise InputError(f"the {form} form averages from the start; use the recursion to delay the average")
    return nan_to_infinity(rule(c, schedule.C, schedule.alpha, n.astype(np.float64)))


@np.errstate(all="ignore")
def side_by_side(
    theorem: int,
    c: Constants,
    C: Floats,
    alpha: Floats,
    n: Counts,
    average_from: int = 0,
    strides: int = STRIDES,
    risk: float | None = None,
) -> Floats:
    """Evaluate the strided form, with a row for each pair of C and alpha and a column for each n."""
    run = Course(strided, partial(long_strides, C, alpha, n, average_from, strides), n, average_from)
    return tails.quantile(theorem, c, run, risk) if risk else joined(RECURSIONS[theorem](c, run))


def _stepwise_course(schedule: Schedule, n: Counts, average_from: int) -> Course:
    if n[-1] > LONGEST_RECURSION:
        raise InputError(f"the recursion visits every step, too many at n = {n[-1]:.3g}: use the strided form")
    from polyak.bounds import stepwise  # only this form pays for importing Numba

    return Course(stepwise, partial(single_steps, schedule, int(n[-1]), average_from), n, average_from)
