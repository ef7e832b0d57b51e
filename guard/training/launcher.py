"""What started this process: a person, or a launcher that restarts jobs by itself."""

import contextlib
import importlib
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

FROM_STEP = "FP8GUARD_FROM_STEP"
# The variables that name a job and count its restarts. NVIDIA's launcher sets torchrun's.
_COUNTED = {
    "slurm": ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    "torchrun": ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
}


def identity() -> dict[str, Any]:
    """Enough for a later process to know whether it is an automatic restart of this one."""
    found: dict[str, Any] = {"process": _process(os.getpid())}
    for launcher, (job, restarts) in _COUNTED.items():
        if job in os.environ:
            count = os.environ.get(restarts, "")
            found[launcher] = [os.environ[job], int(count) if count.isdigit() else 0]
    if "torchrun" in found:
        found["agent"] = _process(os.getppid())
    return found


def _process(pid: int) -> str:
    """With its start time, since containers give out the same numbers again."""
    started = ""
    with contextlib.suppress(OSError):
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{socket.gethostname()}:{pid}:{started}"


def is_restart_of(earlier: Mapping[str, Any]) -> bool:
    now = identity()
    if now["process"] == earlier.get("process"):
        return False
    # torchrun does not count a restart that another node has begun, but its agent stays the same.
    if "agent" in now and now["agent"] == earlier.get("agent"):
        return True
    pairs = ((now[name], earlier[name]) for name in _COUNTED if name in now and name in earlier)
    return any(job == then_job and count > then_count for (job, count), (then_job, then_count) in pairs)


def is_fault_tolerant() -> bool:
    return "FT_LAUNCHER_IPC_SOCKET" in os.environ


def ask_fault_tolerant_launcher(action: str, why: str, warn: Callable[[str], None]) -> None:
    """Send a `WorkloadAction` to NVIDIA's `ft_launcher`, if that has started this process."""
    if not is_fault_tolerant():
        return
    try:
        library = importlib.import_module("nvidia_resiliency_ext.fault_tolerance")
        # The trainer's own client holds the rank's one connection to its monitor. A request needs none.
        client = library.RankMonitorClient()
        client.rank_info = library.data.RankInfo.get_for_current_rank()
        client.send_workload_control_request(
            library.WorkloadControlRequest(library.WorkloadAction[action], f"fp8guard: {why}")
        )
    except Exception as error:
        warn(f"ft_launcher was not sent {action} ({type(error).__name__}: {error})")
