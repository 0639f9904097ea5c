"""`polyak predict` and `polyak score`. Both read one batch at a time, so a file may be of any size."""

import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, FILES, MODEL_FILE, OUTPUT, WHILE_READING
from polyak.cli.guards import check_outputs, prepare_to_read
from polyak.cli.output import show_json, show_table, spreadsheet_text

if TYPE_CHECKING:
    from polyak.model.model import Model

_OFFSETS: Flags = {
    "offset": Flag(str, "COLUMN", "The offset's column, if not the one in the fit."),
    "exposure": Flag(str, "COLUMN", "The exposure's column, if not the one in the fit."),
}
_PREDICT: Flags = {
    "output": Flag(Path, "CSV", "Write here, not to the screen.", OUTPUT),
    "interval": Flag(float, "LEVEL", "Add an interval for the mean at this level, such as 0.95."),
}
_SCORE: Flags = {
    "target": Flag(str, "COLUMN", "The true values, if not under the name they had in the fit."),
    "weights": Flag(str, "COLUMN", "A weight for each row."),
}


@command({"Arguments": {**MODEL_FILE, **FILES}, "Options": {**_PREDICT, **_OFFSETS, **WHILE_READING}})
def predict(
    model_file: Path,
    files: list[str],
    output: Path | None = None,
    interval: float | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> None:
    """Write a CSV row of predictions for each row of the files."""
    prepare_to_read(threads)
    check_outputs([model_file, *files], output=output)
    from polyak.api.progress import Progress
    from polyak.atomic import atomic_write
    from polyak.engine.threads import use_threads
    from polyak.features.dataset import Roles

    model, rows = polyak.load(model_file), 0
    if progress is None and not output and sys.stdout.isatty():
        progress = False  # the bar would be drawn among the rows
    destination = atomic_write(output) if output else nullcontext(sys.stdout.buffer)
    with use_threads(threads), closing(Progress(progress)) as bar, destination as file:
        for table in _tables(model, files, Roles(offset=offset, exposure=exposure), interval):
            file.write(table.write_csv(include_header=not rows).encode())
            file.flush()
            rows += table.height
            bar.reading(rows, None)


@command({"Arguments": {**MODEL_FILE, **FILES}, "Options": {**_SCORE, **_OFFSETS, **AS_JSON, **WHILE_READING}})
def score(
    model_file: Path,
    files: list[str],
    target: str | None = None,
    weights: str | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    as_json: bool = False,
    threads: int | None = None,
    progress: bool | None = None,
) -> None:
    """Measure a model against the true values."""
    prepare_to_read(threads)
    from polyak.api.progress import Progress
    from polyak.engine.threads import use_threads
    from polyak.features.dataset import Roles
    from polyak.model.metrics import score as measure

    model = polyak.load(model_file)
    roles = Roles(target or model.roles.get("target"), weights, offset, exposure)
    with use_threads(threads), closing(Progress(progress)) as bar:
        metrics = measure(model, files, roles, lambda rows: bar.reading(rows, None))
    if as_json:
        show_json(metrics)
    else:
        show_table(metrics.items())


def _tables(model: "Model", files: list[str], roles: Any, level: float | None) -> Iterator[Any]:
    import polars as pl

    from polyak.model.prediction import batches, class_codes

    bands = None
    if level is not None:
        from polyak.model.bands import Bands

        bands = Bands(model, level)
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


def _label(value: Any) -> str:
    return spreadsheet_text(value) if isinstance(value, str) else str(value).lower()
