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
        self._fsdp = [module for module in modules if hasattr(module, "reset_iter_state")]  # a recent FSDP2's
        self._ended_joins: list[Any] = []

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
        try:
            yield
        except Exception:
            for module, sync in zip(self._ddp, syncs, strict=True):
                module.require_forward_param_sync = sync  # ranks that differed would not both broadcast
                module.reducer._reset_state()
            for module in self._fsdp:
                if module._get_fsdp_state()._is_root:
                    module.reset_iter_state()
            raise
