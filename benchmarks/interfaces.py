"""Each kind of model through Python, the estimators and the command line, on a small table and a large one.

    python benchmarks/interfaces.py [JOB ...]

Python and the estimators start from a frame, and meet the peer's time from a frame. The command is a whole process
that starts from a CSV file, and meets the peer's whole script. R's peers need Rscript on the path.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import problems
from clock import duration, process, timed

import polyak
from polyak.estimators import Classifier, Regressor

SMALL = 2000
# A peer's script reads the file, makes its call as often as it is told, and prints the least time.
PYTHON = """
import sys, timeit, warnings, pandas as pd
warnings.simplefilter("ignore")
{imports}
d = pd.read_csv(sys.argv[1], engine="pyarrow")
print(min(timeit.repeat(lambda: {call}, number=1, repeat=int(sys.argv[2]))))
"""
R = """
suppressMessages({{library(data.table); library({imports})}}); a <- commandArgs(TRUE)
d <- fread(a[1], stringsAsFactors=TRUE)
cat(min(replicate(as.integer(a[2]), {{t <- Sys.time(); {call}; as.numeric(Sys.time() - t, units="secs")}})))
"""


class Job(NamedTuple):
    table: Callable[[], pd.DataFrame]
    formula: str
    loss: str
    peer: str
    command: list[str]


def python(imports, call):
    return [sys.executable, "-c", PYTHON.format(imports=imports, call=call)]


def r(package, call):
    return ["env", "OPENBLAS_NUM_THREADS=1", "Rscript", "-e", R.format(imports=package, call=call).strip()]


def flights():
    table = problems.flights_table().sample(frac=1, random_state=0)
    return table.assign(late=1 * (table.pop("arr_delay") > 15), month="m" + table.month.astype(str))


def reuters():
    table = pd.read_csv(problems.DATA / "reuters-r52.csv.gz")
    return table.assign(topic=1 * (table.topic == "acq"))


def shops():
    rng, n = np.random.default_rng(0), 1_000_000
    shop, week, x = np.arange(n) // 20, rng.integers(50, size=n), rng.normal(size=n).round(3)
    y = x + rng.normal(size=n)[shop] + np.sin(week) + rng.normal(size=n)
    return pd.DataFrame({"y": y.round(3), "x": x, "shop": shop, "week": week})


CROSSES = "late ~ dep_delay * origin + I(distance > 1000) + hour + carrier + month"
CURVES = "late ~ s(dep_delay) + s(distance) + s(sched_arr_time) + carrier + origin"
GLUM = f"GeneralizedLinearRegressor(family='binomial', alpha=0, drop_first=True, formula={CROSSES!r})"
WORDS = """from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV"""
JOBS = {
    "formula": Job(
        flights,
        CROSSES,
        "logistic",
        "glum",
        python("from glum import GeneralizedLinearRegressor", f"{GLUM}.fit(d, store_covariance_matrix=True)"),
    ),
    "smooths": Job(
        flights, CURVES, "logistic", "bam", r("mgcv", f"bam({CURVES}, family=binomial, data=d, discrete=TRUE)")
    ),
    "text": Job(
        reuters,
        "topic ~ text(body)",
        "logistic",
        "scikit-learn",
        python(
            WORDS,
            "LogisticRegressionCV(Cs=[3, 30, 300], cv=3, scoring='neg_log_loss')"
            ".fit(TfidfVectorizer(sublinear_tf=True, min_df=2).fit_transform(d.body), d.topic)",
        ),
    ),
    "absorbed": Job(
        shops,
        "y ~ x | shop + week",
        "squared",
        "fixest",
        r("fixest", "feols(y ~ x | shop + week, d, vcov='hetero', nthreads=2, notes=FALSE)"),
    ),
}
PIPELINE = """
import joblib, sys, pandas as pd, polars
table = pd.read_csv(sys.argv[2], engine="pyarrow")
polars.DataFrame(joblib.load(sys.argv[1]).predict_proba(table)[:, 1]).write_csv(sys.argv[1] + ".csv")
"""


def report(name, rows, peer, ours, theirs):
    cells = (f"{duration(own)}, {other / own:.1f}" for own, other in zip(ours, theirs, strict=True))
    print(f"| {name} | {rows:,} | {peer} | {' | '.join(cells)} |", flush=True)


def fitting(name, file):
    job = JOBS[name]
    whole, target = job.table(), job.formula.split()[0]
    for table in (whole[:SMALL], whole):
        table.to_csv(file, index=False)
        estimator = (Classifier if job.loss == "logistic" else Regressor)(formula=job.formula, loss=job.loss)
        calls = (
            partial(polyak.fit, table, formula=job.formula, loss=job.loss),
            partial(estimator.fit, table, table[target]),
        )
        calls[0]()  # compiles
        ours = [timed(call)[0] for call in calls]
        ours.append(process("-m", "polyak", "fit", file, "--formula", job.formula, "--loss", job.loss)[0])
        script = timed(partial(subprocess.check_output, [*job.command, file, "1"]), 3)[0]
        inner = float(subprocess.check_output([*job.command, file, "2"]))
        report(name, len(table), job.peer, ours, [inner, inner, script])


def serving(file):
    import joblib
    from sklearn import compose, linear_model, pipeline, preprocessing

    X = flights()
    y, saved = X.pop("late"), [file.with_name(name) for name in ("ours", "theirs")]
    prepare = compose.make_column_transformer(
        (preprocessing.StandardScaler(), compose.make_column_selector(dtype_include="number")),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore"),
    )
    peer = pipeline.make_pipeline(prepare, linear_model.LogisticRegression()).fit(X[:20_000], y[:20_000])
    model, estimator = polyak.fit(X[:20_000], y[:20_000]), Classifier().fit(X[:20_000], y[:20_000])
    model.save(saved[0]), joblib.dump(peer, saved[1])
    for table in (X[:SMALL], X):
        table.to_csv(file, index=False)
        ours = [timed(partial(call, table))[0] for call in (model.predict, estimator.predict_proba)]
        ours.append(process("-m", "polyak", "predict", saved[0], file, "--output", f"{saved[0]}.csv")[0])
        inner = timed(partial(peer.predict_proba, table))[0]
        report("predict", len(table), "scikit-learn", ours, [inner, inner, process("-c", PIPELINE, saved[1], file)[0]])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Job | Rows | Peer | Python, ratio | Estimator, ratio | Command, ratio |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for wanted in sys.argv[1:] or [*JOBS, "predict"]:
            (serving if wanted == "predict" else partial(fitting, wanted))(Path(folder, "rows.csv"))
