"""`polyak predict` and `polyak score`. Both read one batch at a time, so a file may be of any size."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.api.options import Options
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, FILES, MODEL_FILE, OUTPUT, WHILE_READING, flags_for
from polyak.cli.guards import check_outputs, prepare_to_read
from polyak.cli.output import show_json, show_table
from polyak.cli.tables import prediction_table, table_writer
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.api.progress import Progress
    from polyak.features.dataset import Roles
    from polyak.model.model import Model

OFFSETS: Flags = {
    "offset": Flag(str, "COLUMN|NUMBER", "The offset, if not the fit's column."),
    "exposure": Flag(str, "COLUMN|NUMBER", "The exposure, if not the fit's column."),
}
_NEW_DATA: Flags = {**OFFSETS, **flags_for("separator", "encoding", "header"), **WHILE_READING}
_PREDICT: Flags = {
    "output": Flag(Path, "FILE", "Write here, not to the screen: CSV, or Parquet if named .parquet.", OUTPUT),
    "keep": Flag(list[str], "COLUMNS", "Copy these columns of the input, such as an id, before the predictions."),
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
    keep: list[str] | None = None,
    interval: float | None = None,
    explain: bool = False,
    **flags: Any,
) -> None:
    """Write a row of predictions for each row of the files, or of a pipe as it arrives."""
    prepare_to_read(flags.get("threads"))
    if explain and interval is not None:
        raise InputError("--explain writes no prediction for --interval to go with")
    check_outputs([model_file, *files], output=output)
    if not output and sys.stdout.isatty():
        flags.setdefault("progress", False)  # the bar would be drawn among the rows
    from polyak.cli.translate import items
    from polyak.features.kept import Kept
    from polyak.model.effects import explanations

    data, rows = Kept(files, items(keep or [])), 0
    with _reading(model_file, flags) as (model, roles, bar), table_writer(output) as write:
        lines = len(model.theta) if explain else 1  # for each row of the input
        for table in explanations(model, data, roles) if explain else _tables(model, data, roles, interval):
            kept = data.take(table.height // lines) if data.names else None
            write(table, kept if kept is None or lines == 1 else kept[[k // lines for k in range(table.height)]])
            rows += table.height // lines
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


def _tables(model: "Model", data: Any, roles: "Roles", level: float | None) -> Iterator[Any]:
    from polyak.model.bands import Bands
    from polyak.model.prediction import batches

    bands = None if level is None else Bands(model, level)
    for block, _, margins in batches(model, data, roles):
        yield prediction_table(model.loss, model.classes, margins, bands.around(block, margins) if bands else None)
