"""Guard Megatron-LM's `pretrain()`, which builds the model and the optimizer itself."""

import importlib
import inspect
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fp8guard import trainers
from fp8guard.errors import GuardError
from fp8guard.trainers import settings
from fp8guard.trainers.patches import Patches

if TYPE_CHECKING:
    from fp8guard.trainers.trainer_guard import TrainerGuard

_KEY = "fp8guard"
# These formats load only what they are asked for, and a tensor only if its size is known.
_TORCH_DCP_FORMATS = ("fsdp_dtensor", "torch_dcp")
# With other values, the same name stands for another layer, or for another number of experts.
_LAYOUT = (
    *("virtual_pipeline_model_parallel_size", "expert_model_parallel_size", "pipeline_model_parallel_layout"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
)


def install(*, replay: bool = True, **options: Any) -> "Pretraining":
    """Guard every `pretrain()` from now on, on every rank. The options are those of `megatron.attach`."""
    settings.check_replay(replay)
    return Pretraining(settings.checked(options), replay=replay)


class Pretraining:
    """Each call of Megatron's `train` gets a guard. `pretrain` loads before that, and saves after it."""

    def __init__(self, options: dict[str, Any], *, replay: bool) -> None:
        self._options, self._replay = options, replay
        self._training = training = importlib.import_module("megatron.training.training")
        checkpointing = importlib.import_module("megatron.training.checkpointing")
        self._signatures = {n: inspect.signature(getattr(training, n)) for n in ("train", "training_log")}
        self._guard: TrainerGuard | None = None
        self._running = False
        self._loaded: Any = None  # each pipeline stage's state, from a checkpoint
        self._last: dict[str, Any] | None = None  # this rank's, as training ended
        self._saving: Any = None
        self._patches = patches = Patches()
        patches.wrap(training, "train", self._train)
        patches.wrap(training, "training_log", self._log)
        patches.wrap(training, "evaluate", self._evaluate)
        patches.wrap(training, "save_checkpoint", self._save)
        patches.wrap(checkpointing, "generate_state_dict", self._state_dict)
        patches.wrap(checkpointing, "_load_base_checkpoint", self._load)

    @property
    def guard(self) -> "TrainerGuard":
        """The guard of the training under way, or of the last one."""
        if self._guard is None:
            raise GuardError("The guard starts with pretrain().")
        return self._guard

    def close(self) -> None:
        """Leave Megatron as it was before `install`. Safe to repeat."""
        self._patches.undo()
        if self._running:
            self._running = False
            self.guard.close()

    def start(self, model: Any, optimizer: Any, scheduler: Any) -> "TrainerGuard | None":
        args = self._training.get_args()
        run_dir = settings.run_dir_under(args.save or args.tensorboard_dir)
        options = settings.placed(self._options, run_dir, getattr(args, "wandb_exp_name", None))
        guard = trainers.megatron.attach_to(model, optimizer, scheduler, options, replay=self._replay)
        if args.iteration:
            self._resume(guard)
        return guard

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = self._signatures["train"].bind(*args, **kwargs).arguments
        self._last = None
        guard = self.start(given["model"], given["optimizer"], given["opt_param_scheduler"])
        if guard is None:
            return original(*args, **kwargs)
        self._guard, self._running = guard, True
        guard.patches.on_undo(lambda: setattr(self, "_running", False))
        try:
            result = original(*args, **kwargs)
            self._last = guard.state_dict() if self._running else None
            return result
        finally:
            guard.close()

    def _log(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        iteration = self._signatures["training_log"].bind(*args, **kwargs).arguments["iteration"]
        if self._running and iteration % self._training.get_args().tensorboard_log_interval == 0:
            figures = self.guard.figures()
            if writer := self._training.get_tensorboard_writer():
                for name, value in figures.items():
                    writer.add_scalar(name, value, iteration)
            if wandb := self._training.get_wandb_writer():
                wandb.log(figures, iteration)
        return original(*args, **kwargs)

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._running and (losses := result[0]):  # the last stage has them
            self.guard.log_validation(losses.get("lm loss", next(iter(losses.values()))))
        return result

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = self.guard.state_dict() if self._running else self._last
        self._saving = None if state is None else _all_stages(state | {"layout": self._layout()})
        try:
            return original(*args, **kwargs)
        finally:
            self._saving = None

    def _state_dict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inside the checkpoint, so that it is complete, moved and deleted together with the weights."""
        state = original(*args, **kwargs)
        if self._saving is not None:
            plain = getattr(self._training.get_args(), "ckpt_format", None) in _TORCH_DCP_FORMATS
            state[_KEY] = self._saving if plain else [_as_tensor(each) for each in self._saving]
        return state

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = state, folder, _, kind = original(*args, **kwargs)
        if getattr(kind, "name", "").lower() in _TORCH_DCP_FORMATS:
            self._loaded = _read_stages(folder)
        else:
            stages = (state or {}).get(_KEY)
            self._loaded = stages and [each.cpu().numpy().tobytes() for each in stages]
        return result

    def _layout(self) -> dict[str, str]:
        return {name: str(getattr(self._training.get_args(), name, None)) for name in _LAYOUT}

    def _resume(self, guard: "TrainerGuard") -> None:
        import torch
        from megatron.core import parallel_state

        stages, self._loaded = self._loaded, None
        if stages is None:
            guard.warn("Megatron's checkpoint holds no state of the guard, which starts afresh")
        elif len(stages) != parallel_state.get_pipeline_model_parallel_world_size():
            guard.warn(
                f"the checkpoint was saved by {len(stages)} pipeline stages, so the guard starts afresh"
            )
        else:
            own = stages[parallel_state.get_pipeline_model_parallel_rank()]
            state, now = torch.load(io.BytesIO(own), weights_only=True), self._layout()
            if changed := [name for name, then in state.pop("layout", now).items() if then != now.get(name)]:
                guard.warn(f"the checkpoint was saved with another {changed[0]}, so the guard starts afresh")
            else:
                guard.load_state_dict(state)


def _all_stages(state: dict[str, Any]) -> list[bytes]:
    """Collective. Megatron saves one copy of what is not sharded, and expects every rank to hold the same."""
    import torch
    from megatron.core import parallel_state

    torch.save(state, buffer := io.BytesIO())
    group = parallel_state.get_pipeline_model_parallel_group()
    stages: list[Any] = [None] * group.size()
    torch.distributed.all_gather_object(stages, buffer.getvalue(), group=group)
    torch.distributed.broadcast_object_list(stages, src=0)
    return stages


def _as_tensor(data: bytes) -> Any:
    import torch

    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _read_stages(folder: str) -> Any:
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import load

    wanted = {_KEY: None}
    load(wanted, checkpoint_id=folder, planner=DefaultLoadPlanner(allow_partial_load=True), no_dist=True)
    return wanted[_KEY]
