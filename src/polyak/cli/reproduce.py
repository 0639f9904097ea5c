"""`polyak reproduce`: the experiments of Bach and Moulines."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from polyak.cli.output import printable, show


def reproduce(
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="The folder for the figures and their numbers.")
    ] = Path("reproduction"),
    seed: Annotated[int, Option(metavar="N", help="For every random choice.")] = 0,
    quick: Annotated[bool, Option("--quick", help="A miniature run, too short to be checked.")] = False,
) -> None:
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
        raise typer.Exit(1)
