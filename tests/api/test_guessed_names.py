"""What users of other tools will type gets a message with polyak's spelling."""

import re

import numpy as np
import pytest

import polyak

ROWS = {"x": np.arange(9.0), "g": list("abc") * 3, "y": np.sqrt(np.arange(9))}


@pytest.mark.parametrize(
    ("options", "spelling"),
    [
        ({"family": "poisson"}, "'loss'"),
        ({"loss": "gaussian"}, "did you mean 'squared'"),
        ({"loss": "Poisson"}, "did you mean 'poisson'"),
        ({"loss": "ols"}, "did you mean 'squared'"),
        ({"inference": "ols"}, "did you mean 'classical'"),
        ({"inference": "HC3"}, "did you mean 'robust'"),
        ({"formula": "y ~ bs(x, df=4)"}, "s(x)"),
        ({"formula": "y ~ x + (1 | g)"}, "re(g)"),
        ({"formula": "y ~ i(g)"}, "C(x)"),
    ],
)
def test_another_tools_word_is_answered_with_ours(options, spelling):
    with pytest.raises(polyak.InputError, match=re.escape(spelling)):
        polyak.fit(ROWS, **{"formula": "y ~ x"} | options)
