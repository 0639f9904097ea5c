"""The state from which a stream goes on."""

from typing import Any

import numpy as np

State = dict[str, Any]

_PILOT = 4096  # rows before any were folded
_HEAD = 256  # rows that set the diagonal form's scale


def from_version_1(content: State) -> None:
    if (state := content.get("solver")) is None:
        return
    core, known = state["core"], state["labels"]
    core["centre"], l2 = core.pop("shift"), core.pop("l2")
    core["spread"] = core.get("noise", 1.0)  # a scale was always assumed
    if core["kind"] == "full":
        _full(core, l2)
    elif core["kind"] == "diagonal":
        _diagonal(core)
    else:
        del core["l1"]
        core |= {"anchor": core["vectors"][0], "pulls": np.zeros(core["free"].shape), "stage_end": 2 * core["rows"]}
    if known:
        state["labels"] = {"known": known, "backwards": len(known) == 2 and None not in known and known[0] > known[1]}


def _diagonal(core: State) -> None:
    """Nothing was forgotten, and a column's extent was its largest square, with no count of its values."""
    mean_weight = float(core["totals"][0]) / core["rows"]
    core |= {
        "row_weight": mean_weight,
        "row_worth": 1 / (core.pop("unit") * mean_weight),
        "centred": core.pop("centring"),
        "head": core["head"][: core["rows"]],
        "extents": np.column_stack([core["extents"], np.zeros(len(core["extents"]))]),
        "stamps": np.full(len(core["centre"]), float(core["rows"])),
        "marks": np.zeros((len(core["free"]), 0)),
        "peak": np.zeros(2),
        "outliers": np.zeros((0, 2)),
        "latest": np.zeros((2, 0)),
        "learns_delta": core["learns_delta"] and core["rows"] < _HEAD,
    }


def _full(core: State, l2: float) -> None:
    """The rows held were centred and began with a 1, and the sums covered the pilot while it was still held."""
    theta, settled, diagonal, free = core["vectors"][:4]
    zeros, ridge = np.zeros(theta.shape), np.full(theta.shape, float(l2))
    ridge[:, 0] = 0
    sizes, squares, _ = core.pop("spreads")[:, 1:]
    has_folded = bool(core["folded"])
    core |= {
        "vectors": np.array([theta, settled, diagonal, free, ridge, *[zeros] * 4]),
        "buffer": core.pop("held")[:, 1:] + core["centre"],
        "notes": core["notes"][:3],
        "gradient": core.pop("pull") * has_folded,
        "hessian": core["hessian"] * has_folded,
        "meat": core.pop("scores") * has_folded,
        "diagonal": diagonal,
        "units": (squares / np.maximum(sizes, 1e-300)) ** 2,
        "lag": zeros,
        "floor": zeros[0].copy(),
        "origin": zeros.copy(),
        "pilot_end": _PILOT,
        "learns_delta": core["learns_delta"] and not has_folded,
    }
    del core["length"]
