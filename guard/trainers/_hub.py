"""Keep a run directory, with its host names and optimizer state, out of what Trainer pushes to the Hub."""

from pathlib import Path
from typing import Any

from fp8guard.errors import GuardError
from fp8guard.record import directory
from fp8guard.trainers import settings
from fp8guard.trainers.patches import Patches


def default_run_dir(output_dir: str) -> str | None:
    """Trainer pushes nothing that begins with an underscore."""
    return settings.run_dir_under(output_dir) and str(Path(output_dir, "_fp8guard"))


def refuse_to_push(trainer: Any, run_dir: Any) -> None:
    """If a push would include a run directory. This outlasts the guard, since pushing comes later."""
    output_dir = Path(trainer.args.output_dir).resolve()
    own = Path(run_dir).expanduser().resolve()

    def check(*, starting: bool) -> None:
        for folder in (own, *output_dir.glob("*")):  # an earlier run may have left its own
            hidden = not folder.is_relative_to(output_dir) or str(folder.relative_to(output_dir))[0] == "_"
            if not hidden and ((starting and folder == own) or directory.is_run(folder)):
                raise GuardError(
                    f"Pushing {output_dir} to the Hub would publish the run directory {folder}, with its "
                    "host names and optimizer state. Put it outside output_dir, or begin its name with an "
                    "underscore."
                )

    def push(original: Any, *args: Any, **kwargs: Any) -> Any:
        check(starting=False)
        return original(*args, **kwargs)

    if trainer.args.push_to_hub:
        check(starting=True)
    Patches().wrap(trainer, "push_to_hub", push)
