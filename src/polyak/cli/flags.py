"""The flags that several commands take. Those of the library's options follow from their declarations."""

from pathlib import Path
from typing import Any

from click import IntRange

from polyak.api.combinations import Face
from polyak.api.options import OPTIONS, taken_by
from polyak.cli.command import Flag, Flags

OUTPUT = ("--output", "-o")
_MANY = list[str]

# For each word that stands for a value: the type that Click reads, and how to write one. Any other is plain text.
_FORMS: dict[str, tuple[Any, str]] = {
    "": (bool, ""),
    "N": (int, ""),
    "NUMBER": (float, ""),
    "FILE": (Path, ""),
    "MODEL": (Path, ""),
    "A:B": (_MANY, ""),
    "WORDS": (_MANY, ""),
    "COLUMNS": (_MANY, ""),
    "PENALTY": (_MANY, "Give a number, auto, or COLUMN=NUMBER."),
    "BOUND": (_MANY, "Give a number, or COLUMN=NUMBER."),
    "WEIGHTS": (_MANY, "Give balanced, or LABEL=NUMBER."),
}
_ADJUSTED: dict[str, dict[str, Any]] = {
    "client": {"spellings": ("--scheduler",)},
    "threads": {"kind": IntRange(min=1)},  # it is used before the library checks it
}

FILES: Flags = {"files": Flag(_MANY, "FILE...", "Tables or LIBSVM data: files, patterns, folders, or - for a pipe.")}
MODEL_FILE: Flags = {"model_file": Flag(Path, "MODEL", "A file from `polyak fit --output`.")}
AS_JSON: Flags = {"as_json": Flag(bool, "", "Print one JSON object.", ("--json",))}

LOSS_SETTINGS: Flags = {
    "level": Flag(float, "NUMBER", "For the quantile loss: from 0 to 1, and 0.5 by default."),
    "delta": Flag(float, "NUMBER", "For the Huber loss: where it turns linear; by default from the residuals' spread."),
    "power": Flag(float, "NUMBER", "For the Tweedie loss: from 1 to 2, and 1.5 by default."),
    "loss_epsilon": Flag(float, "NUMBER", "For ridged_logistic: the added curvature, 0.01 by default."),
}
METHOD_SETTINGS: Flags = {
    "step": Flag(str, "C", "C in the step size C·t^-decay, or auto."),
    "decay": Flag(float, "ALPHA", "From 0 to 1."),
    "batch": Flag(int, "N", "Rows in a mini-batch."),
    "radius": Flag(float, "NUMBER", "Project each iterate on the ball of this radius."),
    "sampling": Flag(str, "KIND", "replacement, shuffle, order, importance or stratified."),
    "average": Flag(bool, "", "Return the mean of the iterates."),
    "average_from": Flag(int, "N", "Leave earlier iterates out of the mean."),
    "average_power": Flag(float, "Q", "Weight the k-th iterate by k^Q."),
    "include_newest": Flag(bool, "", "Average the iterates 1 to t, and not 0 to t - 1."),
    "precondition": Flag(bool, "", "Take the steps on whitened columns."),
    "implicit": Flag(bool, "", "For sgd: the implicit step, which cannot blow up."),
    "momentum": Flag(float, "NUMBER", "For momentum: from 0 to 1."),
    "epsilon": Flag(float, "NUMBER", "For adagrad: added to the divisor."),
}
KERNEL_SETTINGS: Flags = {
    "bandwidth": Flag(str, "NUMBER", "The kernel's length scale, or auto."),
    "smoothness": Flag(float, "NUMBER", "For matern: 0.5, 1.5 or 2.5."),
    "degree": Flag(int, "N", "For polynomial."),
    "constant": Flag(float, "NUMBER", "For polynomial."),
    "scaling": Flag(str, "KIND", "Of the columns: auto, standard or none."),
    "centres": Flag(str, "N", "How many rows serve as centres: a number, all or auto."),
    "features": Flag(int, "N", "Use this many random features in place of centres."),
    "components": Flag(str, "N", "Project on this many principal components first: a number, none or auto."),
    "memory": Flag(float, "BYTES", "What the fit may hold besides the data, such as 2e9."),
}
_SETTINGS = {"loss": LOSS_SETTINGS, "method": METHOD_SETTINGS, "kernel": KERNEL_SETTINGS}


def flags_for(*names: str) -> Flags:
    """Make the flag of each of these options, followed by those of its settings."""
    flags: dict[str, Flag] = {}
    for name in names:
        option = OPTIONS[name]
        word = option.kind.word
        choices = f"Give {option.kind.expected.partition(', or an object')[0]}." if word == "NAME" else ""
        kind, form = _FORMS.get(word, (str, choices))
        flags[name] = Flag(kind, word, f"{option.help} {form}".strip())._replace(**_ADJUSTED.get(name, {}))
        flags |= _SETTINGS.get(name, {})
    return flags


def sections_for(face: Face) -> dict[str, Flags]:
    """Make the flags of all the options that a face takes, under their headings."""
    sections: dict[str, Flags] = {}
    for name, option in taken_by(face).items():
        sections[option.section] = {**sections.get(option.section, {}), **flags_for(name)}
    return sections


WHILE_READING = flags_for("threads", "progress")
