"""Module and parameter names that stay the same under DDP, torch.compile and checkpoint wrappers."""

from collections.abc import Iterator

import torch

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
ROOT = "model"


def clean(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def named_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    for name, module in unwrapped(model).named_modules():
        yield clean(name) or ROOT, module
