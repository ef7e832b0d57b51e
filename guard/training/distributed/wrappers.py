"""What the guard must know of torch's data-parallel wrappers."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from fp8guard.errors import GuardError
from fp8guard.training.options import OptionError, listed


def as_module(model: Any) -> torch.nn.Module:
    chunks = listed(model)
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise OptionError(
            f"The model must be a torch.nn.Module or a list of them, not a {type(model).__name__}."
        )
    whole: torch.nn.Module = chunks[0] if len(chunks) == 1 else torch.nn.ModuleList(chunks)
    return whole


def without_megatron_wrappers(module: Any) -> Any:
    """Layers are named without them, by the guard and by the audit alike."""
    kinds = {kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("megatron")}
    wrapped = kinds & {"_BaseDataParallel", "MegatronFSDP", "Float16Module"}
    return without_megatron_wrappers(module.module) if wrapped else module


class Wrappers:
    def __init__(self, model: torch.nn.Module) -> None:
        modules: list[Any] = list(model.modules())
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp is not None and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in modules):
            raise GuardError(
                "FSDP1 (FullyShardedDataParallel) is not supported: it hides each rank's shards in flat "
                "parameters, so the guard would misjudge gradients and restore the wrong weights. Shard with "
                "FSDP2's fully_shard instead."
            )
        self._ddp: list[Any] = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._fsdp = [module for module in modules if hasattr(module, "_get_fsdp_state")]
        self._ended_joins: list[Any] = []

    def reshard(self) -> None:
        """After an evaluation, FSDP2 shows gathered stand-ins for its parameters."""
        for module in self._fsdp:
            module.reshard()

    def refuse_join(self) -> None:
        for module in self._ddp:
            config = module._join_config
            if not config.enable or config.throw_on_early_termination or config in self._ended_joins:
                continue
            # DDP keeps these settings after the block has ended, and no link to the block.
            if module.process_group.size() == 1 or not any(type(each) is Join for each in gc.get_objects()):
                self._ended_joins.append(config)
                continue
            raise GuardError(
                "DDP's join() cannot be used with the guard: a rank that runs out of data would stop calling "
                "guard.step, and the others would wait for it. Give every rank the same number of batches, "
                "or use join(throw_on_early_termination=True)."
            )

    @contextlib.contextmanager
    def recovering(self) -> Iterator[None]:
        """If the block raises on all ranks in the middle of a pass, make DDP and FSDP2 fit for the next."""
        syncs = [module.require_forward_param_sync for module in self._ddp]
        parts = {id(part): part for module in self._fsdp for part in _trackers(module)}
        idle = [(part, _progress(part)) for part in parts.values()]
        try:
            yield
        except Exception:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # their side streams may still be at work
            for module, sync in zip(self._ddp, syncs, strict=True):
                module.require_forward_param_sync = sync  # ranks that differed would not both broadcast
                module.reducer._reset_state()
            for part, before in idle:
                vars(part).update(before)
                for weight in getattr(part, "fsdp_params", ()):  # or half a gradient would join the next
                    weight.unsharded_accumulated_grad = None
                    if hasattr(weight, "_unsharded_param"):
                        weight._unsharded_param.grad = None
            self.reshard()
            raise


def _trackers(module: Any) -> list[Any]:
    """Where FSDP2 notes how far a pass has come. Only recent versions have a way to reset that.

    Left in the middle of a pass, it would skip the end of the next backward pass without a word.
    """
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [state, state._state_ctx, state._comm_ctx, *filter(None, groups)]


def _progress(tracker: Any) -> dict[str, Any]:
    fields = {name: value for name, value in vars(tracker).items() if name != "_sharded_state"}
    return {name: v.copy() if type(v) in (list, set, dict) else v for name, v in fields.items()}
