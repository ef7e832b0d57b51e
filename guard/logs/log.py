"""Recognise what a path holds, and open it as a log."""

import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.incidents.reader import RunReader
from fp8guard.logs import files
from fp8guard.logs.choice import ColumnChoice, NoLoss
from fp8guard.logs.console import read_console
from fp8guard.logs.documents import NotJson, is_document, read_document
from fp8guard.logs.layouts import lay_out
from fp8guard.logs.names import Vocabulary
from fp8guard.logs.notes import FaultNotes, Note
from fp8guard.logs.order import in_order
from fp8guard.logs.points import Point, assemble
from fp8guard.logs.rows import Row, Spool
from fp8guard.logs.tables import find_table, read_table
from fp8guard.logs.tensorboard import is_events, read_events
from fp8guard.record import directory
from fp8guard.record.directory import is_run
from fp8guard.record.table import TensorName

_TITLE_LINES = 50
_LISTED = 10
_OPEN_NUMBER = re.compile(r"\d[.,eE+-]*\Z")
_RECORDS = (directory.JOURNAL, directory.STATE, directory.SESSION, directory.MANIFEST, directory.PRECISION)
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "a Parquet file",
    b":W&B": "W&B's own format",
}
_FORMATS = (
    "A log is a run directory, TensorBoard events, CSV, JSON, or text with a step and a loss on a line."
)


@dataclass
class Log:
    """An open log. Iterate it for its points."""

    format: str
    columns: dict[str, str]
    """The log's own name for each signal that it has."""
    points: Callable[[], Iterator[Point]]
    notes: list[str] = field(default_factory=list)
    """What the user should know about how it was read. Complete once the points have been iterated."""
    tensors: Sequence[TensorName] = ()

    def __iter__(self) -> Iterator[Point]:
        return self.points()


@contextlib.contextmanager
def open_log(
    source: str | os.PathLike[str], *, loss_column: str | None = None, signals: Iterable[str] = ()
) -> Iterator[Log]:
    """Open a log file, a run directory, a folder of TensorBoard events, or "-" for standard input.

    `signals` names further series to read, beside the usual ones. Raises GuardError if there is no training
    loss, or more than one.
    """
    path = Path(source)
    with contextlib.ExitStack() as stack:
        if is_run(path):
            yield _run_log(path, loss_column)
            return
        if path.name in _RECORDS and is_run(path.parent):  # a journal's `value` would pass for a loss
            raise GuardError(f"{path} is only a part of a run's record. Give its directory: {path.parent}")
        if source != "-" and not path.exists():
            raise GuardError(f"{path} does not exist. {_FORMATS}")
        if source == "-" or not (path.is_file() or path.is_dir()):  # a pipe can be read only once
            pipe = sys.stdin.buffer if source == "-" else stack.enter_context(path.open("rb"))
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "input")
            with path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        try:
            log = _file_log(path, Vocabulary(loss_column, signals), stack)
        except GuardError as error:
            raise GuardError(f"{source}: {error}") from None
        yield log


def _run_log(path: Path, loss_column: str | None) -> Log:
    reader = RunReader(path)
    columns = {name: name for name in reader.signal_names()}
    if loss_column is not None:
        if loss_column not in columns:
            raise GuardError(f"{path} has no signal {loss_column!r}. Choose one of: {', '.join(columns)}.")
        columns["loss"] = loss_column
    columns |= {name: name for name in reader.tensor_signal_names()}
    tensors, notes = reader.tensors(), reader.problems()

    def points() -> Iterator[Point]:
        total = detailed = 0
        for step, run, planes in reader.steps():
            if loss_column not in (None, "loss"):
                run.pop("loss", None)
                run.update({"loss": run[loss_column]} if loss_column in run else {})
            total, detailed = total + 1, detailed + bool(planes)
            yield Point(step, run, tensors=planes)
        if tensors and detailed < total:
            notes.append(f"Tensor signals are kept step by step for {detailed} of the {total} steps.")

    return Log("run directory", columns, points, notes, tensors)


def _event_files(folder: Path) -> list[Path]:
    found = [
        path for pattern in ("*", "*/*", "*/*/*") for path in sorted(folder.glob(pattern)) if path.is_file()
    ]
    events = []
    for path in found:
        with contextlib.suppress(OSError), path.open("rb") as file:
            events += [path] if is_events(file.read(64)) else []
    folders = list(dict.fromkeys(path.parent for path in events))
    if len(folders) == 1 or folder in folders:
        return [path for path in events if path.parent == folders[0]]
    choices = folders or [path.parent for path in found if is_run(path.parent)] or found
    listed = "".join(f"\n  {path}" for path in list(dict.fromkeys(choices))[:_LISTED])
    raise GuardError("this folder is not one run. " + (f"Give one of these:{listed}" if listed else _FORMATS))


def _is_json_lines(start: str) -> bool:
    first = [line.strip() for line in start.splitlines() if line.strip()][:2]
    return len(first) == 2 and first[0].startswith("{") and first[0].endswith("}")


def _lines(path: Path, note: Note) -> Iterator[str]:
    previous = last = ""
    for line in files.lines(path):
        yield line
        previous, last = last, line
    if len(last) < len(previous.rstrip()) and _OPEN_NUMBER.search(last[-8:]):
        note("The file stops in a short line, so its last number may be cut off.")


def _readings(path: Path, vocabulary: Vocabulary, note: Note) -> Iterator[tuple[str, Iterator[Row]]]:
    """The formats that the file may be in, likeliest first."""
    start = b"" if path.is_dir() else files.head(path)
    if path.is_dir() or is_events(start):
        paths = _event_files(path) if path.is_dir() else [path]
        yield "TensorBoard events", read_events(paths, vocabulary, note)
        return
    if kind := _FOREIGN.get(start[:4]):
        raise GuardError(f"this is {kind}. Export the metrics as CSV.")
    if not (text := files.text(path, 1 << 20)).strip():
        raise GuardError("the file is empty.")
    if is_document(text) and not _is_json_lines(text):
        yield "JSON", read_document(path, vocabulary, note)
    if table := find_table(_lines(path, note), vocabulary, _TITLE_LINES):
        yield "table", read_table(table, vocabulary, note)
    format_ = "JSON Lines" if _is_json_lines(text) else "console log"
    yield format_, read_console(_lines(path, note), vocabulary, note)
    if not table and (table := find_table(_lines(path, note), vocabulary, None)):
        yield "table", read_table(table, vocabulary, note)


def _file_log(path: Path, vocabulary: Vocabulary, stack: contextlib.ExitStack) -> Log:
    notes: list[str] = []
    failures: list[str] = []
    for format_, rows in _readings(path, vocabulary, notes.append):
        try:
            spool = stack.enter_context(contextlib.closing(Spool(rows)))
            return _chosen_log(format_, spool, ColumnChoice(spool, vocabulary), list(dict.fromkeys(notes)))
        except NotJson as error:
            notes[:] = [f"The file is not valid JSON ({error}), so it was read line by line."]
            continue
        except NoLoss as error:
            failures.append(" ".join([str(error), *notes]))
        notes.clear()
    failure = max(failures, key=len)
    if "--loss-column" not in failure:
        first = "".join(itertools.islice(filter(str.strip, files.lines(path)), 1)) if path.is_file() else ""
        begins = f" It begins {first.strip()[:120]!r}." if first.strip().isprintable() and first else ""
        failure += f"{begins} {_FORMATS} If the loss has another name, give it with --loss-column."
    raise GuardError(failure)


def _chosen_log(format_: str, spool: Spool, choice: ColumnChoice, notes: list[str]) -> Log:
    layouts, best = lay_out(choice, spool), choice.streams[0]
    columns = {"loss": ", ".join(dict.fromkeys(stream.name for stream in choice.streams))}
    if best.counter:
        columns["step"] = best.counter
    else:
        notes.append("The log has no step counter, so steps count its points from 0.")
    for layout, shape in zip(layouts, spool.shapes, strict=True):
        for signal, position, _ in layout.signals:
            columns.setdefault(signal, shape.names[position])
    notes += itertools.islice(choice.passed_over(), _LISTED)

    def points() -> Iterator[Point]:
        tally = FaultNotes()
        yield from assemble(in_order(spool, layouts, tally), tally)
        notes.extend([text for text in tally.notes() if text not in notes])

    return Log(format_, columns, points, notes)
