"""`polyak.Online`."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np

from polyak.api.combinations import Face
from polyak.api.online import chunks
from polyak.api.online.choice import SolverChoice
from polyak.api.online.inheriting import inherit
from polyak.api.online.labels import Labels
from polyak.api.online.saving import restore_stream, stream_state
from polyak.api.online.snapshot import take_snapshot
from polyak.api.online.stream import Stream
from polyak.api.options import Options, takes_options
from polyak.engine.loss import Loss
from polyak.engine.losses import LOSSES, Huber, Softmax
from polyak.errors import InputError
from polyak.model.model import Model
from polyak.model.statefile import damaged, read_state
from polyak.model.store import save
from polyak.solvers.stream.textbook import refuse_unless_streaming
from polyak.solvers.textbook.settings import Method


@takes_options(Face.STREAM)
class Online:
    """A model that learns from rows as they come, each once, with no learning rate and in bounded memory.

    `classes` lists every label that the stream may have. Softmax needs it; two labels can be learnt as they come.
    The other options are those of `fit`, but a penalty is one number, a kernel is learnt on its random features, and
    `method` is "auto", "diagonal" (to follow only the Hessian's diagonal) or an object such as SGD(step=0.1).
    With `start`, the rows behind that model count as learnt, and the loss is the model's.
    """

    def __init__(self, loss: str | Loss | None = None, *, classes: Any = None, **options: Any) -> None:
        settings = Options.of(None, options | {"loss": loss}, Face.STREAM)
        start, method = settings.start, settings.method
        loss = LOSSES[loss]() if isinstance(loss, str) else loss
        if start is not None and (
            loss is None or (type(loss) is type(start.loss) and (settings.loss is not loss or loss == Huber()))
        ):
            loss = start.loss  # a name leaves the loss's settings open
        if loss is None:
            raise InputError("a stream cannot choose its `loss`, so name one")
        if isinstance(method, Method):
            refuse_unless_streaming(method, loss)
        labels = Labels.of(loss, classes, start)
        loss = Softmax(len(labels.known)) if labels and isinstance(loss, Softmax) else loss
        l2, l1 = float(settings.l2 or 0), float(settings.l1 or 0)
        choice = SolverChoice(loss, l2, l1, settings.intercept, method, settings.half_life)
        self._settings, self._stream = replace(settings, start=None), Stream(choice, labels)
        self.bookmarks: dict[str, Any] = {}  # plain data that is saved with the learner, such as a place in a log
        if start is not None:
            self._stream = Stream(choice, labels, *inherit(start, choice, settings), dict(start.roles))
            self._stream.weighting = start.weighting
        elif settings.kernel is not None:
            from polyak.api.kernel.online import stream_kernel

            self._settings = replace(settings, kernel=stream_kernel(settings.kernel))
        elif settings.formula or settings.interactions:
            self._stream.columns = chunks.table_for(settings, choice)
        if settings.target is not None:
            self._stream.roles["target"] = settings.target

    @property
    def rows(self) -> int:
        """How many have been learnt, with those of a `start`. Rows of zero weight do not count."""
        return self._stream.solver.rows if self._stream.solver else 0

    @property
    def progressive_loss(self) -> float:
        """The mean loss of the rows, each measured before it was learnt. NaN for a method object."""
        return self._stream.solver.progressive_loss if self._stream.solver else np.nan

    @property
    def loss_sums(self) -> tuple[float, float]:
        """The weight and the summed loss behind `progressive_loss`. Two readings give the loss between them."""
        if (solver := self._stream.solver) is None:
            return 0.0, 0.0
        weight, loss = solver.weight_and_loss.tolist()
        return max(weight - solver.inherited, 0.0), loss

    @property
    def loss(self) -> Loss:
        return self._stream.choice.loss

    @property
    def classes(self) -> np.ndarray | None:
        """The labels, as `model.classes` has them."""
        return self._stream.labels.classes if self._stream.labels else None

    def update(self, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None, exposure: Any = None) -> Self:
        """Learn from a matrix or a frame. With a frame, the others may be names of its columns.

        By default y is the left side of the formula, or the column that was last named. If this raises InputError,
        nothing has changed.
        """
        chunks.learn(self._stream, self._settings, X, chunks.roles_of(self._stream, y, weights, offset, exposure))
        return self

    def predict(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """What `model.predict` gives, with less overhead and no warning about levels that are still to come."""
        return self.loss.mean(self.margins(X, offset, exposure))

    def margins(self, X: Any, offset: Any = None, exposure: Any = None) -> np.ndarray:
        """x·w + b + offset. Before the first update, w and b are zero."""
        return chunks.margins(self._stream, X, offset, exposure)

    def predict_and_update(
        self,
        X: Any,
        y: Any = None,
        *,
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
        margins: bool = False,
    ) -> np.ndarray:
        """Do what `update` does, and return each row's prediction, or its `margins`, from just before it was learnt."""
        given = chunks.roles_of(self._stream, y, weights, offset, exposure)
        found = chunks.learn_each(self._stream, self._settings, X, given)
        return found if margins else self.loss.mean(found)

    def predict_one(self, row: Any, offset: Any = None, exposure: Any = None) -> Any:
        """Return what `predict` gives for one row, which is a dict of raw values. An absent key is a gap.

        It takes microseconds and builds no frame, so it also works in a process that was forked.
        """
        if (one := self._one or self._one_row(row)) is None:
            return self.predict([row], offset, exposure)[0]
        return one.predict(row, offset, exposure)

    def update_one(
        self, row: Any, y: Any = None, *, weight: Any = None, offset: Any = None, exposure: Any = None
    ) -> Self:
        """Learn from a dict of raw values, as `update` would and with no frame. The others may be names of its keys."""
        if (one := self._one or self._one_row(row)) is None:
            given = {"y": y, "weights": weight, "offset": offset, "exposure": exposure}
            keys: Any = getattr(row, "keys", tuple)()
            is_value = {
                role: not (own is None or (isinstance(own, str) and own in keys)) for role, own in given.items()
            }
            return self.update([row], **{role: [own] if is_value[role] else own for role, own in given.items()})
        one.learn(row, y, weight, offset, exposure)
        return self

    @property
    def model(self) -> Model:
        """A model that reflects every row so far, and that later updates leave alone."""
        return take_snapshot(self._stream)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a model file that also holds the solver's state, some of the latest rows included.

        `Online.load` resumes from it, and `polyak.load` reads the model. To share a model, use `model.save`.
        """
        save(self.model, path, stream_state(self._stream) | {"bookmarks": self.bookmarks})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """The learner that `save` wrote. It goes on exactly as if it had never stopped."""
        content, learner = read_state(path), cls.__new__(cls)
        if "solver" not in content:
            raise InputError(f"{path} holds no solver state: it was not written by Online.save, so pass it as `start`")
        try:
            learner._settings, learner._stream = Options(), restore_stream(content["solver"], content["model"])
            learner.bookmarks = dict(content["solver"].get("bookmarks", {}))
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise damaged(path, error) from None
        return learner

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_one"}

    def __repr__(self) -> str:
        return f"<polyak.Online: {self.loss.name}, {self.rows:,} rows, progressive loss {self.progressive_loss:.6g}>"

    _one: Any = None

    def _one_row(self, row: Any) -> Any:
        """Return what handles a dict, or None if the stream is of a matrix or a kernel, whose rows are short chunks."""
        stream = self._stream
        has_names = isinstance(row, Mapping) or hasattr(row, "keys")
        if self._settings.kernel is not None or not (stream.table or (stream.columns is None and has_names)):
            return None
        from polyak.api.online.single import SingleRows

        one = SingleRows(stream, stream.table or chunks.table_for(self._settings, stream.choice))
        self._one = one if stream.table else None  # until a row is learnt, a chunk may yet settle other columns
        return one
