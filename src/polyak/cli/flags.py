"""The flags that several commands take, declared once. `translate` turns them into the library's options."""

from pathlib import Path

from click import IntRange

from polyak.cli.command import Flag, Flags

OUTPUT = ("--output", "-o")
_MANY = list[str]

FILES: Flags = {
    "files": Flag(_MANY, "FILE...", "CSV, TSV, Parquet, Arrow or LIBSVM: files, patterns, folders, or - for a pipe.")
}
MODEL_FILE: Flags = {"model_file": Flag(Path, "MODEL", "A file from `polyak fit --output`.")}
AS_JSON: Flags = {"as_json": Flag(bool, "", "Print one JSON object.", ("--json",))}
WHILE_READING: Flags = {
    "threads": Flag(IntRange(min=1), "N", "The most threads to use; all cores by default."),
    "progress": Flag(bool, "", "A bar on standard error; by default, on a terminal."),
}

# From here on, a flag that is not given is left to the library's default.
COLUMNS: Flags = {
    "target": Flag(str, "COLUMN", "The column to predict."),
    "drop": Flag(_MANY, "COLUMNS", "Columns to leave out. Separate names with commas, or repeat the flag."),
    "categorical": Flag(_MANY, "COLUMNS", "Columns to read as categories, even if they hold numbers."),
    "numeric": Flag(_MANY, "COLUMNS", "Columns to read as numbers, with any other text as missing."),
    "interactions": Flag(_MANY, "A:B", "Pairs of columns whose products to add."),
    "hash_bits": Flag(int, "BITS", "Hash each category into at most 2^BITS columns."),
    "missing": Flag(str, "KIND", "What to do with gaps in numbers: auto, drop, fill or error."),
    "separator": Flag(str, "CHARACTER", "What parts the fields of a text file."),
    "decimal": Flag(str, "CHARACTER", "The decimal mark: a point or a comma."),
    "encoding": Flag(str, "NAME", "The encoding of a text file; UTF-8 by default."),
    "header": Flag(bool, "", "Whether a text file's first line names the columns."),
    "na_values": Flag(_MANY, "WORDS", "The words that mean a gap."),
    "date_format": Flag(str, "FORMAT", "How dates are written, such as %d/%m/%Y."),
    "weights": Flag(str, "COLUMN", "A weight for each row."),
    "offset": Flag(str, "COLUMN", "Added to each row's margin."),
    "exposure": Flag(str, "COLUMN", "Multiplies each row's mean, under a log link."),
}
LOSS_SETTINGS: Flags = {
    "level": Flag(float, "NUMBER", "For the quantile loss: from 0 to 1, and 0.5 by default."),
    "delta": Flag(float, "NUMBER", "For the Huber loss: where it turns linear; by default from the residuals' spread."),
    "power": Flag(float, "NUMBER", "For the Tweedie loss: from 1 to 2, and 1.5 by default."),
    "loss_epsilon": Flag(float, "NUMBER", "For ridged_logistic: the added curvature, 0.01 by default."),
}
OBJECTIVE: Flags = {
    "loss": Flag(
        str,
        "NAME",
        "squared, logistic, softmax, poisson, gamma, tweedie, huber, quantile, hinge, squared_hinge or "
        "ridged_logistic; by default chosen from the target.",
    ),
    **LOSS_SETTINGS,
    "l2": Flag(_MANY, "PENALTY", "The ridge: a number, auto, or COLUMN=NUMBER for some columns."),
    "l1": Flag(_MANY, "PENALTY", "The lasso, in the same forms."),
    "exempt": Flag(_MANY, "COLUMNS", "Columns that no penalty touches."),
    "lower": Flag(_MANY, "BOUND", "The least value of every coefficient, or COLUMN=NUMBER for some."),
    "upper": Flag(_MANY, "BOUND", "The greatest value, in the same forms."),
    "intercept": Flag(bool, "", "Fit an intercept, as by default."),
    "class_weight": Flag(_MANY, "WEIGHTS", "balanced, or LABEL=NUMBER."),
}
ERROR_BARS: Flags = {
    "inference": Flag(str, "KIND", "robust, hc0, cr1, classical, random_scaling or none; robust where it is valid."),
    "weight_kind": Flag(str, "KIND", "sampling, or frequency if a weight counts identical rows."),
    "cluster": Flag(str, "COLUMN", "Groups of rows whose errors are related."),
}
METHOD_SETTINGS: Flags = {
    "step": Flag(str, "C", "C in the step size C·t^-decay, or auto."),
    "decay": Flag(float, "ALPHA", "From 0 to 1."),
    "batch": Flag(int, "N", "Rows in a mini-batch."),
    "radius": Flag(float, "NUMBER", "Project each iterate on the ball of this radius."),
    "sampling": Flag(str, "KIND", "replacement, shuffle, order or importance."),
    "average": Flag(bool, "", "Return the mean of the iterates."),
    "average_from": Flag(int, "N", "Leave earlier iterates out of the mean."),
    "average_power": Flag(float, "Q", "Weight the k-th iterate by k^Q."),
    "precondition": Flag(bool, "", "Take the steps on whitened columns."),
    "implicit": Flag(bool, "", "For sgd: the implicit step, which cannot blow up."),
    "momentum": Flag(float, "NUMBER", "For momentum: from 0 to 1."),
    "epsilon": Flag(float, "NUMBER", "For adagrad: added to the divisor."),
}
METHOD: Flags = {
    "method": Flag(str, "NAME", "auto, sgd, momentum, gradient_averaging, adagrad, sag or saga."),
    **METHOD_SETTINGS,
    "passes": Flag(int, "N", "The most reads of the data."),
    "start": Flag(Path, "MODEL", "A model with the same columns to start from."),
    "checkpoint": Flag(Path, "FILE", "Keep the run's state here. The same command then resumes if it was stopped."),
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
KERNEL: Flags = {
    "kernel": Flag(str, "NAME", "rbf, laplacian, matern, polynomial or linear, for a model that is not linear."),
    **KERNEL_SETTINGS,
    "device": Flag(str, "NAME", "cpu or cuda."),
}
RUN: Flags = {
    "tol": Flag(float, "NUMBER", "Stop once (f - f*)/f* is at most this; 1e-6 or tighter by default."),
    "seed": Flag(int, "N", "For every random choice."),
    "scheduler": Flag(str, "ADDRESS", "A Dask scheduler, whose workers then read the files and hold the rows."),
}
