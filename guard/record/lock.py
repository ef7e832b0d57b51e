"""A lock that one process holds on a folder, and that ends with that process."""

import errno
import fcntl
import os
import socket
import time
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.record.jsonfiles import encode, read_json

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_held: set["Lock"] = set()


class LockedError(GuardError):
    """Another live process holds the lock."""


class Lock:
    """An exclusive `flock`. On a file system that has no locks, `enforced` is False."""

    def __init__(self, path: Path, patience: float = 0.5) -> None:
        self.enforced = True
        self._path = path
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        try:
            self._acquire(time.monotonic() + patience)
            os.ftruncate(self._fd, 0)
            os.write(self._fd, encode({"host": socket.gethostname(), "pid": os.getpid()}))
        except BaseException:
            self.release()
            raise

    def _acquire(self, deadline: float) -> None:
        while True:
            try:
                return fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise LockedError(self._describe_holder()) from None
                time.sleep(0.02)  # `is_locked` holds it for an instant
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                self.enforced = False
                return

    def _describe_holder(self) -> str:
        holder = read_json(self._path) or {}
        host, pid = holder.get("host", "an unknown host"), holder.get("pid", "unknown")
        if (host, pid) == (socket.gethostname(), os.getpid()):
            return (
                f"{self._path.parent} is in use by another guard in this process. "
                "Call close() on that guard, or choose another run_dir."
            )
        return (
            f"{self._path.parent} is in use by another job (pid {pid} on {host}). "
            "Stop that job, or choose another run_dir."
        )

    def intact(self) -> bool:
        """False once the folder has been deleted or moved from under the lock."""
        try:
            return os.path.samestat(os.fstat(self._fd), self._path.stat())
        except OSError:
            return False

    def release(self) -> None:
        if self in _held:
            try:
                # A child that was forked an instant ago may not have closed its copy yet.
                fcntl.flock(self._fd, fcntl.LOCK_UN)
            except OSError:
                self.enforced = False
            self._close()

    def _close(self) -> None:
        _held.discard(self)
        os.close(self._fd)
        self._fd = -1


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
