"""`polyak bound` and `polyak plan`: the theorems of Bach and Moulines from the command line."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.bounds import Assumptions, Bound
    from polyak.fitting.guarantees import DataConstants

PROBLEM, DATA = "What is known about the problem", "With files, to measure the constants"
_CONSTANTS = ("delta0", "mu", "L", "sigma", "B", "M", "tau", "trace", "w0")
_DATA_OPTIONS = ("target", "loss", "l2", "weights", "offset", "exposure", "drop", "categorical", "exempt", "radius")


def _constant(name: str, meaning: str) -> Any:
    return Option(name, help=meaning, rich_help_panel=PROBLEM)


def _data(meaning: str, *names: str) -> Any:
    return Option(*names, help=meaning, rich_help_panel=DATA)


Files = Annotated[
    list[Path] | None, Argument(help="Data to measure the constants on. Any that you give override them.")
]
Target = Annotated[str | None, _data("The column to predict.")]
LossName = Annotated[str | None, _data("As for fit.")]
Ridge = Annotated[float | None, _data("The ridge; as for fit if not given.", "--l2")]
RowColumn = Annotated[str | None, _data("A column, as for fit.")]
Columns = Annotated[list[str] | None, _data("A column, as for fit. Repeat the option for more.")]
NoIntercept = Annotated[bool, _data("Fit no intercept.", "--no-intercept")]
Radius = Annotated[float | None, _data("Iterates are projected on the ball of this radius.")]

Delta0 = Annotated[float | None, _constant("--delta0", "Squared distance from the start to the optimum.")]
Mu = Annotated[float | None, _constant("--mu", "Strong convexity: the least curvature.")]
Smoothness = Annotated[float | None, _constant("--L", "Smoothness: the greatest curvature of any sample.")]
Sigma = Annotated[float | None, _constant("--sigma", "Root mean square of the gradient's norm at the optimum.")]
GradientLimit = Annotated[float | None, _constant("--B", "Limit on the norm of every gradient.")]
HessianChange = Annotated[float | None, _constant("--M", "Lipschitz constant of the Hessian; 0 for least squares.")]
Tau = Annotated[float | None, _constant("--tau", "Like sigma, for the fourth moment.")]
Trace = Annotated[float | None, _constant("--trace", "tr(H⁻¹ΣH⁻¹) at the optimum; (sigma/mu)² if not given.")]
W0 = Annotated[float | None, _constant("--w0", "Like delta0, for the fourth moment; delta0² if not given.")]
MeanSquare = Annotated[bool, _constant("--mean-square-smooth", "L holds in mean square, not for every sample.")]
Projected = Annotated[bool, _constant("--projected", "Iterates are projected on a ball that holds the optimum.")]

TheoremNumber = Annotated[int | None, Option(help="1 to 7; the tightest that applies if not given.")]
Quantity = Annotated[str | None, Option(help="The error to bound: dist2_last, dist2_avg, gap_last or gap_avg.")]
Batch = Annotated[int, Option(help="Independent gradients averaged in each step.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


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
    delta0: Delta0 = None,
    mu: Mu = None,
    L: Smoothness = None,
    sigma: Sigma = None,
    B: GradientLimit = None,
    M: HessianChange = None,
    tau: Tau = None,
    trace: Trace = None,
    w0: W0 = None,
    mean_square_smooth: MeanSquare = False,
    projected: Projected = False,
    target: Target = None,
    loss: LossName = None,
    l2: Ridge = None,
    weights: RowColumn = None,
    offset: RowColumn = None,
    exposure: RowColumn = None,
    drop: Columns = None,
    categorical: Columns = None,
    exempt: Columns = None,
    no_intercept: NoIntercept = False,
    radius: Radius = None,
    as_json: AsJson = False,
) -> None:
    """Bound the expected error of SGD after n steps."""
    known, measured = _gather(locals())
    from polyak import bounds

    result = bounds.bound(
        known, (C, alpha), n, theorem=theorem, form=form, quantity=quantity, batch=batch, average_from=average_from
    )
    _report(str(result), result, C, alpha, bounds.step_warnings(known, C, alpha), measured, as_json)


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
    delta0: Delta0 = None,
    mu: Mu = None,
    L: Smoothness = None,
    sigma: Sigma = None,
    B: GradientLimit = None,
    M: HessianChange = None,
    tau: Tau = None,
    trace: Trace = None,
    w0: W0 = None,
    mean_square_smooth: MeanSquare = False,
    projected: Projected = False,
    target: Target = None,
    loss: LossName = None,
    l2: Ridge = None,
    weights: RowColumn = None,
    offset: RowColumn = None,
    exposure: RowColumn = None,
    drop: Columns = None,
    categorical: Columns = None,
    exempt: Columns = None,
    no_intercept: NoIntercept = False,
    radius: Radius = None,
    as_json: AsJson = False,
) -> None:
    """Choose the step sizes C·k^−alpha for a budget of steps or a target error."""
    if (n is None) == (error is None):
        raise InputError("give either --n, a budget of steps, or --error, an error to reach")
    known, measured = _gather(locals())
    from polyak import bounds

    best = bounds.plan(known, n=n, target=error, C=C, alpha=alpha, theorem=theorem, quantity=quantity, batch=batch)
    _report(str(best), best.bound, best.C, best.alpha, best.warnings, measured, as_json)


def _gather(given: dict[str, Any]) -> tuple["Assumptions", "DataConstants | None"]:
    """The assumptions that a command's options state, and the constants of its files if it has any."""
    from polyak.bounds import Assumptions

    stated = {name: given[name] for name in _CONSTANTS if given[name] is not None}
    stated["smooth_samples"] = not given["mean_square_smooth"]
    options = {name: given[name] for name in _DATA_OPTIONS if given[name] not in (None, [])}
    if not given["files"]:
        if options or given["no_intercept"]:
            raise InputError(f"--{next(iter(options), 'no-intercept')} describes data, but no file was given")
        if "delta0" not in stated:
            raise InputError("give a file to measure the constants on, or the constants themselves, --delta0 included")
        return Assumptions(**stated, projected=given["projected"]), None
    if given["projected"]:
        raise InputError("the constants of a file depend on the ball, so give --radius in place of --projected")
    from polyak.fitting.guarantees import constants

    measured = constants(given["files"], intercept=not given["no_intercept"], **options)
    return replace(measured.assumptions, **stated), measured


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
    typer.echo(text)
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)
