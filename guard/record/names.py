"""What a run is called, in every view."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from fp8guard.record.jsonfiles import Json

# The trainer integrations put every run in a folder of one of these names, under the trainer's own output.
_GENERIC = ("fp8guard", "_fp8guard")


def run_name(run_dir: str | os.PathLike[str], info: Json, place: str = "") -> str:
    """The name that `attach` was given, or else the run's `place` in a folder of runs, or its directory's."""
    if isinstance(given := info.get("name"), str) and given:
        return given
    path = Path(os.path.abspath(run_dir))
    if path.name not in _GENERIC:
        return place or path.name
    return "/".join(PurePosixPath(place).parts[:-1]) or path.parent.name or path.name


def distinct_names(runs: Mapping[str, tuple[str, float]]) -> dict[str, str]:
    """From each place's `(name, time of creation)`, a name that no other run of the folder has.

    The oldest keeps a shared name, so that a new run does not rename series that Prometheus already holds.
    """
    names: dict[str, str] = {}
    for place, (name, _) in sorted(runs.items(), key=lambda run: (run[1][1], run[0])):
        while name in names.values():
            name = f"{name} ({place})"
        names[place] = name
    return names
