"""`polyak predict` and `polyak score`. Both read one batch at a time, so a file may be of any size."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.api.options import Options
from polyak.atomic import atomic_write
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, FILES, MODEL_FILE, OUTPUT, WHILE_READING, flags_for
from polyak.cli.guards import check_outputs, prepare_to_read
from polyak.cli.output import for_spreadsheets, show_json, show_table, spreadsheet_text
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.api.progress import Progress
    from polyak.features.dataset import Roles
    from polyak.model.model import Model

_NEW_DATA: Flags = {
    "offset": Flag(str, "COLUMN|NUMBER", "The offset, if not the fit's column."),
    "exposure": Flag(str, "COLUMN|NUMBER", "The exposure, if not the fit's column."),
    **flags_for("separator", "encoding", "header"),
    **WHILE_READING,
}
_PREDICT: Flags = {
    "output": Flag(Path, "CSV", "Write here, not to the screen.", OUTPUT),
    "interval": Flag(float, "LEVEL", "Add an interval for the mean at this level, such as 0.95."),
    "explain": Flag(bool, "", "Write each term's share of the margin, in place of the prediction.", ("--explain",)),
}
_SCORE: Flags = {
    "target": Flag(str, "COLUMN", "The true values, if not under the name they had in the fit."),
    "weights": Flag(str, "COLUMN", "A weight for each row."),
}


@command({"Arguments": {**MODEL_FILE, **FILES}, "Options": {**_PREDICT, **_NEW_DATA}})
def predict(
    model_file: Path,
    files: list[str],
    output: Path | None = None,
    interval: float | None = None,
    explain: bool = False,
    **flags: Any,
) -> None:
    """Write a CSV row of predictions for each row of the files."""
    prepare_to_read(flags.get("threads"))
    if explain and interval is not None:
        raise InputError("--explain writes no prediction for --interval to go with")
    check_outputs([model_file, *files], output=output)
    if not output and sys.stdout.isatty():
        flags.setdefault("progress", False)  # the bar would be drawn among the rows
    destination, rows = atomic_write(output) if output else nullcontext(sys.stdout.buffer), 0
    with _reading(model_file, flags) as (model, roles, bar), destination as file:
        for table in _explained(model, files, roles) if explain else _tables(model, files, roles, interval):
            file.write(table.write_csv(include_header=not rows).encode())
            file.flush()
            rows += table.height
            bar.reading(rows, None)


@command({"Arguments": {**MODEL_FILE, **FILES}, "Options": {**_SCORE, **AS_JSON, **_NEW_DATA}})
def score(model_file: Path, files: list[str], as_json: bool = False, **flags: Any) -> None:
    """Measure a model against the true values."""
    prepare_to_read(flags.get("threads"))
    from polyak.model.metrics import score as measure

    with _reading(model_file, flags) as (model, roles, bar):
        roles = replace(roles, target=roles.target or model.roles.get("target"))
        metrics = measure(model, files, roles, lambda rows: bar.reading(rows, None))
    if as_json:
        show_json(metrics)
    else:
        show_table(metrics.items())


@contextmanager
def _reading(model_file: Path, flags: dict[str, Any]) -> Iterator[tuple["Model", "Roles", "Progress"]]:
    """Load the model, and hold the threads and the progress bar while new data is read."""
    from polyak.api.progress import Progress
    from polyak.cli.translate import fit_options
    from polyak.engine.threads import use_threads

    with fit_options(flags) as given:
        model, options = polyak.load(model_file), Options.of(None, given)
    with use_threads(options.threads), closing(Progress(options.progress)) as bar:
        yield model, options.roles, bar


def _tables(model: "Model", files: list[str], roles: "Roles", level: float | None) -> Iterator[Any]:
    import polars as pl

    from polyak.model.bands import Bands
    from polyak.model.prediction import batches, class_codes

    bands = None if level is None else Bands(model, level)
    labels = pl.Series([] if model.classes is None else [_label(value) for value in model.classes.tolist()])
    for block, _, margins in batches(model, files, roles):
        results = {"prediction": model.loss.mean(margins)}
        if bands:
            bounds = bands.around(block, margins)
            results |= {"lower": bounds[..., 0], "upper": bounds[..., 1]}
        columns: dict[str, Any] = results
        if margins.ndim == 2:
            columns = {f"{name}_{label}": results[name][:, k] for k, label in enumerate(labels) for name in results}
        if len(labels):
            columns["label"] = labels.gather(class_codes(margins))
        yield pl.DataFrame(columns)


def _explained(model: "Model", files: list[str], roles: "Roles") -> Iterator[Any]:
    from polyak.model.effects import explanations

    return map(for_spreadsheets, explanations(model, files, roles))


def _label(value: Any) -> str:
    return spreadsheet_text(value) if isinstance(value, str) else str(value).lower()
