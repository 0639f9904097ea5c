"""Each command as a whole process, beside the script that its user would otherwise write.

    python benchmarks/commands.py

The files are 100 rows of flights and all of them; kernels get 10,000 in place of all.
"""

import tempfile
from pathlib import Path

import problems
from clock import duration, process

LIMIT = 60
READ = """
import sys, pandas as pd
table = pd.read_csv(sys.argv[1], engine="pyarrow")
y = table.pop("late")
"""
PREPARE = """
import joblib
from sklearn import compose, linear_model, pipeline, preprocessing
prepare = compose.make_column_transformer(
    (preprocessing.StandardScaler(), compose.make_column_selector(dtype_include="number")),
    remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
)
"""
PEERS = {
    "fit": PREPARE + "joblib.dump(pipeline.make_pipeline(prepare, "
    "linear_model.LogisticRegression(solver='newton-cholesky')).fit(table, y), sys.argv[2])",
    "predict": "import joblib, polars; "
    "polars.DataFrame(joblib.load(sys.argv[2]).predict_proba(table)[:, 1]).write_csv(sys.argv[2] + '.csv')",
    "score": "import joblib; from sklearn import metrics; p = joblib.load(sys.argv[2]).predict_proba(table)[:, 1]; "
    "print(metrics.log_loss(y, p), metrics.roc_auc_score(y, p), ((p > 0.5) == y).mean())",
    "table": "import statsmodels.api as sm; X = sm.add_constant(pd.get_dummies(table, drop_first=True, dtype=float)); "
    "print(sm.OLS(1.0 * y, X).fit(cov_type='HC0').summary())",
    "path": PREPARE + "linear_model.LassoCV(eps=1e-4).fit(prepare.fit_transform(table), 1.0 * y)",
    "kernel": PREPARE + "from sklearn import svm; svm.SVC().fit(prepare.fit_transform(table), y)",
}


def jobs(file, model):
    """(our arguments, the peer's name) for each job."""
    fit = "fit", file, "--target", "late"
    return {
        "fit": ((*fit, "--output", model), "scikit-learn"),
        "predict": (("predict", model, file, "--output", f"{model}.csv"), "scikit-learn"),
        "score": (("score", model, file), "scikit-learn"),
        "table": ((*fit, "--loss", "squared"), "statsmodels"),
        "path": (("path", *fit[1:], "--loss", "squared"), "LassoCV"),
        "kernel": ((*fit, "--kernel", "rbf"), "SVC, untuned"),
    }


def main():
    flights = problems.flights_table().sample(frac=1, random_state=0)
    flights = flights.assign(late=flights.pop("arr_delay") > 15, month="m" + flights.month.astype(str))
    print("| Job | Rows | polyak | Peer | Ratio |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        file, model, theirs = (Path(folder, name) for name in ("rows.csv", "model", "peer"))
        for rows in (100, len(flights)):
            for name, (arguments, peer) in jobs(file, model).items():
                size = min(rows, 10_000) if name == "kernel" else rows
                flights[:size].to_csv(file, index=False)
                ours = process("-m", "polyak", *arguments, limit=LIMIT)[0]
                other = min(process("-c", READ + PEERS[name], file, theirs, limit=LIMIT)[0], LIMIT)
                print(
                    f"| {name} | {size:,} | {duration(ours)} | {peer} {duration(other)} | {other / ours:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
