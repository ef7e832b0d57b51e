"""Tell which layers run from a CUDA graph, whose replay ignores every change made in Python."""

import torch

from fp8guard.hooks.names import ROOT, named_modules

CAPTURED = "it runs from a CUDA graph, which keeps the precision that it was captured with"


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class GraphedModules:
    """Finds what torch's or TE's `make_graphed_callables` has taken over, before or after attach."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._by_name: dict[str, list[torch.nn.Module]] = {ROOT: [model]}
        for name, module in named_modules(model):
            self._by_name.setdefault(name, []).append(module)

    def hold(self, layer: str) -> bool:
        path = layer.split(".")
        names = (ROOT, *(".".join(path[: depth + 1]) for depth in range(len(path))))
        return any(
            "make_graphed_forward" in getattr(vars(module).get("forward"), "__qualname__", "")
            for name in names
            for module in self._by_name.get(name, ())
        )
