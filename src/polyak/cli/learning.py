"""`polyak learn`: predict and then learn each row of a pipe or of files, and go on where the last run stopped."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import FloatRange, IntRange

import polyak
from polyak.api.combinations import Face
from polyak.cli.command import Flag, Flags, command
from polyak.cli.flags import AS_JSON, OUTPUT, flags_for, sections_for
from polyak.cli.guards import check_outputs, prepare_to_read
from polyak.cli.output import show_json, show_table, tell
from polyak.errors import InputError

if TYPE_CHECKING:
    from polyak.api.online import Online

_ROLES = flags_for("target", "weights", "offset", "exposure")
_OF_ONE_RUN = flags_for("separator", "encoding", "header", "threads")  # these are not saved with the learner
_FILES: Flags = {"files": Flag(list[str], "FILE...", "CSV, JSON lines or other tables, in order, or - for a pipe.")}
_OBJECTIVE: Flags = {
    "loss": Flag(
        str, "NAME", "What to minimise, as for `polyak fit`. A stream cannot choose it, so a new one needs it."
    ),
    "l2": Flag(list[str], "NUMBER", "The ridge; none by default."),
    "l1": Flag(list[str], "NUMBER", "The lasso; none by default."),
    "classes": Flag(list[str], "WORDS", "Every label. Softmax needs them; two are learnt as they come."),
}
_RUN: Flags = {
    "output": Flag(Path, "MODEL", "Save here at intervals and when stopped. If it exists, go on from it.", OUTPUT),
    "save_seconds": Flag(FloatRange(min=0), "NUMBER", "Save once a row has gone unsaved this long; 60 by default."),
    "save_rows": Flag(IntRange(min=1), "N", "Also save whenever so many more rows have been read."),
    "predictions": Flag(str, "CSV", "Write each row's prediction, made before it was learnt, here or to - at once."),
    "keep": Flag(list[str], "COLUMNS", "Copy these columns of the input, such as an id, before the predictions."),
    "progress": Flag(bool, "", "Show the progressive loss on standard error, which is the default."),
}
_SAVE_SECONDS = 60.0

_STREAM = sections_for(Face.STREAM)
_SECTIONS = _STREAM | {"Columns": {**_ROLES, **_STREAM["Columns"]}, "Objective": {**_STREAM["Objective"], **_OBJECTIVE}}


@command({"Arguments": _FILES, **_SECTIONS, "Options": {**_RUN, **AS_JSON, **_OF_ONE_RUN}})
def learn(
    files: list[str],
    output: Path | None = None,
    save_seconds: float | None = None,
    save_rows: int | None = None,
    predictions: str | None = None,
    keep: list[str] | None = None,
    progress: bool | None = None,
    as_json: bool = False,
    **flags: Any,
) -> None:
    """Predict and then learn each row as it arrives.

    A row with no target is only predicted. Started again with the same --output, it goes on from the last save, and
    passes over the rows of files that it has already read.
    """
    prepare_to_read(flags.get("threads"))
    if not output and (save_seconds is not None or save_rows):
        raise InputError("--save-seconds and --save-rows need --output")
    if keep and not predictions:
        raise InputError("--keep needs --predictions")
    if predictions == "-" and as_json:
        raise InputError("--json and --predictions - would both write to standard output")
    log = None if predictions in (None, "-") else Path(str(predictions))
    check_outputs(files, output=output, predictions=log)
    check_outputs(filter(None, [flags.get("start")]), predictions=log)
    from polyak.api.options import Options
    from polyak.cli.learning_run import Answers, LearningRun, Schedule
    from polyak.cli.translate import fit_options, items
    from polyak.engine.threads import use_threads

    own = {name: flags.pop(name) for name in _OF_ONE_RUN if name in flags}
    learner = _learner(
        {name: str(value) if isinstance(value, Path) else value for name, value in flags.items()}, output
    )
    saved = learner.bookmarks["flags"]
    with fit_options(
        {name: saved[name] for name in (*_ROLES, "formula", "drop", "categorical") if name in saved}
    ) as given:
        options = Options.of(None, given | own)
    schedule = Schedule(output, _SAVE_SECONDS if save_seconds is None else save_seconds, save_rows)
    answers = None if predictions is None else Answers(log, items(keep or []))
    with use_threads(options.threads):
        status = LearningRun(learner, options, schedule, answers, progress is not False).over(files)
    result = {"rows": learner.rows, "progressive_loss": learner.progressive_loss}
    if as_json:
        show_json(result)
    elif predictions != "-":
        show_table(result.items())
    if status:
        raise SystemExit(status)


def _learner(flags: dict[str, Any], output: Path | None) -> "Online":
    """Go on from the output if it exists: exactly, unless the flags have changed or it holds only a model."""
    from polyak.model.statefile import read_state

    if not (output and output.expanduser().is_file() and output.expanduser().stat().st_size):
        return _new_learner(flags, flags.get("start"), {})
    earlier = polyak.Online.load(output) if "solver" in read_state(output) else None
    bookmarks = earlier.bookmarks if earlier else {}
    saved = bookmarks.get("flags") or ({"loss": earlier.loss.name} if earlier else {})
    changes = {name for name, value in flags.items() if saved.get(name) != value}
    is_itself = "start" in flags and Path(flags["start"]).expanduser().resolve() == output.expanduser().resolve()
    if "start" in changes and not is_itself:
        raise InputError(f"--output {output} exists and did not begin from that --start: remove it, or drop --start")
    if earlier and changes <= {*_ROLES, "start"}:
        tell(f"Resuming from {output}, after {earlier.rows:,} rows.")
        earlier.bookmarks["flags"] = saved | flags
        return earlier
    tell(f"Going on from the model in {output}, with these options.")
    return _new_learner(saved | flags, earlier or output, bookmarks)


def _new_learner(flags: dict[str, Any], start: Any, bookmarks: dict[str, Any]) -> "Online":
    from polyak.cli.translate import fit_options, items

    with fit_options({name: value for name, value in flags.items() if name not in (*_ROLES, "start")}) as options:
        classes = _labels(items(options.pop("classes"))) if "classes" in options else None
        learner = polyak.Online(classes=classes, start=start, **options)
    learner.bookmarks = bookmarks | {"flags": flags}
    return learner


def _labels(words: list[str]) -> list[Any]:
    """Read labels as a file's target would be read: as truths or numbers if all are, and otherwise as text."""
    from polyak.cli.translate import number_or_word

    if {word.lower() for word in words} <= {"true", "false"}:
        return [word.lower() == "true" for word in words]
    numbers = list(map(number_or_word, words))
    return numbers if all(isinstance(number, int | float) for number in numbers) else words
