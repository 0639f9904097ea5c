"""One run of `polyak learn`. Signals and the clock are looked at only between batches, so a save is always whole."""

import csv
import math
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from polyak.api.online import Online
from polyak.api.options import Options
from polyak.cli.output import tell
from polyak.cli.tables import CsvWriter, is_parquet, prediction_table
from polyak.errors import InputError
from polyak.features.kept import Kept, kept_columns
from polyak.features.load import reading_for
from polyak.io.ahead import read_in_thread
from polyak.io.batch import Batch
from polyak.io.files.ledger import Claims, Mark, Unread, cut_back, refuse_rewritten, unread_rows
from polyak.io.files.paths import expand
from polyak.io.reading import answering, listing

_REPORT_SECONDS = 10  # the longest wait for the next line of progress, which otherwise comes when the rows double


class Schedule(NamedTuple):
    """Where and when to save."""

    path: Path | None
    seconds: float
    rows: int | None


class Answers(NamedTuple):
    path: Path | None  # None is standard output
    keep: list[str]


@dataclass
class LearningRun:
    learner: Online
    options: Options  # the columns that have roles, and the layout of the files
    schedule: Schedule
    answers: Answers | None
    shows_progress: bool

    def __post_init__(self) -> None:
        try:
            self._ledger = msgspec.convert(self.learner.bookmarks.get("files", {}), dict[str, Mark])
            self._logs = msgspec.convert(self.learner.bookmarks.get("logs", {}), dict[str, int])
        except msgspec.ValidationError as error:
            raise InputError(f"{self.schedule.path} is damaged: {error}") from None
        self._writer: CsvWriter | None = None
        self._read = self._unsaved = self._reported = 0  # counts of this run's rows
        self._save_by, self._report_by, self._sums = math.inf, 0.0, self.learner.loss_sums
        notes, self._dropped_before = self._notes_and_dropped()
        self._told = set(notes)

    def over(self, files: list[str]) -> int:
        """Learn until the rows end or a signal comes, save, and return the exit status."""
        paths, notes = expand(files)
        claims = Claims(paths, self._ledger)
        places, self._ledger = list(map(claims.place, paths)), dict(claims.ledger)
        keep = self.answers.keep if self.answers else []
        reading = Kept(None, keep).reading(reading_for(self.options.roles))
        reading = replace(reading, drop=set(reading.drop) - answering(keep, reading.drop), prompt=True)
        for path, (name, mark) in zip(paths, places, strict=True):
            old = self._ledger.get(name, mark)
            if mark.rows < old.rows and not claims.is_held_by_another(old.log, name):  # as it is after a rotation
                refuse_rewritten(path, reading, old)
        replaced = [old for name, mark in places if (old := self._ledger.get(name, mark)).log != mark.log and old.rows]
        self._ledger |= {f"{old.log} {old.digest}": old for old in replaced}  # they may yet come back under other names
        self._ledger |= {name: mark for name, mark in places if mark.rows}  # before another file takes an old name
        claims.ledger |= self._ledger
        self._tell_once(notes)
        with ExitStack() as stack:
            signals = stack.enter_context(_noted_signals())
            if self.answers:
                self._writer = self._open_answers(self.answers, all(name for name, _ in places), stack)
            unread = unread_rows(paths, reading, claims, self._targets, tell, self.answers is not None)
            parts = stack.enter_context(closing(read_in_thread(unread)))
            rest = None
            try:
                for part in parts:
                    rest = part or rest
                    self._tell_once(part.batch.notes if part else ())
                    while rest and rest.batch.frame.height and not signals:
                        rest = self._learn_some(rest)
                        self._attend()
                    if signals:
                        break
                    self._attend()
            except (InputError, OSError):  # neither leaves the learner half changed
                if rest and rest.name and rest.mark.rows and self.schedule.path:
                    with suppress(InputError):  # the file itself may have gone, or be damaged
                        self._ledger[rest.name] = cut_back(rest)
                self._save(even_if_unchanged=bool(rest and rest.name))
                self._tell_once(self._notes_and_dropped()[0])  # which the next run will take for old ones
                raise
            self._save()
        self._report()
        notes, dropped = self._notes_and_dropped()
        self._tell_once(notes)
        if not self.answers and (dropped := dropped - self._dropped_before):
            tell(f"Rows left out for having no target: {dropped:,} of {self._read:,}.")
        if not (signals or self.learner.rows):
            raise InputError("no row had a target, so nothing was learnt" if self._read else "the data has no rows")
        return 128 + signals[0] if signals else 0

    def _notes_and_dropped(self) -> tuple[list[str], int]:
        return ((model := self.learner.model).notes, model.dropped) if self.learner.rows else ([], 0)

    @property
    def _targets(self) -> list[str]:
        """The columns that the target is made of."""
        if (formula := self.options.roles.formula) and formula.response:
            return list(formula.response.columns)
        if self.options.target or not self.learner.rows:
            return [self.options.target] if self.options.target else []
        model = self.learner.model
        call = getattr(model.encoding, "derived_target", None)
        return list(call.columns) if call else list(filter(None, [model.roles.get("target")]))

    def _learn_some(self, part: Unread) -> Unread:
        """Learn the rows up to the next save, and return the rest."""
        every = self.schedule.rows
        (batch, name, *_), rest = part.split(every - self._unsaved if every else part.batch.frame.height)
        for answers in batch.until_refused(self._learn):
            if name:
                self._ledger[name] = rest.mark
            if self._writer:
                self._writer.write(*answers)
        return rest

    def _learn(self, batch: Batch) -> tuple[Any, ...]:
        """Return the predictions and the columns that go beside them, if they are wanted."""
        options, learner, answers = self.options, self.learner, tuple[Any, ...]()
        roles = {"weights": options.weights, "offset": options.offset, "exposure": options.exposure}
        if not self.answers:
            learner.update(batch, options.target, **roles)
        else:
            kept = kept_columns(batch, self.answers.keep) if self.answers.keep else None
            margins = learner.predict_and_update(batch, options.target, **roles, margins=True)
            answers = prediction_table(learner.loss, learner.classes, margins), kept
        self._read, self._unsaved = self._read + batch.frame.height, self._unsaved + batch.frame.height
        self._save_by = min(self._save_by, time.monotonic() + self.schedule.seconds)
        return answers

    def _attend(self) -> None:
        now = time.monotonic()
        if now >= self._save_by or self._unsaved == self.schedule.rows:
            self._save()
        if self._read >= 2 * self._reported or now >= self._report_by:
            self._report()

    def _save(self, even_if_unchanged: bool = False) -> None:
        is_due, self._unsaved, self._save_by = self._unsaved or even_if_unchanged, 0, math.inf
        if is_due and self.schedule.path and self.learner.rows:
            if self._writer and self.answers and self.answers.path and self._writer.file.seekable():
                self._logs |= {str(self.answers.path.expanduser().resolve()): self._writer.file.tell()}
            self.learner.bookmarks |= {"files": msgspec.to_builtins(self._ledger), "logs": self._logs}
            self.learner.save(self.schedule.path)

    def _report(self) -> None:
        (weight, loss), (weight_before, loss_before) = self.learner.loss_sums, self._sums
        if self.shows_progress and self._read > self._reported:
            losses = f", progressive loss {loss / weight:.6g}" if weight > 0 else ""
            if weight > weight_before > 0:
                losses += f", and {(loss - loss_before) / (weight - weight_before):.6g} on the latest"
            tell(f"{self.learner.rows:,} rows{losses}")
        self._sums, self._reported, self._report_by = (weight, loss), self._read, time.monotonic() + _REPORT_SECONDS

    def _tell_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._told:
                self._told.add(note)
                tell(note)

    def _open_answers(self, answers: Answers, rows_come_again: bool, stack: ExitStack) -> CsvWriter:
        """A run that resumes adds to its file, once it has cut off the answers to rows that will come again."""
        if (path := answers.path) is None:
            return CsvWriter(sys.stdout.buffer)
        if is_parquet(path):
            raise InputError("--predictions are written as they are made, so their file must be CSV")
        path = path.expanduser()
        saved = self._logs.get(str(path.resolve())) if path.is_file() else None
        if saved:
            _check_kept(path, list(dict.fromkeys(answers.keep)))
        file: BinaryIO = stack.enter_context(path.open("wb" if saved is None else "r+b"))
        if saved is not None and file.seek(0, 2) > saved and rows_come_again:
            file.truncate(file.seek(saved))
        return CsvWriter(file, has_header=saved is not None and file.tell() > 0)


def _check_kept(path: Path, keep: list[str]) -> None:
    """Rows that are added to a file of predictions must fit its header."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = next(csv.reader(file), None)
    if header and not (header[: len(keep)] == keep and "".join(header[len(keep) :]).startswith("prediction")):
        raise InputError(f"{path} has the columns {listing(header)}: give the same --keep, or another --predictions")


@contextmanager
def _noted_signals() -> Iterator[list[int]]:
    """Yield a list to which SIGTERM and Ctrl-C add their numbers, in place of ending the process."""
    noted: list[int] = []
    wanted = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, _: noted.append(number)) for number in wanted}
    try:
        yield noted
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
