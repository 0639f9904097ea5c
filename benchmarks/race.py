"""Race polyak against every peer to a given gap, on the same objective and threads.

    python benchmarks/race.py                                # logistic and least squares
    python benchmarks/race.py --only flights a9a --threads 1
    python benchmarks/race.py --suite losses                 # softmax, Poisson, lasso, hinge, quantile and Huber
    python benchmarks/race.py --suite shapes                 # logistic regression on awkward shapes and layouts

Each peer climbs a ladder of settings and is credited with its quickest fit that reached the gap. polyak is simply
given the gap as `tol`. Gaps are measured afterwards in NumPy, against the least objective that anyone found.

On large data, all peers first run a heat on a tenth of the rows, and the best three to each gap go through. A race on
fewer threads repeats the settings that did best on the most.
"""

import argparse
import multiprocessing
import sys
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import peers
import problems
from clock import PeakMemory, duration, timed
from threadpoolctl import threadpool_limits

import polyak
from polyak.engine.losses import LOSSES

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.reference import objective


@dataclass
class Race:
    name: str
    X: Any
    y: np.ndarray
    loss: Any
    l2: float = 0.0
    l1: float = 0.0
    exposure: Any = None
    gaps: tuple = (1e-3, 1e-6)

    def objective(self, theta):
        loss = LOSSES[self.loss]() if isinstance(self.loss, str) else self.loss
        offset = 0.0 if self.exposure is None else np.log(self.exposure)
        return objective(loss, self.X, self.y, theta, self.l2, self.l1, offset=offset)

    @cached_property
    def optimum(self):
        options = {"loss": self.loss, "l2": self.l2, "l1": self.l1, "exposure": self.exposure, "inference": None}
        return self.objective(polyak.fit(self.X, self.y, **options, tol=self.gaps[-1] / 30).theta)

    def heat(self):
        """A like race on a tenth of the rows, or None if this one is small."""
        if self.X.size < 8e6:
            return None
        exposure = None if self.exposure is None else self.exposure[::10].copy()
        X = self.X[::10].copy()
        X = X[:, ::10].copy() if isinstance(X, np.ndarray) and X.shape[1] > len(X) else X  # or it would turn wide
        return replace(self, X=X, y=self.y[::10].copy(), l2=10 * self.l2, exposure=exposure)


def ridge_suite(wanted):
    for name in filter(wanted, problems.BINARY):
        X, y = problems.BINARY[name]()
        for loss, target in (("logistic", y), ("squared", 2.0 * y - 1)):
            for strength in (1, 0.01):
                yield Race(f"{name}, {loss}, l2 = {strength:g}/n", X, target, loss, strength / len(y))


def losses_suite(wanted):
    for name, load in (("fashion", problems.fashion_classes), ("reuters", partial(problems.libsvm, "reuters-r8"))):
        if wanted(name):
            X, y = load()
            yield Race(f"{name}, softmax, l2 = 1/n", X, y, "softmax", 1 / len(y))
    if wanted("claims"):
        X, y, exposure = problems.claims()
        yield Race("claims, poisson, l2 = 1/n", X, y, "poisson", 1 / len(y), exposure=exposure)
    for name in filter(wanted, ("wishart", "imdb")):
        X, y = problems.BINARY[name]()
        largest = np.abs(X.T @ (y - y.mean())).max() / len(y)  # the l1 that zeroes everything
        yield Race(f"{name}, lasso, l1 = max/100", X, 1.0 * y, "squared", l1=largest / 100)
        yield Race(f"{name}, l1 logistic, l1 = max/100", X, y, "logistic", l1=largest / 100)
    for name in filter(wanted, ("a9a", "imdb")):
        X, y = problems.BINARY[name]()
        yield Race(f"{name}, hinge, l2 = 1/n", X, y, "hinge", 1 / len(y), gaps=(1e-3,))
    if wanted("flights"):
        X, delay = problems.flight_delays()
        yield Race("flights, quantile 0.9", X, delay, polyak.Quantile(0.9), gaps=(1e-3,))
        yield Race("flights, huber 20", X, delay, polyak.Huber(20.0))


def shapes_suite(wanted):
    for name in filter(wanted, problems.SHAPES):
        X, y = problems.shaped(name)
        yield Race(name, X, y, "softmax" if y.max() > 1 else "logistic", 1 / len(y))


def climb(race, ladder, threads, pipe):
    """In a process of its own, so that a slow rung can be stopped and memory is the entrant's alone."""
    warnings.simplefilter("ignore")
    few = np.linspace(0, len(race.y) - 1, 1500).astype(int)
    with threadpool_limits(threads):
        try:
            ladder[0](race.X[few], race.y[few], None if race.exposure is None else race.exposure[few])  # compiles
            pipe.send("ready")
            while True:
                rung, patience = pipe.recv()
                with PeakMemory() as memory:
                    seconds, theta = timed(partial(ladder[rung], race.X, race.y, race.exposure), patience, 30)
                pipe.send((seconds, theta, memory.megabytes))
        except (ValueError, TypeError, np.linalg.LinAlgError) as error:  # it cannot take this input, or it diverged
            pipe.send(repr(error))


def enter(race, ladder, rungs, threads, best, deadline, patience):
    """{rung: (seconds, objective, megabytes)} until the last gap is reached, or a rung outlasts the deadline."""
    context, results = multiprocessing.get_context("fork"), {}
    near, far = context.Pipe()
    process = context.Process(target=climb, args=(race, ladder, threads, far))
    process.start()

    def attempt(rung, patience):
        near.send((rung, patience))
        if not near.poll(1.2 * deadline + patience + 0.05) or isinstance(answer := near.recv(), str):
            return None
        with np.errstate(all="ignore"):
            return answer[0], np.nan_to_num(race.objective(answer[1]), nan=np.inf), answer[2]

    ready, waiting = near.poll(120) and near.recv() == "ready", list(race.gaps)
    for rung in rungs if ready else ():
        if not (result := attempt(rung, 0.0)):
            break
        reached = [gap for gap in waiting if result[1] <= best * (1 + gap)]
        if (reached or not best) and result[0] < 5 * patience:  # a time that may count is worth repeating
            result = min(result, attempt(rung, patience) or result)
        results[rung], waiting = result, waiting[len(reached) :]
        seen = list(results.values())
        stuck = len(seen) > 3 and 0 <= seen[-4][1] - result[1] < 1e-9 * best and result[0] > 2 * seen[0][0]
        if not waiting or result[0] > deadline or stuck:
            break
    process.kill()
    process.join()
    return results


def run(race, threads, limit, entries=None, patience=0.3):
    """Everyone's results, and the least objective. `entries` maps peers to rungs; by default all climb all."""
    best, ladders, results = race.optimum, peers.rivals(race, threads), {}
    for name, rungs in (entries or {name: range(len(ladder)) for name, ladder in ladders.items()}).items():
        if name in ladders:
            deadline = min([limit, *(quickest(found, best, race.gaps[-1])[0] for found in results.values())])
            rungs = [rung for rung in rungs if rung < len(ladders[name])]
            results[name] = enter(race, ladders[name], rungs, threads, best, deadline, patience)
    if patience:
        ours = peers.ours(race, threads)
        results["polyak"] = enter(race, ours, range(len(ours)), threads, 0.0, 10 * limit, patience)
    return results, min([best, *(value for found in results.values() for _, value, _ in found.values())])


def leaders(race, results, best, count):
    """The peers that were quickest to each gap or else came closest, each with the rungs that got it there."""

    def rank(gap, name):
        return quickest(results[name], best, gap)[0], min(value for _, value, _ in results[name].values())

    names, chosen = [name for name, found in results.items() if found and name != "polyak"], {}
    for gap in reversed(race.gaps):
        for name in sorted(names, key=partial(rank, gap))[:count]:
            arrived = [rung for rung, (_, value, _) in results[name].items() if value <= best * (1 + gap)]
            chosen[name] = sorted({*chosen.get(name, ()), min(arrived, default=max(results[name]))})
    return chosen


def final(race, threads, limit):
    if not (heat := race.heat()):
        return run(race, threads, limit)
    through = leaders(heat, *run(heat, threads, limit / 8, patience=0.0), 3)
    return run(race, threads, limit, {name: range(max(rungs[0] - 1, 0), 99) for name, rungs in through.items()})


def quickest(results, best, gap):
    return min(
        ((seconds, megabytes) for seconds, value, megabytes in results.values() if value <= best * (1 + gap)),
        default=(np.inf, np.nan),
    )


def report(race, threads, results, best, limit):
    """One row of a Markdown table. If no peer arrives within the limit, the ratio is a lower bound."""
    cells, ratios, memory = [race.name, str(threads)], [], ""
    for rung, gap in enumerate(race.gaps):
        seconds, megabytes = quickest({k: v for k, v in results["polyak"].items() if k == rung}, best, gap)
        (theirs, their_megabytes), name = min(
            (quickest(found, best, gap), name) for name, found in results.items() if name != "polyak"
        )
        ratios.append((theirs if theirs < np.inf else limit) / seconds)
        rival = f"{name} {duration(theirs)}" if theirs < np.inf else f"none in {limit:g} s"
        cells += [duration(seconds), rival, f"{'' if theirs < np.inf else '> '}{ratios[-1]:.1f}"]
        memory = f"{megabytes:.0f} / {their_megabytes:.0f}"
    print("|", " | ".join([*cells, *[""] * 3 * (2 - len(race.gaps)), memory]), "|", flush=True)
    return ratios


def draw(panels, path):
    columns = min(len(panels), 4)
    rows = -(-len(panels) // columns)
    figure, axes = plt.subplots(
        rows, columns, figsize=(3.4 * columns, 2.7 * rows + 0.6), squeeze=False, layout="constrained"
    )
    styles, lines = {}, {}
    for panel, (name, results, best) in zip(axes.flat, panels, strict=False):
        for entrant, found in results.items():
            if found:
                seconds, values, _ = np.array(sorted(found.values())).T
                place = styles.setdefault(entrant, len(styles))
                style = {"color": plt.cm.tab20((2 * place + place // 10) % 20), "linewidth": 1, "marker": "."}
                style |= {"color": "black", "linewidth": 2.5, "marker": "o"} if entrant == "polyak" else {}
                lines[entrant] = panel.loglog(seconds, np.clip(values / best - 1, 1e-9, 1), **style)[0]
        panel.set(title=name, xlabel="seconds", ylabel="(f − f*)/f*", ylim=(5e-10, 2))
        panel.title.set_fontsize(10)
        panel.xaxis.set_minor_formatter(plt.NullFormatter())
        panel.grid(alpha=0.25)
    for panel in axes.flat[len(panels) :]:
        panel.remove()
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=7, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", choices=["ridge", "losses", "shapes"], default="ridge")
    parser.add_argument("--only", nargs="+", help="data sets to race on")
    parser.add_argument("--matching", default="", help="text that a race's name must hold")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--limit", type=float, default=20, help="seconds allowed for one fit")
    parser.add_argument("--figure", type=Path, default=Path("race.png"))
    arguments = parser.parse_args()
    suite = {"ridge": ridge_suite, "losses": losses_suite, "shapes": shapes_suite}[arguments.suite]

    print(
        "| Problem | Threads | To 1e-3 | Fastest peer | Ratio | To 1e-6 | Fastest peer | Ratio | Peak MB, ours / peer |"
    )
    print("| --- " * 9 + "|")
    panels, large = [], []
    for race in suite(lambda name: not arguments.only or name in arguments.only):
        entries = None
        for threads in sorted(arguments.threads, reverse=True) if arguments.matching in race.name else ():
            limit = arguments.limit
            results, best = run(race, threads, limit, entries) if entries else final(race, threads, limit)
            entries = entries or leaders(race, results, best, 2)
            ratios = report(race, threads, results, best, arguments.limit)
            large += ratios if isinstance(race.X, np.ndarray) and race.X.size >= 1e7 else []
            if threads == max(arguments.threads) and (arguments.suite != "ridge" or "logistic, l2 = 1/n" in race.name):
                panels.append((race.name, results, best))
    if large:
        print(f"\nGeometric mean on large dense data: {np.exp(np.mean(np.log(large))):.1f}")
    if panels:
        draw(panels, arguments.figure)


if __name__ == "__main__":
    main()
