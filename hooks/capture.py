"""Tell which layers run from a CUDA graph, whose replay ignores every change made in Python."""

from collections.abc import Callable, Iterable

import torch

from fp8guard.hooks.names import ROOT, named_modules
from fp8guard.hooks.wrapping import own_forward

CAPTURED = "it runs from a CUDA graph, which keeps the precision that it was captured with"
_LOST = (
    "FP8 layers run from a CUDA graph, where no hook runs. The loss, the gradients and the weights are "
    "watched as ever, and skip, rescale, lr, checkpoint and rollback work. Lost for those layers: bf16, "
    "the sampled signals, and amax unless Transformer Engine updates delayed scales outside the graph"
)


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_graphed(module: torch.nn.Module) -> bool:
    return "make_graphed_forward" in getattr(own_forward(module), "__qualname__", "")


class GraphedModules:
    """Finds what torch's or TE's `make_graphed_callables` has taken over, before or after attach."""

    def __init__(
        self, model: torch.nn.Module, warn: Callable[[str], None] | None = None, *, whole: bool = False
    ) -> None:
        self.whole = whole
        """The graph holds the backward pass too, and writes each gradient to a fixed address."""
        self._warn = warn
        self._by_name: dict[str, list[torch.nn.Module]] = {ROOT: [model]}
        for name, module in named_modules(model):
            self._by_name.setdefault(name, []).append(module)

    def hold(self, layer: str) -> bool:
        if self.whole:
            return True
        path = layer.split(".")
        names = (ROOT, *(".".join(path[: depth + 1]) for depth in range(len(path))))
        return any(is_graphed(module) for name in names for module in self._by_name.get(name, ()))

    def note_capture(self, layer: str) -> None:
        """A hook has run inside a capture. Unless that was of single modules, it was of the whole pass."""
        self.whole |= not self.hold(layer)

    def hold_any(self, layers: Iterable[str]) -> bool:
        """The first time that they do, the user is told what is lost."""
        found = any(map(self.hold, layers))
        if found and self._warn is not None:
            self._warn(_LOST + (". No batch is rerun, so incidents have no cause" if self.whole else ""))
            self._warn = None
        return found
