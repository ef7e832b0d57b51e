"""How much memory this process can still take, within its container's limit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def _field(path: Path, name: str) -> int:
    return next(int(line.split()[1]) for line in path.read_text().splitlines() if line.split()[0] == name)


def _cgroups() -> Iterator[tuple[Path, str, str, str]]:
    """Slurm and Kubernetes set their limit somewhere between our own group and the root."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:
                yield _CGROUP / level, "memory.max", "memory.current", "inactive_file"
            elif "memory" in controllers.split(","):
                files = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
                yield _CGROUP / "memory" / level, *files


def available() -> int | None:
    """Bytes, or None where the system does not say."""
    found = []
    unreadable = contextlib.suppress(OSError, ValueError, StopIteration)
    with unreadable:
        found.append(1024 * _field(Path("/proc/meminfo"), "MemAvailable:"))
        for folder, limit, used, cache in _cgroups():
            with unreadable:
                free = int((folder / limit).read_text()) - int((folder / used).read_text())
                found.append(free + _field(folder / "memory.stat", cache))
    return min(found, default=None)


def describe(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
