"""Where Megatron-LM and Bridge keep their three kinds of checkpoint, and how to make them load one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8guard.trainers.patches import attributes, returning

_TRACKER = "latest_checkpointed_iteration.txt"
_NAME = re.compile(r"iter_(\d+)(_0_local\.pt)?")


def iteration_of(path: str) -> int | None:
    found = _NAME.fullmatch(os.path.basename(os.path.normpath(path)))
    return found and int(found[1])


def is_local(path: str) -> bool:
    return path.endswith("_local.pt")


def in_folder(folder: str, iteration: int) -> str:
    return os.path.join(folder, f"iter_{iteration:07d}")


def tracked(folder: str | None) -> str | None:
    """The checkpoint that the folder's tracker file names."""
    with contextlib.suppress(OSError, ValueError):  # it may also say "release"
        return folder and in_folder(folder, int(Path(folder, _TRACKER).read_text("utf-8")))
    return None


class Folders:
    """`config` is Megatron-LM's arguments or Bridge's `CheckpointConfig`, with the same fields."""

    def __init__(self, config: Any, context: dict[str, Any] | None) -> None:
        self._config = config
        self.local_manager = (context or {}).get("local_checkpoint_manager")
        self._kind = getattr(config, "non_persistent_ckpt_type", None)

    def _non_persistent(self, parent: str | None) -> str | None:
        given: str | None = self._config.non_persistent_global_ckpt_dir
        return given or (parent and os.path.join(parent, "non_persistent"))

    def _local(self, iteration: int) -> str:
        """Each rank has a file on its own node. The first rank's stands for them all."""
        assert self.local_manager is not None
        return str(self.local_manager.local_ckpt_dir.parent / "0" / f"iter_{iteration:07d}_0_local.pt")

    def for_save(self, iteration: int, *, non_persistent: bool) -> str:
        if non_persistent and self._kind == "local":
            return self._local(iteration)
        folder = self._non_persistent(self._config.save) if non_persistent else None
        return in_folder(folder or self._config.save, iteration)

    def named(self) -> str | None:
        folder = self._config.load
        if folder and iteration_of(folder) is not None:
            return str(folder)
        step = getattr(self._config, "ckpt_step", None)
        return in_folder(folder, step) if folder and step else None

    def latest(self) -> str | None:
        """Collective."""
        other = None
        if self._kind == "global":
            other = tracked(self._non_persistent(self._config.load))
        elif self.local_manager is not None and (iteration := self.local_manager.find_latest()) >= 0:
            other = self._local(iteration)
        found = filter(None, (other, tracked(self._config.load)))
        return max(found, key=lambda path: iteration_of(path) or 0, default=None)

    @contextlib.contextmanager
    def loading(self, path: str | None, checkpointing: Any) -> Iterator[None]:
        """Collective. Inside, `load_checkpoint` loads this one, or finds none."""
        fields: dict[str, Any] = {"load": None, "ckpt_step": None, "non_persistent_ckpt_type": None}
        with contextlib.ExitStack() as stack:
            if path is not None:
                step = iteration_of(path)
                fields["pretrained_checkpoint"] = None
                if is_local(path):
                    assert self.local_manager is not None
                    fields["non_persistent_ckpt_type"] = "local"
                    self.local_manager.find_latest()  # which also learns where each rank's copies are
                    self.local_manager.latest_iteration = step
                else:
                    fields |= {"load": os.path.dirname(os.path.normpath(path)), "ckpt_step": step}
                    # In the `torch` format, the masters come from the tracker's whatever `ckpt_step` says.
                    stack.enter_context(returning(checkpointing, read_metadata=(step, False)))
            if self.local_manager is not None:  # or it refuses to save until the run has passed its newest
                stack.callback(setattr, self.local_manager, "latest_iteration", -1)
            stack.enter_context(attributes(self._config, **fields))
            yield
