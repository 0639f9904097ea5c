"""`polyak bound`, `plan`, `constants` and `guarantee`: the theorems of Bach and Moulines from the command line."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polyak
from polyak.api.combinations import Face
from polyak.cli.command import Flag, Flags, command, spelt
from polyak.cli.flags import AS_JSON, FILES, OUTPUT, flags_for, sections_for
from polyak.cli.guards import check_outputs
from polyak.cli.output import show, tell
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.api.guarantees import DataConstants
    from polyak.bounds import Assumptions, Plan

_CONSTANTS: Flags = {
    "delta0": Flag(float, "NUMBER", "Squared distance from the start to the optimum."),
    "mu": Flag(float, "NUMBER", "Strong convexity: the least curvature."),
    "L": Flag(float, "NUMBER", "Smoothness: the greatest curvature of any sample."),
    "sigma": Flag(float, "NUMBER", "Root mean square of the gradient's norm at the optimum."),
    "B": Flag(float, "NUMBER", "Limit on the norm of every gradient."),
    "M": Flag(float, "NUMBER", "Lipschitz constant of the Hessian; 0 for least squares."),
    "tau": Flag(float, "NUMBER", "Like sigma, for the fourth moment."),
    "trace": Flag(float, "NUMBER", "tr(H⁻¹ΣH⁻¹) at the optimum; (sigma/mu)² if not given."),
    "w0": Flag(float, "NUMBER", "Like delta0, for the fourth moment; delta0² if not given."),
    "residual": Flag(float, "NUMBER", "For least squares: the gradients' covariance is at most residual² times H."),
    "dimension": Flag(int, "N", "The number of parameters."),
    "gap0": Flag(float, "NUMBER", "The gap at the start, with which a bound on the gap is compared."),
}
_CONDITIONS: Flags = {
    "mean_square_smooth": Flag(bool, "", "L holds in mean square, not for every sample.", ("--mean-square-smooth",)),
    "projected": Flag(bool, "", "Iterates are projected on a ball that holds the optimum.", ("--projected",)),
}
_DATA = sections_for(Face.CONSTANTS)
_OBJECTIVE: Flags = {
    **_DATA["Objective"],
    "epsilon": Flag(float, "NUMBER", "For the logistic loss: add epsilon·z²/2, which makes it strongly convex."),
    "method": Flag(str, "NAME", "sgd, for whitened columns and importance sampling."),
}
_RADIUS: Flags = {"radius": Flag(float, "NUMBER", "Iterates are projected on the ball of this radius.")}
_COLUMNS: Flags = {**_DATA["Columns"], **_DATA["Text files"]}
_FILES = Flag(list[str], "[FILE...]", "Data on which to measure the constants that you leave out.")
_PROBLEM = {
    "Arguments": {"files": _FILES},
    "Constants": {**_CONSTANTS, **_CONDITIONS},
    "Columns of the files": _COLUMNS,
    "Objective on the files": {**_OBJECTIVE, **_RADIUS},
}
_ERROR: Flags = {
    "quantity": Flag(str, "NAME", "The error to bound: dist2_last, dist2_avg, gap_last or gap_avg."),
    "confidence": Flag(float, "NUMBER", "Bound a single run with this probability, such as 0.99, and not the mean."),
}
_SETTING: Flags = {
    "theorem": Flag(int, "N", "1 to 8; the tightest that applies if not given."),
    **_ERROR,
    "batch": Flag(int, "N", "Independent gradients averaged in each step."),
    "average_from": Flag(int, "N", "The first iterate in the average."),
}
_BOUND: Flags = {
    "n": Flag(float, "N", "Number of steps, such as 10000 or 1e8."),
    "C": Flag(float, "NUMBER", "The first step size: step k is C·k^−alpha."),
    "alpha": Flag(float, "NUMBER", "Decay of the steps, from 0 to 1."),
    "form": Flag(str, "NAME", "recursion (the default), strided, closed, or printed (not a guarantee)."),
}
_PLAN: Flags = {
    "n": Flag(float, "N", "A budget of steps: find the least bound."),
    "error": Flag(float, "NUMBER", "An error to reach: find the fewest steps."),
    "C": Flag(float, "NUMBER", "Hold the first step size fixed."),
    "alpha": Flag(float, "NUMBER", "Hold the decay of the steps fixed."),
}
_GUARANTEE: Flags = {
    **flags_for("passes", "seed", "threads"),
    **_ERROR,
    "replications": Flag(int, "N", "How many runs to observe the error on; 10 if not given."),
    "output": Flag(Path, "MODEL", "Save the model here.", OUTPUT),
}


@command({**_PROBLEM, "Options": {**_BOUND, **_SETTING, **AS_JSON}})
def bound(*, n: float, C: float, alpha: float, as_json: bool = False, **flags: Any) -> None:
    """Bound the error of SGD after n steps."""
    from polyak import bounds

    setting = _take(flags, [*_SETTING, *_BOUND])
    known, measured = _gather(flags)
    result = bounds.bound(known, (C, alpha), n, **setting)
    steps = bounds.Plan(C, alpha, result, bounds.step_warnings(known, C, alpha) + result.warnings)
    _report(str(result), steps, measured, as_json)


@command({**_PROBLEM, "Options": {**_PLAN, **_SETTING, **AS_JSON}})
def plan(error: float | None = None, as_json: bool = False, **flags: Any) -> None:
    """Choose the step sizes C·k^−alpha for a budget of steps or a target error."""
    from polyak import bounds

    if ("n" in flags) == (error is not None):
        raise InputError("give either --n, a budget of steps, or --error, an error to reach")
    setting = _take(flags, [*_SETTING, *_PLAN])
    known, measured = _gather(flags)
    best = bounds.plan(known, target=error, **setting)
    _report(str(best), best, measured, as_json)


@command({"Arguments": FILES, "Columns": _COLUMNS, "Objective": {**_OBJECTIVE, **_RADIUS}, "Options": AS_JSON})
def constants(files: list[str], as_json: bool = False, **flags: Any) -> None:
    """Measure the constants of the theorems on one or more files."""
    measured = _on_files(polyak.constants, files, flags)
    show(json.dumps(_as_record(measured)) if as_json else str(measured))


@command({"Arguments": FILES, "Columns": _COLUMNS, "Objective": _OBJECTIVE, "Options": {**_GUARANTEE, **AS_JSON}})
def guarantee(files: list[str], passes: int, output: Path | None = None, as_json: bool = False, **flags: Any) -> None:
    """Fit by SGD with the steps that make a bound on its error least, and report that bound."""
    check_outputs(files, output=output)
    report = _on_files(polyak.guarantee, files, flags | {"passes": passes})
    if output:
        report.model.save(output)
    steps = polyak.bounds.Plan(report.method.step, report.method.decay, report.bound, report.bound.warnings)
    _report(str(report), steps, report.constants, as_json, observed=report.observed[-1])


def _take(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given.pop(name) for name in names if name in given}


def _gather(given: dict[str, Any]) -> tuple["Assumptions", "DataConstants | None"]:
    """Return what is known about the problem, and the constants of the files if there are any."""
    from polyak.bounds import Assumptions

    files, projected = given.pop("files", None), given.pop("projected", False)
    stated = _take(given, _CONSTANTS)
    stated["smooth_samples"] = not given.pop("mean_square_smooth", False)
    if files and projected:
        raise InputError("the constants of a file depend on the ball, so give --radius in place of --projected")
    if files:
        measured = _on_files(polyak.constants, files, given)
        return replace(measured.assumptions, **stated), measured
    if given:
        raise InputError(f"{spelt(next(iter(given)))} describes data, but no file was given")
    if "delta0" not in stated:
        raise InputError("give a file to measure the constants on, or the constants themselves, --delta0 included")
    return Assumptions(**stated, projected=projected), None


def _on_files(function: Callable[..., Any], files: list[str], given: dict[str, Any]) -> Any:
    from polyak.cli.translate import fit_options
    from polyak.engine.losses import RidgedLogistic

    own, epsilon = _take(given, ["radius", "method"]), given.pop("epsilon", None)  # these mean other things to a fit
    with fit_options(given) as options:
        if epsilon is not None:
            if options.get("loss", "logistic") != "logistic":
                raise InputError("--epsilon needs --loss logistic")
            options["loss"] = RidgedLogistic(epsilon)
        return function(files, **own, **options)


def _as_record(measured: "DataConstants") -> dict[str, Any]:
    return {name: constant._asdict() for name, constant in measured.items()}


def _report(text: str, steps: "Plan", measured: "DataConstants | None", as_json: bool, **more: float) -> None:
    """Warnings go to standard error, and so are taken out of the text."""
    text = "\n".join(line for line in text.splitlines() if line not in steps.warnings)
    if as_json:
        record = vars(steps.bound) | vars(steps) | more
        del record["remedy"]
        record["bound"] = record.pop("value")
        if measured:
            record["constants"] = _as_record(measured)
        # JSON has no word for infinity, but this number is valid and overflows to it when read.
        text = json.dumps(record).replace("Infinity", "1e999")
    elif measured:
        text = f"{measured}\n\n{text.removeprefix(f'{measured.heading}; ')}"
    show(text)
    for warning in steps.warnings:
        tell(f"warning: {warning}")
