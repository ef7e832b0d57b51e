"""A lock that one process holds on a folder, and that ends with that process.

Whoever can open a file can lock it, so there are two. Writers exclude each other on a private file, which
readers cannot open. The public file shows readers that a writer lives, and is the only one that release 0.1
knows. If a reader holds it, the writer puts a new file in its place.

Two cases need both files deleted by hand. A trainer of release 0.1 was killed on another host while a reader
holds the public file exclusively, which looks like a live job. Or the private file was made readable after a
kill, as by `chmod -R a+r`, and a reader holds it.
"""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import time
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.record import directory
from fp8guard.record.jsonfiles import Json, encode, read_json
from fp8guard.record.summary import printable

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_PRIVATE_MODE = 0o622  # the umask decides who else may write, and nobody else may read
_RETRY_SECONDS = 0.02
_HEARTBEAT_SECONDS = 1.5  # a live trainer replaces its state in this time
_held: set["Lock"] = set()


class LockedError(GuardError):
    """Another live process holds the lock."""


class Lock:
    """An exclusive `flock`. On a file system that has no locks, `enforced` is False."""

    def __init__(self, path: Path, patience: float = 0.5) -> None:
        self.enforced = True
        self._public, self._private = path, path.with_name(f"{path.name}.private")
        self._fds: dict[Path, int] = {}
        _held.add(self)
        try:
            if not self._acquire(self._private, os.O_WRONLY, _PRIVATE_MODE, patience):
                raise LockedError(self._describe_holder())
            with contextlib.suppress(OSError):  # a copy may have made it readable; only its owner can mend it
                private = self._fds[self._private]
                os.fchmod(private, os.fstat(private).st_mode & _PRIVATE_MODE)
            if not self._acquire(path, os.O_RDWR, 0o666, patience):
                if self._held_by_first_release():
                    raise LockedError(self._describe_holder())
                self._replace_public()
            os.ftruncate(self._fds[path], 0)
            holder = {"host": socket.gethostname(), "pid": os.getpid(), "private": True}
            os.write(self._fds[path], encode(holder))
        except BaseException:
            self.release()
            raise

    def _acquire(self, path: Path, access: int, mode: int, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while True:
            self._fds[path] = os.open(path, access | os.O_CREAT, mode)
            locked = self._lock(self._fds[path])
            if locked and (self._holds(path) or not self.enforced):  # its last holder may have removed it
                return True
            os.close(self._fds.pop(path))
            if time.monotonic() >= deadline:
                return False
            time.sleep(_RETRY_SECONDS)  # `is_locked` holds it for an instant

    def _lock(self, fd: int) -> bool:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self.enforced = False
        return True

    def _held_by_first_release(self) -> bool:
        """Whether the public file's holder may be a writer that knows no private file. In doubt it is."""
        if not is_locked(self._public):  # only shared locks, which no writer takes
            return False
        state_path = self._public.with_name(directory.STATE)
        holder, state = read_json(self._public) or {}, read_json(state_path) or {}
        closed = state.get("status") != "running" and all(
            state.get(name) == holder.get(name) for name in ("host", "pid")
        )
        if holder and not (holder.get("private") or closed or has_ended(holder)):
            return True
        # The file may not name its holder yet, and a container's pid means nothing outside it.
        time.sleep(_HEARTBEAT_SECONDS)
        return (read_json(state_path) or {}) != state

    def _replace_public(self) -> None:
        draft = self._public.with_name(f".{self._public.name}.new")
        draft.unlink(missing_ok=True)
        mode = stat.S_IMODE(self._public.stat().st_mode)
        fd = self._fds[self._public] = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._lock(fd)  # before any reader can open it
        os.fchmod(fd, mode)
        draft.replace(self._public)

    def _describe_holder(self) -> str:
        holder, folder = read_json(self._public) or {}, self._public.parent
        host, pid = holder.get("host", "an unknown host"), holder.get("pid", "unknown")
        if (host, pid) == (socket.gethostname(), os.getpid()):
            return printable(
                f"{folder} is in use by another guard in this process. "
                "Call close() on that guard, or choose another run_dir."
            )
        return printable(
            f"{folder} is in use by another job (pid {pid} on {host}). Stop that job, or choose another "
            f"run_dir. If it has ended, delete {self._public.name} and {self._private.name} there."
        )

    def _holds(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fds[path]), path.stat())
        except (KeyError, OSError):
            return False

    def intact(self) -> bool:
        """False once the folder has been deleted or moved from under the lock."""
        return self._holds(self._public)

    def release(self) -> None:
        if self not in _held:
            return
        if self._holds(self._private):
            with contextlib.suppress(OSError):  # left behind, it would fail a reader's copy of the folder
                self._private.unlink()
        for fd in reversed(self._fds.values()):
            # A child that was forked an instant ago may not have closed its copy yet.
            with contextlib.suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)
        self._close()

    def _close(self) -> None:
        _held.discard(self)
        while self._fds:
            os.close(self._fds.popitem()[1])


def has_ended(process: Json) -> bool:
    """Whether `host` is this one, and has no process `pid`."""
    pid = process.get("pid")
    if process.get("host") != socket.gethostname() or type(pid) is not int or not 0 < pid < 2**31:
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def is_locked(path: Path) -> bool | None:
    """Whether a live process holds the lock, or None where the file system cannot tell."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def _close_inherited() -> None:
    # A forked data-loader worker shares the lock, and would keep it after the trainer was killed.
    for lock in list(_held):
        lock._close()


os.register_at_fork(after_in_child=_close_inherited)
