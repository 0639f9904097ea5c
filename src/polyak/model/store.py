"""The model file: a model's fields as plain data, and the checks that they pass on the way back."""

from dataclasses import asdict, fields
from os import PathLike
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from polyak.engine.loss import Loss, outputs
from polyak.engine.losses import LOSSES
from polyak.errors import InputError
from polyak.features.dataset import Encoding
from polyak.features.load import restore_encoding
from polyak.inference.error_bars import ErrorBars
from polyak.model.fitted import Fitted, Likelihood, history_of
from polyak.model.statefile import damaged, read_state, write_state

F = TypeVar("F", bound=Fitted)


def save(model: Fitted, path: str | PathLike[str], solver: dict[str, Any] | None = None) -> None:
    """`solver` is the state from which learning can go on; `load` passes over it."""
    state = {field.name: getattr(model, field.name) for field in fields(model)}
    state |= {
        "loss": loss_state(model.loss),
        "encoding": model.encoding.to_state(),
        "history": np.array(model.history.tolist()),
        "likelihood": model.likelihood and asdict(model.likelihood),
        "errors": None if model.errors is None else model.errors.to_state(),
    }
    write_state(path, {"model": state} | ({} if solver is None else {"solver": solver}))


def restore(kind: type[F], path: str | PathLike[str]) -> F:
    """Read the record in a file that `save` wrote, as an instance of `kind`."""
    content = read_state(path)
    if "model" not in content:
        raise InputError(f"{path} holds the state of an unfinished run, and no model")
    try:
        state = dict(content["model"])
        state |= {
            "loss": restore_loss(state["loss"]),
            "encoding": _restore_encoding(state["encoding"]),
            "history": history_of(state["history"]),
            "likelihood": Likelihood(**state["likelihood"]) if state.get("likelihood") else None,
            "errors": None if state["errors"] is None else ErrorBars.from_state(state["errors"]),
        }
        model = kind(**state)
        _check_types(model)
        _check_shapes(model)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise damaged(path, error) from None
    return model


def loss_state(loss: Loss) -> dict[str, Any]:
    if LOSSES.get(loss.name) is not type(loss):
        raise InputError(
            f"the loss {type(loss).__name__} is your own code, which a model file cannot hold: pickle the model instead"
        )
    return {"name": loss.name, **asdict(loss)}


def restore_loss(state: dict[str, Any]) -> Loss:
    settings = dict(state)
    if (name := settings.pop("name")) not in LOSSES:
        raise ValueError(f"there is no loss called {name!r}")
    loss = LOSSES[name](**settings)
    if not np.isfinite(loss.part).all():
        raise ValueError(f"the settings of its {name} loss are not numbers")
    return loss


def _restore_encoding(state: Any) -> Encoding:
    if state["kind"] == "kernel":
        from polyak.features.kernels.encoding import restore_kernel

        return restore_kernel(state)
    return restore_encoding(state)


def check_field_types(restored: Any) -> None:
    """Raise TypeError if a field of this dataclass is declared as plain data and holds something else."""
    for field in fields(restored):
        kinds: Any = (
            get_args(field.type) if isinstance(field.type, UnionType) else [get_origin(field.type) or field.type]
        )
        if set(kinds) <= {bool, int, float, str, list, dict, np.ndarray, NoneType}:
            allowed: Any = (*kinds, int) if float in kinds else tuple(kinds)
            if not isinstance(getattr(restored, field.name), allowed):
                raise TypeError(f"`{field.name}` is not of type {kinds[0].__name__}")


def _check_types(model: Fitted) -> None:
    check_field_types(model)
    if sums := model.likelihood:
        check_field_types(sums)
        sizes = sums.observations, model.details.get("total_weight", model.rows)
        if not (0 <= sums.deviance < np.inf and min(sizes) > 0 and np.array(sums.fingerprint, float).ndim == 1):
            raise ValueError("the sums of its likelihood are impossible")
    figures: list[dict[str, Any]] = [model.details, model.absorbed, *model.shrinkage.values()]
    if not all(isinstance(value, int | float) for own in figures for value in own.values()):
        raise TypeError("a detail of the fit or of a term is not a number")
    if not all(own.keys() >= {"df", "sd", "p"} for own in model.shrinkage.values()):
        raise ValueError("a shrunk term lacks its degrees of freedom, its deviation or its test")
    if not all(
        isinstance(text, str) for text in (*model.notes, *(name for name in model.roles.values() if name is not None))
    ):
        raise TypeError("a note or a column's name is not text")


def _check_shapes(model: Fitted) -> None:
    """Compiled loops trust these sizes, so a file that lied about one would read other memory."""
    width, count = model.encoding.width, outputs(model.loss.part)
    for theta in [model.theta] if model.gap_theta is None else [model.theta, model.gap_theta]:
        if theta.shape != (count, width + 1) or theta.dtype != np.float64:
            raise ValueError(f"its coefficients have shape {theta.shape}, but it needs {(count, width + 1)} floats")
        if not np.isfinite(theta).all():
            raise ValueError("some coefficients are not finite")
    expected = (max(2, count),) if model.loss.classifies else None
    if (None if model.classes is None else model.classes.shape) != expected or (
        count < 2 and model.loss.name == "softmax"
    ):
        raise ValueError("its classes do not agree with its loss")
    for name in ("references", "aliased", "dependent", "separated", "gap_columns"):
        columns = getattr(model, name)
        if columns.ndim != 1 or columns.dtype.kind not in "iu" or ((columns < 0) | (columns >= width)).any():
            raise ValueError(f"`{name}` lists columns that the model does not have")
    if any(np.asarray(penalty, float).shape not in ((), (width,)) for penalty in (model.l1, model.l2)):
        raise ValueError("a penalty does not have one value for each column")
    if model.errors is not None and model.errors.stderr.shape != model.theta.shape:
        raise ValueError("its standard errors are not shaped like its coefficients")
