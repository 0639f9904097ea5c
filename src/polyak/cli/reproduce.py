"""`polyak reproduce`: the experiments of Bach and Moulines."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option


def reproduce(
    output: Annotated[Path, Option(help="The folder for the figures and their numbers.")] = Path("reproduction"),
    seed: Annotated[int, Option(help="For every random choice.")] = 0,
    quick: Annotated[bool, Option("--quick", help="A miniature run, too short to be checked.")] = False,
) -> None:
    """Redraw Figures 1 to 3 and Table 1 of Bach and Moulines (2011), and check them. Exits with 1 if a check fails."""
    from polyak import experiments

    passed = True
    for result in experiments.reproduce(output, seed=seed, quick=quick):
        typer.echo(f"{result}\n")
        passed &= result.passed
    typer.echo(f"Figures and numbers are in {output}")
    if not passed:
        raise typer.Exit(1)
