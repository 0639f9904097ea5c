"""From new data to margins, means and classes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import Softmax
from polyak.engine.rows import Dense
from polyak.engine.threads import in_parallel
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.kernels.expansion import Expansion
from polyak.features.load import encode
from polyak.features.matrix import MatrixEncoding, attach
from polyak.io.arrays import check_finite, is_by_columns
from polyak.io.block import Block
from polyak.io.source import MemorySource
from polyak.model.fitted import Fitted
from polyak.objective.rows import block_margins, has_any

_CACHED_VALUES = 50_000  # margins that fit in a core's cache beside the temporaries of a link function


def batches(
    model: Fitted, data: Any, roles: Roles, with_rows: bool = True
) -> Iterator[tuple[Block, np.ndarray | None, np.ndarray]]:
    """Stream new data as (block, target as given, margins), in constant memory.

    Without `with_rows`, a block may have no columns.
    """
    roles = replace(roles, **as_fitted(model.loss, model.roles, roles.offset, roles.exposure))
    if not with_rows and (z := _by_columns(model, data)) is not None:
        block, target = attach(Dense(np.empty((len(z), 0))), roles)
        yield block, target, z + block.offsets if len(block.offsets) else z
        return
    encoding = model.encoding
    inner, margins = (encoding.inner, encoding.margins) if isinstance(encoding, Expansion) else (encoding, _margins)
    for block, target in encode(inner, data, roles):
        z = margins(block, model.theta)
        if model.gap_theta is not None:
            gaps = np.flatnonzero(has_any(model.gap_columns, block))
            z[gaps] = margins(block.take(gaps), model.gap_theta)
        if not np.isfinite(z).all():
            check_finite(block)
        yield block, target, z if len(model.theta) > 1 else z[:, 0]


def _by_columns(model: Fitted, data: Any) -> np.ndarray | None:
    """Multiply a matrix stored by columns, which is quicker than turning it into rows. Otherwise return None."""
    plain = isinstance(model.encoding, MatrixEncoding)
    if not (plain and is_by_columns(data) and data.shape[1] == model.encoding.width):
        return None
    with np.errstate(all="ignore"):
        z = data @ model.coef.T + model.intercept
    return z if np.isfinite(z).all() else None


def as_fitted(loss: Loss, used: dict[str, str | None], offset: Any, exposure: Any) -> dict[str, Any]:
    """Return the offset and exposure of new data, which needs each one that the fit has `used`."""
    check_offsets(loss, offset, exposure)
    given = {"offset": offset, "exposure": exposure}
    for role in given:
        if given[role] is None and role in used:
            if used[role] is None:
                raise InputError(f"the model was fitted with an {role}, so pass `{role}` for the new rows too")
            given[role] = used[role]
    return given


def check_offsets(loss: Loss, offset: Any, exposure: Any) -> None:
    if exposure is not None and not loss.log_link:
        raise InputError(f"`exposure` needs a log link (poisson, gamma or tweedie), but the loss is {loss.name}")
    if offset is not None and isinstance(loss, Softmax):
        raise InputError("one `offset` for all classes would cancel out of the softmax")


def _margins(block: Block, theta: np.ndarray) -> np.ndarray:
    parts = MemorySource(block).reduce(lambda part: [block_margins(part, theta)])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def to_means(loss: Loss, z: np.ndarray) -> np.ndarray:
    """Turn margins into predictions in place, a cacheful at a time."""

    def convert(part: np.ndarray) -> None:
        part[:] = loss.mean(part)

    list(in_parallel(convert, np.array_split(z, 1 + z.size // _CACHED_VALUES) if z.size > _CACHED_VALUES else [z]))
    return z


def blank_margins(margins: np.ndarray) -> np.ndarray:
    """Mark the rows that have no prediction, and so no label."""
    return np.isnan(margins if margins.ndim == 1 else margins[:, 0])


def class_codes(margins: np.ndarray) -> np.ndarray:
    return margins.argmax(axis=1) if margins.ndim == 2 else (margins > 0).astype(np.intp)
