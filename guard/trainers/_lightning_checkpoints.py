"""Follow Lightning's checkpoints through one `fit`: its resume, its saves and its rotation."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fp8guard.record.checkpoints import RECORD, CheckpointRecord
from fp8guard.trainers.patches import Patches
from fp8guard.trainers.trainer_guard import TrainerGuard
from fp8guard.training import launcher
from fp8guard.training.checkpoint.choice import Choice, choose, is_spelt_out, wanted_step

_WRITER = "lightning"
_LATEST = re.compile(r"last(-v?\d+)?\.\w+|hpc_ckpt_\d+\.ckpt")


class LightningCheckpoints:
    def __init__(self, trainer: Any, options: Callable[[], Mapping[str, Any]], state_key: str) -> None:
        """`state_key` is where a checkpoint holds the guard's state."""
        self._trainer, self._options, self._state_key = trainer, options, state_key
        self._choice = Choice(None)
        self._how: tuple[Any, ...] = ()  # the script's `weights_only`
        self.patches = Patches()
        self.patches.wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._restore)
        # Callbacks may save on an exception, and the strategy hears of it after them.
        self.patches.wrap(trainer.strategy, "on_exception", self._end)

    def _end(self, original: Callable[..., None], *args: Any) -> None:
        self.patches.undo()
        original(*args)

    def _restore(self, original: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        options, self._how = self._options(), args
        if self._trainer.is_global_zero and options["run_dir"] is not None:
            _inherit_record(Path(options["run_dir"]), path)
        self._choice = choose(options, _WRITER, path, named=path is not None and _is_named(os.fspath(path)))
        original(
            path if path is not None and self._choice.path == os.fspath(path) else self._choice.path,
            *args,
            **kwargs,
        )

    def follow(self, guard: TrainerGuard, catch_up: Callable[[], None]) -> None:
        """Once the guard has loaded its own state. `catch_up` judges a step that is still open."""
        trainer, checkpoints = self._trainer, guard.checkpoints

        def save(
            original: Callable[..., None], filepath: Any, weights_only: Any = None, *a: Any, **k: Any
        ) -> None:
            catch_up()
            if weights_only:  # no run can resume from it
                return original(filepath, weights_only, *a, **k)
            with checkpoints.saving(filepath, trainer.global_step):
                return original(filepath, weights_only, *a, **k)

        def remove(original: Callable[[Any], None], filepath: Any) -> None:
            for path in checkpoints.removable([filepath]):
                original(path)

        def save_now() -> None:
            for saver in savers:
                metrics = saver._monitor_candidates(trainer)
                if saver.monitor is None:  # the others rank their checkpoints by a metric that is not due
                    saver._save_topk_checkpoint(trainer, metrics)
                saver._save_last_checkpoint(trainer, metrics)
            if not checkpoints.is_saved:
                trainer.save_checkpoint(savers[0].format_checkpoint_name({}, f"step={trainer.global_step}"))

        self.patches.wrap(trainer, "save_checkpoint", save)
        self.patches.wrap(trainer.strategy, "remove_checkpoint", remove)
        savers = [
            each for each in trainer.checkpoint_callbacks if not getattr(each, "save_weights_only", True)
        ]
        checkpoints.follow(
            _WRITER, save=save_now if savers else None, load=self._load_now, saves_at_end=False
        )
        checkpoints.resumed(self._choice, trainer.global_step)

    def _load_now(self, path: str) -> dict[str, Any] | None:
        strategy = self._trainer.strategy
        saved = strategy.load_checkpoint(path, *self._how)
        if "current_model_state" in saved:  # `WeightAveraging` saves its average as the model
            saved["state_dict"] = saved["current_model_state"]
        strategy.load_model_state_dict(saved, strict=self._trainer.lightning_module.strict_loading)
        strategy.load_optimizer_state_dict(saved)
        return saved.get("callbacks", {}).get(self._state_key) or None


def _is_named(path: str) -> bool:
    """A script that looks for the latest file by itself has not chosen that one."""
    if _LATEST.fullmatch(os.path.basename(path)):
        return False
    siblings = (each for each in Path(path).parent.glob("*.ckpt") if not _LATEST.fullmatch(each.name))
    return is_spelt_out(path) or max(siblings, key=os.path.getmtime, default=None) != Path(path)


def _inherit_record(run_dir: Path, resumed: Any) -> None:
    """A logger gives each launch a new `version_N`, and so a new run directory."""
    if not re.fullmatch(r"version_\d+", run_dir.parent.name) or (run_dir / RECORD).exists():
        return
    others = run_dir.parent.parent.glob(f"version_*/{run_dir.name}/{RECORD}")
    for path in sorted(others, key=os.path.getmtime, reverse=True):
        record = CheckpointRecord.read(path.parent)
        stays_stopped = record.stopped is not None and launcher.is_restart_of(record.stopped_in)
        step = wanted_step(record)
        is_asked_for = step is not None and any(each.step == step for each in record.listed())
        if stays_stopped or is_asked_for or (resumed is not None and record.find(resumed) is not None):
            record.run_dir = Path(os.path.realpath(run_dir))
            run_dir.mkdir(parents=True, exist_ok=True)
            record.write()
            return
