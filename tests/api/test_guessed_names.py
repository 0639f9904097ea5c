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


def test_a_file_separated_by_spaces_is_told_of_the_option(tmp_path):
    (path := tmp_path / "table.txt").write_text("x y\n1 2\n2 5\n3 5\n")
    with pytest.raises(polyak.InputError, match="see `separator`"):
        polyak.fit(path, "y")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_exposure_given_as_an_offset_is_told_of_the_scale():
    table = {"people": [900, 4000, 2500, 1200], "x": [1.0, 2.0, 4.0, 3.0], "y": [3, 11, 9, 2]}
    with pytest.raises(polyak.InputError, match="`offset` is on the log scale"):
        polyak.fit(table, "y", loss="poisson", offset="people")
