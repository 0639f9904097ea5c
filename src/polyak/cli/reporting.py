"""`polyak summary` and `polyak plot`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.atomic import atomic_write
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, MODEL_FILE, OUTPUT
from polyak.cli.guards import check_outputs
from polyak.cli.output import show, show_json
from polyak.errors import InputError, require
from polyak.model.text import printable

if TYPE_CHECKING:
    from polyak.model.model import Model

_IMAGES = ("png", "svg", "pdf")
_RECORDED = (
    "rows", "dropped", "names", "coef", "intercept", "classes", "l2", "l1", "objective", "converged", "gap",
    "certified", "passes", "reason", "method", "details", "notes", "formula",
)  # fmt: skip

_SUMMARY: Flags = {
    "level": Flag(float, "NUMBER", "Of the confidence intervals."),
    "test": Flag(list[str], "COLUMNS", "A Wald test that these columns or categories have no effect. Repeat for more."),
    "contrast": Flag(list[str], "A=1,B=-1", "A Wald test that this sum of coefficients is zero. Repeat for more."),
    "everything": Flag(bool, "", "List every coefficient, however many.", ("--all",)),
}
_MODEL_FILES: Flags = {"model_files": Flag(list[Path], "MODEL...", "Files from `polyak fit --output`.")}
_PLOT: Flags = {
    "output": Flag(Path, "IMAGE", "A PNG, SVG or PDF file; by default the first MODEL plus .png.", OUTPUT),
    "coefficients": Flag(bool, "", "Draw one model's coefficients and intervals, not the runs.", ("--coefficients",)),
    "level": Flag(float, "NUMBER", "Of those intervals; 0.95 by default."),
}


@command({"Arguments": MODEL_FILE, "Options": {**_SUMMARY, **AS_JSON}})
def summary(
    model_file: Path,
    level: float = 0.95,
    test: list[str] | None = None,
    contrast: list[str] | None = None,
    everything: bool = False,
    as_json: bool = False,
) -> None:
    """Show a model's coefficients, error bars and tests."""
    from polyak.cli.translate import by_name, items

    model = polyak.load(model_file)
    tests = {text: model.wald(items([text])) for text in test or ()}
    tests |= {text: model.wald(by_name("contrast", items([text]))) for text in contrast or ()}
    if as_json:
        show_json(_record(model, level) | {"tests": {text: asdict(result) for text, result in tests.items()}})
        return
    show(model.summary(level, limit=None) if everything else model.summary(level))
    if tests:
        show("\n" + "\n".join(printable(f"{text}: {result}") for text, result in tests.items()))


@command({"Arguments": _MODEL_FILES, "Options": _PLOT})
def plot(
    model_files: list[Path], output: Path | None = None, coefficients: bool = False, level: float | None = None
) -> None:
    """Draw how runs converged, or a model's coefficients."""
    if len(model_files) > 1 if coefficients else level is not None:
        raise InputError("--coefficients draws one model" if coefficients else "--level needs --coefficients")
    output = output or Path(f"{model_files[0]}.png")
    check_outputs(model_files, output=output)
    figure_format(output)
    first, *others = map(polyak.load, model_files)
    if coefficients:
        save_figure(first.plot_coefficients(0.95 if level is None else level), output)
    else:
        save_figure(first.plot(*others, labels=[file.stem for file in model_files]), output)
    show(output)


def report(model: "Model", as_json: bool) -> None:
    if as_json:
        show_json(_record(model, 0.95))
    else:
        show(model.summary())


def figure_format(path: Path) -> str:
    """Return the image format that the name asks for, once Matplotlib is known to be there to draw it."""
    if (kind := path.suffix.lower().removeprefix(".")) not in _IMAGES:
        raise InputError(f"the name of the image, {path}, must end in one of .{', .'.join(_IMAGES)}")
    os.environ.setdefault("MPLBACKEND", "Agg")  # no window is opened, so none of the toolkits need be loaded
    require("matplotlib", "plots")
    return kind


def save_figure(figure: Any, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=figure_format(path), dpi=150)


def _record(model: "Model", level: float) -> dict[str, Any]:
    settings = {name: value for name, value in asdict(model.loss).items() if name in ("level", "delta", "power")}
    record = {"loss": model.loss.name, "loss_settings": settings, **{name: getattr(model, name) for name in _RECORDED}}
    if model.errors is None:
        return record | {"inference": None, "why_no_errors": model.why_no_errors}
    record |= {"inference": model.errors.kind, "stderr": model.stderr, "intercept_stderr": model.intercept_stderr}
    intervals = {"intervals": model.intervals(level), "intercept_interval": model.intercept_interval(level)}
    return record | {"level": level, **intervals}
