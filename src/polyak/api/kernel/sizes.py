"""Choose the method and its sizes from the problem's shape, and refuse what would not fit in the memory budget."""

from dataclasses import dataclass

from polyak.errors import InputError
from polyak.features.kernels.functions import Kernel

_MOST_ROWS = 100_000  # for every row to be a centre by default, since a pass costs their number squared
_PASS_VALUES = 2e9  # kernel values in a pass over Nyström centres, by default
_FIXED = 80e6  # bytes of tiles, chunks of points and the samples that tuning uses
_FEWEST_CENTRES = 100
_USUAL_CENTRES = 1000, 3000  # the limits on their default number, for one output and with memory to spare
_WHOLE_ROWS, _BATCH = 3000, 1000  # rows that are solved as one batch, and the batch beyond that; softmax halves both
_SMALL_BATCH = 250  # if memory is short


@dataclass(frozen=True)
class Sizes:
    """The sizes that decide the memory. With `functions` None, every row may be a centre."""

    rows: int
    width: int  # of a point
    outputs: int
    functions: int | None = None
    batch: int = 0

    @property
    def bytes(self) -> float:
        if self.functions is None:  # points and their prepared copies; margins, coefficients, loss terms; a batch
            held = self.rows * (3 * (self.width + 2) + 20 * self.outputs + 8) + (3 + self.outputs / 2) * self.batch**2
        else:  # the centres; their whitener, a Hessian for each output, and the products that are added to it
            held = self.functions * (3 * (self.width + 2) + (5 + self.outputs) * self.functions + 70 * self.outputs)
        return 8 * held + _FIXED

    @property
    def values(self) -> float:
        """Kernel values in a pass."""
        return float(self.rows) * (self.functions or self.rows)


def choose_sizes(kernel: Kernel, rows: int, width: int, outputs: int, sgd_batch: int | None = None) -> Sizes:
    """The sizes that the settings ask for. If they leave it open, the most accurate that is affordable."""
    if kernel.features or not isinstance(kernel.centres, str):
        return Sizes(rows, width, outputs, kernel.features or min(int(kernel.centres), rows))
    if sgd_batch:
        return Sizes(rows, width, outputs, None, min(max(sgd_batch, 256), rows))
    whole, batch = (size // min(outputs, 2) for size in (_WHOLE_ROWS, _BATCH))
    for size in (rows if rows <= whole else batch, _SMALL_BATCH):
        sizes = Sizes(rows, width, outputs, None, min(size, rows))
        if sizes.bytes <= kernel.memory:
            break
    if kernel.centres == "all" or (rows <= _MOST_ROWS and sizes.bytes <= kernel.memory):
        return sizes
    least, most = _USUAL_CENTRES
    count = min(int(max(_PASS_VALUES / rows, least)), int(most / outputs**0.25), rows)
    while count > _FEWEST_CENTRES and Sizes(rows, width, outputs, count).bytes > kernel.memory:
        count = count * 9 // 10
    return Sizes(rows, width, outputs, count)


def require_memory(kernel: Kernel, needed: float, what: str) -> None:
    if needed > kernel.memory:
        raise InputError(
            f"{what} would need {_gigabytes(needed)}, but the kernel's `memory` is {_gigabytes(kernel.memory)}: "
            "raise it, or ask for fewer `centres`, `features` or `components`"
        )


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:,.0f} GB" if count >= 1e11 else f"{count / 1e9:.3g} GB"
