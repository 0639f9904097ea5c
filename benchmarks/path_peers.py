"""Lasso paths by glmnet and adelie, each in a process of its own. Only the fit is timed.

glmnet is run by `Rscript`, and adelie by the interpreter that ADELIE_PYTHON names, which runs this file. The data goes
to them as raw arrays in a folder, laid out by columns as both prefer, and their coefficients come back in the same way.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

GLMNET = """
suppressMessages(library(glmnet))
given <- commandArgs(TRUE); setwd(given[1])
read <- function(name) readBin(name, "double", file.size(name) / 8)
y <- read("y"); strengths <- read("strengths"); shape <- read("shape"); folds <- as.integer(given[3])
X <- if (!file.exists("starts")) matrix(read("values"), shape[1]) else
  sparseMatrix(i = read("rows"), p = read("starts"), x = read("values"), dims = shape, index1 = FALSE)
glmnet.control(fdev = 0, devmax = 1)
fit <- function(call, ...) call(X, y, family = if (given[2] == "squared") "gaussian" else "binomial",
  lambda = strengths, standardize = FALSE, ...)
seconds <- c()
while (length(seconds) < 3 && sum(seconds) < 1) seconds <- c(seconds, system.time(
  found <- if (folds) fit(cv.glmnet, nfolds = folds)$glmnet.fit else fit(glmnet))[["elapsed"]])
writeBin(c(min(seconds), as.vector(as.matrix(coef(found)))), "found")
"""


def write_problem(folder, X, y, strengths):
    arrays = {"y": y, "strengths": strengths, "shape": X.shape}
    if sp.issparse(X):
        X = X.tocsc()
        arrays |= {"values": X.data, "rows": X.indices, "starts": X.indptr}
    else:
        arrays["values"] = X.T
    for name, array in arrays.items():
        np.ascontiguousarray(array, float).tofile(Path(folder, name))


def commands():
    """Return the command of each peer that is installed."""
    found = {"adelie": [os.environ["ADELIE_PYTHON"], __file__]} if "ADELIE_PYTHON" in os.environ else {}
    return found | ({"glmnet": ["Rscript", "-e", GLMNET]} if shutil.which("Rscript") else {})


def run_peer(command, folder, loss, folds, limit=None):
    """Return the seconds, and a row for each strength with the intercept and the coefficients."""
    settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # its threads would only compete with adelie's own
    subprocess.run([*command, folder, loss, str(folds)], check=True, env=settings, timeout=limit)
    found = np.fromfile(Path(folder, "found"))
    return found[0], found[1:].reshape(-1, int(np.fromfile(Path(folder, "shape"))[1]) + 1)


def run_adelie(folder, loss, folds):
    import adelie

    os.chdir(folder)
    y, strengths, values, shape = map(np.fromfile, ("y", "strengths", "values", "shape"))
    shape, threads = tuple(shape.astype(int)), len(os.sched_getaffinity(0))
    if Path("starts").exists():
        X = sp.csc_matrix((values, *(np.fromfile(name).astype(np.int32) for name in ("rows", "starts"))), shape)
    else:
        X = values.reshape(shape, order="F")
    family, seconds = adelie.glm.gaussian if loss == "squared" else adelie.glm.binomial, []
    settings = {"n_threads": threads, "early_exit": False, "progress_bar": False}
    while len(seconds) < 3 and sum(seconds) < 1:
        began = time.perf_counter()
        matrix = (adelie.matrix.sparse if sp.issparse(X) else adelie.matrix.dense)(X, n_threads=threads)
        found = adelie.grpnet(matrix, family(y), lmda_path=strengths, **settings)
        if int(folds):  # this call fits only the folds
            ratio = strengths[-1] / strengths[0]
            adelie.cv_grpnet(matrix, family(y), min_ratio=ratio, n_folds=int(folds), seed=0, **settings)
        seconds.append(time.perf_counter() - began)
    np.r_[min(seconds), np.c_[found.intercepts, found.betas.toarray()].ravel()].tofile("found")


if __name__ == "__main__":
    run_adelie(*sys.argv[1:])
