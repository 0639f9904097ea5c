"""A model as a table to read."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from polyak.model.model import Model


class Summary:
    def __init__(self, model: "Model") -> None:
        self.model = model

    def __str__(self) -> str:
        model = self.model
        rows = zip(["intercept", *model.names], model.theta[:, [0, *(model.shown + 1)]].T, strict=True)
        lines = [f"{name:30} " + " ".join(f"{value:12.6g}" for value in values) for name, values in rows]
        return "\n".join([repr(model), *lines, *model.notes])

    __repr__ = __str__
