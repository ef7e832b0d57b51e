"""Keep a run directory, with its host names and optimizer state, out of what Trainer pushes to the Hub."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers.trainer

from fp8guard.record import directory
from fp8guard.trainers import settings
from fp8guard.trainers.patches import Patches


def default_run_dir(output_dir: str) -> str | None:
    """Trainer pushes nothing that begins with an underscore. A run begun without one goes on where it is."""
    earlier = settings.run_dir_under(output_dir)
    if earlier is None or directory.is_run(earlier):
        return earlier
    return str(Path(output_dir, "_fp8guard"))


def keep_out(trainer: Any, run_dir: Path) -> bool:
    """Whether the trainer would have pushed `run_dir`. This outlasts the guard: pushing comes later."""
    output_dir, run_dir = Path(trainer.args.output_dir).resolve(), run_dir.resolve()
    if not run_dir.is_relative_to(output_dir):
        return False
    inside = run_dir.relative_to(output_dir).as_posix()
    if inside.startswith("_"):
        return False
    patterns = [f"{glob.escape(inside)}/*"]
    if run_dir == output_dir:
        patterns = [pattern for name in _CONTENTS for pattern in (name, f"{name}/*")]

    def upload(original: Callable[..., Any], *args: Any, ignore_patterns: Any = None, **kwargs: Any) -> Any:
        return original(*args, ignore_patterns=[*(ignore_patterns or ()), *patterns], **kwargs)

    def push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        patches = Patches()

        def client(make: Callable[[], Any]) -> Any:
            patches.wrap(api := make(), "upload_folder", upload)
            return api

        if hasattr(transformers.trainer, "hf_api"):
            patches.wrap(transformers.trainer, "hf_api", client)
        else:  # before transformers 5
            patches.wrap(transformers.trainer, "upload_folder", upload)
        try:
            return original(*args, **kwargs)
        finally:
            patches.undo()

    for name in ("push_to_hub", "_push_from_checkpoint"):
        Patches().wrap(trainer, name, push)
    return True


_CONTENTS = (
    *(directory.MANIFEST, directory.SESSION, directory.STATE, directory.JOURNAL, directory.PRECISION),
    *(f"{directory.LOCK}*", directory.SIGNALS, directory.TENSORS, directory.INBOX, directory.DAEMON),
    *("checkpoints", "tensorboard", "report.html"),
)
