"""What stands in the way of error bars before any row is read, and the run that random scaling needs."""

from typing import Any

from polyak.api.combinations import Face
from polyak.api.options import OPTIONS, Options, changed, refusal
from polyak.api.task import Task
from polyak.engine.loss import Loss
from polyak.engine.losses import Logistic
from polyak.errors import InputError
from polyak.objective.problem import Problem
from polyak.solvers.textbook.scaling import why_unscalable
from polyak.solvers.textbook.settings import SGD, AdaGrad, Method

MEMORY_BUDGET = 2 << 30  # bytes, for all the parameters × parameters matrices that exist at once
_MATRICES = 12  # the most that do
_DEFAULT_PARAMETERS, _DEFAULT_PRODUCTS = 2100, 1e12  # beyond these, error bars cost too much to give unasked
_CHEAP_PARAMETERS = 500  # up to here they cost no more than the fit, however many the rows
TABLE_VALUES = 100_000_000  # levels × narrow columns, of which eliminating the levels holds about six tables
# Each narrow column takes a solve over all wide categories but one. Unasked, there may be so many such pairs, or so
# many values in a pass of those solves.
_FEW_CROSSED, _CHEAP_ELIMINATION = 40, 500_000
_WIDE_COLUMNS, _WIDE_DENSITY = 1000, 1 / 8  # rows that are too wide and sparse to whiten
_DECAY, _WARM_UP = 0.55, 0.1  # the slowest safe decay of the steps, and the share of the pass that is not averaged


def is_explicit(options: Options) -> bool:
    return options.inference not in ("auto", None) or options.cluster is not None


def needs_covariance(options: Options) -> bool:
    return is_explicit(options) and options.inference != "random_scaling"


def kind_of(options: Options) -> str:
    return "robust" if options.inference in ("auto", None) else str(options.inference)


def is_accepted(options: Options, **changes: Any) -> bool:
    """Whether a fit would take these options with the changes. A formula takes the place of `interactions`."""
    replaced = ["interactions"] * ("formula" in changes)
    given = changed({name: getattr(options, name) for name in OPTIONS if name not in replaced})
    return not refusal(given | changes, Face.FIT)


def obstacle(task: Task, problem: Problem) -> str | None:
    """Say why this problem can have no error bars of the kind that was asked for, if it cannot."""
    options, penalty, loss = task.options, problem.penalty, problem.loss
    if options.inference is None:
        return "they were turned off"
    if penalty.has_l1:
        return "an l1 penalty picks and shrinks the coefficients, so intervals around them would not cover the truth"
    if penalty.has_bounds:
        return "near a bound, estimates are not normal"
    if not penalty.is_prior and problem.outputs > 1:
        return "a ridge leaves softmax no fixed class to measure from; fit with l2=0"
    if not (penalty.is_prior or is_explicit(options)):
        return 'a ridge biases the coefficients; fit with l2=0, or pass inference="robust" for those it barely moves'
    if options.inference == "random_scaling":
        return None
    if loss.kinked and not loss.width:  # type: ignore[attr-defined]
        smooth = f'loss="{"logistic" if loss.classifies else "huber"}" has'
        cure = 'inference="random_scaling" needs none' if _can_scale(options, problem) else f"{smooth} one"
        return f"the {loss.name} loss has no curvature to invert; {cure}"
    if options.inference == "classical" and loss.classifies and not loss.unit_dispersion:
        return f'the {loss.name} loss is not a likelihood; use inference="robust"'
    if penalty.shrunk and (reason := why_not_eliminated(problem, is_explicit(options))):
        return reason
    return _too_wide(options, problem)


def _can_scale(options: Options, problem: Problem) -> bool:
    """The default's own re() is in the penalty, and in no option."""
    has_priors = problem.penalty.blocks or problem.design.wide
    return not has_priors and is_accepted(options, inference="random_scaling")


def can_absorb(loss: Loss) -> bool:
    return loss.quadratic or loss.log_link or isinstance(loss, Logistic)


def why_not_eliminated(problem: Problem, explicit: bool) -> str | None:
    """Say what keeps the wide shrunk categories from being eliminated, which their error bars need."""
    design = problem.design
    if problem.outputs > 1 or not design.wide:
        return "beside many shrunk levels they need one margin a row, and no text()"
    narrow, count = design.wide[0].start + 1, len(design.wide)
    if narrow * (design.width - narrow) > TABLE_VALUES:
        return f"{narrow:,} parameters are too many beside {design.width - narrow:,} shrunk levels"
    if not explicit and narrow * (count - 1) > _FEW_CROSSED and narrow * count * design.size > _CHEAP_ELIMINATION:
        return f'{count} wide categories make them slow; pass formula=model.formula and inference="robust" to have them'
    return None


def _too_wide(options: Options, problem: Problem) -> str | None:
    source, outputs, wide = problem.design.source, max(1, problem.outputs - 1), problem.design.wide
    size = outputs * (1 + (wide[0].start if wide else source.width))
    if (needed := _MATRICES * 8 * size**2) > MEMORY_BUDGET:
        return (
            f"the covariance of {size:,} parameters needs {needed / 2**30:,.1f} GiB to work out, over the limit of "
            f"{MEMORY_BUDGET >> 30} GiB"
        ) + '; inference="random_scaling" needs no matrix' * _can_scale(options, problem)
    products = (outputs * source.stored) ** 2 / source.size
    is_slow = size > _DEFAULT_PARAMETERS or (size > _CHEAP_PARAMETERS and products > _DEFAULT_PRODUCTS)
    if is_slow and not is_explicit(options):
        return f'{size:,} parameters make them slow; pass inference="robust" to have them anyway'
    return None


def single_pass_method(options: Options, problem: Problem) -> Method:
    """Return the user's method object if random scaling holds for it, or else one of our own."""
    method, rows, width = options.method, problem.design.size, problem.design.width
    # Wide rows are not whitened, so rare columns keep up only with steps of their own. Whitening, in turn, makes a
    # rare column's rows so long that they would freeze AdaGrad.
    wide = width > _WIDE_COLUMNS and problem.design.stored < _WIDE_DENSITY * rows * width
    suitable, decay = (AdaGrad, 0.0) if wide else (SGD, _DECAY)
    if not isinstance(method, Method):
        if method not in ("auto", suitable.name):
            raise InputError(f'on these rows random scaling takes method="{suitable.name}" or "auto", not "{method}"')
        method = suitable(
            decay=decay, average=True, sampling="shuffle", precondition=True, average_from=int(_WARM_UP * rows)
        )
    elif wide and not isinstance(method, AdaGrad):
        raise InputError('on wide sparse rows random scaling needs a step for each column: use AdaGrad or "auto"')
    if reason := why_unscalable(method, rows // method.batch):
        raise InputError(f"random scaling does not hold for this run: {reason}")
    if method.sampling not in ("shuffle", "order"):
        raise InputError(f'sampling="{method.sampling}" reuses rows, which random scaling cannot; use "shuffle"')
    return method
