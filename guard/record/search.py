"""Find the runs in a folder, even if parts of it are on a file system that has stalled."""

import errno
import os
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.record import directory
from fp8guard.record.summary import printable
from fp8guard.record.worker import Worker, run_all

PATIENCE_SECONDS = 1.5
_DEPTH = 2
_PARTS_OF_A_RUN = (directory.SIGNALS, directory.TENSORS, directory.INBOX, directory.DAEMON, "checkpoints")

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

    def __init__(self, path: Path, depth: int, *, in_run: bool = False) -> None:
        self.path, self._depth, self._in_run = path, depth, in_run
        self.written: Stamp | None = (0, 0, 0)  # None if it is no run
        self.children: dict[str, _Folder] = {}
        self.worker = Worker(self._examine, "fp8guard-search", quick=PATIENCE_SECONDS)

    def _examine(self) -> None:
        is_run = _may_be_run(self.path)
        self.written = stamp(self.path / directory.STATE) if is_run else None
        # A run's own folder may hold others, as the demo's does.
        names = _names_in(self.path) if not self._in_run and (is_run or self._depth < _DEPTH) else []
        known = {name: child for name, child in self.children.items() if child._in_run == is_run}
        self.children = {
            name: known.get(name) or _Folder(self.path / name, self._depth + 1, in_run=is_run)
            for name in names
            if not (is_run and name in _PARTS_OF_A_RUN)
        }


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
        """Those down to two levels below the root, and those directly in a run. The latest written first."""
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


def the_run(path: str | os.PathLike[str]) -> Path:
    """The run at `path`, or the only one in that folder, as in a trainer's output directory."""
    path = Path(path)
    runs = [] if directory.is_run(path) else sorted(Search(path).runs().values())
    if len(runs) > 1:
        named = ", ".join(map(str, runs[:3])) + ", ..." * (len(runs) > 3)
        raise GuardError(printable(f"{path} holds {len(runs)} runs. Name one of them: {named}"))
    return runs[0] if runs else path
