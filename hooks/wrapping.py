"""Run code around a module's `forward` without a forward pre-hook.

Megatron ends the job if any module inside a layer that it graphs has one. So whatever only looks at a call
uses a forward hook, and whatever must act before the call uses `wrap_forward`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

Wrapper = Callable[..., Any]
"""`wrapper(forward, *args, **kwargs)` gives the result of the call."""
_LIBRARIES = (
    *("torch.nn.", "transformer_engine.", "torchao.", "torchtitan.", "transformers.pytorch_utils"),
    *("torch._", "torch.amp.", "fp8guard.hooks."),  # whose wrappers leave the result as it is
)


class _Forward:
    """Stands in for one module's `forward`. In a copy of the model it has no wrappers."""

    def __init__(self, module: torch.nn.Module, own: Any) -> None:
        self.module, self.own = module, own
        self.wrappers: list[Wrapper] = []  # the innermost first

    @property
    def __wrapped__(self) -> Any:
        """By this name, `inspect.signature` finds the real parameters."""
        return self.own or type(self.module).forward.__get__(self.module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        for wrapper in self.wrappers:
            forward = functools.partial(wrapper, forward)
        return forward(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.module, self.own)


def own_forward(module: torch.nn.Module) -> Any:
    """What someone else has put in place of the `forward` of the module's class. Else None."""
    forward = vars(module).get("forward")
    return forward.own if isinstance(forward, _Forward) else forward


def has_library_forward(module: torch.nn.Module) -> bool:
    """Whether its `forward` is as a known library wrote it, with no subclass, patch or replacement."""
    forward: Any = type(module).forward
    while forward is not None:
        # `functools.wraps` gives a patch the `__module__` of the original, but not its globals.
        home = getattr(forward, "__globals__", {}).get("__name__") or getattr(forward, "__module__", "")
        if not home.startswith(_LIBRARIES):
            return False
        forward = getattr(forward, "__wrapped__", None)
    return own_forward(module) is None


def unwrapped_forward(module: torch.nn.Module) -> Any:
    forward = module.forward
    return forward.__wrapped__ if isinstance(forward, _Forward) else forward


def wrap_forward(module: torch.nn.Module, wrapper: Wrapper, *, outermost: bool = False) -> Callable[[], None]:
    """The wrapper runs after the module's pre-hooks and before its forward hooks. Returns the undo."""
    attributes = vars(module)
    if not isinstance(attributes.get("forward"), _Forward):
        attributes["forward"] = _Forward(module, attributes.get("forward"))
    ours: _Forward = attributes["forward"]
    ours.wrappers.insert(len(ours.wrappers) if outermost else 0, wrapper)

    def undo() -> None:
        ours.wrappers = [each for each in ours.wrappers if each is not wrapper]
        if not ours.wrappers and attributes.get("forward") is ours:  # or someone has wrapped ours since
            del attributes["forward"]
            if ours.own is not None:
                attributes["forward"] = ours.own

    return undo
