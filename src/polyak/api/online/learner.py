"""`polyak.Online`."""

from dataclasses import asdict, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from polyak.api.combinations import Face
from polyak.api.online import checks
from polyak.api.online.choice import SolverChoice
from polyak.api.online.columns import Columns, FrameColumns, Given, MatrixColumns
from polyak.api.online.labels import Labels
from polyak.api.online.saving import columns_state, restore_columns, restore_solver, solver_state
from polyak.api.online.snapshot import take_snapshot
from polyak.api.options import Options, takes_options
from polyak.api.start import knowledge_of
from polyak.engine.loss import Loss
from polyak.engine.losses import LOSSES, Huber, Softmax
from polyak.engine.rows import Dense, frozen
from polyak.errors import InputError
from polyak.io.arrays import check_finite, counted_rows, matrix_rows, require_same_order
from polyak.io.block import Block
from polyak.io.read import is_frame
from polyak.model.fitted import Fitted
from polyak.model.model import Model
from polyak.model.prediction import as_fitted, check_offsets
from polyak.model.statefile import damaged, read_state
from polyak.model.store import save
from polyak.solvers.stream.solver import StreamSolver
from polyak.solvers.stream.textbook import refuse_unless_streaming
from polyak.solvers.textbook.settings import Method

if TYPE_CHECKING:
    from polyak.features.encoding import TableEncoding
    from polyak.features.growing import Parsed


@takes_options(Face.STREAM)
class Online:
    """A model that learns from rows as they come, each once, with no learning rate and in bounded memory.

    `classes` lists every label that the stream may have. Softmax needs it; two labels can be learnt as they come.
    The other options are those of `fit`, but a penalty is one number, a kernel is learnt on its random features, and
    `method` is "auto", "diagonal" (to follow only the Hessian's diagonal) or an object such as SGD(step=0.1).
    """

    def __init__(self, loss: str | Loss, *, classes: Any = None, **options: Any) -> None:
        settings = Options.of(None, options | {"loss": loss}, Face.STREAM)
        if loss is None:
            raise InputError("a stream cannot choose its `loss`, so name one")
        loss, method, start = LOSSES[loss]() if isinstance(loss, str) else loss, settings.method, settings.start
        if start is not None and loss == Huber() and isinstance(start.loss, Huber):
            loss = start.loss
        if isinstance(method, Method):
            refuse_unless_streaming(method, loss)
        self._labels = Labels.of(loss, classes, start)
        loss = Softmax(len(self._labels.known)) if self._labels and isinstance(loss, Softmax) else loss
        self._choice = SolverChoice(loss, float(settings.l2 or 0), float(settings.l1 or 0), settings.intercept, method)
        self._settings = replace(settings, start=None)  # they are for the first chunk
        self._roles: dict[str, str | None] = {}
        self._columns: Columns | None = None
        self._solver: StreamSolver | None = None
        if settings.kernel is not None:
            from polyak.api.kernel.online import stream_kernel

            self._settings = replace(settings, kernel=stream_kernel(settings.kernel))
        if start is not None:
            self._start_from(start)

    @property
    def rows(self) -> int:
        """How many have been learnt, with those of a `start`. Rows of zero weight do not count."""
        return self._solver.rows if self._solver else 0

    @property
    def progressive_loss(self) -> float:
        """The mean loss of the rows, each measured before it was learnt. NaN for a method object."""
        return self._solver.progressive_loss if self._solver else np.nan

    def update(self, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None) -> Self:
        """Learn from a matrix or a frame. With a frame, the others may be names of its columns.

        If this raises InputError, nothing has changed.
        """
        if y is None:
            raise InputError("there is no target: pass y")
        check_offsets(loss := self._choice.loss, offset, exposure)
        if checks.is_empty(X, y):
            return self
        given, labels = {"target": y, "weights": weights, "offset": offset, "exposure": exposure}, self._labels
        require_same_order({"X": X, **given})
        columns, choice = (self._columns, self._choice) if self._columns else self._settle(X, given)
        block, parsed = columns.read(X, given)
        checks.check_values(block, loss)
        if (len(block.weights) or len(block.offsets)) and not (counted := counted_rows(block, block.y)).all():
            if not len(kept := np.flatnonzero(counted)):
                return self
            block, parsed = block.take(kept), parsed and parsed.take(kept)
        codes, labels = labels.code(block.y) if labels else (checks.numeric_target(block.y, loss), None)
        if labels and labels.backwards and (offset is not None or "offset" in self._roles):
            raise InputError(f"an offset favours the second of the classes {labels.classes.tolist()}: pass `classes`")

        self._solver = self._learn(
            Block(block.rows, frozen(codes), block.weights, block.offsets), parsed, columns, choice
        )
        self._columns, self._choice, self._labels = columns, choice, labels
        for role in ("target", "offset", "exposure"):
            if given[role] is not None:
                self._roles[role] = given[role] if isinstance(given[role], str) else None
        return self

    def predict(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """What `model.predict` gives, with less overhead and no warning about levels that are still to come."""
        return self._choice.loss.mean(self.margins(X, offset, exposure))

    def margins(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """x·w + b + offset."""
        solver, columns = self._started()
        given = {"target": None, "weights": None} | as_fitted(solver.loss, self._roles, offset, exposure)
        block, parsed = columns.read(X, given)
        rows = columns.encoder.rows(parsed) if parsed and isinstance(columns, FrameColumns) else block.rows
        z = solver.margins(Block(rows, block.y))
        if not np.isfinite(z).all():
            check_finite(block)
        if z.shape[1] > 1:
            return z
        z = -z[:, 0] if self._labels and self._labels.backwards else z[:, 0]
        return z + block.offsets if len(block.offsets) else z

    @property
    def model(self) -> Model:
        """A model that reflects every row so far, and that later updates leave alone."""
        return take_snapshot(*self._started(), self._choice, self._labels, self._roles)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a model file that also holds the solver's state, some of the latest rows included.

        `Online.load` resumes from it, and `polyak.load` reads the model. To share a model, use `model.save`.
        """
        solver, columns = self._started()
        labels = self._labels and asdict(self._labels)
        save(self.model, path, {"core": solver_state(solver), "labels": labels, **columns_state(columns)})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """The learner that `save` wrote. It goes on exactly as if it had never stopped."""
        content, learner = read_state(path), cls.__new__(cls)
        if "solver" not in content:
            raise InputError(f"{path} holds no solver state: it was not written by Online.save")
        try:
            state, model = content["solver"], content["model"]
            l2, l1, learner._roles = float(model["l2"]), float(model["l1"]), model["roles"]
            solver = learner._solver = restore_solver(state["core"], l2, l1)
            learner._columns = restore_columns(state, model["encoding"], solver.width)
            learner._labels = Labels.restored(state["labels"], len(solver.free)) if solver.loss.classifies else None
            learner._choice = SolverChoice(solver.loss, l2, l1, model["has_intercept"], "auto")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise damaged(path, error) from None
        return learner

    def __repr__(self) -> str:
        loss = self._choice.loss.name
        return f"<polyak.Online: {loss}, {self.rows:,} rows, progressive loss {self.progressive_loss:.6g}>"

    def _started(self) -> tuple[StreamSolver, Columns]:
        if self._solver is None or self._columns is None:
            raise InputError("the learner has seen no rows yet: call `update` first")
        return self._solver, self._columns

    def _settle(self, X: Any, given: Given) -> tuple[Columns, SolverChoice]:
        """The first chunk settles the columns, and a kernel's ridge. They are kept only if its rows are learnt."""
        settings, choice = self._settings, self._choice
        if settings.kernel is not None:
            from polyak.api.kernel.online import settle_kernel

            roles = replace(settings.roles, **given)
            columns, l2 = settle_kernel(settings.kernel, X, roles, choice.loss, choice.method == "auto")
            return columns, replace(choice, l2=l2) if settings.l2 is None else choice
        if is_frame(X):
            from polyak.features.growing import GrowingEncoder

            return FrameColumns(GrowingEncoder.of(X, settings.roles, given, choice.intercept)), choice
        self._refuse_column_options("need named columns: pass data frames")
        return MatrixColumns(matrix_rows(X).shape[1]), choice

    def _start_from(self, model: Fitted) -> None:
        choice, encoding = self._choice, model.encoding
        if model.loss != choice.loss or model.has_intercept != choice.intercept:
            raise InputError(f"`start` has {model.loss} and intercept={model.has_intercept}, so the stream must too")
        self._refuse_column_options("cannot be used with `start`, which settles the columns")
        known, free = knowledge_of(model, choice.l2), choice.free(encoding.width)
        # What the model held at zero stays there, unless a penalty now makes it count.
        if not free[0].any() and model.theta[0].any():
            free[0] = free[-1]
        free[:, np.setdiff1d(model.references, model.gap_columns) + 1] = bool(choice.l2 or choice.l1)
        self._columns, centred = MatrixColumns(encoding.width), encoding.width * (model.centre is not None)
        if encoding.has_units:
            from polyak.features.growing import GrowingEncoder

            self._columns = FrameColumns(encoder := GrowingEncoder.after(cast("TableEncoding", encoding), model.rows))
            centred = len(encoder.origin)
        self._solver, self._roles = choice.solver(free, centred), dict(model.roles)
        self._solver.inherit(known)

    def _refuse_column_options(self, reason: str) -> None:
        if self._settings.roles != Options().roles:
            raise InputError(f"options for reading columns, such as `drop` and `categorical`, {reason}")

    def _learn(self, block: Block, parsed: "Parsed | None", columns: Columns, choice: SolverChoice) -> StreamSolver:
        solver = self._solver
        if not (parsed and isinstance(columns, FrameColumns)):
            if solver is None:
                solver = choice.solver(choice.free(columns.width), columns.width * isinstance(block.rows, Dense))
                solver.begin(block.between(0, 1))
            solver.learn(block)
            return solver
        encoder = columns.encoder
        arrivals, numbers = encoder.grow(parsed), len(encoder.origin)
        block = block._replace(rows=encoder.rows(parsed))
        if solver is None:  # the first row's levels are the references
            references = slice(numbers + (not choice.intercept), numbers + len(encoder.encoding.factors))
            solver = choice.solver(choice.free(encoder.width - int(np.count_nonzero(arrivals)), references), numbers)
            solver.begin(block.between(0, 1))
        return choice.learn_growing(solver, block, arrivals, numbers)
