"""A lock that one process holds on a folder, and that ends with that process.

Whoever can open a file can lock it, so only those who may write the folder can open this one. Other readers
go by the trainer's heartbeat.
"""

import contextlib
import errno
import fcntl
import os
import socket
from pathlib import Path

import filelock

from fp8guard.errors import GuardError
from fp8guard.record import directory
from fp8guard.record.jsonfiles import read_json
from fp8guard.record.summary import printable

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockedError(GuardError):
    """Another live process holds the lock."""


class Lock:
    def __init__(self, path: Path, patience: float = 0.5) -> None:
        self._path, writers = path, path.parent.stat().st_mode & 0o222
        mode = writers | writers << 1
        # A soft lock would outlive a killed job, and keep out its restart on another host.
        self._lock = filelock.FileLock(path, mode=mode, thread_local=False, fallback_to_soft=False)
        try:
            self._lock.acquire(patience)  # `is_locked` holds it for an instant
        except filelock.Timeout:
            raise LockedError(printable(_describe_holder(path))) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            path.touch(mode)  # it keeps nobody out, but `intact` and readers look for it
        self._file = path.stat()

    def intact(self) -> bool:
        """False once the folder has been deleted or moved from under the lock."""
        try:
            return os.path.samestat(self._file, self._path.stat())
        except OSError:
            return False

    def release(self) -> None:
        if self._lock.is_locked and self.intact():
            with contextlib.suppress(OSError):  # left behind, it would fail a reader's copy of the folder
                self._path.unlink()
        self._lock.release()


def _describe_holder(path: Path) -> str:
    holder, folder = read_json(path.with_name(directory.SESSION)) or {}, path.parent
    host, pid = holder.get("host", "an unknown host"), holder.get("pid", "unknown")
    if (host, pid) == (socket.gethostname(), os.getpid()):
        return (
            f"{folder} is in use by another guard in this process. "
            "Call close() on that guard, or choose another run_dir."
        )
    return (
        f"{folder} is in use by another job (pid {pid} on {host}). Stop that job, or choose another run_dir. "
        f"If it has ended, delete {path.name} there."
    )


def is_locked(path: Path) -> bool | None:
    """Whether a live process holds the lock, or None if this reader cannot tell. It writes nothing."""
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
