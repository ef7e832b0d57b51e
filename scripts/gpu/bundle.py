"""Wheels for a machine without a network, and a folder from which it imports them and this checkout."""

import importlib.metadata
import platform
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MACHINES = ("x86_64", "aarch64")
_ALONE = (
    *("transformer_engine", "torchao", "einops", "packaging", "tqdm", "charset_normalizer", "plotly"),
    *("nvidia_ml_py", "prometheus_client"),
)
# The wheels to lend where the first of them is missing. They go together, since the machine's own
# typing_extensions, say, may be too old for our pydantic.
GROUPS = (
    ("pydantic", "pydantic_core", "annotated_types", "typing_inspection", "typing_extensions"),
    ("pytest", "pluggy", "iniconfig", "pygments"),
    *((name,) for name in _ALONE),
)
_COMPILED = "pydantic_core"


def prepare(bundle: Path) -> None:
    """Download the versions that the tests are developed with."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    pip += ["--constraint", str(ROOT / "requirements/pins.txt"), "--dest", str(bundle / "wheels")]
    shutil.rmtree(bundle / "wheels", ignore_errors=True)
    pure = [name for group in GROUPS for name in group if name != _COMPILED]
    subprocess.run([*pip, "--platform=any", *pure], check=True)
    for python in PYTHONS:
        for machine in MACHINES:
            target = [f"--python-version={python}", f"--platform=manylinux2014_{machine}"]
            subprocess.run([*pip, *target, _COMPILED], check=True)


def _installed(name: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=name))


def _wheel(bundle: Path, name: str) -> Path | None:
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for wheel in bundle.glob("wheels/*.whl"):
        project, *_, abi, machine = wheel.stem.lower().split("-")
        fits = machine == "any" or (abi == python and platform.machine() in machine)
        if project == name and fits:
            return wheel
    return None


def lend(bundle: Path, into: Path, groups: Sequence[Sequence[str]] = GROUPS) -> tuple[list[str], list[str]]:
    """Unpack what the machine lacks, so that a compiled TE of its own stays in use.

    Returns the names that were lent, and those that are still missing.
    """
    lent, missing = [], []
    for group in (group for group in groups if not _installed(group[0])):
        wheels = {name: _wheel(bundle, name) for name in group}
        if not all(wheels.values()):
            missing += [name for name, wheel in wheels.items() if wheel is None]
            continue
        for wheel in filter(None, wheels.values()):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(into)
        lent.append(group[0])
    return lent, missing


def link_checkout(into: Path) -> None:
    """Make this checkout importable as fp8guard."""
    package = into / "fp8guard"
    package.mkdir(parents=True)
    for entry in (*(ROOT / "guard").iterdir(), ROOT / "hooks", ROOT / "rules", ROOT / "dashboards"):
        (package / entry.name).symlink_to(entry)
