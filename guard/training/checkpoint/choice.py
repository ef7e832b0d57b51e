"""Which checkpoint a job begins from. Trainers load before there is a guard, so this needs none."""

import contextlib
import os
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from fp8guard.errors import GuardError, TrainingStopped
from fp8guard.record.checkpoints import Checkpoint, CheckpointRecord
from fp8guard.training import launcher
from fp8guard.training.console import Console

TRIES = 3  # restarts that may fail at one place
SAME_PLACE = 32  # steps


@dataclass
class Choice:
    path: str | None
    """What to load. None is a start from the beginning."""
    checkpoint: Checkpoint | None = None
    messages: list[str] = field(default_factory=list)
    failures: int = 0  # of jobs at the place where the last one failed, if it did
    condemned: list[str] = field(default_factory=list)  # the paths that those failures have made bad
    from_step: int | None = None

    @property
    def step(self) -> int | None:
        return None if self.checkpoint is None else self.checkpoint.step


def choose(
    options: Mapping[str, Any], writer: str, path: str | os.PathLike[str] | None, *, named: bool = False
) -> Choice:
    """Collective. `path` is what the trainer would load, and is `named` if the user has chosen it.

    `options` are those of `attach`. Raises TrainingStopped if the run is to stay stopped.
    """
    path = None if path is None else os.fspath(path)
    if options.get("run_dir") is None or "://" in (path or ""):
        return Choice(path)
    group = options.get("process_group")
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1
    answer: list[Any] = [None]
    if is_rank0 := not several or dist.get_rank(group) == 0:
        record, enforcing = CheckpointRecord.read(options["run_dir"]), options.get("mode") != "observe"
        try:
            admit(record)
            step = wanted_step(record)
            answer = [choose_from(record, writer, path, named=named, step=step, enforcing=enforcing)]
        except GuardError as error:
            answer = [error]
    if several:
        dist.broadcast_object_list(answer, 0 if group is None else dist.get_global_rank(group, 0), group)
    if isinstance(answer[0], GuardError):
        raise announced(answer[0], Console(is_rank0=is_rank0))
    choice: Choice = answer[0]
    return choice


def announced(error: GuardError, console: Console) -> GuardError:
    """Python prints nothing for an exception that sets the exit code."""
    if isinstance(error, TrainingStopped):
        console.say(str(error))
        launcher.ask_fault_tolerant_launcher("ShutdownWorkload", str(error), console.warn)
    return error


def admit(record: CheckpointRecord) -> None:
    """A stopped run stays so under an automatic restart. A person's launch goes on, with all its tries."""
    if record.stopped is None:
        return
    if launcher.is_restart_of(record.stopped_in):
        raise TrainingStopped(
            f"The run stays stopped, since this is an automatic restart. {record.stopped} "
            "To go on, launch the job anew."
        )
    record.stopped, record.trouble, record.failures = None, None, 0


def wanted_step(record: CheckpointRecord) -> int | None:
    """An automatic restart repeats the command line, and must not throw away the progress made since."""
    if (given := os.environ.get(launcher.FROM_STEP)) is None:
        return None
    obeyed = record.from_step == int(given) and launcher.is_restart_of(record.began_in)
    return None if obeyed else int(given)


def is_spelt_out(path: str | os.PathLike[str]) -> bool:
    """Whether the user has typed this name. Scripts also pass a path that they found by listing a folder."""
    name = os.path.basename(os.path.normpath(path))
    literals = (each for frame, _ in traceback.walk_stack(None) for each in frame.f_code.co_consts)
    texts = (each for each in (*sys.argv, *os.environ.values(), *literals) if isinstance(each, str))
    return any(os.path.basename(text.rstrip("/")).rpartition("=")[2] == name for text in texts)


def choose_from(
    record: CheckpointRecord, writer: str, path: str | None, *, named: bool, step: int | None, enforcing: bool
) -> Choice:
    if step is not None:
        return _of_step(record, writer, step)
    if path is None:
        return Choice(None)
    latest = record.find(path)
    if latest is None:
        latest = next((each for each in record.listed() if each.path == os.path.realpath(path)), None)
    if latest is None or latest.condition() == "foreign":
        why = "another job has written it" if record.checkpoints else f"{record.run_dir} has no record of it"
        return Choice(path, messages=[f"warning: {path} is loaded with no verdict, since {why}"])
    if named or not enforcing:
        return _as_given(path, latest)
    choice, known = Choice(path, latest), record.newest_first(writer)
    _count_failure(record, choice, known)
    # The trainer goes by the numbers in its names, so after a step back its latest may not be the newest.
    for each in (latest, *known):
        if each.path not in choice.condemned and _is_usable(each):
            if each is not latest:
                choice.path, choice.checkpoint = each.path, each
                choice.messages.append(
                    f"warning: resuming from {each.name} ({each.verdict}), since {_fault(latest, choice)}"
                )
            return choice
    if not record.had_sound and (latest.verdict == "bad" or not latest.complete):
        choice.path = choice.checkpoint = None
        choice.messages.append(f"warning: starting afresh, since {_fault(latest, choice)}, and none is older")
    else:
        choice.messages.append(f"warning: {_fault(latest, choice)}, but it is loaded: no other one is left")
    return choice


def _is_usable(checkpoint: Checkpoint) -> bool:
    return checkpoint.verdict != "bad" and checkpoint.condition() == "whole"


def _fault(checkpoint: Checkpoint, choice: Choice) -> str:
    if checkpoint.path in choice.condemned:
        return f"the run has failed again at the same place after {checkpoint.name}"
    if checkpoint.verdict == "bad":
        return f"{checkpoint.name} is bad: {checkpoint.reason}"
    return f"{checkpoint.name} is {checkpoint.condition()}"


def _as_given(path: str, checkpoint: Checkpoint) -> Choice:
    choice = Choice(path, checkpoint)
    if not _is_usable(checkpoint):
        choice.messages.append(f"warning: {_fault(checkpoint, choice)}. It is loaded as asked")
    return choice


def _of_step(record: CheckpointRecord, writer: str, step: int) -> Choice:
    own = [each for each in record.listed() if each.writer == writer]
    if not (found := [each for each in own if each.step == step]):
        raise GuardError(
            f"There is no checkpoint of step {step}. `fp8guard checkpoints {record.run_dir}` lists the "
            f"{len(own)} that there are."
        )
    best = max(found, key=lambda each: (_is_usable(each), each.time))
    choice = _as_given(best.path, best)
    choice.from_step = step
    return choice


def _count_failure(record: CheckpointRecord, choice: Choice, known: list[Checkpoint]) -> None:
    """A job has failed if it ended while its numbers were wrong. No other end counts."""
    if record.trouble is None:
        return
    place = record.trouble.steps[0]
    choice.failures = record.failures + 1 if place <= record.failed_at + SAME_PLACE else 1
    if choice.failures > TRIES:
        record.stopped = f"It has failed by step {max(place, record.failed_at)} again after {TRIES} restarts."
        record.stopped_in = launcher.identity()
        with contextlib.suppress(OSError):
            record.write()
        raise TrainingStopped(
            f"The run is stopped for good. {record.stopped} "
            f"`fp8guard explain {record.run_dir}` shows the evidence. To go on, launch the job anew."
        )
    began = next((each for each in known if each.name == record.began), None)
    if choice.failures > 1 and began is not None:
        has_elder = any(each.origin < began.origin and _is_usable(each) for each in known)
        first_bad = began.origin if has_elder else began.origin + 1
        choice.condemned = [each.path for each in known if each.origin >= first_bad]
