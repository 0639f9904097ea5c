"""A model's error bars."""

from typing import Any

import numpy as np

from polyak.inference.bread import square_root
from polyak.inference.error_bars import NORMAL_DF, Cause
from polyak.objective.centring import Centring


def from_version_1(content: dict[str, Any]) -> None:
    """Version 1 kept the covariance itself, for centred columns, and knew the df of single coefficients only."""
    if (bars := content["model"]["errors"]) is None:
        return
    matrix, centre, df, causes = bars.pop("matrix"), bars.pop("shift"), bars.pop("freedom"), bars["causes"].ravel()
    bars |= dict.fromkeys(("root", "null", "bread", "scarcity", "crowding"), np.empty((0, 0)))
    bars |= {"df": df, "most_df": NORMAL_DF, "block_p": np.empty(0)}
    if matrix.size:
        root = Centring(centre).uncentred(square_root(matrix).T.reshape(-1, *df.shape)).reshape(-1, df.size).T
        # A contrast takes the df of its coefficients, by their shares of its variance, and none if one has none.
        own = np.diag(np.nan_to_num(bars["stderr"]).ravel())
        bars |= {"root": root, "bread": own, "scarcity": own / np.sqrt(df.ravel())}
        bars["null"] = np.eye(df.size)[:, causes > Cause.ALIASED]
