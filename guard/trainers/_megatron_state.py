"""The guard's state inside Megatron's checkpoints, so that it is complete, moved and deleted with them."""

import io
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load

_KEY = "fp8guard"
# These formats load only what they are asked for, and a tensor only if its size is known.
_TORCH_DCP_FORMATS = ("fsdp_dtensor", "torch_dcp")
# With other values, the same name stands for another layer, or for another number of experts.
LAYOUT = (
    *("virtual_pipeline_model_parallel_size", "expert_model_parallel_size", "pipeline_model_parallel_layout"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"),
)


class StageStates:
    """Megatron saves one copy of what is not sharded, and expects every rank to hold the same."""

    def __init__(self) -> None:
        self._saving: list[Any] | None = None
        self._loaded: Any = None

    def begin_save(self, state: dict[str, Any], layout: dict[str, str], kind: str | None) -> None:
        """Collective."""
        torch.save(state | {"layout": layout}, buffer := io.BytesIO())
        group = parallel_state.get_pipeline_model_parallel_group()
        stages: list[Any] = [None] * group.size()
        torch.distributed.all_gather_object(stages, buffer.getvalue(), group=group)
        torch.distributed.broadcast_object_list(stages, src=0)
        if kind not in _TORCH_DCP_FORMATS:
            stages = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in stages]
        self._saving = stages

    def end_save(self) -> None:
        self._saving = None

    def add(self, generate_state_dict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = generate_state_dict(*args, **kwargs)
        if self._saving is not None:
            state[_KEY] = self._saving
        return state

    def note(self, load_base_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = state, folder, _, kind = load_base_checkpoint(*args, **kwargs)
        if getattr(kind, "name", "").lower() in _TORCH_DCP_FORMATS:
            wanted = {_KEY: None}
            load(
                wanted,
                checkpoint_id=folder,
                planner=DefaultLoadPlanner(allow_partial_load=True),
                no_dist=True,
            )
            self._loaded = wanted[_KEY]
        else:
            stages = (state or {}).get(_KEY)
            self._loaded = stages and [each.cpu().numpy().tobytes() for each in stages]
        return result

    def take(self, layout: dict[str, str]) -> dict[str, Any] | str:
        """This stage's, from the checkpoint that was loaded last. Or else why there is none."""
        stages, self._loaded = self._loaded, None
        if stages is None:
            return "Megatron's checkpoint holds no state of the guard"
        if len(stages) != parallel_state.get_pipeline_model_parallel_world_size():
            return f"the checkpoint was saved by {len(stages)} pipeline stages"
        own = stages[parallel_state.get_pipeline_model_parallel_rank()]
        state: dict[str, Any] = torch.load(io.BytesIO(own), weights_only=True)
        if changed := [
            name for name, then in state.pop("layout", layout).items() if then != layout.get(name)
        ]:
            return f"the checkpoint was saved with another {changed[0]}"
        return state
