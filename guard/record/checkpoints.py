"""The record of a run's checkpoints, the trainer's and the guard's, each with its verdict.

`checkpoints.json` holds the newest ones and all that a restart must know, so its size is bounded. Older ones
are appended to `checkpoints.jsonl`, which is read only to list them or to find one by name.
"""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pydantic

from fp8guard.record.jsonfiles import LineFollower, read_json, write_json

RECORD, ARCHIVE = "checkpoints.json", "checkpoints.jsonl"
GUARD = "guard"  # the writer of the guard's own checkpoints
RECENT = 16
_GOOD_ONES = 4  # of each writer stay in the record, however old: a run that keeps failing goes back so far
_FILES, _LEAST_BYTES, _SAMPLE_BYTES = 8, 1024, 4096


@dataclass
class Checkpoint:
    path: str  # absolute, though it is stored relative to the run directory
    writer: str
    step: int  # as its writer counts
    lineage: str
    time: float
    origin: int  # the guard's step that its weights date from
    position: dict[str, Any]  # the guard's `Position` at the save
    verdict: Literal["good", "suspect", "bad"] = "suspect"
    reason: str = "no healthy steps have followed it yet"
    complete: bool = True
    passed: bool = False  # healthy steps have followed it, whatever the loss was
    loss: float | None = None  # of the steps that followed it
    spared: bool = False  # its writer's rotation wanted it gone
    files: dict[str, tuple[int, str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def condemn(self, reason: str) -> None:
        if self.verdict != "bad":
            self.verdict, self.reason = "bad", reason

    def condition(self) -> Literal["whole", "missing", "half-written", "foreign"]:
        """A `foreign` one has been replaced by a job that kept no record."""
        if not self.exists:
            return "missing"
        now = {name: _sample(Path(self.path, name)) for name in self.files}
        if not self.complete or any(
            now[name][0] < size - _LEAST_BYTES for name, (size, _) in self.files.items()
        ):
            return "half-written"
        return "whole" if now == self.files else "foreign"


@dataclass
class Trouble:
    """Steps on which the numbers were wrong. Each range is of data, and excludes its end."""

    steps: tuple[int, int]
    batches: tuple[int, int] | None = None  # where the guard follows the loader


@dataclass
class CheckpointRecord:
    run_dir: Path
    checkpoints: list[Checkpoint] = field(default_factory=list)  # in the order of saving
    lineage: str | None = None  # of the last job. Steps of trouble and blame mean nothing in another one.
    had_sound: bool = False  # some checkpoint of this run has not been bad
    doubted: bool = False  # a rule has objected to the loss since the newest good one, with no explanation
    fell_back_to: int | None = None  # the origin that the last divergence sent the run back to
    trouble: Trouble | None = None  # still open, so that a job which finds it knows that the last one failed
    failed_at: int = 0  # the furthest step of data at which a job has failed
    failures: int = 0  # jobs that have failed there
    began: str | None = None  # the name of the checkpoint that the last job began from
    began_in: dict[str, Any] = field(default_factory=dict)  # which launch
    from_step: int | None = None  # the last `--from-step` that was obeyed
    blamed_steps: list[tuple[int, int]] = field(default_factory=list)
    blamed_batches: list[tuple[int, int]] = field(default_factory=list)
    stopped: str | None = None  # why
    stopped_in: dict[str, Any] = field(default_factory=dict)  # which launch

    @classmethod
    def read(cls, run_dir: str | os.PathLike[str]) -> "CheckpointRecord":
        """An absent or damaged file gives an empty record."""
        root = Path(os.path.realpath(os.path.expanduser(run_dir)))
        try:
            record = _RECORD.validate_python({**(read_json(root / RECORD) or {}), "run_dir": root})
        except (OSError, ValueError):
            return cls(root)
        record.checkpoints = [record._located(each) for each in record.checkpoints]
        return record

    def _located(self, stored: Checkpoint) -> Checkpoint:
        return dataclasses.replace(stored, path=os.path.normpath(self.run_dir / stored.path))

    def stored(self, checkpoint: Checkpoint) -> Checkpoint:
        """As it is written, so that the run's folders can be moved together."""
        return dataclasses.replace(checkpoint, path=os.path.relpath(checkpoint.path, self.run_dir))

    def content(self) -> dict[str, Any]:
        written = dataclasses.replace(self, checkpoints=list(map(self.stored, self.checkpoints)))
        return {name: value for name, value in dataclasses.asdict(written).items() if name != "run_dir"}

    def write(self) -> None:
        write_json(self.run_dir / RECORD, self.content(), durable=True)

    def add_unrecorded(self, folders: Iterable[Path] | None = None) -> None:
        """Of these or all of the guard's own: those from an earlier release, or whose record was lost."""
        folders = self.run_dir.glob("checkpoints/[0-9]*-step-*[0-9]") if folders is None else folders
        unknown = [path for path in map(os.path.realpath, folders) if self.find(path) is None]
        archived = {each.path for each in self._archived()} if unknown else set()
        for path in sorted(set(unknown) - archived):
            with contextlib.suppress(OSError, KeyError):
                facts = read_json(manifest := Path(path, "manifest.json")) or {}
                step, saved_at = facts["step"], manifest.stat().st_mtime
                position = {"step": step, "loss": None}
                found = Checkpoint(path, GUARD, step, facts["lineage"], saved_at, facts["origin"], position)
                found.passed = facts.get("trusted", True)
                if found.passed:
                    found.verdict, found.reason = "good", "it was trusted when it was saved"
                self.checkpoints.append(found)
                self.had_sound = True
        self.checkpoints.sort(key=lambda each: each.time)

    def begin_anew(self) -> None:
        """Another run has begun in the same directory. The checkpoints keep their verdicts."""
        self.blamed_steps, self.blamed_batches = [], []
        self.trouble = self.fell_back_to = None
        self.failures, self.had_sound, self.doubted = 0, False, False

    def find(self, path: str | os.PathLike[str]) -> Checkpoint | None:
        real = os.path.realpath(path)
        return next((each for each in self.checkpoints if each.path == real), None)

    def newest_first(self, writer: str | None = None, lineage: str | None = None) -> list[Checkpoint]:
        """Those of one lineage, by default the latest. Of two copies of one state, the first saved leads."""
        own = [each for each in self.checkpoints if writer in (None, each.writer)]
        lineage = own[-1].lineage if own and lineage is None else lineage
        own = [each for each in own if each.lineage == lineage]
        return sorted(own, key=lambda each: -each.position["step"])

    def newest_good(self, writer: str | None = None, lineage: str | None = None) -> Checkpoint | None:
        good = (each for each in self.newest_first(writer, lineage) if each.verdict == "good")
        return next((each for each in good if each.exists), None)

    def retire(self) -> list[Checkpoint]:
        """Take out and return those that belong in the archive."""
        stay = self.checkpoints[-RECENT:] + [each for each in self.checkpoints if each.spared]
        for writer in {each.writer for each in self.checkpoints}:
            stay += [each for each in self.newest_first(writer) if each.verdict == "good"][:_GOOD_ONES]
        staying = set(map(id, stay))
        old = [each for each in self.checkpoints if id(each) not in staying]
        self.checkpoints = [each for each in self.checkpoints if id(each) in staying]
        return old

    def listed(self) -> list[Checkpoint]:
        """All that are still on disk, oldest first."""
        found = {each.path: each for each in (*self._archived(), *self.checkpoints)}
        return sorted((each for each in found.values() if each.exists), key=lambda each: each.time)

    def _archived(self) -> Iterable[Checkpoint]:
        with contextlib.suppress(OSError):
            for line in LineFollower(self.run_dir / ARCHIVE).read():
                with contextlib.suppress(ValueError):
                    yield self._located(_CHECKPOINT.validate_python(line))


_RECORD, _CHECKPOINT = pydantic.TypeAdapter(CheckpointRecord), pydantic.TypeAdapter(Checkpoint)


def fingerprint(checkpoint: str) -> dict[str, tuple[int, str]]:
    """Enough of its largest files to tell it from another, at a cost that does not grow with their size.

    Small files are left out, since trainers remove their markers after a save. So is the guard's state,
    which a resume can do without.
    """
    root, sizes = Path(checkpoint), {}
    with contextlib.suppress(OSError):
        for path in root.iterdir() if root.is_dir() else [root]:
            if (
                path.is_file()
                and not path.name.startswith("fp8guard")
                and (size := path.stat().st_size) >= _LEAST_BYTES
            ):
                sizes[os.path.relpath(path, root)] = size
    return {name: _sample(root / name) for name in sorted(sizes, key=lambda name: -sizes[name])[:_FILES]}


def _sample(path: Path) -> tuple[int, str]:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return size, hashlib.sha256(os.pread(file.fileno(), _SAMPLE_BYTES, size // 2)).hexdigest()[:16]
    except OSError:
        return -1, ""
