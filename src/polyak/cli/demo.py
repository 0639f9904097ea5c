"""`polyak demo`: a first fit, on real data."""

import shlex
import time
from pathlib import Path

import polyak
from polyak.atomic import atomic_write
from polyak.cli.command import Flag, command
from polyak.cli.flags import WHILE_READING
from polyak.cli.guards import prepare_to_read
from polyak.cli.output import show, show_table, tell
from polyak.errors import InputError

_COLUMNS = ["dep_delay", "distance", "hour", "sched_arr_time", "day", "carrier", "origin", "month"]

_NEXT = """
To try next:
  polyak fit {table} --target late --categorical month --output flights.polyak
  polyak score flights.polyak {table}
  polyak predict flights.polyak {table} --output predictions.csv
  polyak fit {table} --target late --categorical month --passes 1
  polyak path {table} --target late --categorical month --strengths 20"""

_SAVE = Flag(Path, "CSV", "Also write the table to this new file, to try other commands on.")


@command({"Options": {"save": _SAVE, **WHILE_READING}})
def demo(save: Path | None = None, threads: int | None = None, progress: bool | None = None) -> None:
    """Predict which of New York's 2013 flights arrived late."""
    prepare_to_read(threads)
    from polyak.experiments.datasets import LATE, read_flights

    if save and save.exists():
        raise InputError(f"--save {save} exists already; choose a new name")
    flights = read_flights(_COLUMNS)
    if save:
        with atomic_write(save) as file:
            flights.write_csv(file)
    show(f"Did a flight from New York in 2013 arrive over {LATE} minutes late? {flights.height:,} raw rows:\n")
    show_table([flights.columns, *([*map(str, row)] for row in flights.head(3).rows())])
    tell("\nFitting. The first run after installing also compiles the loops.\n")
    began = time.perf_counter()
    model = polyak.fit(flights, target="late", categorical=["month"], threads=threads, progress=progress)
    seconds = time.perf_counter() - began
    show(model.summary())
    metrics = model.score(flights)
    show(f"\nFitted in {seconds:.2f} s. On these rows: accuracy {metrics['accuracy']:.1%}, AUC {metrics['auc']:.3f}.")
    steps = _NEXT.format(table=shlex.quote(str(save or "flights.csv")))
    show(steps if save else steps.replace(":\n", ":\n  polyak demo --save flights.csv\n", 1))
