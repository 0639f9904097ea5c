"""Products with a kernel matrix that is never held whole. They are nearly all of a kernel model's cost.

This is the only file that touches a device. It uses nothing but the array API, so one code runs on NumPy, PyTorch
and CuPy. Points are put on the device once; coefficients go in, and results come out, as NumPy arrays.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from importlib.util import find_spec
from typing import Any

import numpy as np

from polyak.engine.threads import in_parallel
from polyak.errors import InputError, require
from polyak.features.kernels.functions import Kernel
from polyak.io.source import add_up

_TILES_A_TASK = 8


@dataclass(frozen=True)
class Device:
    xp: Any = np
    place: Any = "cpu"
    fetch: Callable[[Any], np.ndarray] = np.asarray
    tile: int = 1 << 17  # kernel values made at a time; on a CPU they should stay in the second-level cache
    threaded: bool = True


def open_device(name: str) -> Device:
    if name == "cpu":
        return Device()
    if find_spec("torch") and require("torch", "gpu").cuda.is_available():
        return Device(require("array_api_compat.torch", "gpu"), name, lambda a: a.cpu().numpy(), 1 << 25, False)
    if find_spec("cupy") and (cupy := require("cupy", "gpu")).is_available():
        return Device(require("array_api_compat.cupy", "gpu"), cupy.cuda.Device(), cupy.asnumpy, 1 << 25, False)
    raise InputError('device="cuda" needs an NVIDIA GPU and PyTorch or CuPy built for it, and found none')


@dataclass(frozen=True)
class Products:
    kernel: Kernel
    single: bool = False  # float32, which is twice as fast
    device: Device = Device()

    def left(self, points: np.ndarray) -> Any:
        return self._put(self.kernel.left(points))

    def right(self, points: np.ndarray) -> Any:
        return self._put(self.kernel.right(points))

    def matrix(self, left: Any, right: Any) -> np.ndarray:
        """K itself, for a few rows."""
        return np.concatenate(
            list(self._map(lambda _, part: self._get(self._between(part, right)), left, right.shape[0]))
        )

    def times(self, left: Any, right: Any, coefficients: np.ndarray) -> np.ndarray:
        """K·coefficients."""
        weights, count = self._put(coefficients), right.shape[0]
        width = min(count, self.device.tile >> 7)
        columns = [slice(start, min(start + width, count)) for start in range(0, count, width)]

        def product(_: slice, part: Any) -> np.ndarray:
            terms = (self._between(part, right[span, :]) @ weights[span, :] for span in columns)
            return reduce(np.add, map(self._get, terms))

        return np.concatenate(list(self._map(product, left, width)))

    def there_and_back(
        self, left: Any, right: Any, coefficients: np.ndarray, react: Callable[[slice, np.ndarray], tuple]
    ) -> tuple:
        """Kᵀ·g, where `react(rows, K·coefficients)` returns g and then sums of its own, from one evaluation of K."""
        weights = self._put(coefficients)

        def both(rows: slice, part: Any) -> tuple:
            tile = self._between(part, right)
            slopes, *sums = react(rows, self._get(tile @ weights))
            return self._get(self._put(slopes.T) @ tile).T, *sums

        return reduce(add_up, self._map(both, left, right.shape[0] // 2))

    def _map(self, task: Callable[[slice, Any], Any], left: Any, width: int) -> Iterator[Any]:
        """task(rows, their points) for each tile of rows, in order."""
        size, step = left.shape[0], max(32, self.device.tile // max(width, 32))
        tiles = [slice(start, min(start + step, size)) for start in range(0, size, step)]

        def run(first: int) -> list[Any]:
            with np.errstate(all="ignore"):  # callers check the result
                return [task(rows, left[rows, :]) for rows in tiles[first : first + _TILES_A_TASK]]

        for results in (in_parallel if self.device.threaded else map)(run, range(0, len(tiles), _TILES_A_TASK)):
            yield from results

    def _between(self, left: Any, right: Any) -> Any:
        return self.kernel.between(self.device.xp, left, right)

    def _put(self, array: np.ndarray) -> Any:
        array = np.ascontiguousarray(array, np.float32 if self.single else np.float64)
        return self.device.xp.asarray(array, device=self.device.place)

    def _get(self, array: Any) -> np.ndarray:
        return self.device.fetch(array).astype(np.float64, copy=False)
