"""`polyak fit` and `polyak path`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.api.combinations import Face
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, FILES, OUTPUT, sections_for
from polyak.cli.guards import check_outputs, prepare_to_read
from polyak.cli.output import show_json, show_table, tell
from polyak.cli.reporting import figure_format, report, save_figure
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.api.paths import Path as PenaltyPath

_FIT: Flags = {"output": Flag(Path, "MODEL", "Save the model here.", OUTPUT)}
_PATH: Flags = {
    "penalty": Flag(str, "NAME", "The penalty that varies: l1 or l2."),
    "strengths": Flag(str, "N|LIST", "How many strengths to try, or the values with commas between."),
    "ratio": Flag(float, "NUMBER", "The weakest strength over the strongest."),
    "folds": Flag(int, "N", "For cross-validation; 0 for none."),
    "standardize": Flag(bool, "", "Scale each column's penalty by its spread."),
    "output": Flag(Path, "MODEL", "Save the model with the least held-out loss.", OUTPUT),
    "plot": Flag(Path, "IMAGE", "Draw the path to a PNG, SVG or PDF file."),
}


@command({"Arguments": FILES, **sections_for(Face.FIT), "Options": {**_FIT, **AS_JSON}})
def fit(files: list[str], output: Path | None = None, as_json: bool = False, **flags: Any) -> None:
    """Fit a model to one or more files.

    For most tables, --target is all that is needed.
    """
    prepare_to_read(flags.get("threads"))
    check_outputs(_inputs(files, flags), output=output, checkpoint=flags.get("checkpoint"))
    from polyak.cli.translate import fit_options

    with fit_options(flags) as options:
        model = polyak.fit(files, **options)
    if output:
        model.save(output)
    report(model, as_json)


@command({"Arguments": FILES, **sections_for(Face.PATH), "Options": {**_PATH, **AS_JSON}})
def path(
    files: list[str],
    penalty: str = "l1",
    strengths: str = "100",
    ratio: float | None = None,
    folds: int = 5,
    standardize: bool | None = None,
    output: Path | None = None,
    plot: Path | None = None,
    as_json: bool = False,
    **flags: Any,
) -> None:
    """Fit a range of penalties and cross-validate them."""
    prepare_to_read(flags.get("threads"))
    if output and not folds:
        raise InputError("--output saves the model that cross-validation picks, so it needs --folds")
    check_outputs(_inputs(files, flags), output=output, plot=plot)
    if plot:
        figure_format(plot)
    from polyak.cli.translate import fit_options

    grid: dict[str, Any] = {"penalty": penalty, "strengths": _strengths(strengths), "ratio": ratio}
    with fit_options(flags) as options:
        result = polyak.path(files, folds=folds or None, standardize=standardize, **grid, **options)
    if output:
        result.best.save(output)
    if plot:
        save_figure(result.plot(), plot)
    _report_path(result, as_json)


def _inputs(files: list[str], flags: dict[str, Any]) -> list[str]:
    return [*files, flags["validation"]] if "validation" in flags else files


def _strengths(text: str) -> int | list[float]:
    try:
        return int(text) if text.isdigit() else [float(value) for value in text.split(",")]
    except ValueError:
        raise InputError(f"--strengths takes a count, or numbers with commas between, not {text!r}") from None


def _report_path(result: "PenaltyPath", as_json: bool) -> None:
    losses, errors, models = result.cv_loss, result.cv_error, result.models
    best = None if losses is None else int(losses.argmin())
    nonzero = [int((model.theta[:, 1:] != 0).sum()) for model in models]
    if stalled := sum(not model.converged for model in models):
        tell(f"warning: {stalled} of the {len(models)} fits did not converge")
    if result.still_falling:
        tell("warning: the held-out loss was still falling at the weakest penalty; lower --ratio")
    if as_json:
        grid = {"penalty": result.penalty, "strengths": result.strengths, "nonzero": nonzero}
        fits = {"names": models[0].names, "coefs": result.coefs, "intercepts": result.intercepts}
        show_json({"rows": models[0].rows, **grid, "cv_loss": losses, "cv_error": errors, "best": best, **fits})
        return
    columns: dict[str, Any] = {result.penalty: result.strengths, "non-zero": nonzero}
    columns["objective"] = [model.objective for model in models]
    if losses is not None:
        marks = ["best" if k == best else "" for k in range(len(models))]
        columns |= {"held-out loss": losses, "std. error": errors, "": marks}
    show_table([list(columns), *zip(*columns.values(), strict=True)])
