"""`polyak bound` and `polyak plan`: the theorems of Bach and Moulines from the command line."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from polyak.cli.flags import COLUMNS, OBJECTIVE, AsJson, Flags, spelt, takes
from polyak.cli.output import show, tell
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.bounds import Assumptions, Bound
    from polyak.fitting.guarantees import DataConstants

_CONSTANTS: Flags = {
    "delta0": (float, "NUMBER", "Squared distance from the start to the optimum."),
    "mu": (float, "NUMBER", "Strong convexity: the least curvature."),
    "L": (float, "NUMBER", "Smoothness: the greatest curvature of any sample."),
    "sigma": (float, "NUMBER", "Root mean square of the gradient's norm at the optimum."),
    "B": (float, "NUMBER", "Limit on the norm of every gradient."),
    "M": (float, "NUMBER", "Lipschitz constant of the Hessian; 0 for least squares."),
    "tau": (float, "NUMBER", "Like sigma, for the fourth moment."),
    "trace": (float, "NUMBER", "tr(H⁻¹ΣH⁻¹) at the optimum; (sigma/mu)² if not given."),
    "w0": (float, "NUMBER", "Like delta0, for the fourth moment; delta0² if not given."),
}
_OBJECTIVE: Flags = {
    **{name: flag for name, flag in OBJECTIVE.items() if name not in ("l1", "lower", "upper")},
    "epsilon": (float, "NUMBER", "For the logistic loss: add epsilon·z²/2, which makes it strongly convex."),
    "radius": (float, "NUMBER", "Iterates are projected on the ball of this radius."),
}
_takes_problem = takes({"Constants": _CONSTANTS, "Columns of the files": COLUMNS, "Objective on the files": _OBJECTIVE})

Files = Annotated[
    list[str] | None, Argument(metavar="[FILE...]", help="Data on which to measure the constants that you leave out.")
]
MeanSquare = Annotated[bool, Option("--mean-square-smooth", help="L holds in mean square, not for every sample.")]
Projected = Annotated[bool, Option("--projected", help="Iterates are projected on a ball that holds the optimum.")]
TheoremNumber = Annotated[int | None, Option(help="1 to 7; the tightest that applies if not given.")]
Quantity = Annotated[str | None, Option(help="The error to bound: dist2_last, dist2_avg, gap_last or gap_avg.")]
Batch = Annotated[int, Option(help="Independent gradients averaged in each step.")]


@_takes_problem
def bound(
    files: Files = None,
    *,
    n: Annotated[float, Option("--n", help="Number of steps, such as 10000 or 1e8.")],
    C: Annotated[float, Option("--C", help="The first step size: step k is C·k^−alpha.")],
    alpha: Annotated[float, Option(help="Decay of the steps, from 0 to 1.")],
    theorem: TheoremNumber = None,
    form: Annotated[str, Option(help="recursion, strided, closed, or printed (not a guarantee).")] = "recursion",
    quantity: Quantity = None,
    batch: Batch = 1,
    average_from: Annotated[int, Option(help="The first iterate in the average.")] = 0,
    mean_square_smooth: MeanSquare = False,
    projected: Projected = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Bound the expected error of SGD after n steps."""
    from polyak import bounds

    known, measured = _gather(files, flags, mean_square_smooth, projected)
    result = bounds.bound(
        known, (C, alpha), n, theorem=theorem, form=form, quantity=quantity, batch=batch, average_from=average_from
    )
    _report(str(result), result, C, alpha, bounds.step_warnings(known, C, alpha), measured, as_json)


@_takes_problem
def plan(
    files: Files = None,
    *,
    n: Annotated[float | None, Option("--n", help="A budget of steps: find the least bound.")] = None,
    error: Annotated[float | None, Option(help="An error to reach: find the fewest steps.")] = None,
    C: Annotated[float | None, Option("--C", help="Hold the first step size fixed.")] = None,
    alpha: Annotated[float | None, Option(help="Hold the decay of the steps fixed.")] = None,
    theorem: TheoremNumber = None,
    quantity: Quantity = None,
    batch: Batch = 1,
    mean_square_smooth: MeanSquare = False,
    projected: Projected = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Choose the step sizes C·k^−alpha for a budget of steps or a target error."""
    from polyak import bounds

    if (n is None) == (error is None):
        raise InputError("give either --n, a budget of steps, or --error, an error to reach")
    known, measured = _gather(files, flags, mean_square_smooth, projected)
    best = bounds.plan(known, n=n, target=error, C=C, alpha=alpha, theorem=theorem, quantity=quantity, batch=batch)
    _report(str(best), best.bound, best.C, best.alpha, best.warnings, measured, as_json)


def _gather(
    files: list[str] | None, flags: dict[str, Any], mean_square_smooth: bool, projected: bool
) -> tuple["Assumptions", "DataConstants | None"]:
    """What is known about the problem, and the constants of the files if there are any."""
    from polyak.bounds import Assumptions

    given = {name: value for name, value in flags.items() if value not in (None, [])}
    stated = {name: given.pop(name) for name in _CONSTANTS if name in given}
    stated["smooth_samples"] = not mean_square_smooth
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
    from polyak.cli.translate import fit_options
    from polyak.engine.losses import RidgedLogistic
    from polyak.fitting.guarantees import constants

    radius, epsilon = given.pop("radius", None), given.pop("epsilon", None)
    with fit_options(given) as options:
        if epsilon is not None:
            if options.get("loss", "logistic") != "logistic":
                raise InputError("--epsilon needs --loss logistic")
            options["loss"] = RidgedLogistic(epsilon)
        return constants(files, radius=radius, **options)


def _report(
    text: str,
    result: "Bound",
    C: float,
    alpha: float,
    warnings: tuple[str, ...],
    measured: "DataConstants | None",
    as_json: bool,
) -> None:
    if as_json:
        fields = dict(vars(result))
        record = {"bound": fields.pop("value"), **fields, "C": C, "alpha": alpha, "warnings": warnings}
        if measured:
            record["constants"] = {name: constant._asdict() for name, constant in measured.items()}
        # JSON has no word for infinity, but this number is valid and overflows to it when read.
        text = json.dumps(record).replace("Infinity", "1e999")
    elif measured:
        text = f"{measured}\n\n{text}"
    show(text)
    for warning in warnings:
        tell(f"warning: {warning}")
