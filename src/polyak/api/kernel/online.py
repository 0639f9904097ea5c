"""`polyak.Online(kernel=...)`: the linear learner on random Fourier features, which cost the same at every row."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from polyak.api.kernel.sizes import Sizes, require_memory
from polyak.api.kernel.tuning import tune
from polyak.api.online.learner import Online
from polyak.engine.loss import Loss, outputs
from polyak.engine.losses import Softmax, Squared
from polyak.engine.threads import use_threads
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.kernels.basis import random_features
from polyak.features.kernels.encoding import KernelEncoding, restore_kernel
from polyak.features.kernels.functions import Radial, as_kernel
from polyak.features.load import encode, load
from polyak.io.arrays import check_finite
from polyak.io.block import Block
from polyak.model.model import Model
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.stream.narrow import MOST_PARAMETERS

_FEATURES, _FEWEST_AXES = 512, 50
_FEWEST_ROWS = 20  # from which to choose a bandwidth
_HORIZON = 10_000  # the default ridge is the best for a stream of about this many rows


class KernelOnline(Online):
    """The first update settles the columns, their scaling, the bandwidth and the features.

    The features are turned to their principal axes, which leaves the ridge and SGD's steps as they were. By default
    only as many are kept as let the learner follow its whole Hessian. Otherwise it follows the diagonal, and on these
    axes that is most of it.
    """

    def __init__(self, loss: str | Loss, *, kernel: Any, **settings: Any) -> None:
        kernel = as_kernel(kernel)
        if kernel.centres != "auto" or not isinstance(kernel, Radial):
            raise InputError("on a stream, a `kernel` must be rbf, laplacian or matern, with `features`, not `centres`")
        super().__init__(loss, kernel=kernel, **settings)
        self._kernel = replace(kernel, features=kernel.features or _FEATURES)
        require_memory(
            kernel, Sizes(0, 0, 1, self._kernel.features).bytes, f"{self._kernel.features:,} random features"
        )
        # The linear learner sees only matrices, so the options for tables stay here.
        self._table_options, self._columns = self._columns, Roles()
        most = MOST_PARAMETERS // outputs(self._loss.part) - 1
        self._kept = most if not kernel.features and self._method == "auto" and most >= _FEWEST_AXES else None
        self._chooses_l2 = settings.get("l2") is None
        self._encoding: KernelEncoding | None = None
        self._axes = np.empty((0, 0))

    def update(self, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None) -> Self:
        if y is None:
            raise InputError("there is no target: pass y")
        if exposure is not None and not self._loss.log_link:
            raise InputError(f"`exposure` needs a log link, but the loss is {self._loss.name}")
        if not (X.shape[0] if hasattr(X, "shape") else len(X)):
            return self
        roles, used = Roles(y, weights, offset, exposure), dict(self._roles)
        with use_threads(None):
            if self._solver is None:
                self._settle(X, roles)
            assert self._encoding
            blocks, targets = zip(*encode(self._encoding.inner, X, roles), strict=True)
            block = Block.join(blocks)
            check_finite(block)
            features = self._encoding.features(block) @ self._axes
        vectors = {"weights": block.weights, "offset": block.offsets}
        super().update(features, np.concatenate(targets), **{name: v for name, v in vectors.items() if len(v)})
        given = {role: getattr(roles, role) for role in ("target", "offset", "exposure")}
        self._roles = used | {role: v if isinstance(v, str) else None for role, v in given.items() if v is not None}
        return self

    def margins(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        return self.model.margins(X, offset, exposure)

    @property
    def model(self) -> Model:
        linear = super().model
        assert self._encoding
        theta = np.column_stack([linear.theta[:, 0], linear.theta[:, 1:] @ self._axes.T])
        return replace(
            linear, encoding=self._encoding, theta=theta, errors=None, why_no_errors="the model has a kernel"
        )

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"axes": self._axes}

    @classmethod
    def around(cls, linear: Online, encoding: Any, axes: np.ndarray) -> "KernelOnline":
        """The learner that a file describes, from its linear part."""
        learner = cls.__new__(cls)
        vars(learner).update(vars(linear), _encoding=restore_kernel(encoding), _axes=axes)
        assert learner._encoding
        if axes.shape != (learner._encoding.width, linear._started().width) or not np.isfinite(axes).all():
            raise ValueError("its features are not those of its solver")
        return learner

    def _settle(self, X: Any, roles: Roles) -> None:
        given = {name: getattr(roles, name) for name in ("target", "weights", "offset", "exposure")}
        dataset = load(X, replace(self._table_options, **given))
        source, kernel, rng = dataset.source, self._kernel, np.random.default_rng(0)
        scales = kernel.scaling == "standard" or (kernel.scaling == "auto" and dataset.encoding.has_units)
        if source.size < _FEWEST_ROWS and (scales or kernel.bandwidth == "auto"):
            raise InputError(
                f"the first update must have at least {_FEWEST_ROWS} rows to choose the kernel's scales from, "
                'unless the kernel has a `bandwidth` and scaling="none"'
            )
        loss: Loss = Squared()
        if self._loss.classifies:
            labels = np.unique(source.sample(source.size, 0).y)
            source = source.map(lambda block: block._replace(y=np.searchsorted(labels, block.y).astype(float)))
            loss = Softmax(len(labels)) if len(labels) > 2 else loss
        problem, count = Problem.of(source, loss, Penalty.of(source.width)), kernel.features or _FEATURES
        tuned = tune(kernel, problem, dataset.encoding, Sizes(source.size, source.width, 1, count))
        basis = random_features(kernel, count, tuned.coordinates.width, rng)
        self._encoding = KernelEncoding(dataset.encoding, tuned.kernel, tuned.coordinates, basis.vectors)
        if self._chooses_l2:
            self._l2 = min(max(tuned.noise or 0.1, 1e-4), 1.0) / _HORIZON / (10 if self._loss.classifies else 1)

        # Too few rows to show every direction are eked out with points scattered around them.
        points = tuned.coordinates.points(problem.design.sample(4 * count).block)
        spread = points.std(axis=0) if len(points) >= _FEWEST_ROWS else 1.0
        blur = spread * max(0.0, 1 - len(points) / count) / 2
        points = np.resize(points, (4 * count, points.shape[1])) + blur * rng.standard_normal(
            (4 * count, points.shape[1])
        )
        values = basis.kernel.matrix(points, basis.vectors)
        values -= values.mean(axis=0)
        self._axes = np.ascontiguousarray(np.linalg.eigh(values.T @ values)[1][:, ::-1][:, : self._kept])
