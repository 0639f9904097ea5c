"""`polyak bound` and `polyak plan`: the theorems of Bach and Moulines from the command line."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

if TYPE_CHECKING:
    from polyak.bounds import Bound

PROBLEM = "What is known about the problem"


def _constant(name: str, meaning: str) -> Any:
    return Option(name, help=meaning, rich_help_panel=PROBLEM)


Delta0 = Annotated[float, _constant("--delta0", "Squared distance from the start to the optimum.")]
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
    *,
    n: Annotated[float, Option("--n", help="Number of steps, such as 10000 or 1e8.")],
    C: Annotated[float, Option("--C", help="The first step size: step k is C·k^−alpha.")],
    alpha: Annotated[float, Option(help="Decay of the steps, from 0 to 1.")],
    theorem: TheoremNumber = None,
    form: Annotated[str, Option(help="recursion, strided, closed, or printed (not a guarantee).")] = "recursion",
    quantity: Quantity = None,
    batch: Batch = 1,
    average_from: Annotated[int, Option(help="The first iterate in the average.")] = 0,
    delta0: Delta0,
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
    as_json: AsJson = False,
) -> None:
    """Bound the expected error of SGD after n steps."""
    from polyak import bounds

    known = bounds.Assumptions(
        delta0=delta0, mu=mu, L=L, sigma=sigma, B=B, M=M, tau=tau, trace=trace, w0=w0,
        smooth_samples=not mean_square_smooth, projected=projected,
    )  # fmt: skip
    result = bounds.bound(
        known, (C, alpha), n, theorem=theorem, form=form, quantity=quantity, batch=batch, average_from=average_from
    )
    _report(str(result), result, C, alpha, bounds.step_warnings(known, C, alpha), as_json)


def plan(
    *,
    n: Annotated[float | None, Option("--n", help="A budget of steps: find the least bound.")] = None,
    target: Annotated[float | None, Option(help="An error to reach: find the fewest steps.")] = None,
    C: Annotated[float | None, Option("--C", help="Hold the first step size fixed.")] = None,
    alpha: Annotated[float | None, Option(help="Hold the decay of the steps fixed.")] = None,
    theorem: TheoremNumber = None,
    quantity: Quantity = None,
    batch: Batch = 1,
    delta0: Delta0,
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
    as_json: AsJson = False,
) -> None:
    """Choose the step sizes C·k^−alpha for a budget of steps or a target error."""
    from polyak import bounds

    known = bounds.Assumptions(
        delta0=delta0, mu=mu, L=L, sigma=sigma, B=B, M=M, tau=tau, trace=trace, w0=w0,
        smooth_samples=not mean_square_smooth, projected=projected,
    )  # fmt: skip
    best = bounds.plan(known, n=n, target=target, C=C, alpha=alpha, theorem=theorem, quantity=quantity, batch=batch)
    _report(str(best), best.bound, best.C, best.alpha, best.warnings, as_json)


def _report(text: str, result: "Bound", C: float, alpha: float, warnings: tuple[str, ...], as_json: bool) -> None:
    if as_json:
        fields = dict(vars(result))
        record = {"bound": fields.pop("value"), **fields, "C": C, "alpha": alpha, "warnings": warnings}
        # JSON has no word for infinity, but this number is valid and overflows to it when read.
        text = json.dumps(record).replace("Infinity", "1e999")
    typer.echo(text)
    for warning in warnings:
        typer.echo(f"warning: {warning}", err=True)
