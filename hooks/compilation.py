"""Living beside torch.compile and CUDA graphs."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch._dynamo

from fp8guard.hooks.inert import InertInCopies

_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit")
_MOST_GRAPHS = 1024
_MOST_CONFIGURATIONS = 32


def is_compiled(model: torch.nn.Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())


def forget_graphs() -> None:
    """Graphs that were traced earlier would never notice a hook or a patch."""
    if torch._dynamo.convert_frame.input_codes.seen:
        torch._dynamo.reset_code_caches()


class Tracing:
    """Notices that the compiler has traced our code, and leaves nothing in the graph to guard."""

    def __init__(self) -> None:
        self.happened = False

        def note() -> bool:
            self.happened = True
            return True

        self.note: Callable[[], bool] = torch.compiler.assume_constant_result(note)


def untraced(function: Callable[..., None], tracing: Tracing) -> Callable[..., None]:
    """A hook that runs as plain Python between compiled graphs, and vanishes from inside one."""
    eager, note = torch.compiler.disable(function), tracing.note

    def hook(*args: Any) -> None:
        if torch.compiler.is_compiling():
            note()
        else:
            eager(*args)

    for frame in (hook, InertInCopies.__call__):  # or each call between graphs would be compiled
        torch._dynamo.eval_frame.skip_code(frame.__code__)
    return InertInCopies(hook)


class Recompiles:
    """Each mix of precisions is a graph, and the compiler gives up or raises at the ninth."""

    def __init__(self) -> None:
        self._before: dict[str, int] = {}
        self._configurations: set[Hashable] = set()

    def allow(self) -> None:
        if not self._before:
            self._before = {name: getattr(torch._dynamo.config, name) for name in _LIMITS}
            for name, limit in self._before.items():
                setattr(torch._dynamo.config, name, max(limit, _MOST_GRAPHS))

    def expect(self, configuration: Hashable) -> None:
        """Start afresh now and then, so that a long run never reaches even the raised limit."""
        self._configurations.add(configuration)
        if len(self._configurations) > _MOST_CONFIGURATIONS:
            self._configurations = {configuration}
            forget_graphs()

    def close(self, *, compiled: bool) -> None:
        if self._before and compiled:
            forget_graphs()  # there may be more than the old limit allows
        for name, limit in self._before.items():
            setattr(torch._dynamo.config, name, limit)
        self._before = {}


def without_recompiles() -> contextlib.AbstractContextManager[Any]:
    """Use the graphs that exist, and run anything else eagerly."""
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance("eager_on_recompile")
    return stance
