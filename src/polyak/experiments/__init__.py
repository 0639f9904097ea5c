"""The experiments of Bach and Moulines (2011), run through polyak's public functions."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from polyak.bounds.checks import count
from polyak.errors import InputError, require
from polyak.experiments.classification import figure3
from polyak.experiments.datasets import locate_flights
from polyak.experiments.rates import table1
from polyak.experiments.results import FULL, QUICK, Result
from polyak.experiments.scalar import figure1, figure2

__all__ = ["Result", "reproduce"]


def reproduce(folder: str | PathLike[str], *, seed: int = 0, quick: bool = False) -> Iterator[Result]:
    """Run Figures 1 to 3 and Table 1, yielding each once its PNG, PDF and CSV files are in the folder.

    A `quick` run is a miniature, to which the accepted ranges do not apply.
    """
    seed, scale = count("seed", seed, least=0), QUICK if quick else FULL
    require("matplotlib", "plots")  # a missing package should stop the run before its work, not after
    locate_flights()
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for experiment in (figure1, figure2, figure3, table1):
            result = experiment(scale, seed)
            if quick:
                result.checks.clear()
            result.save(Path(folder))
            yield result
    except OSError as error:
        raise InputError(f"cannot write the results to {folder}: {error.strerror}") from None
