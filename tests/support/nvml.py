"""A small fake libnvidia-ml, for the real binding to load.

    fake = build_fake_nvml(tmp_path)     # two GPUs, GPU-fake-0 and GPU-fake-1
    subprocess.Popen(..., env=fake.env)  # the library is found only by a new process
    fake.set(1, temperature=91, throttle=0x20, lost=1)

A reading set to None answers NotSupported. `xid` is the code of the errors, and `xids` how many there were.
`lost` is 1 for GpuIsLost, or the code of another error that every call returns.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

READINGS = {
    "temperature": 61,
    "power": 350_000,
    "power_limit": 700_000,
    "energy": 9_000_000,
    "used": 20 * 2**30,
    "total": 80 * 2**30,
    "utilization": 97,
    "throttle": 0,
    "corrected": 0,
    "uncorrected": 0,
    "remapped": 0,
    "remap_pending": 0,
    "recovery_action": 0,
    "xid": 0,
    "xids": 0,
    "lost": 0,
}


class FakeNvml:
    def __init__(self, folder):
        self._folder = folder
        self.env = {**os.environ, "LD_LIBRARY_PATH": str(folder), "FAKE_NVML": str(folder)}
        for gpu in range(2):
            self.set(gpu, **READINGS)

    @property
    def held(self):
        """Whether a process has NVML open."""
        return (self._folder / "held").exists()

    def set(self, gpu, **readings):
        for name, value in readings.items():
            draft = self._folder / "draft"
            draft.write_text("" if value is None else str(value))
            draft.replace(self._folder / f"{gpu}.{name}")


def build_fake_nvml(folder, *, old_driver=False):
    """`old_driver` leaves out the calls that newer drivers added."""
    if not shutil.which("cc"):
        (pytest.fail if os.environ.get("FP8GUARD_CI") == "1" else pytest.skip)("needs a C compiler")
    folder = Path(folder, "nvml")
    folder.mkdir(parents=True)
    source = Path(__file__).with_name("fake_nvml.c")
    flags = ["-DOLD_DRIVER"] if old_driver else []
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return FakeNvml(folder)
