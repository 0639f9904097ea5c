"""What an experiment produces: curves, a figure, a table of numbers and checks on them."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyak.atomic import atomic_write

ITERATES = ("SGD", "average")
_FRACTIONS = {1 / 5: "1/5", 1 / 3: "1/3", 1 / 2: "1/2", 2 / 3: "2/3"}


class Scale(NamedTuple):
    steps: int
    runs: int  # averaged for each curve of a one-dimensional problem
    rows: int  # of real data
    powers: range  # of 2, tried as C


FULL, QUICK = Scale(100_000, 100, 50_000, range(-6, 13)), Scale(1000, 2, 2000, range(-2, 3, 4))


def log_spaced(first: int, last: int, per_decade: int) -> np.ndarray:
    points = 1 + round(per_decade * np.log10(last / first))
    return np.unique(np.geomspace(first, last, points).round()).astype(np.int64)


def fraction(value: float) -> str:
    return _FRACTIONS.get(value, f"{value:g}")


class Trace(NamedTuple):
    """A trace is an error against the number of steps."""

    n: np.ndarray
    error: np.ndarray

    @property
    def final(self) -> float:
        return float(self.error[-1])

    def slope(self, decades: int = 2) -> float:
        """Fit a least-squares line through the last decades, on logarithmic axes."""
        late = self.n * 10**decades >= self.n[-1]
        return float(np.polyfit(np.log(self.n[late]), np.log(self.error[late]), 1)[0])


def tabulate(keys: Sequence[str], error: str, traces: dict[Any, Trace]) -> list[dict[str, Any]]:
    """Make one row for each point of each trace."""
    return [
        {**dict(zip(keys, key, strict=True)), "n": int(n), error: float(value)}
        for key, trace in traces.items()
        for n, value in zip(*trace, strict=True)
    ]


class Check(NamedTuple):
    """A check is a measurement and the range that counts as reproducing the result."""

    what: str
    measured: float
    low: float = -np.inf
    high: float = np.inf

    @property
    def passed(self) -> bool:
        return bool(self.low <= self.measured <= self.high)

    def __str__(self) -> str:
        accepted = f"{self.low:.3g} to {self.high:.3g}"
        if np.isinf(self.low) or np.isinf(self.high):
            accepted = f"at most {self.high:.3g}" if np.isinf(self.low) else f"at least {self.low:.3g}"
        return f"  {'ok' if self.passed else 'FAILED':6} {self.what:56} {self.measured:9.3g}   accepted: {accepted}"


@dataclass
class Result:
    name: str  # of its files
    title: str
    rows: list[dict[str, Any]]
    figure: Any
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        tally = f"{sum(check.passed for check in self.checks)} of {len(self.checks)} checks passed"
        return "\n".join([f"{self.title}: {tally if self.checks else 'not checked'}", *map(str, self.checks)])

    def save(self, folder: Path) -> None:
        table = io.StringIO()
        writer = csv.DictWriter(table, list(self.rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        with atomic_write(folder / f"{self.name}.csv") as file:
            file.write(table.getvalue().encode())
        for kind in ("png", "pdf"):
            with atomic_write(folder / f"{self.name}.{kind}") as file:
                self.figure.savefig(file, format=kind, dpi=150)
