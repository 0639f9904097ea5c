"""The contrasts among some parameters that no undetermined direction can move."""

import numpy as np

_CANCELLED = 1e-7  # a difference that is this small beside its terms is rounding
_LEAST_ANCHOR = 1e-3  # of a direction's largest entry; dividing by less would lose too many digits


def blind_contrasts(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rows that span the contrasts orthogonal to these columns, and marks for the parameters that are anchors.

    Each independent direction takes the first parameter that it moves for its anchor, and each other parameter gives
    a row: itself less some anchors. Unlike an orthogonal basis, that keeps a poorly measured parameter to its own row.
    """
    reduced = directions[:, directions.any(axis=0)].T.astype(float)
    anchors = np.full(len(reduced), -1)
    for k, direction in enumerate(reduced):  # Gauss-Jordan elimination
        if not (sizes := np.abs(direction)).any():
            continue
        anchors[k] = anchor = np.argmax(sizes >= _LEAST_ANCHOR * sizes.max())
        direction /= direction[anchor]
        others = np.setdiff1d(np.flatnonzero(reduced[:, anchor]), k)
        left = reduced[others] - np.outer(reduced[others, anchor], direction)
        reduced[others] = left * (np.abs(left) > _CANCELLED * np.abs(reduced[others]))
    is_anchor = np.isin(np.arange(len(directions)), anchors)
    rows = np.eye(len(directions))[~is_anchor]
    rows[:, anchors[anchors >= 0]] -= reduced[anchors >= 0][:, ~is_anchor].T
    return rows, is_anchor
