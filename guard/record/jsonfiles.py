"""Strict JSON in files that other processes read while they are being written."""

import dataclasses
import json
import math
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def jsonable(value: Any) -> Any:
    """Return `value` as data that strict JSON can hold. Non-finite numbers become "nan", "inf" or "-inf"."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, set | frozenset):
        return [jsonable(item) for item in sorted(value, key=str)]
    if dataclasses.is_dataclass(value):
        return {field.name: jsonable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return str(value)


def number(value: Any, default: float = math.nan) -> float:
    """Undo `jsonable` for one number. Anything else gives `default`."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return default


def encode(value: Any) -> bytes:
    return json.dumps(jsonable(value), allow_nan=False).encode() + b"\n"


def decode(text: bytes) -> Json | None:
    """Parse one JSON object, or return None if `text` is anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_json(path: Path) -> Json | None:
    """Return the object in a file, or None if the file is absent or holds no object."""
    try:
        return decode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None


def publish(path: Path, chunks: Iterable[bytes | memoryview], *, durable: bool = False) -> None:
    """Replace a file in one step. `durable` is for files that a power cut must not leave empty."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    publish(path, [encode(value)], durable=durable)


def remove_drafts(folder: Path) -> None:
    """Remove what a killed `publish` left. Only the folder's one writer may call this."""
    for draft in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        draft.unlink(missing_ok=True)


def append_lines(path: Path, lines: bytes) -> None:
    """Append whole lines or nothing, after removing a half-written last line."""
    with path.open("a+b", buffering=0) as file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = max(0, end - 4096)
            end = start + os.pread(file.fileno(), end - start, start).rfind(b"\n") + 1
            if end > start:
                break
        if end < size:
            if decode(os.pread(file.fileno(), size - end, end)) is None:
                file.truncate(end)
            else:  # only its line break was missing
                end, lines = size, b"\n" + lines
        try:
            while lines:
                lines = lines[file.write(lines) :]
        except OSError:
            file.truncate(end)
            raise


class LineFollower:
    """The objects in a growing JSON Lines file. Each `read` parses only new lines that contain `having`."""

    def __init__(self, path: Path, having: bytes = b"") -> None:
        self.damaged = 0
        self._path, self._having = path, having
        self._objects: list[Json] = []
        self._offset = 0
        self._last = b""

    def read(self) -> list[Json]:
        """Return every object so far. The list is the same one until the file changes."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last))
                if file.read(len(self._last)) != self._last:  # replaced, or cut short
                    self._forget()
                    file.seek(0)
                lines = file.read().split(b"\n")[:-1]
        except FileNotFoundError:
            self._forget()
            return self._objects
        if lines:
            parsed = [decode(line) for line in lines if self._having in line and line.strip()]
            self.damaged += parsed.count(None)
            self._objects = self._objects + [item for item in parsed if item is not None]
            self._offset += sum(map(len, lines)) + len(lines)
            self._last = lines[-1] + b"\n"
        return self._objects

    def _forget(self) -> None:
        self.damaged, self._objects, self._offset, self._last = 0, [], 0, b""
