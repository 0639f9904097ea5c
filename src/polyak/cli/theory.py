"""`polyak bound` and `polyak plan`: the theorems of Bach and Moulines from the command line."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from polyak.api.combinations import Face
from polyak.cli.command import Flag, Flags, command, spelt
from polyak.cli.flags import AS_JSON, sections_for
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
}
_CONDITIONS: Flags = {
    "mean_square_smooth": Flag(bool, "", "L holds in mean square, not for every sample.", ("--mean-square-smooth",)),
    "projected": Flag(bool, "", "Iterates are projected on a ball that holds the optimum.", ("--projected",)),
}
_DATA = sections_for(Face.CONSTANTS)
_OBJECTIVE: Flags = {
    **_DATA["Objective"],
    "epsilon": Flag(float, "NUMBER", "For the logistic loss: add epsilon·z²/2, which makes it strongly convex."),
    "radius": Flag(float, "NUMBER", "Iterates are projected on the ball of this radius."),
}
_FILES = Flag(list[str], "[FILE...]", "Data on which to measure the constants that you leave out.")
_PROBLEM = {
    "Arguments": {"files": _FILES},
    "Constants": {**_CONSTANTS, **_CONDITIONS},
    "Columns of the files": {**_DATA["Columns"], **_DATA["Text files"]},
    "Objective on the files": _OBJECTIVE,
}
_SETTING: Flags = {
    "theorem": Flag(int, "N", "1 to 7; the tightest that applies if not given."),
    "quantity": Flag(str, "NAME", "The error to bound: dist2_last, dist2_avg, gap_last or gap_avg."),
    "batch": Flag(int, "N", "Independent gradients averaged in each step."),
}
_BOUND: Flags = {
    "n": Flag(float, "N", "Number of steps, such as 10000 or 1e8."),
    "C": Flag(float, "NUMBER", "The first step size: step k is C·k^−alpha."),
    "alpha": Flag(float, "NUMBER", "Decay of the steps, from 0 to 1."),
    "form": Flag(str, "NAME", "recursion (the default), strided, closed, or printed (not a guarantee)."),
    "average_from": Flag(int, "N", "The first iterate in the average."),
}
_PLAN: Flags = {
    "n": Flag(float, "N", "A budget of steps: find the least bound."),
    "error": Flag(float, "NUMBER", "An error to reach: find the fewest steps."),
    "C": Flag(float, "NUMBER", "Hold the first step size fixed."),
    "alpha": Flag(float, "NUMBER", "Hold the decay of the steps fixed."),
}


@command({**_PROBLEM, "Options": {**_BOUND, **_SETTING, **AS_JSON}})
def bound(*, n: float, C: float, alpha: float, as_json: bool = False, **flags: Any) -> None:
    """Bound the expected error of SGD after n steps."""
    from polyak import bounds

    setting = _take(flags, [*_SETTING, *_BOUND])
    known, measured = _gather(flags)
    result = bounds.bound(known, (C, alpha), n, **setting)
    _report(str(result), bounds.Plan(C, alpha, result, bounds.step_warnings(known, C, alpha)), measured, as_json)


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


def _take(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: given.pop(name) for name in names if name in given}


def _gather(given: dict[str, Any]) -> tuple["Assumptions", "DataConstants | None"]:
    """Return what is known about the problem, and the constants of the files if there are any."""
    from polyak.bounds import Assumptions

    files, projected = given.pop("files", None), given.pop("projected", False)
    stated = _take(given, _CONSTANTS) | {"smooth_samples": not given.pop("mean_square_smooth", False)}
    if files and projected:
        raise InputError("the constants of a file depend on the ball, so give --radius in place of --projected")
    if files:
        measured = _measure(files, given)
        return replace(measured.assumptions, **stated), measured
    if given:
        raise InputError(f"{spelt(next(iter(given)))} describes data, but no file was given")
    if "delta0" not in stated:
        raise InputError("give a file to measure the constants on, or the constants themselves, --delta0 included")
    return Assumptions(**stated, projected=projected), None


def _measure(files: list[str], given: dict[str, Any]) -> "DataConstants":
    from polyak.api.guarantees import constants
    from polyak.cli.translate import fit_options
    from polyak.engine.losses import RidgedLogistic

    radius, epsilon = given.pop("radius", None), given.pop("epsilon", None)
    with fit_options(given) as options:
        if epsilon is not None:
            if options.get("loss", "logistic") != "logistic":
                raise InputError("--epsilon needs --loss logistic")
            options["loss"] = RidgedLogistic(epsilon)
        return constants(files, radius=radius, **options)


def _report(text: str, steps: "Plan", measured: "DataConstants | None", as_json: bool) -> None:
    if as_json:
        record = vars(steps.bound) | vars(steps)
        record["bound"] = record.pop("value")
        if measured:
            record["constants"] = {name: constant._asdict() for name, constant in measured.items()}
        # JSON has no word for infinity, but this number is valid and overflows to it when read.
        text = json.dumps(record).replace("Infinity", "1e999")
    elif measured:
        text = f"{measured}\n\n{text}"
    show(text)
    for warning in steps.warnings:
        tell(f"warning: {warning}")
