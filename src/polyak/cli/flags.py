"""The flags that several commands take, declared once. `translate` turns them into the library's options."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Files = Annotated[
    list[str],
    Argument(metavar="FILE...", help="CSV, TSV, Parquet, Arrow or LIBSVM: files, patterns, folders, or - for a pipe."),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file from `polyak fit --output`.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="The most threads to use; all cores by default.")]
ShowProgress = Annotated[
    bool | None, Option("--progress/--no-progress", help="A bar on standard error; by default, on a terminal.")
]

# name: (type, what to call its value, help). A flag that is not given is left to the library's default.
Flags = Mapping[str, tuple[Any, str, str]]
_MANY = list[str]

COLUMNS: Flags = {
    "target": (str, "COLUMN", "The column to predict."),
    "drop": (_MANY, "COLUMNS", "Columns to leave out. Separate names with commas, or repeat the flag."),
    "categorical": (_MANY, "COLUMNS", "Columns to read as categories, even if they hold numbers."),
    "numeric": (_MANY, "COLUMNS", "Columns to read as numbers, with any other text as missing."),
    "interactions": (_MANY, "A:B", "Pairs of columns whose products to add."),
    "hash_bits": (int, "BITS", "Hash each category into at most 2^BITS columns."),
    "weights": (str, "COLUMN", "A weight for each row."),
    "offset": (str, "COLUMN", "Added to each row's margin."),
    "exposure": (str, "COLUMN", "Multiplies each row's mean, under a log link."),
}
LOSS_SETTINGS: Flags = {
    "level": (float, "NUMBER", "For the quantile loss: from 0 to 1, and 0.5 by default."),
    "delta": (float, "NUMBER", "For the Huber loss: where it turns linear; by default from the residuals' spread."),
    "power": (float, "NUMBER", "For the Tweedie loss: from 1 to 2, and 1.5 by default."),
    "loss_epsilon": (float, "NUMBER", "For ridged_logistic: the added curvature, 0.01 by default."),
}
OBJECTIVE: Flags = {
    "loss": (
        str,
        "NAME",
        "squared, logistic, softmax, poisson, gamma, tweedie, huber, quantile, hinge, squared_hinge or "
        "ridged_logistic; by default chosen from the target.",
    ),
    **LOSS_SETTINGS,
    "l2": (_MANY, "PENALTY", "The ridge: a number, auto, or COLUMN=NUMBER for some columns."),
    "l1": (_MANY, "PENALTY", "The lasso, in the same forms."),
    "exempt": (_MANY, "COLUMNS", "Columns that no penalty touches."),
    "lower": (_MANY, "BOUND", "The least value of every coefficient, or COLUMN=NUMBER for some."),
    "upper": (_MANY, "BOUND", "The greatest value, in the same forms."),
    "intercept": (bool, "", "Fit an intercept, as by default."),
    "class_weight": (_MANY, "WEIGHTS", "balanced, or LABEL=NUMBER."),
}
ERROR_BARS: Flags = {
    "inference": (str, "KIND", "robust, hc0, classical, random_scaling or none; robust where it is valid."),
    "weight_kind": (str, "KIND", "sampling, or frequency if a weight counts identical rows."),
    "cluster": (str, "COLUMN", "Groups of rows whose errors are related."),
}
METHOD_SETTINGS: Flags = {
    "step": (str, "C", "C in the step size C·t^-decay, or auto."),
    "decay": (float, "ALPHA", "From 0 to 1."),
    "batch": (int, "N", "Rows in a mini-batch."),
    "radius": (float, "NUMBER", "Project each iterate on the ball of this radius."),
    "sampling": (str, "KIND", "replacement, shuffle, order or importance."),
    "average": (bool, "", "Return the mean of the iterates."),
    "average_from": (int, "N", "Leave earlier iterates out of the mean."),
    "average_power": (float, "Q", "Weight the k-th iterate by k^Q."),
    "precondition": (bool, "", "Take the steps on whitened columns."),
    "implicit": (bool, "", "For sgd: the implicit step, which cannot blow up."),
    "momentum": (float, "NUMBER", "For momentum: from 0 to 1."),
    "epsilon": (float, "NUMBER", "For adagrad: added to the divisor."),
}
METHOD: Flags = {
    "method": (str, "NAME", "auto, sgd, momentum, gradient_averaging, adagrad, sag or saga."),
    **METHOD_SETTINGS,
    "passes": (int, "N", "The most reads of the data."),
    "start": (Path, "MODEL", "A model with the same columns to start from."),
    "checkpoint": (Path, "FILE", "Keep the run's state here. The same command then resumes if it was stopped."),
}
KERNEL_SETTINGS: Flags = {
    "bandwidth": (str, "NUMBER", "The kernel's length scale, or auto."),
    "smoothness": (float, "NUMBER", "For matern: 0.5, 1.5 or 2.5."),
    "degree": (int, "N", "For polynomial."),
    "constant": (float, "NUMBER", "For polynomial."),
    "scaling": (str, "KIND", "Of the columns: auto, standard or none."),
    "centres": (str, "N", "How many rows serve as centres: a number, all or auto."),
    "features": (int, "N", "Use this many random features in place of centres."),
    "components": (str, "N", "Project on this many principal components first: a number, none or auto."),
    "memory": (float, "BYTES", "What the fit may hold besides the data, such as 2e9."),
}
KERNEL: Flags = {
    "kernel": (str, "NAME", "rbf, laplacian, matern, polynomial or linear, for a model that is not linear."),
    **KERNEL_SETTINGS,
    "device": (str, "NAME", "cpu or cuda."),
}
RUN: Flags = {
    "tol": (float, "NUMBER", "Stop once (f - f*)/f* is at most this; 1e-6 or tighter by default."),
    "seed": (int, "N", "For every random choice."),
    "scheduler": (str, "ADDRESS", "A Dask scheduler, whose workers then read the files and hold the rows."),
}


def takes(sections: Mapping[str, Flags]) -> Callable[[Any], Any]:
    """Give a command these flags under these headings. It receives them in its `**flags`, as None if not given."""

    def extend(command: Any) -> Any:
        own = [entry for entry in inspect.signature(command).parameters.values() if entry.kind != entry.VAR_KEYWORD]
        shared = [_parameter(name, *flag, heading) for heading in sections for name, flag in sections[heading].items()]
        command.__signature__ = inspect.Signature([*own[:1], *shared, *own[1:]])
        command.__annotations__ = {entry.name: entry.annotation for entry in (*own, *shared)}
        return command

    return extend


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(name: str, kind: Any, metavar: str, meaning: str, heading: str) -> inspect.Parameter:
    flag = f"{spelt(name)}/--no-{name}" if kind is bool else spelt(name)
    option = Option(flag, metavar=metavar or None, help=meaning, rich_help_panel=heading)
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
