"""Every face takes its options from one declaration, and refuses the same things in the same words."""

import inspect
import shlex

import numpy as np
import pandas as pd
import pytest

import polyak
from polyak.api.combinations import CONFLICTS, Face
from polyak.api.options import OPTIONS, taken_by
from polyak.cli import run
from polyak.estimators import Classifier

X, Y = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2
CALLS = {
    Face.FIT: lambda **options: polyak.fit(X, Y, **options),
    Face.PATH: lambda **options: polyak.path(X, Y, **options),
    Face.STREAM: lambda loss="logistic", **options: polyak.Online(loss, **options),
    Face.CONSTANTS: lambda **options: polyak.constants(X, Y, **options),
    Face.GUARANTEE: lambda **options: polyak.guarantee(X, Y, **options),
    Face.PARTIAL_FIT: lambda **options: Classifier(**options).partial_fit(X, Y, [0, 1]),
}
SGD = polyak.SGD(step=0.1)

# Each is refused whatever the face: (options, the same as flags, a word of the reason).
EVERYWHERE = [
    ({"loss": "logit"}, "--loss logit", "must be one of"),
    ({"l2": -1}, "--l2 -1", "not negative"),
    ({"seed": -1}, "--seed -1", "at least 0"),
    ({"missing": "mean"}, "--missing mean", "must be one of"),
    ({"decimal": ";"}, "--decimal ;", '"." or ","'),
    ({"l1": "auto", "l2": "auto"}, "--l1 auto --l2 auto", "only one penalty"),
    ({"device": "cuda"}, "--device cuda", "only kernel models"),
    ({"kernel": "rbf", "l1": 0.5}, "--kernel rbf --l1 0.5", "only linear models"),
    ({"kernel": "rbf", "lower": 0}, "--kernel rbf --lower 0", "only linear models"),
    ({"kernel": "rbf", "l2": {"a": 1}}, "--kernel rbf --l2 a=1", "one number"),
    ({"kernel": "rbf", "inference": "hc0"}, "--kernel rbf --inference hc0", "no error bars"),
    ({"inference": "cr1"}, "--inference cr1", "needs `cluster`"),
    ({"inference": None, "cluster": "a"}, "--inference none --cluster a", "robust error bars"),
    ({"inference": "classical", "class_weight": "balanced"}, "--inference classical --class-weight balanced", "model"),
    ({"inference": "random_scaling", "passes": 2}, "--inference random_scaling --passes 2", "no row is reused"),
    ({"checkpoint": "state", "passes": 2}, "--checkpoint state --passes 2", "cannot resume"),
]


def refusal(call, options):
    with pytest.raises(polyak.InputError) as caught:
        call(**options)
    return str(caught.value)


@pytest.mark.parametrize(("options", "flags", "cause"), EVERYWHERE, ids=[flags for _, flags, _ in EVERYWHERE])
def test_all_faces_refuse_in_the_same_words(options, flags, cause, tmp_path, monkeypatch, capsys):
    calls = [call for face, call in CALLS.items() if face != Face.PARTIAL_FIT]
    if options.keys() <= Classifier().get_params().keys():
        calls.append(lambda **given: Classifier(**given).fit(X, Y))
    (message,) = {refusal(call, options) for call in calls}
    assert cause in message
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"a": X[:, 0], "y": Y}).to_csv("t.csv", index=False)
    assert run(shlex.split(f"fit t.csv --target y {flags}")) == 2
    assert capsys.readouterr().err == f"error: {message}\n"


@pytest.mark.parametrize("face", [face for face in Face if face != Face.FIT])
def test_an_option_that_a_face_cannot_honour_is_never_ignored(face):
    examples = {
        "tol": 0.1, "passes": 2, "lower": 0, "exempt": [0], "interactions": [("a", "b")], "kernel": "rbf",
        "weight_kind": "frequency", "inference": "hc0", "method": SGD, "progress": True,
    }  # fmt: skip
    untaken = examples.keys() - taken_by(face)
    assert len(untaken) > 3
    for name in untaken:
        with pytest.raises(AttributeError if face == Face.PARTIAL_FIT else polyak.InputError) as caught:
            CALLS[face](**{name: examples[name]})
        assert name in str(caught.value.__cause__ or caught.value)


def test_a_default_that_is_spelt_out_is_no_request():
    defaults = {name: option.default for name, option in OPTIONS.items()}
    assert polyak.Online(**defaults | {"loss": "squared"}).update(X, Y).rows == 40
    assert len(polyak.path(X, Y, strengths=2, folds=None, **defaults).models) == 2


def test_the_table_names_only_options_that_exist():
    traits = {trait for these, those, *_ in CONFLICTS for trait in (*these, *those)}
    named = {trait.split("`")[1] if "`" in trait else trait.split("=")[0] for trait in traits if set(trait) & set("`=")}
    assert len(named) > 10 and named <= OPTIONS.keys()


@pytest.mark.parametrize(
    ("guess", "meant"), [("family", "loss"), ("alpha", "l2"), ("random_state", "seed"), ("fit_intercept", "intercept")]
)
def test_another_tools_name_is_answered_with_ours(guess, meant, capsys):
    for call in (*CALLS.values(), Classifier):
        with pytest.raises(TypeError, match=f"no option `{guess}`; did you mean '{meant}'"):
            call(**{guess: 1})
    assert run(["fit", "t.csv", f"--{guess.replace('_', '-')}", "1"]) == 2
    assert f"--{meant}" in capsys.readouterr().err


def test_signatures_and_help_list_what_each_face_takes():
    shown = {Face.FIT: polyak.fit, Face.PATH: polyak.path, Face.STREAM: polyak.Online, Face.GUARANTEE: polyak.guarantee}
    for face, function in shown.items():
        assert inspect.signature(function).parameters.keys() & OPTIONS.keys() == taken_by(face).keys()
        assert all(f"\n{name} (" in function.__doc__ for name in taken_by(face))
    assert OPTIONS.keys() - taken_by(Face.FIT).keys() == {"half_life"}
