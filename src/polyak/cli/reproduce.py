"""`polyak reproduce`: the experiments of Bach and Moulines."""

import sys
from pathlib import Path

from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import OUTPUT
from polyak.cli.output import printable, show

_FLAGS: Flags = {
    "output": Flag(Path, "FOLDER", "The folder for the figures and their numbers.", OUTPUT),
    "seed": Flag(int, "N", "For every random choice."),
    "quick": Flag(bool, "", "A miniature run, too short to be checked.", ("--quick",)),
}


@command({"Options": _FLAGS})
def reproduce(output: Path = Path("reproduction"), seed: int = 0, quick: bool = False) -> None:
    """Redraw and check the figures of Bach and Moulines (2011).

    The exit status is 1 if a measurement falls outside its accepted range.
    """
    from polyak import experiments

    passed = True
    for result in experiments.reproduce(output, seed=seed, quick=quick):
        show(f"{result}\n")
        passed &= result.passed
    show(printable(f"Figures and numbers are in {output}"))
    if not passed:
        sys.exit(1)
