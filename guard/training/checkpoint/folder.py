"""The `checkpoints` folder of a run: its names, manifests and checksums.

A checkpoint is written as `step-40.<token>.draft`, and one rename makes it `000007-step-40` once it is
both complete and trusted. The serial number orders them, since a resume turns the step counter back.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8guard.errors import GuardError
from fp8guard.record.jsonfiles import decode

FORMAT = 1
FOLDER, MANIFEST = "checkpoints", "manifest.json"
DRAFT, _REMOVED = ".draft", ".removed"
_PUBLISHED = re.compile(r"(\d+)-step-(\d+)")


class Damaged(GuardError):
    """A checkpoint is not as it was written."""


class Incompatible(GuardError):
    """A checkpoint belongs to another model, optimizer or layout."""


@dataclass(frozen=True)
class Entry:
    serial: int
    step: int  # the guard's step counter
    origin: int  # the step that its weights date from, which is earlier just after a rollback
    lineage: str  # shared by a run and those that resumed it

    @property
    def name(self) -> str:
        return f"{self.serial:06d}-step-{self.step}"


def published(folder: Path) -> list[tuple[int, str]]:
    """The serial number and name of each trusted checkpoint, newest first. There may be thousands."""
    try:
        matches = map(_PUBLISHED.fullmatch, os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)


def fingerprint(path: Path) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            size += len(block)
    return {"bytes": size, "sha256": digest.hexdigest()}


def _seal(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_manifest(checkpoint: Path, content: Mapping[str, Any]) -> None:
    content = {"format": FORMAT, **content}
    with (checkpoint / MANIFEST).open("w") as file:
        file.write(json.dumps({**content, "sha256": _seal(content)}, indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())
    _sync(checkpoint)


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        content = decode((checkpoint / MANIFEST).read_bytes()) or {}
    except OSError as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error.strerror}") from error
    if content.pop("sha256", None) != _seal(content):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if content["format"] > FORMAT:
        raise GuardError(
            f"{checkpoint} has the newer format {content['format']}, and this fp8guard knows format "
            f"{FORMAT}. Upgrade fp8guard to load it."
        )
    return content


def verify(checkpoint: Path, share: int = 0, of: int = 1) -> None:
    """Raise Damaged unless the files are as written. Ranks may each take a `share` of them."""
    for name, expected in sorted(read_manifest(checkpoint)["files"].items())[share::of]:
        try:
            found = fingerprint(checkpoint / name)
        except OSError as error:
            raise Damaged(f"{name} cannot be read: {error.strerror}") from error
        if found["bytes"] != expected["bytes"]:
            raise Damaged(f"{name} has {found['bytes']} bytes, not {expected['bytes']}")
        if found != expected:
            raise Damaged(f"{name} does not match its checksum")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # some network file systems cannot sync a directory
    finally:
        os.close(descriptor)


def publish(draft: Path, entry: Entry) -> None:
    draft.rename(draft.with_name(entry.name))
    _sync(draft.parent)


def remove(paths: Iterable[Path]) -> None:
    """Each loses its name first, so that a kill half-way leaves nothing that looks like a checkpoint."""
    for path in paths:
        try:
            doomed = path.rename(path.with_suffix(_REMOVED))
        except OSError:
            continue
        shutil.rmtree(doomed, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """What a killed job had not finished, or not yet trusted."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if "step-" in name and name.endswith((DRAFT, _REMOVED)):
                shutil.rmtree(folder / name, ignore_errors=True)
