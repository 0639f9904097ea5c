"""Random intercepts on real data, against lme4, which needs Rscript on the path. The whole call is timed.

lme4 gets its quickest settings: standardised numbers, no check of derivatives, and `nAGQ = 0`, which like polyak fits
the slopes together with the effects. Each line also gives both sides' deviations, which must agree.
"""

import os
import re
import subprocess
import tempfile
from functools import partial

import numpy as np
import pandas as pd
import panel_peers
import problems
from clock import timed
from contest import Outcome, Row

import polyak

_AGREEMENT = 0.1  # the share by which a deviation may differ from lme4's
_WARM_UP = 2000  # rows

LME4 = f"""{panel_peers.READ_COLUMNS}
suppressMessages(library(lme4)); formula <- as.formula(given[2]); groups <- given[-(1:3)]
data[groups] <- lapply(data[groups], factor)
quick <- list(optimizer = "nloptwrap", calc.derivs = FALSE)
fit <- function(rows) if (given[3] == "squared") lmer(formula, rows, control = do.call(lmerControl, quick)) else
  glmer(formula, rows, if (given[3] == "poisson") poisson else binomial, do.call(glmerControl, quick), nAGQ = 0)
invisible(try(suppressMessages(suppressWarnings(fit(head(data, {_WARM_UP})))), silent = TRUE))
seconds <- system.time(model <- fit(data))[["elapsed"]]
cat(seconds, sqrt(unlist(VarCorr(model)[groups])))
"""


def flights():
    """327,346 flights of 4,037 aircraft to 104 airports."""
    table = problems.flights_table("tailnum", "dest")
    return table.assign(late=1 * (table.arr_delay > 15))


def policies():
    """163,212 Belgian motor policies in 583 postcodes."""
    table = pd.read_parquet(problems.DATA / "beMTPL97.parquet")
    return table.assign(diesel=table.fuel == "diesel", log_years=np.log(table.expo))


DELAYS, CROSSED = ["dep_delay", "distance", "hour"], ["tailnum", "dest"]
PROBLEMS = {  # the table, loss, target, numbers, groups and offset
    "flights squared": (flights, "squared", "arr_delay", DELAYS, CROSSED, None),
    "flights logistic": (flights, "logistic", "late", DELAYS, CROSSED, None),
    "postcodes": (policies, "poisson", "nclaims", ["ageph", "bm", "power", "diesel"], ["postcode"], "log_years"),
}


def ask_lme4(data, formula, loss, groups):
    """Return its seconds, and each group's deviation."""
    with tempfile.TemporaryDirectory() as folder:
        panel_peers.write_columns(data, folder)
        command = ["Rscript", "-e", LME4, folder, re.sub(r"\bre\(", "(1 | ", formula), loss, *groups]
        output = subprocess.check_output(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})  # more only slow it
    seconds, *deviations = map(float, output.split())
    return seconds, np.array(deviations)


def race(problem, read, loss, target, numbers, groups, offset):
    table = read()
    data = table[numbers].astype(float).apply(lambda column: (column - column.mean()) / column.std())
    data = data.join(table[[target, offset] if offset else [target]])
    data = data.assign(**{group: pd.factorize(table[group])[0] for group in groups})
    formula = f"{target} ~ {' + '.join([*numbers, *(f're({group})' for group in groups)])}"
    ours = partial(polyak.fit, data, formula=formula, loss=loss, offset=offset)
    assert ours().converged  # this call also loads the compiled loops
    seconds, model = timed(ours)
    found = np.array([model.shrinkage[f"re({group})"]["sd"] for group in groups])
    their_seconds, theirs = ask_lme4(data, formula + (f" + offset({offset})" if offset else ""), loss, groups)
    for group, own, other in zip(groups, found, theirs, strict=True):
        print(f"    deviation of {group}: polyak {own:.4g}, lme4 {other:.4g}, {own / other - 1:+.1%}")
    assert np.abs(found / theirs - 1).max() < _AGREEMENT
    return Outcome(problem, seconds, "lme4", their_seconds)


def outcomes(wanted):
    return (race(name, *problem) for name, problem in PROBLEMS.items() if wanted(name))


ROWS = [Row("Random intercepts, `re()`", 10, outcomes)]
