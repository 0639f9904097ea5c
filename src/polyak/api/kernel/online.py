"""`polyak.Online(kernel=...)`: the linear learner on random Fourier features, which cost the same at every row."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyak.api.kernel.sizes import Sizes, require_memory
from polyak.api.kernel.tuning import Tuned, tune
from polyak.engine.loss import Loss, outputs
from polyak.engine.losses import Softmax, Squared
from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import use_threads
from polyak.errors import InputError
from polyak.features.dataset import Encoding, Roles
from polyak.features.kernels.basis import random_features
from polyak.features.kernels.encoding import KernelEncoding
from polyak.features.kernels.functions import Radial, as_kernel
from polyak.features.load import encode, load
from polyak.io.arrays import check_finite
from polyak.io.block import Block
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.rows import curvature_at_mean
from polyak.solvers.stream.full import MOST_PARAMETERS

_FEATURES, _FEWEST_AXES = 512, 50
_FEWEST_ROWS = 20  # from which to choose a bandwidth
_POINTS_A_FEATURE = 4  # from which to find the principal axes
# The default ridge is the noise's share of the variance, within these limits, over the rows of a typical stream.
_USUAL_NOISE, _LEAST_NOISE, _HORIZON = 0.1, 1e-4, 10_000
_MOST_EARLY_NOISE = 10  # with more, a signal too faint for the first rows would take long to show


@dataclass(eq=False)
class KernelColumns:
    """Random features, turned to their principal axes, which leaves the ridge and SGD's steps as they were.

    By default only as many axes are kept as let the learner follow its whole Hessian. Otherwise it follows the
    diagonal, and on these axes that is most of it.
    """

    encoding: KernelEncoding
    axes: np.ndarray  # [feature, axis]

    @property
    def width(self) -> int:
        return self.axes.shape[1]

    def read(self, X: Any, given: dict[str, Any]) -> tuple[Block, None]:
        with use_threads(None):
            blocks, targets = zip(*encode(self.encoding.inner, X, Roles(*given.values())), strict=True)
            check_finite(block := Block.join(blocks))
            rows = Dense(frozen(self.encoding.features(block) @ self.axes))
        return block._replace(rows=rows, y=block.y if targets[0] is None else np.concatenate(targets)), None

    def restate(self, theta: np.ndarray) -> tuple[Encoding, np.ndarray]:
        return self.encoding, np.column_stack([theta[:, 0], theta[:, 1:] @ self.axes.T])


def stream_kernel(given: Any) -> Radial:
    kernel = as_kernel(given)
    if kernel.centres != "auto" or not isinstance(kernel, Radial):
        raise InputError("on a stream, a `kernel` must be rbf, laplacian or matern, with `features`, not `centres`")
    count = kernel.features or _FEATURES
    require_memory(kernel, Sizes(0, 0, 1, count).bytes, f"{count:,} random features")
    return kernel


def _default_ridge(loss: Loss, tuned: Tuned, y: np.ndarray) -> tuple[float, float]:
    """Return the `l2` for a stream of typical length, and the prior precision that stands in for it in a short one.

    The noise is that of least squares. The loss's own curvature makes it a ridge that suits any unit of the target.
    """
    noise, least, curvature = max(tuned.noise or _USUAL_NOISE, _LEAST_NOISE), 0.0, 1.0
    if loss.classifies:  # a few hundred labels can be learnt by heart, so their noise is not believed
        noise = 1.0
    elif loss.log_link and (mean := y.mean()) > 0:
        curvature = curvature_at_mean(loss, mean)
        # The first rows may pass noise off as signal, and exp() makes that dear. This lets the margin vary by about 1.
        least = float(y.var() / mean**2)
    elif loss.kinked:  # the density of the residuals at the kink, if they are normal
        curvature = 1 / math.sqrt(2 * math.pi) / (tuned.deviation or float(y.std()) or 1.0)
    lasting, early = (curvature * max(min(noise, most), least) for most in (1.0, _MOST_EARLY_NOISE))
    return lasting / _HORIZON, early


def settle_kernel(kernel: Radial, X: Any, roles: Roles, loss: Loss, whole: bool) -> tuple[KernelColumns, float, float]:
    """Choose the scaling, the bandwidth, the features and the `_default_ridge` from the first rows.

    `whole` says that the learner would follow its whole Hessian if the axes were few enough.
    """
    dataset, count, rng = load(X, roles), kernel.features or _FEATURES, np.random.default_rng(0)
    source, most = dataset.source, MOST_PARAMETERS // outputs(loss.part) - 1
    kept = most if whole and not kernel.features and most >= _FEWEST_AXES else None
    scales = kernel.scaling == "standard" or (kernel.scaling == "auto" and dataset.encoding.has_units)
    if source.size < _FEWEST_ROWS and (scales or kernel.bandwidth == "auto"):
        raise InputError(
            f"the first update must have at least {_FEWEST_ROWS} rows to choose the kernel's scales from, "
            'unless the kernel has a `bandwidth` and scaling="none"'
        )
    stand_in: Loss = Squared()
    if loss.classifies:
        labels = np.unique(source.sample(source.size, 0).y)
        source = source.map(lambda block: block._replace(y=np.searchsorted(labels, block.y).astype(float)))
        stand_in = Softmax(len(labels)) if len(labels) > 2 else stand_in
    problem, kernel = Problem.of(source, stand_in, Penalty.of(source.width)), replace(kernel, features=count)
    tuned = tune(kernel, problem, dataset.encoding, Sizes(source.size, source.width, 1, count), loss)
    basis = random_features(kernel, count, tuned.coordinates.width, rng)

    # Too few rows to show every direction are eked out with points scattered around them.
    points = tuned.coordinates.points(problem.design.sample(_POINTS_A_FEATURE * count).block)
    blur = (points.std(axis=0) if len(points) >= _FEWEST_ROWS else 1.0) * max(0.0, 1 - len(points) / count) / 2
    shape = _POINTS_A_FEATURE * count, points.shape[1]
    values = basis.kernel.matrix(np.resize(points, shape) + blur * rng.standard_normal(shape), basis.vectors)
    values -= values.mean(axis=0)
    axes = np.ascontiguousarray(np.linalg.eigh(values.T @ values)[1][:, ::-1][:, :kept])
    columns = KernelColumns(KernelEncoding(dataset.encoding, tuned.kernel, tuned.coordinates, basis.vectors), axes)
    return columns, *_default_ridge(loss, tuned, source.sample(source.size, 0).y)
