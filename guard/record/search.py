"""Find the runs in a folder, even if parts of it are on a file system that has stalled."""

import errno
import os
from pathlib import Path

from fp8guard.record import directory
from fp8guard.record.worker import Worker, run_all

PATIENCE_SECONDS = 1.5
_DEPTH = 2

Stamp = tuple[int, int, int]


def stamp(path: Path) -> Stamp:
    """(modification time, size, inode), which changes whenever the file does."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0, 0
    return stat.st_mtime_ns, stat.st_size, stat.st_ino


def no_answer(path: Path) -> str:
    return f"cannot read {path}: the file system does not answer. Check its mount."


class _Folder:
    """What was last learnt of a folder. One that has never answered counts as a run, so that it shows."""

    def __init__(self, path: Path, depth: int) -> None:
        self.path, self._depth = path, depth
        self.written: Stamp | None = (0, 0, 0)  # None if it is no run
        self.children: dict[str, _Folder] = {}
        self.worker = Worker(self._examine, "fp8guard-search", quick=PATIENCE_SECONDS)

    def _examine(self) -> None:
        if _may_be_run(self.path):
            self.written, self.children = stamp(self.path / directory.STATE), {}
            return
        names = _names_in(self.path) if self._depth < _DEPTH else []
        known = self.children
        self.children = {
            name: known.get(name) or _Folder(self.path / name, self._depth + 1) for name in names
        }
        self.written = None


def _may_be_run(path: Path) -> bool:
    try:
        os.lstat(path / directory.MANIFEST)
    except OSError as error:  # a broken mount must not make a run vanish in silence
        return error.errno in (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)
    return True


def _names_in(path: Path) -> list[str]:
    try:
        with os.scandir(path) as entries:
            # A link is not followed here, since its target may be what has stalled.
            return sorted(entry.name for entry in entries if entry.is_symlink() or entry.is_dir())
    except OSError:
        return []


class Search:
    """Keep one and ask it again: a stalled folder then costs one thread and one wait in all."""

    def __init__(self, root: Path) -> None:
        self._root = _Folder(root, 0)
        self.folders = 0
        """How many the last search examined."""

    def runs(self) -> dict[str, Path]:
        """The root if it is a run, or else the runs one or two levels below it, the latest written first."""
        root, level, found, self.folders = self._root.path, [self._root], [], 0
        while level:
            run_all([folder.worker for folder in level], PATIENCE_SECONDS)
            self.folders += len(level)
            found += [(written, folder.path) for folder in level if (written := folder.written)]
            level = [child for folder in level for child in folder.children.values()]
        return {
            Path(os.path.abspath(root)).name if path == root else path.relative_to(root).as_posix(): path
            for _, path in sorted(found, reverse=True)
        }
