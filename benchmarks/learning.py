"""Learning as rows come: the progressive loss against river's, daily retraining, and `polyak learn` under stress.

    python benchmarks/learning.py loss      # predict and then learn each dict; river at its best of five settings
    python benchmarks/learning.py retrain   # a month at a time with `start`, against refitting all the rows
    python benchmarks/learning.py memory    # ten million rows through a pipe
    python benchmarks/learning.py kill      # SIGKILL and SIGTERM, and the same command again

`rows_learning.py` times the first.
"""

import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from rows_serving import TABLES
from sklearn.metrics import log_loss

import polyak

MOST_ROWS = 60_000  # of the flights, still in date order, as river would take minutes over all
LEARN = [sys.executable, "-m", "polyak", "learn", "--target", "y", "--loss", "logistic", "--no-progress"]


def examples(problem):
    table = TABLES[problem]()
    table = table.sample(min(len(table), MOST_ROWS), random_state=0).sort_index()
    return table.drop(columns="y").to_dict("records"), table.y.tolist()


def with_polyak(rows, y, **options):
    learner, chances = polyak.Online("logistic", **options), []
    for row, label in zip(rows, y, strict=True):
        chances.append(learner.predict_one(row))
        learner.update_one(row, label)
    return chances


def with_river(rows, y, optimiser="SGD", step=0.01):
    from river import compose, linear_model, optim, preprocessing

    categories = [name for name, value in rows[0].items() if isinstance(value, str)]
    scaled = compose.Select(*(rows[0].keys() - categories)) | preprocessing.StandardScaler()
    coded = compose.Select(*categories) | preprocessing.OneHotEncoder(drop_zeros=True)
    pipeline, chances = (scaled + coded) | linear_model.LogisticRegression(getattr(optim, optimiser)(step)), []
    for row, label in zip(rows, y, strict=True):
        chances.append(pipeline.predict_proba_one(row)[True])
        pipeline.learn_one(row, bool(label))
    return chances


def loss():
    settings = [("SGD", 0.01), ("SGD", 0.03), ("AdaGrad", 0.05), ("AdaGrad", 0.1), ("AdaGrad", 0.2)]
    for problem in TABLES:
        rows, y = examples(problem)
        ours, following = (log_loss(y, with_polyak(rows, y, half_life=own)) for own in (None, "auto"))
        theirs = {setting: log_loss(y, with_river(rows, y, *setting)) for setting in settings}
        best = min(theirs, key=theirs.get)
        print(f'{problem}: polyak {ours:.4f}, with half_life="auto" {following:.4f};', end=" ")
        print(f"river {theirs[settings[0]]:.4f} by default, {theirs[best]:.4f} with {best[0]}({best[1]})")


def retrain():
    """Each route sees the same shuffled parts, and is scored on one that none has seen."""
    for problem, load in TABLES.items():
        table = pl.from_pandas(load()).sample(fraction=1, shuffle=True, seed=0)
        test, *parts = table.iter_slices(len(table) // 6 + 1)
        chained = first = polyak.fit(parts[0], target="y")
        for part in parts[1:]:
            chained = polyak.Online(start=chained).update(part).model
        refitted = polyak.fit(pl.concat(parts), target="y", start=first)
        losses = (log_loss(test["y"], model.predict(test)) for model in (first, chained, refitted))
        print("{}: first part {:.4f}, going on part by part {:.4f}, all refitted {:.4f}".format(problem, *losses))


def logs(rows, first=0):
    """Clicks with a request id that never repeats, and 20,000 users."""
    rng = np.random.default_rng(first)
    price, user = rng.normal(size=rows), rng.integers(20_000, size=rows)
    table = pl.DataFrame({"request": np.arange(first, first + rows), "price": price.round(3), "user_id": user})
    table = table.with_columns(request="r" + pl.col("request").cast(str), page=rng.choice(list("abcde"), rows))
    return table.with_columns(y=(price + np.sin(user) + rng.logistic(size=rows) > 0).astype(int))


def memory(millions=10):
    with tempfile.TemporaryDirectory() as folder:
        command = [*LEARN, "-", "--output", f"{folder}/model", "--save-rows", "1000000"]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as child:
            for k in range(millions):
                child.stdin.write(logs(1_000_000, k * 1_000_000).write_csv(include_header=not k).encode())
                status = dict(line.split(":") for line in Path(f"/proc/{child.pid}/status").read_text().splitlines())
                now, peak = (int(status[field].split()[0]) // 1024 for field in ("VmRSS", "VmHWM"))
                print(f"{k + 1} million rows sent: {now} MB, and {peak} MB at most", flush=True)


def kill(rows=400_000):
    with tempfile.TemporaryDirectory() as folder:
        logs(rows).write_csv(log := f"{folder}/log.csv")
        models = {}
        for stop in (None, signal.SIGKILL, signal.SIGTERM):
            output = Path(folder, f"model-{stop}")
            command = [*LEARN, log, "--output", str(output), "--save-rows", "20000"]
            if stop:
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
                    while not output.exists() and child.poll() is None:
                        time.sleep(0.001)
                    child.send_signal(stop)
                print(f"{stop.name}: status {child.returncode}, {polyak.load(output).rows:,} rows saved")
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            model = models[stop] = polyak.load(output)
            print(
                f"  {model.rows:,} rows in the end, {np.abs(model.theta - models[None].theta).max():.1e} from one run"
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    studies = {study.__name__: study for study in (loss, retrain, memory, kill)}
    for name in sys.argv[1:] or studies:
        studies[name]()
