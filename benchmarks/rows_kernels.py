"""The default kernel classifier against a grid search for SVC, on data from R's mlbench and kernlab."""

import io
import subprocess

import numpy as np
import pandas as pd
from clock import timed
from contest import Outcome, Row
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import polyak

SETS = {
    "letters": ("mlbench", "LetterRecognition", "lettr"),
    "satellite": ("mlbench", "Satellite", "classes"),
    "spam": ("kernlab", "spam", "type"),
    "DNA": ("mlbench", "DNA", "Class"),
    "shuttle": ("mlbench", "Shuttle", "Class"),
}
MOST_ROWS = 20_000


def split(package, name, target):
    script = f"data({name}, package='{package}'); write.csv({name}, row.names=FALSE)"
    table = pd.read_csv(io.BytesIO(subprocess.check_output(["Rscript", "-e", script])))
    table = table.sample(frac=1, random_state=0)[:MOST_ROWS]
    y, X, cut = pd.factorize(table.pop(target))[0], np.ascontiguousarray(table, float), len(table) * 4 // 5
    return X[:cut], y[:cut], X[cut:], y[cut:]


def race(problem):
    X, y, new_X, new_y = split(*SETS[problem])
    options = {"kernel": "rbf", "loss": "softmax" if y.max() > 1 else "logistic"}
    polyak.fit(X[:100], y[:100], **options)  # loads the compiled loops
    ours, model = timed(lambda: polyak.fit(X, y, **options))
    grid = {"C": [1, 10, 100], "gamma": np.array([0.3, 1, 3]) / X.shape[1]}
    peer = make_pipeline(StandardScaler(), GridSearchCV(SVC(), grid, cv=KFold(3), n_jobs=-1))
    theirs, _ = timed(lambda: peer.fit(X, y), patience=5, most=2)  # the first fit also starts its workers
    print(f"{problem}: accuracy {model.score(new_X, new_y)['accuracy']:.2%}, SVC's {peer.score(new_X, new_y):.2%}")
    return Outcome(problem, ours, "a 3 × 3 search for `SVC`", theirs)


ROWS = [Row('`fit(X, y, kernel="rbf")`, tuning included', 2, lambda wanted: map(race, filter(wanted, SETS)))]
