"""`polyak.fit` with a kernel: minimise Σ vᵢ loss(yᵢ, f(xᵢ) + b + offsetᵢ)/Σ vᵢ + ½·l2·‖f‖² over the kernel's space."""

from dataclasses import replace

import numpy as np

from polyak.api.assemble import assemble
from polyak.api.kernel.sizes import Sizes, choose_sizes, require_memory
from polyak.api.kernel.tuning import COMPONENTS, Tuned, choose_l2, margin_limits, tune
from polyak.api.options import is_auto
from polyak.api.progress import Progress
from polyak.api.solving import new_monitor, with_huber_scale
from polyak.api.task import Task
from polyak.errors import InputError
from polyak.features.kernels.basis import nystrom, random_features
from polyak.features.kernels.encoding import KernelEncoding
from polyak.features.kernels.functions import Kernel, Linear, Radial, as_kernel
from polyak.features.kernels.products import Products, open_device
from polyak.io.block import Block
from polyak.model.model import Model
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.kernel.ascent import ascend
from polyak.solvers.kernel.primal import descend
from polyak.solvers.kernel.sgd import checked_method, run_sgd

_SMALL = 2e7  # kernel values in a pass, below which the full tolerance and float64 cost little
# At a well-chosen l2 the penalty is about (degrees of freedom)/2n, which is also the loss that sampling noise costs on
# new rows. A pass over a large kernel matrix is too dear to spend on errors far below that.
_PENALTY_SHARE = 0.1


def fit_kernel(task: Task, progress: Progress) -> Model:
    options, encoding = task.options, task.dataset.encoding
    kernel, device = as_kernel(options.kernel), open_device(options.device)
    method = None if is_auto(options.method) else checked_method(options.method)
    _refuse_mismatch(task, kernel)

    def sized(width: int) -> Sizes:
        return choose_sizes(
            kernel, task.problem.design.size, width, task.problem.outputs, method.batch if method else None
        )

    sizes = sized(_narrowest(kernel, encoding.width))
    _require_memory(kernel, sizes)
    monitor = new_monitor(task, progress)
    problem = with_huber_scale(task.problem, monitor)
    problem = replace(problem, design=problem.design.uncentred())
    progress.show("choosing the kernel's settings")
    tuned = tune(kernel, problem, encoding, replace(sizes, width=encoding.width), problem.loss)
    kernel, coordinates, sizes = tuned.kernel, tuned.coordinates, sized(tuned.coordinates.width)
    _require_memory(kernel, sizes)
    l2 = _penalty(task, tuned, problem)

    small = sizes.batch == sizes.rows or (sizes.functions is not None and sizes.values <= _SMALL)
    monitor.goal.penalty_share, monitor.goal.polish = 0.0 if small or options.tol else _PENALTY_SHARE, False
    single = not (method or sizes.values <= _SMALL) and _tolerates_single(tuned, problem, l2, options.tol)
    if sizes.functions is None:
        rows = problem.design.source.resident or Block.join(list(problem.design.source.blocks()))
        held = replace(problem, design=problem.design.restated(rows))
        points, products = coordinates.points(rows), Products(kernel, single, device)
        if method:
            solution = run_sgd(held, points, products, l2, method, monitor)
        else:
            solution = ascend(held, points, products, l2, sizes.batch, monitor)
        used = np.flatnonzero(solution.theta[:, 1:].any(axis=0)) if solution.theta[:, 1:].any() else np.arange(1)
        vectors, solution.theta = points[used], solution.theta[:, np.r_[0, used + 1]]
    else:
        rng = np.random.default_rng(problem.seed)
        if kernel.features and isinstance(kernel, Radial):
            basis = random_features(kernel, kernel.features, coordinates.width, rng)
        else:
            centres = coordinates.points(problem.design.sample(sizes.functions).block)[: sizes.functions]
            basis = nystrom(kernel, centres)
        single &= basis.well_conditioned
        solution = descend(problem, coordinates, basis, Products(basis.kernel, single, device), l2, monitor)
        vectors = basis.vectors
    if solution.converged and solution.gap > monitor.goal.tol:
        solution.reason = f"the gap is under {_PENALTY_SHARE:.0%} of the penalty, the scale of the sampling error"
    shape = "every row can be a centre" if sizes.functions is None else "the basis is fixed"
    solution.plan = [f"{solution.method}, because {'it was asked for' if method else shape}."]

    expansion = KernelEncoding(encoding, kernel, coordinates, vectors, single, margin_limits(tuned, problem))
    dataset = replace(task.dataset, encoding=expansion)
    free = np.ones(solution.theta.shape, bool)
    free[:, 0] = problem.design.has_intercept
    problem = replace(problem, penalty=Penalty.of(len(vectors), l2), free=free)
    if hasattr(kernel, "bandwidth"):
        solution.details["bandwidth"] = kernel.bandwidth
    task = replace(task, dataset=dataset, notes=task.notes + tuned.notes)
    model = assemble(task, problem, solution, monitor)
    model.set_errors("the model has a kernel")
    return model


def _refuse_mismatch(task: Task, kernel: Kernel) -> None:
    options, loss = task.options, task.problem.loss
    if not task.problem.design.width:
        raise InputError("a `kernel` needs at least one column")
    if not is_auto(options.method):
        if kernel.features or not isinstance(kernel.centres, str):
            raise InputError("exact kernel SGD makes every row a centre, so it takes neither `centres` nor `features`")
    elif loss.kinked:
        raise InputError(f"with a `kernel`, the {loss.name} loss has a kink and so needs method='sgd'")


def _narrowest(kernel: Kernel, width: int) -> int:
    """The fewest coordinates that a point could end up with."""
    if kernel.components == "auto":
        return COMPONENTS if width > 2 * COMPONENTS and isinstance(kernel, Radial) else width
    return min(width, int(kernel.components or width))


def _require_memory(kernel: Kernel, sizes: Sizes) -> None:
    kind = "random features" if kernel.features else "centres"
    require_memory(kernel, sizes.bytes, f"{sizes.functions or sizes.rows:,} {kind} in {sizes.width:,} dimensions")


def _penalty(task: Task, tuned: Tuned, problem: Problem) -> float:
    options = task.options
    if options.l2 is None and isinstance(tuned.kernel, Linear) and not is_auto(options.method):
        return 0.0  # as in linear SGD
    if options.l2 is not None and not is_auto(options.l2):
        return float(options.l2)
    l2, how = choose_l2(tuned, problem, task.class_weights)
    tuned.notes.append(f"The ridge was chosen by {how}.")
    return l2


def _tolerates_single(tuned: Tuned, problem: Problem, l2: float, tol: float | None) -> bool:
    """Whether float32 rounding stays far below the residuals.

    A margin sums n kernel values, each wrong by about ε(1 + ‖x‖²), times coefficients of about residual/(l2·n).
    """
    if not isinstance(tuned.kernel, Radial):
        return False
    points = tuned.coordinates.points(problem.design.sample(min(2000, 1 + 2_000_000 // tuned.coordinates.width)).block)
    squares = np.vecdot(points, points)
    curvature = problem.loss.max_curvature or problem.design.targets.totals[0] / problem.design.weight
    noise = 1e-7 * (1 + squares.mean()) * max(curvature, 0.25) / (l2 * problem.design.size**0.5)
    return bool(noise < 0.1 * (tol or 1e-2) ** 0.5 and (tol or 1) >= 1e-5 and squares.max() < 1e4)
