"""A progress bar on standard error. It appears only once a fit has taken a moment, so quick fits pay nothing."""

import math
import sys
import time
from typing import Any

from numba.core import event

from polyak.solvers.monitor import Monitor, Record

_DELAY = 0.25  # seconds
_COMPILING = "numba:compile"  # which code that is loaded from the disk cache does not announce


class Progress(event.Listener):
    """It also listens to the compiler, as a first fit would otherwise seem to hang."""

    def __init__(self, wanted: bool | None) -> None:
        self.active = bool(sys.stderr and sys.stderr.isatty()) if wanted is None else wanted
        self.began = self.stage_began = time.perf_counter()
        self.delay = 0.0 if wanted else _DELAY
        self.stage = ""
        self.bar: Any = None
        self.shown = "fitting", 0.0, ""
        self.compiling = 0  # how many compilations are under way, one within another
        if self.active:
            event.register(_COMPILING, self)

    def reading(self, rows: int, share: float | None) -> None:
        speed = rows / max(time.perf_counter() - self.began, 1e-9)
        self.show("reading", share, f"{rows:,} rows, {speed:,.0f}/s")

    def watch(self, monitor: Monitor, rows: int) -> None:
        """Follow a run. Gaps fall geometrically, so the share done is the share of the orders of magnitude."""

        def update(record: Record) -> None:
            by_gap = (
                math.log(record.gap) / math.log(monitor.goal.tol) if 0 < record.gap < 1 and monitor.goal.tol < 1 else 0
            )
            gap = f", gap {record.gap:.0e}" if math.isfinite(record.gap) else ""
            speed = record.passes * rows / max(record.seconds, 1e-9)
            detail = f"pass {record.passes:.1f}, {speed:,.0f} rows/s, loss {record.objective:.6g}{gap}"
            self.show("fitting", min(1.0, max(by_gap, record.passes / monitor.budget)), detail)

        monitor.listener = update if self.active else None

    def show(self, stage: str, share: float | None = None, detail: str = "") -> None:
        now = time.perf_counter()
        if stage != self.stage:
            self.stage, self.stage_began = stage, now
        if not self.active or (self.bar is None and now - self.began < self.delay):
            return
        if share and now - self.stage_began > 1:
            detail += f", {(now - self.stage_began) * (1 - share) / share:.0f} s left"
        self.shown = stage, share or 0.0, detail
        self._draw(*self.shown)

    def on_start(self, _: event.Event) -> None:
        self.compiling += 1
        if self.compiling == 1:
            self._draw("compiling", 0, "loops for this loss and kind of data, which are kept for next time")

    def on_end(self, _: event.Event) -> None:
        self.compiling -= 1
        if not self.compiling:
            self._draw(*self.shown)

    def _draw(self, stage: str, share: float, detail: str) -> None:
        if self.bar is None:
            self.bar = _new_bar()
        self.bar.update(self.bar.task_ids[0], description=stage, completed=share, detail=detail)

    def close(self) -> None:
        if self.active:
            event.unregister(_COMPILING, self)
        if self.bar is not None:
            self.bar.stop()


def _new_bar() -> Any:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.SpinnerColumn(), "{task.description}", progress.BarColumn(20), "{task.fields[detail]}"
    bar = progress.Progress(*columns, console=console, transient=console.is_terminal, redirect_stdout=False)
    bar.add_task("", total=1, detail="")
    bar.start()
    return bar
