"""Continue a run from its newest trusted checkpoint."""

from typing import TYPE_CHECKING

from fp8guard.training import bookkeeping
from fp8guard.training.announcer import some
from fp8guard.training.parts import Parts

if TYPE_CHECKING:
    from fp8guard.training.checkpoints.fitting import Fitted


def resume(parts: Parts) -> int:
    """Collective. Returns the steps of data that the loaded state had consumed."""
    checkpoints = parts.checkpoints
    checkpoints.saver.wait()
    if (found := checkpoints.shelf.open_newest()) is None:
        if parts.options.run_dir is None:
            parts.announcer.warn(
                "guard.resume() finds nothing in a new run directory. Pass run_dir to attach"
            )
        return 0
    entry, fitted = found
    bookkeeping.check(fitted.books)
    with parts.ranks.together(f"load checkpoint {entry.name}"):
        fitted.prepare_optimizer()
        parts.state.restore(fitted.tensors, fitted.values)
        parts.optimization.load_schedule_state(fitted.values["schedule"])
    parts.optimization.zero_gradients()
    bookkeeping.load(parts, fitted.books)
    parts.checks.fp8_state_loaded()
    parts.reruns.randomness.begin_step(reruns_used=False)
    consumed = parts.rollbacks.progress.data_steps
    message = f"resumed from checkpoint {entry.name}, after {consumed} steps of data"
    parts.announcer.note("resume", message, checkpoint_step=entry.step, data_steps=consumed)
    parts.publish(checkpoint_step=entry.step)
    _report_gaps(parts, fitted)
    return consumed


def _report_gaps(parts: Parts, fitted: "Fitted") -> None:
    if fitted.unsaved:
        parts.announcer.alert(
            "resume-incomplete", f"the checkpoint holds no state for {some(fitted.unsaved)}"
        )
    if fitted.resharded:
        lost = "RNG and loader state" if parts.feed.in_use else "RNG state"
        copied = f"; {some(fitted.borrowed)} differed by rank and now repeat" if fitted.borrowed else ""
        parts.announcer.alert(
            "ranks-changed",
            f"the checkpoint was saved by {fitted.books['world_size']} ranks and is loaded by "
            f"{parts.ranks.size}, so each rank's {lost} cannot be restored{copied}",
        )
