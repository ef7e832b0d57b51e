"""Keep the newest good checkpoint from Megatron's three ways to delete old ones."""

import functools
import inspect
import os
import shutil
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from fp8guard.trainers import _megatron_folders as folders
from fp8guard.trainers.patches import Patches, attributes
from fp8guard.training.checkpoint.trainer import TrainerCheckpoints

_CLEANUP, _DELETE = "cleanup_old_non_persistent_checkpoint", "_async_delete_checkpoint_impl"


class Rotation:
    """Megatron deletes in threads and forked processes, so what may go is settled before they start."""

    def __init__(self, patches: Patches, checkpointing: Any) -> None:
        self.checkpoints: TrainerCheckpoints | None = None
        self._patches, self._checkpointing = patches, checkpointing
        self._previous: list[str] = []
        self._kept_locals: list[int | None] = []
        self._cleanup_signature = inspect.signature(getattr(checkpointing, _CLEANUP))
        patches.wrap(checkpointing, _CLEANUP, self._clean_up)
        if hasattr(checkpointing, _DELETE):
            patches.wrap(checkpointing, _DELETE, self._delete_previous)
        elif not checkpointing.__name__.startswith("megatron.bridge"):  # 0.16 deletes in a local function
            patches.on_undo(functools.partial(setattr, checkpointing, "shutil", shutil))
            checkpointing.shutil = types.SimpleNamespace(**vars(shutil) | {"rmtree": self._remove_previous})

    def _removable(self, paths: list[str]) -> list[str]:
        assert self.checkpoints is not None
        return [path for path in self.checkpoints.removable(paths) if not folders.is_local(path)]

    def _clean_up(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """For non-persistent checkpoints, and for Bridge's `most_recent_k`."""
        if self.checkpoints is None or torch.distributed.get_rank():
            original(*args, **kwargs)
            return
        given = self._cleanup_signature.bind(*args, **kwargs).arguments
        wanted: list[Any] = []
        with attributes(self._checkpointing, shutil=types.SimpleNamespace(rmtree=wanted.append)):
            original(**given | {"do_async": False})
        paths = self._removable(list(map(str, wanted)))
        thread = threading.Thread(target=_remove, args=(paths,))
        thread.start() if given.get("do_async") else thread.run()

    def before_tracker_moves(self, config: Any, saving: str) -> None:
        """With `--save-retain-interval`, a save deletes the one before it unless that is a multiple.

        A non-persistent save takes that number from its own tracker, and so leaves the persistent one alone.
        """
        interval = getattr(config, "save_retain_interval", None)
        if interval and not torch.distributed.get_rank():
            step = folders.iteration_of(folders.tracked(os.path.dirname(saving)) or "") or 0
            unwanted = [folders.in_folder(config.save, step)] if step % interval else []
            self._previous = self._removable(unwanted)

    def _delete_previous(self, original: Callable[..., None], folder: str, step: int, *args: Any) -> None:
        if self.checkpoints is None:
            original(folder, step, *args)
            return
        for path in self._previous:
            original(os.path.dirname(path), folders.iteration_of(path), *args)

    def _remove_previous(self, path: str) -> None:
        _remove([path] if self.checkpoints is None else self._previous)

    def before_local_save(self, manager: Any) -> None:
        """Collective. Each rank deletes its own files, and only the first knows what is still on its disk."""
        assert self.checkpoints is not None
        own = [each.path for each in self.checkpoints.known if folders.is_local(each.path) and each.complete]
        kept = set(own) - set(self.checkpoints.removable(own)) if not torch.distributed.get_rank() else ()
        answer = [list(map(folders.iteration_of, kept))]
        torch.distributed.broadcast_object_list(answer, src=0)
        self._kept_locals = answer[0]
        if "_cleanup" not in vars(manager):
            self._patches.wrap(manager, "_cleanup", lambda _, newest: self._clean_up_locals(manager, newest))

    def _clean_up_locals(self, manager: Any, newest: int) -> None:
        for iteration in {each[0] for each in manager._my_ckpt_ids()}.difference(self._kept_locals):
            if iteration < newest:
                manager._cleanup_failed_save(iteration)  # its only way to delete a single iteration


def _remove(paths: list[str]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
