"""`polyak summary` and `polyak plot`."""

import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.atomic import atomic_write
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, MODEL_FILE, OUTPUT
from polyak.cli.guards import check_outputs
from polyak.cli.output import for_spreadsheets, show, show_json, show_table
from polyak.errors import InputError, require
from polyak.model.text import p_text, printable

if TYPE_CHECKING:
    from polyak.model.model import Model

_IMAGES = ("png", "svg", "pdf")
_RECORDED = (
    "rows", "dropped", "names", "coef", "intercept", "classes", "l2", "l1", "objective", "converged", "gap",
    "certified", "passes", "reason", "method", "details", "notes", "formula", "plan", "shrinkage", "absorbed",
)  # fmt: skip

_EXP: Flags = {"exp": Flag(bool, "", "Give odds ratios or relativities.", ("--exp",))}
_SUMMARY: Flags = {
    "level": Flag(float, "NUMBER", "Of the confidence intervals."),
    "test": Flag(list[str], "COLUMNS", "A Wald test that these columns or terms have no effect. Repeat for more."),
    "contrast": Flag(list[str], "A=1,B=-1", "A Wald test that this sum of coefficients is zero. Repeat for more."),
    "compare": Flag(Path, "MODEL", "Test this model against a smaller or larger one of the same rows."),
    "everything": Flag(bool, "", "List every coefficient, however many.", ("--all",)),
    "terms": Flag(bool, "", "List the terms, each with its df and p, in place of the coefficients.", ("--terms",)),
    "effects": Flag(list[str], "TERM", "Write this term's curve or levels as CSV. Repeat for the sum of several."),
    **_EXP,
}
_MODEL_FILES: Flags = {"model_files": Flag(list[Path], "MODEL...", "Files from `polyak fit --output`.")}
_PLOT: Flags = {
    "output": Flag(Path, "IMAGE", "A PNG, SVG or PDF file; by default the first MODEL plus .png.", OUTPUT),
    "coefficients": Flag(bool, "", "Draw one model's coefficients and intervals, not the runs.", ("--coefficients",)),
    "effects": Flag(bool, "", "Draw the curve, surface or levels of each of one model's terms.", ("--effects",)),
    "term": Flag(list[str], "TERM", "Draw the effect of only this term. Repeat for more."),
    "calibration": Flag(list[str], "FILE", "Draw the observed against the predicted means of these rows."),
    "level": Flag(float, "NUMBER", "Of the intervals of coefficients or effects; 0.95 by default."),
    **_EXP,
}


@command({"Arguments": MODEL_FILE, "Options": {**_SUMMARY, **AS_JSON}})
def summary(
    model_file: Path,
    level: float = 0.95,
    test: list[str] | None = None,
    contrast: list[str] | None = None,
    compare: Path | None = None,
    everything: bool = False,
    terms: bool = False,
    effects: list[str] | None = None,
    exp: bool = False,
    as_json: bool = False,
) -> None:
    """Show a model's coefficients, terms, effects and tests."""
    from polyak.cli.translate import by_name, items

    _refuse_together(effects=effects, terms=terms, all=everything)
    _refuse_together(terms=terms, exp=exp)
    if effects and (test or contrast or compare):
        raise InputError("--effects writes a CSV table, which leaves no place for a test")
    model = polyak.load(model_file)
    tests = {text: model.wald(_hypothesis(model, text)) for text in test or ()}
    tests |= {text: model.wald(by_name("contrast", items([text]))) for text in contrast or ()}
    compared = polyak.compare(polyak.load(compare), model) if compare else None
    frame = model.effects(effects, level, exp=exp) if effects else model.terms() if terms else None
    if as_json:
        record = _record(model, level) | {"tests": {text: asdict(result) for text, result in tests.items()}}
        if frame is not None:
            dated = frame.cast({name: str for name, kind in frame.schema.items() if kind.is_temporal()})
            record["effects" if effects else "terms"] = dated.to_dicts()
        elif exp:
            record["ratios"] = model.summary(level, exp=True).to_polars(references=True).to_dicts()
        show_json(record | ({"comparison": asdict(compared)} if compared else {}))
        return
    if frame is None:
        show(model.summary(level, None, exp=exp) if everything else model.summary(level, exp=exp))
    elif effects:
        show(for_spreadsheets(frame).write_csv().removesuffix("\n"))
    else:
        rows = ([term, *(f"{x:.5g}" if x == x else "" for x in sizes), p_text(p)] for term, *sizes, p in frame.rows())
        show_table([frame.columns, *rows])
    if tests:
        show("\n" + "\n".join(printable(f"{text}: {result}") for text, result in tests.items()))
    if compared:
        show(f"\n{compared}")


@command({"Arguments": _MODEL_FILES, "Options": _PLOT})
def plot(
    model_files: list[Path],
    output: Path | None = None,
    coefficients: bool = False,
    effects: bool = False,
    term: list[str] | None = None,
    calibration: list[str] | None = None,
    level: float | None = None,
    exp: bool = False,
) -> None:
    """Draw how runs converged, or a model's coefficients, effects or calibration."""
    effects = effects or bool(term)
    kind = _refuse_together(coefficients=coefficients, effects=effects, calibration=calibration)
    if kind and len(model_files) > 1:
        raise InputError(f"--{kind} draws one model")
    if level is not None and not (coefficients or effects):
        raise InputError("--level needs --coefficients or --effects")
    if exp and not effects:
        raise InputError("--exp needs --effects")
    output, level = output or Path(f"{model_files[0]}.png"), 0.95 if level is None else level
    check_outputs([*model_files, *(calibration or ())], output=output)
    figure_format(output)
    first, *others = map(polyak.load, model_files)
    if coefficients:
        figure = first.plot_coefficients(level)
    elif effects:
        figure = first.plot_effects(term or None, level, exp=exp)
    elif calibration:
        figure = first.plot_calibration(calibration)
    else:
        figure = first.plot(*others, labels=[file.stem for file in model_files])
    save_figure(figure, output)
    show(output)


def _refuse_together(**flags: Any) -> str | None:
    """Return the name of the one that was given, if any."""
    given = [name for name, value in flags.items() if value]
    if len(given) > 1:
        raise InputError(f"--{given[0]} and --{given[1]} cannot be used together")
    return given[0] if given else None


def _hypothesis(model: "Model", text: str) -> list[str]:
    """Commas part names, but for those within a term such as poly(x, 3)."""
    from polyak.cli.translate import items

    return [text] if any(term.label == text for term in model.encoding.term_spans()) else items([text])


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
    for name in ("deviance", "null_deviance", "loglik", "aic"):
        record[name] = None
        with suppress(InputError):  # this loss or this fit has none
            record[name] = getattr(model, name)
    if model.errors is None:
        return record | {"inference": None, "why_no_errors": model.why_no_errors}
    record |= {"inference": model.errors.kind, "stderr": model.stderr, "intercept_stderr": model.intercept_stderr}
    intervals = {"intervals": model.intervals(level), "intercept_interval": model.intercept_interval(level)}
    return record | {"level": level, **intervals}
