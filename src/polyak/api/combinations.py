"""The one table of what combines with what. Every face consults it, so all refuse the same things in the same words.

A call is described by its *traits*, such as "`kernel`", 'l2="auto"' or "a stream", which are also the words of the
refusal. What depends on the data, such as an exposure under the loss that was chosen, is refused once it is read.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from polyak.features.formula.algebra import Formula


class Face(StrEnum):
    """A way in to the library. The command line and the estimators' `fit` go through these."""

    FIT = "a fit"
    PATH = "a path"
    STREAM = "a stream"
    PARTIAL_FIT = "partial_fit"
    CONSTANTS = "the theorems' constants"
    GUARANTEE = "a guarantee"


class Conflict(NamedTuple):
    """None of `these` may be used with any of `those`, unless the call also has the trait `unless`."""

    these: Sequence[str]
    those: Sequence[str]
    reason: str
    unless: str = ""


STREAMS = (Face.STREAM, Face.PARTIAL_FIT)
THEOREMS = (Face.CONSTANTS, Face.GUARANTEE)
ALL_ROWS = (Face.FIT, Face.PATH, *THEOREMS)  # the faces that can read the rows again

_AUTO = ('l1="auto"', 'l2="auto"')
_LASSO, _NAMED_METHOD, _KERNEL = "an `l1` penalty", "a textbook `method` by name", ["`kernel`"]
_METHOD_OBJECT = "a textbook `method`"
_STEPWISE = "a stream or a textbook `method`"
_SCALING = ['inference="random_scaling"']
_PRIORS = ("`smooth`", "s() or re()")
_ABSORBING = ["a formula with |"]
_BARE_START = "a `start` that is no model"

CONFLICTS = (
    Conflict(_AUTO[:1], _AUTO[1:], "only one penalty is cross-validated, so give the other a number"),
    Conflict(["`checkpoint`"], ["`passes`"], "the default method cannot resume a set number exactly", "`method`"),
    Conflict(['device="cuda"'], ["a linear model"], "only kernel models run on a GPU"),
    Conflict(["`interactions`"], ["`formula`"], "write each pair in the formula, as a:b"),
    Conflict(["`validation`"], _KERNEL, "a kernel's settings are chosen on the rows of the fit"),
    Conflict(["`validation`"], _ABSORBING, "other rows may lack the absorbed levels; write re(g) to predict them"),
    # Error bars
    Conflict(["inference=None", 'inference="classical"', *_SCALING], ["`cluster`"], "clusters need robust error bars"),
    Conflict(['inference="cr1"'], ["independent rows"], "it needs `cluster`"),
    Conflict(["`class_weight`"], ['inference="classical"'], 'the weights break its model; use inference="robust"'),
    Conflict(['weight_kind="frequency"'], _SCALING, "random scaling sees each row as one draw"),
    Conflict(["`start`", "`passes` above 1"], _SCALING, "random scaling holds only if no row is reused"),
    # Smooths
    Conflict(["intercept=False"], ["`smooth`"], "its terms have a mean of zero, and leave the level to the intercept"),
    Conflict(
        ["`formula`", "`interactions`"], ["`smooth`"], "it writes the formula itself; edit `model.formula` instead"
    ),
    Conflict([_LASSO, "`l2`", "`exempt`", "`lower`", "`upper`"], _PRIORS, "such terms bring their own penalty"),
    Conflict(
        ["`method`", "`passes`", "`checkpoint`", *_SCALING], _PRIORS, "their smoothness is chosen by the default method"
    ),
    Conflict(
        [*_KERNEL, Face.PATH, *THEOREMS], _PRIORS, "their smoothness is chosen only in a fit with no other penalty"
    ),
    # Absorbed effects
    Conflict(
        [_LASSO, *_AUTO, "`lower`", "`upper`"], _ABSORBING, "the other columns may have only a ridge that is given"
    ),
    Conflict(
        ["`method`", "`passes`", "`checkpoint`", *_SCALING], _ABSORBING, "only the default method eliminates levels"
    ),
    Conflict([*_KERNEL, Face.PATH, *THEOREMS, *STREAMS], _ABSORBING, "write C(g) for a column for each level"),
    Conflict(["intercept=False"], _ABSORBING, "absorbed effects hold an intercept"),
    Conflict(["`hash_bits`"], _ABSORBING, "levels that collide would share one effect, which biases the coefficients"),
    Conflict(["text()"], _ABSORBING, "words are too many to stand beside absorbed levels"),
    # Kernels
    Conflict([_LASSO, "`exempt`", "`lower`", "`upper`"], _KERNEL, "only linear models have a coefficient to act on"),
    Conflict(["`start`", "`checkpoint`", "`client`"], _KERNEL, "it is for linear models"),
    Conflict(["`inference`", "`weight_kind`", "`cluster`"], _KERNEL, "a kernel model has no error bars"),
    Conflict(["`l2` by column"], _KERNEL, "its ridge is one number"),
    Conflict(["l2=0"], _KERNEL, "the ridge must be positive unless the method is sgd", _STEPWISE),
    # Faces
    Conflict(_AUTO, [Face.PATH], "it varies one penalty, and the other must be a number"),
    Conflict([_LASSO, "`lower`", "`upper`"], THEOREMS, "the theorems assume plain gradient steps"),
    Conflict(_KERNEL, THEOREMS, "the bounds are for linear models"),
    Conflict(["`start`"], THEOREMS, "the bounds are for a run that starts at zero"),
    Conflict(["`tol`"], THEOREMS, "a run that stops when it has converged takes a random number of steps"),
    Conflict(['method="diagonal"'], ALL_ROWS, "it is for streams"),
    Conflict([*_AUTO, "`l1` by column", "`l2` by column"], STREAMS, "a penalty must be one number there"),
    Conflict([_NAMED_METHOD], STREAMS, "give auto, diagonal or an object such as SGD(step=0.1)"),
    Conflict(["`half_life`"], [_METHOD_OBJECT], "its own step sets how fast it forgets"),
    Conflict([_BARE_START], STREAMS, "a stream weighs its start by the curvature that a model holds"),
    Conflict(['class_weight="balanced"'], STREAMS, "the classes' shares are not known in advance"),
    Conflict(['inference="hc0"', 'inference="classical"', *_SCALING], STREAMS, "its error bars are the robust ones"),
)


def conflict(given: Mapping[str, Any], face: Face) -> str | None:
    """Say why these options, which differ from their defaults, cannot be used together. Return None if they can."""
    traits = set(_traits(given, face))
    for these, those, reason, unless in CONFLICTS:
        if not (traits.isdisjoint(these) or traits.isdisjoint(those) or unless in traits):
            ours, theirs = (next(filter(traits.__contains__, side)) for side in (these, those))
            return f"{ours} cannot be used with {theirs}: {reason}"
    return None


def parsed(formula: str) -> "Formula":
    from polyak.features.formula.parse import parse

    return parse(formula)


def _traits(given: Mapping[str, Any], face: Face) -> Iterator[str]:
    yield face
    for name, value in given.items():
        yield f"{name}=None" if value is None else f"`{name}`"
        if isinstance(value, str):
            yield f'{name}="{value}"'
        elif isinstance(value, bool):
            yield f"{name}={value}"
        elif isinstance(value, Real):
            yield f"{name}={float(value):g}"
        elif value is not None and name in ("l1", "l2"):
            yield f"`{name}` by column"
    l1, method, passes = given.get("l1", 0), given.get("method", "auto"), given.get("passes")
    labels = [variable.label for variable in parsed(given["formula"]).stated] if "formula" in given else []
    derived = {
        "a linear model": "kernel" not in given,
        "independent rows": "cluster" not in given,
        _LASSO: not (isinstance(l1, Real) and l1 == 0),
        _NAMED_METHOD: isinstance(method, str) and method not in ("auto", "diagonal"),
        _METHOD_OBJECT: not isinstance(method, str),
        _STEPWISE: face in STREAMS or "method" in given,
        _PRIORS[1]: "formula" in given and any(variable.has_prior for variable in parsed(given["formula"]).stated),
        _ABSORBING[0]: any(label.startswith("|") for label in labels),
        "text()": any(label.startswith("text(") for label in labels),
        _BARE_START: "start" in given and not hasattr(given["start"], "theta"),
        "`passes` above 1": isinstance(passes, Real) and float(passes) > 1,
    }
    yield from (trait for trait, holds in derived.items() if holds)
