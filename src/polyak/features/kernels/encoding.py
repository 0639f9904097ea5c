"""The columns of a kernel model: one for each centre or random feature, made from the encoded columns of the data."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from polyak.engine.rows import Dense, frozen
from polyak.engine.threads import use_threads
from polyak.errors import InputError
from polyak.features.dataset import Encoding, Roles
from polyak.features.kernels.basis import Fourier
from polyak.features.kernels.coordinates import Coordinates, split
from polyak.features.kernels.expansion import Expansion
from polyak.features.kernels.functions import KERNELS, Kernel
from polyak.features.kernels.products import Products
from polyak.features.load import encode, restore_encoding
from polyak.io.block import Block


@dataclass(frozen=True, eq=False)
class KernelEncoding(Expansion):
    inner: Encoding
    kernel: Kernel  # with the bandwidth that was used
    coordinates: Coordinates
    vectors: np.ndarray  # a point for each centre, or frequencies and a phase for each random feature
    single: bool = False  # whether the fit used float32, as predictions then do
    limits: np.ndarray | None = None  # the least and greatest margin, before the offset

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.vectors)

    def names(self) -> list[str]:
        return [f"{'feature' if self.kernel.features else 'centre'}{j}" for j in range(self.width)]

    def encode(self, data: Any, roles: Roles) -> Iterator[tuple[Block, np.ndarray | None]]:
        for block, target in encode(self.inner, data, roles):
            for part in split(block._replace(first=0), self.width):
                given = None if target is None else target[part.first : part.first + part.size]
                yield part._replace(rows=Dense(frozen(self.features(part))), first=block.first + part.first), given

    def features(self, block: Block) -> np.ndarray:
        """[row, column] for a block of the inner encoding's rows."""
        return self._products.matrix(self._left(block), self._right)

    def margins(self, block: Block, theta: np.ndarray) -> np.ndarray:
        """[row, output] for a block of the inner encoding's rows, without ever holding their features."""
        z, done = np.empty((block.size, len(theta))), 0
        with use_threads(None):
            for part in split(block, self.coordinates.width):
                z[done : done + part.size] = self._products.times(self._left(part), self._right, theta[:, 1:].T)
                done += part.size
        z += theta[:, 0]
        if self.limits is not None:
            np.clip(z, *self.limits, out=z)
        return z + (block.offsets[:, None] if len(block.offsets) else 0)

    def to_state(self) -> dict[str, Any]:
        if type(self.kernel) is not KERNELS.get(self.kernel.name):
            raise InputError("a model with your own kernel cannot be saved, because loading a model never runs code")
        settings = {name: np.asarray(value).item() for name, value in asdict(self.kernel).items()}
        return {
            "kind": "kernel",
            "inner": self.inner.to_state(),
            "name": self.kernel.name,
            "settings": settings,
            "single": self.single,
            "vectors": self.vectors,
            "limits": self.limits,
            **vars(self.coordinates),
        }

    def _left(self, block: Block) -> Any:
        return self._products.left(self.coordinates.points(block))

    @cached_property
    def _products(self) -> Products:
        return Products(Fourier(self.width) if self.kernel.features else self.kernel, self.single)

    @cached_property
    def _right(self) -> Any:
        return self._products.right(self.vectors)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without what is cached


def restore_kernel(state: Any) -> KernelEncoding:
    """The inverse of `KernelEncoding.to_state`."""
    try:
        if state["inner"]["kind"] == "kernel":
            raise ValueError("it holds another kernel")
        inner, kernel = restore_encoding(state["inner"]), KERNELS[state["name"]](**state["settings"])
        shift, lengths = (_array(state, name, (inner.width,)) for name in ("shift", "lengths"))
        optional = {"axes": (inner.width, None), "knees": (inner.width,), "limits": (2,)}
        axes, knees, limits = (None if state[key] is None else _array(state, key, optional[key]) for key in optional)
        coordinates = Coordinates(shift, lengths, axes, knees)
        vectors = _array(state, "vectors", (kernel.features, coordinates.width + bool(kernel.features)))
        if not (len(vectors) and (lengths > 0).all() and isinstance(state["single"], bool)):
            raise ValueError("its centres, lengths or precision are impossible")
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"the description of the model's kernel is damaged: {reason}") from None
    return KernelEncoding(inner, kernel, coordinates, vectors, state["single"], limits)


def _array(state: Any, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    array = np.asarray(state[name], np.float64)
    fits = array.ndim == len(shape) and all(size in (None, got) for size, got in zip(shape, array.shape, strict=True))
    if not (fits and np.isfinite(array).all()):
        raise ValueError(f"its {name} have the wrong shape or are not finite")
    return array
