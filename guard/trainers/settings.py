"""Reconcile the user's options with what a trainer does itself."""

import os
from collections.abc import Mapping
from typing import Any

from fp8guard.rules import load_rules
from fp8guard.training.options import OptionError, Options


def checked(
    options: Mapping[str, Any], *, supplied: tuple[str, ...] = ("scheduler", "scaler")
) -> dict[str, Any]:
    """Fail at the user's own line, though the guard may start only with the training."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in supplied:
        if name in given:
            raise OptionError(f"The guard takes the {name} from the trainer. Leave out {name}=.")
    load_rules(Options.parse(given).rules)
    return given


def check_replay(replay: object) -> None:
    if not isinstance(replay, bool):
        raise OptionError(f"replay must be True or False, not {replay!r}.")


def clipped_once(options: Mapping[str, Any], trainers: float | None, setting: str) -> dict[str, Any]:
    """Both would scale by the norm from before clipping, and so clip twice."""
    ours = options.get("clip_grad_norm")
    if ours is None or not trainers:
        return dict(options)
    if ours != trainers:
        raise OptionError(
            f"clip_grad_norm is {ours}, but the trainer clips at {setting}={trainers}. "
            "Leave out clip_grad_norm: the guard sees the norm from before the trainer's clipping."
        )
    return {name: value for name, value in options.items() if name != "clip_grad_norm"}


def run_dir_under(folder: str | os.PathLike[str] | None) -> str | None:
    """Beside the trainer's own output, unless that is in an object store."""
    return None if folder is None or "://" in os.fspath(folder) else os.path.join(folder, "fp8guard")


def placed(options: Mapping[str, Any], run_dir: str | None, name: str | None = None) -> dict[str, Any]:
    """With the trainer's defaults. A folder that the user has chosen names the run, as in any loop."""
    if "run_dir" in options:
        return dict(options)
    return {"run_dir": run_dir, "name": name or None, **options}
