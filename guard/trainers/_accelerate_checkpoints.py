"""Follow an Accelerator's saves and loads, and have one done for the guard while the loop runs."""

import contextlib
import os
import re
import types
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from fp8guard.trainers._accelerate_run import Run
from fp8guard.trainers.patches import Patches, attributes
from fp8guard.trainers.trainer_guard import STATE_FILE, TrainerGuard, read_state
from fp8guard.training.checkpoint.choice import Choice, choose, is_spelt_out

if TYPE_CHECKING:
    from fp8guard.trainers._accelerate_runs import Runs

WRITER, _OTHERS_FILE = "accelerate", "fp8guard-models.pt"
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


class Checkpoints:
    def __init__(self, accelerator: Any, runs: "Runs", patches: Patches) -> None:
        self._accelerator, self._runs, self._plain_load_state = accelerator, runs, accelerator.load_state
        patches.wrap(accelerator, "save_state", self._save_state)
        patches.wrap(accelerator, "load_state", self._load_state)

    @property
    def _listed(self) -> list[Run]:
        """Those that the accelerator's checkpoints are about."""
        prepared = set(self._accelerator._optimizers)
        return [run for run in self._runs.active if not prepared.isdisjoint(run.optimizers)]

    @property
    def only_guard(self) -> TrainerGuard | None:
        """A checkpoint of several models has no one verdict, and to load it would take them all back."""
        return runs[0].guard if len(runs := self._listed) == 1 else None

    def follow(self) -> None:
        """Call when a guard opens, and after a save or a load, which shows how they are named."""
        for guard in filter(None, (run.guard for run in self._runs.active)):
            guard.checkpoints.follow("")
        if (only := self.only_guard) is None:
            return
        only.checkpoints.writer, accelerator = WRITER, self._accelerator
        can_save = next_folder(accelerator, only) is not None
        save = (lambda: accelerator.save_state(next_folder(accelerator, only))) if can_save else None
        only.checkpoints.follow(WRITER, save=save, load=self._load_now)

    def _load_now(self, path: str) -> dict[str, Any] | None:
        """Counters, schedules and loaders follow the data, which does not go back."""
        own = self._accelerator
        idle = [types.SimpleNamespace(load_state_dict=lambda _: None)] * len(own._custom_objects)
        with attributes(own, _schedulers=[], _dataloaders=[], _custom_objects=idle, step=own.step):
            self._plain_load_state(path)
        return read_state(path)

    def _catch_up(self, *, together: bool) -> None:
        self._runs.end_steps()
        self._runs.discover()
        for guard in filter(None, (run.guard for run in self._listed)):
            guard.catch_up(together=together)

    def _save_state(
        self, original: Callable[..., Any], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Files of our own: `register_for_checkpointing` would make every earlier checkpoint fail to load."""
        accelerator = self._accelerator

        def save(_models: Any, _weights: Any, folder: str) -> None:
            states = [run.state if run.guard is None else run.guard.state_dict() for run in runs]
            places = [[i for i, o in enumerate(accelerator._optimizers) if o in r.optimizers] for r in runs]
            if states and states[0] is not None:
                accelerator.save(states[0], os.path.join(folder, STATE_FILE))
            if len(runs) > 1:
                accelerator.save({"places": places, "states": states[1:]}, os.path.join(folder, _OTHERS_FILE))

        self._catch_up(together=False)
        runs = self._listed
        with accelerator.register_save_state_pre_hook(save):
            guard = self.only_guard
            automatic = automatic_folder(accelerator)
            folder = next_folder(accelerator, guard) if guard and automatic else output_dir
            if guard is None or folder is None:
                return original(output_dir, *args, **kwargs)
            # Under DDP a script may save on its main process alone, so no rank may wait for another.
            with guard.checkpoints.saving(folder, guard.steps, together=False), guard.checkpoints.sparing():
                saved = original(output_dir, *args, **kwargs)
        self.follow()
        return saved

    def _choose(self, given: Any) -> Choice:
        automatic = automatic_folder(self._accelerator)
        path = latest(automatic)[1] if given is None and automatic else given
        if len(runs := self._listed) != 1:
            return Choice(None if path is None else os.fspath(path))
        options = runs[0].options or runs[0].given_in_project
        return choose(options, WRITER, path, named=given is not None and is_named(given))

    def _load_state(
        self, original: Callable[..., None], input_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        folders: list[str] = []
        self._catch_up(together=True)  # a rollback after the load would undo it
        choice = self._choose(input_dir)
        if choice.path is None and choice.messages:  # the run starts afresh
            if (guard := self._runs.open(self._listed[0])) is not None:
                guard.checkpoints.resumed(choice)
            return
        with self._accelerator.register_load_state_pre_hook(lambda _models, folder: folders.append(folder)):
            original(choice.path, *args, **kwargs)
        if not (runs := self._listed):
            return
        saved: dict[str, Any] = {"places": [], "states": []}
        with contextlib.suppress(Exception):  # with no such file, or a damaged one, the others start afresh
            saved = torch.load(Path(folders[0], _OTHERS_FILE), map_location="cpu", weights_only=True)
        prepared = self._accelerator._optimizers
        parts = [[prepared[index] for index in place if index < len(prepared)] for place in saved["places"]]
        for part in filter(None, parts):
            self._runs.split(run := part[0]._fp8guard_run, run.sharing_models(part) or run.optimizers)
        first = parts[0][0]._fp8guard_run if parts and parts[0] else runs[0]
        if (guard := self._runs.open(first)) is not None:
            guard.load_from(folders[0])
            if guard is self.only_guard:
                guard.checkpoints.resumed(choice)
                self.follow()
        for part, state in zip(parts[1:], saved["states"], strict=True):
            if part and state is not None and (run := part[0]._fp8guard_run) is not first:
                self._runs.reopen(run, keep_state=False)
                if run.guard is None:
                    run.state = state
                else:
                    run.guard.load_state_dict(state)
