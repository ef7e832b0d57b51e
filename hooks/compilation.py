"""Living beside torch.compile and CUDA graphs."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import OptimizedModule

from fp8guard.hooks.inert import InertInCopies
from fp8guard.hooks.wrapping import own_forward

_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit")
_MOST_GRAPHS = 1024
_MOST_CONFIGURATIONS = 32


def is_compiled(model: torch.nn.Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl is not None for m in model.modules())


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def starts_graph(module: torch.nn.Module) -> bool:
    """Whether a call of this very module enters the compiler."""
    compiled = is_compiled_function(own_forward(module) or vars(type(module)).get("forward"))
    is_te = type(module).__module__.startswith("transformer_engine.")
    return (compiled and not is_te) or isinstance(module, OptimizedModule) or bool(module._compiled_call_impl)


def compiled_functions() -> int:
    """How many this process has compiled so far."""
    return len(torch._dynamo.convert_frame.input_codes.seen)


def forget_graphs() -> None:
    """Graphs that were traced earlier would never notice a hook or a patch."""
    if compiled_functions():
        torch._dynamo.reset_code_caches()


@contextlib.contextmanager
def at_each_compile(method: Callable[[], None], *, ended: bool = False) -> Iterator[None]:
    """Call a method as the compiler starts or ends its work. That does not keep its object alive."""
    weak = weakref.WeakMethod(method)

    def callback(*_: Any) -> None:
        if (alive := weak()) is not None:
            alive()

    callbacks = callback_handler.end_callbacks if ended else callback_handler.start_callbacks
    callbacks.append(callback)
    try:
        yield
    finally:
        if callback in callbacks:  # a reset of the compiler drops it
            callbacks.remove(callback)


class Repeating:
    """Marks an eager repeat of a call, which is no pass of the run, with or without gradients."""

    active = sampled = False

    @contextlib.contextmanager
    def __call__(self, *, sampled: bool) -> Iterator[None]:
        self.active, self.sampled = True, sampled
        try:
            yield
        finally:
            self.active = self.sampled = False


REPEATING = Repeating()


class Tracing:
    """Notices that the compiler has traced our code, and leaves nothing in the graph to guard."""

    def __init__(self) -> None:
        self.happened = False

        def note() -> bool:
            self.happened = True
            return True

        self.note: Callable[[], bool] = torch.compiler.assume_constant_result(note)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    """One wrapper for all hooks, since making one takes longer than most hooks do."""
    function(*args)


def untraced(function: Callable[..., None], tracing: Tracing) -> Callable[..., None]:
    """A hook that runs as plain Python between compiled graphs, and vanishes from inside one."""
    note = tracing.note

    def hook(*args: Any) -> None:
        if torch.compiler.is_compiling():
            note()
        else:
            _eagerly(function, args)

    return uncompiled(hook)


_skip_code = functools.cache(torch._dynamo.eval_frame.skip_code)  # which no reset of the compiler undoes


def uncompiled(hook: Callable[..., None]) -> Callable[..., None]:
    """A hook that may be traced as part of a graph, but never becomes a graph of its own."""
    for frame in (hook, InertInCopies.__call__):
        _skip_code(frame.__code__)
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


def without_recompiles(*, eager: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Use the graphs that exist, unless `eager`, and run anything else eagerly."""
    name = "force_eager" if eager else "eager_on_recompile"
    stance: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance(name)
    return stance
