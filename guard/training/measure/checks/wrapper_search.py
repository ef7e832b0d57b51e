"""A loop may give the guard its model, and call the wrapper that `torch.compile` has made of it."""

import contextlib
import gc
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule

from fp8guard.hooks.compilation import at_each_compile, compiled_functions, is_compiled
from fp8guard.hooks.names import unwrapped


class WrapperSearch:
    """Nothing leads from a model to its wrapper, but the wrapper is on the stack when it is compiled."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = self._called = model
        self._older_graphs = bool(compiled_functions())
        self._callback = contextlib.ExitStack()
        self._callback.enter_context(at_each_compile(self._search_stack))

    def _search_stack(self) -> None:
        if torch.is_grad_enabled():  # a wrapper that only evaluates hides no training pass
            frames = (frame for frame, _ in traceback.walk_stack(None))
            self._search(each.f_locals.get("self") for each in frames if each.f_code.co_name == "_call_impl")

    def _search(self, objects: Iterable[Any]) -> None:
        if not isinstance(self._called, OptimizedModule):
            inner = unwrapped(self._model)
            wrappers = (each for each in objects if issubclass(type(each), OptimizedModule))
            self._called = next((each for each in wrappers if unwrapped(each) is inner), self._called)

    def as_called(self) -> torch.nn.Module:
        """After a pass. A graph from before attach needs no compile, so the heap is searched once for it."""
        if self._older_graphs and not is_compiled(self._called):
            self._search(gc.get_objects())
        self._older_graphs = False
        return self._called

    def close(self) -> None:
        self._callback.close()
