"""Fit absorbed effects with fixest or pyfixest, each in a process of its own, so that a slow one can be stopped.

fixest needs Rscript on the path. The columns travel as raw files, and only the call itself is timed.
"""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

_WARM_UP = 20_000  # rows
_REPEAT_UNDER = 1.0  # seconds, within which a call is repeated and the quickest counts

READ_COLUMNS = """given <- commandArgs(TRUE); files <- list.files(given[1], full.names = TRUE)
data <- as.data.frame(sapply(setNames(files, sub("[.].*", "", basename(files))), simplify = FALSE, function(file)
  readBin(file, if (endsWith(file, "int32")) "integer" else "double", file.size(file) / 4)))"""

FIXEST = f"""{READ_COLUMNS}
suppressMessages(library(fixest)); setFixest_nthreads(as.integer(given[5]))
call <- if (given[3] == "poisson") fepois else feols
errors <- if (given[4] %in% c("iid", "hetero")) given[4] else as.formula(paste("~", given[4]))
fit <- function(rows) call(as.formula(given[2]), rows, vcov = errors, lean = TRUE, notes = FALSE, warn = FALSE)
invisible(try(fit(data[order(data$worker)[seq_len(min(nrow(data), {_WARM_UP}))], ]), silent = TRUE))
for (k in seq_len(as.integer(given[6]))) {{
  invisible(gc()); cat("start\\n"); flush(stdout())
  seconds <- system.time(model <- fit(data), gcFirst = FALSE)[["elapsed"]]
  cat(format(c(seconds, coef(model), se(model)), digits = 15), "\\n"); flush(stdout())
  if (seconds > {_REPEAT_UNDER}) break
}}
"""


class Answer(NamedTuple):
    seconds: float
    coef: np.ndarray
    stderr: np.ndarray


def commands():
    """Those of the peers that are installed."""
    found = {"fixest": ["Rscript", "-e", FIXEST]} if shutil.which("Rscript") else {}
    if find_spec("pyfixest"):
        found |= {f"pyfixest ({way})": [sys.executable, __file__, way] for way in ("LSMR", "MAP")}
    return found


def write_columns(frame, folder):
    for name, values in frame.items():
        kind = "int32" if values.dtype.kind == "i" else "float64"
        values.to_numpy(kind).tofile(Path(folder, f"{name}.{kind}"))


def ask(peer, folder, formula, loss, errors, limit=600.0, repeats=3):
    """`errors` is "iid", "hetero", or clusters such as "a + b". Returns None if a call outlasts the limit."""
    arguments, answers = [str(folder), formula, loss, errors, str(len(os.sched_getaffinity(0))), str(repeats)], []
    with subprocess.Popen([*commands()[peer], *arguments], stdout=subprocess.PIPE, text=True) as process:
        while process.stdout.readline():
            (timer := threading.Timer(limit, process.kill)).start()
            numbers = np.array(process.stdout.readline().split(), float)
            timer.cancel()
            answers += [Answer(numbers[0], *numbers[1:].reshape(2, -1))] if len(numbers) else []
    if process.returncode > 0:
        raise RuntimeError(f"{peer} failed")
    return min(answers, key=lambda answer: answer.seconds, default=None)


def run_pyfixest(way, folder, formula, loss, errors, _threads, repeats):
    import warnings

    import pandas as pd
    import pyfixest

    warnings.simplefilter("ignore")
    data = pd.DataFrame({file.stem: np.fromfile(file, file.suffix[1:]) for file in Path(folder).iterdir()})
    call = pyfixest.fepois if loss == "poisson" else pyfixest.feols
    demeaner = pyfixest.LsmrDemeaner() if way == "LSMR" else pyfixest.MapDemeaner()
    errors = errors if errors in ("iid", "hetero") else {"CRV1": errors}

    def fit(rows):
        return call(formula, rows, vcov=errors, demeaner=demeaner, copy_data=False, store_data=False, lean=True)

    with suppress(ValueError):  # so few workers may connect the firms too poorly for it
        fit(data[data.worker < _WARM_UP // 10].copy())
    for _ in range(int(repeats)):
        print("start", flush=True)
        began, model = time.perf_counter(), fit(data)
        print(seconds := time.perf_counter() - began, *model.coef(), *model.se(), flush=True)
        if seconds > _REPEAT_UNDER:
            break


if __name__ == "__main__":
    run_pyfixest(*sys.argv[1:])
