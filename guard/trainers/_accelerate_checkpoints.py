"""Where an Accelerator's checkpoints go, and how the guard has one saved or loaded while the loop runs."""

import os
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8guard.trainers.trainer_guard import TrainerGuard, read_state
from fp8guard.training.checkpoint.choice import is_spelt_out

WRITER = "accelerate"
_NUMBERED = re.compile(r"(\D*)(\d+)")


def automatic_folder(accelerator: Any) -> Path | None:
    automatic = accelerator.project_configuration.automatic_checkpoint_naming
    return Path(accelerator.project_dir, "checkpoints") if automatic else None


def latest(folder: Path, prefix: str = "checkpoint_") -> tuple[int, Path | None]:
    """The highest number after `prefix` in that folder, and its path."""
    named = ((_NUMBERED.fullmatch(path.name), path) for path in folder.glob("*"))
    return max(((int(m[2]), path) for m, path in named if m and m[1] == prefix), default=(-1, None))


def is_named(path: str | os.PathLike[str]) -> bool:
    """A script that looks for the latest folder by itself, or has only one, has not chosen it."""
    if (numbered := _NUMBERED.fullmatch(Path(path).name)) is None:
        return "best" in Path(path).name.lower()
    return is_spelt_out(path) or latest(Path(path).parent, numbered[1])[1] != Path(path)


def next_folder(accelerator: Any, guard: TrainerGuard) -> str | None:
    """Where the script would save now, and so would look on a restart. None if there is no telling."""
    known = guard.checkpoints.known
    if (folder := automatic_folder(accelerator)) is not None:
        # After a step back the counter may be behind, and Accelerate refuses to overwrite a folder.
        numbers = (_NUMBERED.fullmatch(each.name) for each in known if each.verdict == "bad")
        settings = accelerator.project_configuration
        settings.iteration = max([settings.iteration, *(int(m[2]) + 1 for m in numbers if m)])
        return str(folder / f"checkpoint_{settings.iteration}")
    if known and (numbered := _NUMBERED.fullmatch(known[0].name)) and int(numbered[2]) == known[0].step:
        return str(Path(known[0].path).with_name(f"{numbered[1]}{guard.steps:0{len(numbered[2])}}"))
    return None


def follow(accelerator: Any, guard: TrainerGuard, load_state: Callable[[str], None]) -> None:
    """`load_state` is the accelerator's own. Call again after a save, which shows how they are named."""

    def load(path: str) -> dict[str, Any] | None:
        # Counters, schedules and loaders follow the data, which does not go back.
        idle = types.SimpleNamespace(load_state_dict=lambda _: None)
        others = {
            "_schedulers": [],
            "_dataloaders": [],
            "_custom_objects": [idle] * len(accelerator._custom_objects),
        }
        before = {name: getattr(accelerator, name) for name in (*others, "step")}
        vars(accelerator).update(others)
        try:
            load_state(path)
        finally:
            vars(accelerator).update(before)
        return read_state(path)

    guard.checkpoints.writer = WRITER
    can_save = next_folder(accelerator, guard) is not None
    guard.checkpoints.follow(
        WRITER,
        save=(lambda: accelerator.save_state(next_folder(accelerator, guard))) if can_save else None,
        load=load,
    )
