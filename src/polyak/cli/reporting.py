"""`polyak summary` and `polyak plot`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import polyak
from polyak.atomic import atomic_write
from polyak.cli.flags import AsJson, ModelFile
from polyak.cli.guards import check_outputs
from polyak.cli.output import show, show_json
from polyak.errors import InputError, require

if TYPE_CHECKING:
    from polyak.model.model import Model

_IMAGES = ("png", "svg", "pdf")
_RECORDED = (
    "rows", "dropped", "names", "coef", "intercept", "classes", "l2", "l1", "objective", "converged", "gap",
    "certified", "passes", "reason", "method", "details", "notes",
)  # fmt: skip


def summary(model_file: ModelFile, *, as_json: AsJson = False) -> None:
    """Show a model's coefficients, error bars and tests."""
    report(polyak.load(model_file), as_json)


def plot(
    model_files: Annotated[list[Path], Argument(metavar="MODEL...", help="Files from `polyak fit --output`.")],
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="IMAGE", help="A PNG, SVG or PDF file; by default the first MODEL plus .png."),
    ] = None,
) -> None:
    """Draw how runs converged, or a model's coefficients."""
    output = output or Path(f"{model_files[0]}.png")
    check_outputs(model_files, output=output)
    figure_format(output)
    first, *others = map(polyak.load, model_files)
    save_figure(first.plot(*others, labels=[file.stem for file in model_files]), output)
    show(output)


def report(model: "Model", as_json: bool) -> None:
    if as_json:
        show_json(_record(model))
    else:
        show(model.summary())


def figure_format(path: Path) -> str:
    """The image format that the name asks for, once Matplotlib is known to be there to draw it."""
    if (kind := path.suffix.lower().removeprefix(".")) not in _IMAGES:
        raise InputError(f"the name of the image, {path}, must end in one of .{', .'.join(_IMAGES)}")
    os.environ.setdefault("MPLBACKEND", "Agg")  # no window is opened, so none of the toolkits need be loaded
    require("matplotlib", "plots")
    return kind


def save_figure(figure: Any, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=figure_format(path), dpi=150)


def _record(model: "Model") -> dict[str, Any]:
    settings = {name: value for name, value in asdict(model.loss).items() if name in ("level", "delta", "power")}
    return {"loss": model.loss.name, **settings, **{name: getattr(model, name) for name in _RECORDED}}
