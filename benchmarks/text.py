"""text() against scikit-learn, from the raw Reuters R52 file, and its memory on a file with a huge vocabulary.

python benchmarks/text.py features accuracy
python benchmarks/text.py memory --megabytes 1000
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from clock import duration, process, timed
from problems import DATA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import polyak
from polyak.features.dataset import Roles
from polyak.features.formula.parse import parse
from polyak.features.load import load

TRAIN, TEST = DATA / "reuters-r52.csv.gz", DATA / "reuters-r52-test.csv.gz"
WORDS = {"sublinear_tf": True, "min_df": 2}
PEERS = {
    "LinearSVC": (LinearSVC(), {"linearsvc__C": [0.5, 2, 8], "tfidfvectorizer__sublinear_tf": [True, False]}),
    "LogisticRegression": (LogisticRegression(max_iter=1000), {"logisticregression__C": [30, 300, 3000]}),
}


def features(_):
    """Both sides build the same vocabulary and weights, but for words of one letter. Ours also finds the prose."""
    frame = pl.read_csv(TRAIN)
    for ngrams, formula in ((1, None), (2, parse("topic ~ text(body, ngrams=2)"))):
        roles, peer = Roles("topic", formula=formula), TfidfVectorizer(ngram_range=(1, ngrams), **WORDS)
        for name, data, read in (("frame", frame, lambda frame: frame), ("file", TRAIN, pl.read_csv)):
            ours, _ = timed(lambda: load(data, roles), patience=10)  # noqa: B023
            theirs, _ = timed(lambda: peer.fit_transform(read(data)["body"].to_list()), patience=10)  # noqa: B023
            print(f"ngrams={ngrams}, {name}: {duration(ours)} against {duration(theirs)}, {theirs / ours:.1f}x")


def accuracy(_):
    """Every setting is chosen on the training file."""
    train, test = pl.read_csv(TRAIN), pl.read_csv(TEST)

    def report(name, began, score):
        print(f"{name}: {score:.2%} in {duration(time.perf_counter() - began)}", flush=True)

    polyak.fit(train.head(500), target="topic", l2=1e-3)  # which compiles
    for name, options in {"polyak": {}, 'polyak, class_weight="balanced"': {"class_weight": "balanced"}}.items():
        began = time.perf_counter()
        model = polyak.fit(TRAIN, target="topic", **options)
        report(name, began, np.mean(model.classes[model.predict(TEST).argmax(axis=1)] == test["topic"].to_numpy()))
    for name, (classifier, grid) in PEERS.items():
        began = time.perf_counter()
        search = GridSearchCV(
            make_pipeline(TfidfVectorizer(**WORDS), classifier), grid, cv=KFold(4, shuffle=True, random_state=0)
        )
        with warnings.catch_warnings(action="ignore"):
            search.fit(train["body"].to_list(), train["topic"].to_numpy())
        report(f"{name} {search.best_params_}", began, search.score(test["body"].to_list(), test["topic"].to_numpy()))


def memory(arguments):
    """Words follow Zipf's law with no end to them, so the vocabulary grows with the file."""
    rng, rows, length = np.random.default_rng(0), 20_000, 100
    with tempfile.TemporaryDirectory() as folder:
        csv, parquet = Path(folder, "prose.csv"), Path(folder, "prose.parquet")
        with csv.open("wb") as file:
            while file.tell() < arguments.megabytes * 1e6:
                numbers = rng.zipf(1.2, (rows, length)) % 10**9
                words = ("word" + pl.Series(numbers.ravel()).cast(pl.String)).reshape((rows, length))
                y = (numbers == 7).sum(axis=1) + rng.normal(size=rows) > 1.5
                pl.DataFrame({"body": words.arr.join(" "), "y": y}).write_csv(file, include_header=not file.tell())
        pl.scan_csv(csv).sink_parquet(parquet)
        for path in (csv, parquet):
            seconds, peak = process("-m", "polyak", "fit", path, "--target", "y", repeats=1, limit=1800)
            print(f"{path.name}, {arguments.megabytes} MB as CSV: {duration(seconds)}, {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (features, accuracy, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--megabytes", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.studies:
        studies[name](arguments)
