"""`polyak.Online`."""

from dataclasses import asdict
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from polyak.api.combinations import Face
from polyak.api.online import checks
from polyak.api.online.labels import Labels
from polyak.api.online.snapshot import FEW_ROWS, Sandwich, Snapshot
from polyak.api.options import Options, takes_options
from polyak.engine.loss import Loss, outputs
from polyak.engine.losses import LOSSES, Huber, Softmax
from polyak.engine.rows import Dense, frozen
from polyak.errors import InputError
from polyak.features.matrix import MatrixEncoding
from polyak.io.arrays import check_finite, counted_rows
from polyak.io.block import Block
from polyak.model.fitted import history_of
from polyak.model.model import Model
from polyak.solvers.stream.narrow import MOST_PARAMETERS, StagedNewton
from polyak.solvers.stream.solver import WEIGHT, Solver
from polyak.solvers.stream.textbook import Textbook, refuse_unless_streaming
from polyak.solvers.stream.wide import DiagonalFilter
from polyak.solvers.textbook.settings import Method

if TYPE_CHECKING:
    from polyak.features.growing import GrowingEncoder

_NO_COLUMNS, _NO_HISTORY = frozen(np.empty(0, np.intp)), history_of([])
_NO_ERROR_BARS = f"a stream gives them only with the automatic method and up to {MOST_PARAMETERS} parameters"


@takes_options(Face.STREAM)
class Online:
    """A model that learns from rows as they come, each once, with no learning rate and in bounded memory.

    `classes` lists every label that the stream may have. Softmax needs it; two labels can be learnt as they come.
    The other options are those of `fit`, but a penalty is one number, a kernel is learnt on its random features, and
    `method` is "auto", "diagonal" (to follow only the Hessian's diagonal) or an object such as SGD(step=0.1).
    """

    def __new__(cls, *_: Any, kernel: Any = None, **__: Any) -> Any:
        if kernel is None:
            return super().__new__(cls)
        from polyak.api.kernel.online import KernelOnline

        return super().__new__(KernelOnline)

    def __init__(self, loss: str | Loss, *, classes: Any = None, **options: Any) -> None:
        settings = Options.of(None, options | {"loss": loss}, Face.STREAM)
        if loss is None:
            raise InputError("a stream cannot choose its `loss`, so name one")
        loss, method = LOSSES[loss]() if isinstance(loss, str) else loss, settings.method
        if isinstance(method, Method):
            refuse_unless_streaming(method)
            if loss == Huber():
                raise InputError("a method object needs the Huber loss's delta, as in Huber(1.0)")
        if classes is not None and not loss.classifies:
            raise InputError(f"`classes` needs a loss for classes, but the loss is {loss.name}")
        self._labels = Labels.of(loss, classes) if loss.classifies else None
        self._loss = Softmax(len(self._labels.known)) if self._labels and isinstance(loss, Softmax) else loss
        self._l2, self._l1 = float(settings.l2 or 0), float(settings.l1 or 0)
        self._intercept, self._method, self._columns = settings.intercept, method, settings.roles
        self._roles: dict[str, str | None] = {}
        self._table: GrowingEncoder | None = None
        self._solver: Solver | None = None

    @property
    def rows(self) -> int:
        """How many have been learnt. Rows of zero weight do not count."""
        return self._solver.rows if self._solver else 0

    @property
    def progressive_loss(self) -> float:
        """The mean loss of the rows, each measured before it was learnt. NaN for a method object."""
        weight, loss = self._solver.weight_and_loss.tolist() if self._solver else (0, 0)
        return loss / weight if weight else np.nan

    def update(self, X: Any, y: Any, *, weights: Any = None, offset: Any = None, exposure: Any = None) -> Self:
        """Learn from a matrix or a frame. With a frame, the others may be names of its columns.

        If this raises InputError, nothing has changed.
        """
        if y is None:
            raise InputError("there is no target: pass y")
        given = {"target": y, "weights": weights, "offset": offset, "exposure": exposure}
        if (table := self._table_for(X, given)) is None:
            rows, parsed, values = self._matrix_rows(X), None, given
        else:
            parsed, values = table.parse(X, given)
            rows = Dense(frozen(np.nan_to_num(parsed.numbers)))  # stands in, until the rows are known to be good
        if not rows.shape[0]:
            return self
        block, labels = checks.with_roles(rows, self._loss, *values.values()), self._labels
        checks.check_values(block)
        if (len(block.weights) or len(block.offsets)) and not (counted := counted_rows(block, block.y)).all():
            kept = np.flatnonzero(counted)
            if not len(kept):
                return self
            block, parsed = block.take(kept), parsed and parsed.take(kept)
        codes, labels = labels.code(block.y) if labels else (checks.numeric_target(block.y, self._loss), None)
        if labels and (offset is not None or "offset" in self._roles) and labels.backwards:
            raise InputError(f"an offset favours the second of the classes {labels.classes.tolist()}: pass `classes`")

        block = Block(block.rows, frozen(codes), block.weights, block.offsets)
        if table and parsed:
            self._table, arrivals = table, table.grow(parsed)
            self._learn_growing(block._replace(rows=table.rows(parsed)), arrivals)
        else:
            width = rows.shape[1]
            solver = self._solver or self._new_solver(width, width if isinstance(rows, Dense) else 0)
            solver.learn(block)
            self._solver = solver
        self._labels = labels
        for role in ("target", "offset", "exposure"):
            if given[role] is not None:
                self._roles[role] = given[role] if isinstance(given[role], str) else None
        return self

    def predict(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """What `model.predict` gives, with less overhead and no warning about levels that are still to come."""
        return self._loss.mean(self.margins(X, offset, exposure))

    def margins(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """x·w + b + offset."""
        solver, given = self._started(), {"offset": offset, "exposure": exposure}
        for role in given:
            if given[role] is None and role in self._roles:
                if self._roles[role] is None:
                    raise InputError(f"the model has learnt with an {role}, so pass `{role}` for the new rows too")
                given[role] = self._roles[role]
        if (table := self._table_for(X, given)) is None:
            rows = self._matrix_rows(X)
        else:
            parsed, given = table.parse(X, given)
            rows = table.rows(parsed)
        block = checks.with_roles(rows, self._loss, np.empty(rows.shape[0]), None, *given.values())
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
        solver, labels = self._started(), self._labels
        theta, backwards, references = solver.theta, bool(labels and labels.backwards), _NO_COLUMNS
        encoding: Any = MatrixEncoding(solver.width)
        order, origin, scarce = np.arange(solver.width), np.zeros(1), []
        if self._table:
            encoding, order, origin = self._table.layout()
            if labels and labels.classes.dtype.kind == "U":
                encoding = encoding.with_text_target()
            theta = theta[:, np.r_[0, order + 1]]
            theta[:, 0] -= theta[:, 1:] @ origin
            references = np.flatnonzero(~solver.free[-1, order + 1])
            counted = zip(encoding.categories, self._table.reference_rows, strict=True)
            scarce = [slice(category.start, category.stop) for category, rows in counted if rows < FEW_ROWS]
        theta, loss = (0.0 - theta if backwards else theta), self.progressive_loss
        details = {"progressive_loss": loss, "total_weight": float(solver.weight_and_loss[WEIGHT])}
        penalty = self._l2 and self._l2 * float(np.vdot(theta[:, 1:], theta[:, 1:])) / 2
        model = Snapshot(
            loss=solver.loss, encoding=encoding, theta=theta, classes=labels.classes if labels else None,
            l2=self._l2, l1=self._l1, has_intercept=self._intercept, roles=dict(self._roles),
            references=references, aliased=_NO_COLUMNS, separated=_NO_COLUMNS, rows=solver.rows, dropped=0,
            objective=loss + penalty, converged=False, gap=np.nan, certified=False, passes=1.0, history=_NO_HISTORY,
            reason="a stream gives each row once", method=solver.name, details=details,
            why_no_errors=_NO_ERROR_BARS,
        )  # fmt: skip
        if isinstance(solver, StagedNewton):
            model.defer_errors(Sandwich(solver, theta, order, origin, backwards, scarce))
        return model

    def save(self, path: str | PathLike[str]) -> None:
        """Write a model file that also holds the solver's state, some of the latest rows included.

        `Online.load` resumes from it, and `polyak.load` reads the model. To share a model, use `model.save`.
        """
        from polyak.model.store import save

        save(self.model, path, self._state())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Online":
        """The learner that `save` wrote. It goes on exactly as if it had never stopped."""
        from polyak.api.online.saving import load_learner

        return load_learner(path)

    def __repr__(self) -> str:
        return f"<polyak.Online: {self._loss.name}, {self.rows:,} rows, progressive loss {self.progressive_loss:.6g}>"

    def _state(self) -> dict[str, Any]:
        from polyak.api.online.saving import solver_state

        parts = {"labels": self._labels and self._labels.known, "table": self._table and self._table.to_state()}
        return {"core": solver_state(self._started()), "columns": asdict(self._columns), **parts}

    def _started(self) -> Solver:
        if self._solver is None:
            raise InputError("the learner has seen no rows yet: call `update` first")
        return self._solver

    def _table_for(self, X: Any, roles: dict[str, Any]) -> "GrowingEncoder | None":
        """None for a matrix. The first frame gets a new table, which is kept only if its rows are learnt."""
        is_frame = checks.is_frame(X)
        if self._solver and is_frame != bool(self._table):
            kind = "a frame" if self._table else "a matrix"
            raise InputError(f"the stream began with {kind}, so X must be {kind}, not a {type(X).__name__}")
        if self._solver:
            return self._table
        if is_frame:
            from polyak.features.growing import GrowingEncoder

            return GrowingEncoder.of(X, self._columns, roles, self._intercept)
        if self._columns.drop or self._columns.categorical or self._columns.numeric or self._columns.hash_bits:
            raise InputError("`drop`, `categorical`, `numeric` and `hash_bits` need named columns: pass data frames")
        return None

    def _matrix_rows(self, X: Any) -> Any:
        rows = checks.rows_of(X)
        if self._solver and rows.shape[1] != self._solver.width:
            raise InputError(f"X has {rows.shape[1]} columns, but earlier rows had {self._solver.width}")
        return rows

    def _new_solver(self, width: int, centring: int, references: slice = slice(0)) -> Solver:
        """Unless a penalty or a textbook method makes them count, references and softmax's first class stay at 0."""
        if not (width or self._intercept):
            raise InputError("there is nothing to fit: no columns and no intercept")
        free = np.ones((outputs(self._loss.part), width + 1), bool)
        free[:, 0] = self._intercept
        if isinstance(self._method, Method):
            return Textbook.new(self._loss, self._l2, free, self._method, self._l1)
        if not self._l2:
            free[:, 1:][:, references] = free[:-1][:1] = False
        if self._method == "auto" and free.size <= MOST_PARAMETERS:
            return StagedNewton.new(self._loss, self._l2, free)
        return DiagonalFilter.new(self._loss, self._l2, free, centring)

    def _learn_growing(self, block: Block, arrivals: np.ndarray) -> None:
        """`arrivals` has the first row of each new column. The narrow solver must meet each just as it comes."""
        assert self._table
        start, width, measures = 0, self._table.width, len(self._table.origin)
        while start < block.size:
            later = arrivals[np.searchsorted(arrivals, start, "right") :]
            needed = width - len(later)
            references = slice(measures + (not self._intercept), measures + len(self._table.encoding.factors))
            solver = self._solver or self._new_solver(needed, measures, references)
            if isinstance(solver, StagedNewton) and len(solver.free) * (needed + 1) > MOST_PARAMETERS:
                solver = DiagonalFilter.after(solver, measures)
            if isinstance(solver, StagedNewton):
                stop = int(later[0]) if len(later) else block.size
            else:  # spare columns cost these nothing, and save a copy at every new level
                stop, needed = block.size, width + width // 4 * (width > solver.width)
            if needed > solver.width:
                solver.widen(needed - solver.width)
            self._solver = solver
            solver.learn(block.between(start, stop))
            start = stop
