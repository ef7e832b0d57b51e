"""The modules through which a pass enters compiled or graphed code, where their calls can still be seen."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fp8guard.hooks.capture import capturing, is_graphed
from fp8guard.hooks.compilation import (
    Tracing,
    compiled_functions,
    is_compiled_function,
    starts_graph,
    untraced,
)
from fp8guard.hooks.samples import unnoticed
from fp8guard.training.measure.checks.calls import Call, eager_forward
from fp8guard.training.measure.checks.logits import Attention, named_by_forward
from fp8guard.training.measure.checks.module_state import pre_hooks_from
from fp8guard.training.measure.checks.traced_calls import TracedCalls
from fp8guard.training.measure.checks.wrapper_search import WrapperSearch

# Megatron's layers pass their arguments to this method on every call, before a graph can skip their hooks.
_MEGATRON_SWITCH = "_should_call_local_cudagraph"
_MEGATRON_FSDP = "megatron.core.distributed.fsdp."


def _is_megatron_graph(module: Any) -> bool:
    kind = getattr(getattr(module, "config", None), "cuda_graph_impl", None)
    if kind not in ("local", "transformer_engine"):
        return False
    # The block around the layers has the method too, but its graph is only for inference.
    return [each for each in module.modules() if hasattr(type(each), _MEGATRON_SWITCH)] == [module]


def _partly_compiled(model: torch.nn.Module, attentions: Iterable[Attention]) -> set[torch.nn.Module]:
    """The modules that run in Python, but call compiled functions which a hook or a mode would disturb."""

    @functools.cache
    def named_by(kind: type) -> list[Any]:
        return [value for _, value in named_by_forward(kind)]

    def compiled_in(module: torch.nn.Module) -> list[Any]:
        if type(module).__module__.startswith(("transformer_engine.", "torch.nn.")):
            return []
        kind: Any = type(module)
        values = (*vars(module).values(), *named_by(kind))
        return [each for each in values if inspect.isfunction(each) and is_compiled_function(each)]

    def compiles_children(module: torch.nn.Module) -> bool:
        codes = (getattr(inspect.unwrap(each), "__code__", None) for each in compiled_in(module))
        return any(name in module._modules for code in filter(None, codes) for name in code.co_names)

    # Attention without a known core is seen through a function mode, which would cost a compile.
    coreless = (each.module for each in attentions if each.core is None)
    found = {each for each in coreless if any(compiled_in(m) or starts_graph(m) for m in each.modules())}
    if compiled_functions():
        found.update(each for each in model.modules() if each._modules and compiles_children(each))
    return found


def _is_sharded(module: Any) -> bool:
    return hasattr(module, "_get_fsdp_state")


class Entries:
    def __init__(self, model: torch.nn.Module, warn: Callable[[str], None]) -> None:
        self._model, self._tracing, self._warn = model, Tracing(), warn
        self._wrapper = WrapperSearch(model)
        self.traced = TracedCalls(model)
        self.ever_caught = False
        self.of: dict[torch.nn.Module, torch.nn.Module] = {}
        """The entry of each module in which a hook would not run, or would cost a compile."""
        self.graphed: set[torch.nn.Module] = set()
        self.never_gathered = any(pre_hooks_from(each, _MEGATRON_FSDP) for each in model.modules())
        """Whether weights are whole only inside the trainer's passes, so that no call can be repeated."""
        self.calls: dict[torch.nn.Module, Call] = {}
        """Those of the last step that were to be kept until after its update."""
        self._caught: dict[torch.nn.Module, Call] = {}
        self._open: dict[torch.nn.Module, Call] = {}  # caught, and yet to return
        self.with_gradients: set[torch.nn.Module] = set()
        """The entries whose repeats have a backward pass."""
        self._sampled: set[torch.nn.Module] = set()  # on the coming step
        self._kept: set[torch.nn.Module] = set()
        self._catches = contextlib.ExitStack()
        self.outer: set[torch.nn.Module] = set()
        """Entries that hold other entries, so that FSDP's hooks run in their repeats."""
        self._shards: dict[torch.nn.Module, Any] = {}
        self._whole: set[torch.nn.Module] = set()
        self._partly_compiled: set[torch.nn.Module] = set()

    def find(self, attentions: Iterable[Attention]) -> None:
        """After a pass, since a model is often compiled or captured after attach."""
        self.of, self.graphed = {}, set()
        self._partly_compiled = _partly_compiled(self._model, attentions)
        self._visit(self._wrapper.as_called(), None, None)

    def _visit(self, module: torch.nn.Module, entry: torch.nn.Module | None, shard: Any) -> None:
        if entry is None:
            if is_graphed(module) or _is_megatron_graph(module):
                self.graphed.add(entry := module)
            elif starts_graph(module) or self.traced.heard(module) or module in self._partly_compiled:
                entry = module
        elif entry not in self.graphed and _is_sharded(module):
            self.outer.add(entry)
            entry = module  # FSDP's hooks break a compiled graph, so this call is made in Python
        self._shards[module] = shard = module if _is_sharded(module) else shard
        if entry is not None:
            self.of[module] = entry
        for child in module.children():
            self._visit(child, entry, shard)

    def compiled(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """The module's entry, if that is compiled and can be repeated to its end without FSDP's hooks."""
        entry = self.of.get(module)
        return None if entry in self.graphed or entry in self.outer else entry

    def _is_wanted(self, module: torch.nn.Module) -> bool:
        return module in self._sampled or module in self._kept

    def catch(self, module: Any, *, to_sample: bool = False) -> None:
        """Keep the module's first call in the coming step's training passes.

        It goes to `calls`, unless it is `to_sample`. Then `end_step` returns it, with its result's gradients.
        """
        hooked = self._is_wanted(module)
        (self._sampled if to_sample else self._kept).add(module)
        if hooked or self.never_gathered:
            return
        see = functools.partial(self._see, module._call_impl, module)
        if _is_megatron_graph(module):
            self._catches.enter_context(_announced(module, _MEGATRON_SWITCH, see, lambda _: None))
        elif module._compiled_call_impl is not None and not _is_sharded(module):
            # The compiler may have traced the module's own hooks.
            done = functools.partial(self._see_result, module, None)
            self._catches.enter_context(_announced(module, "_compiled_call_impl", see, done))
        # If a compiled function calls the module, each new hook would cost a compile.
        elif module not in self.traced.listeners and not self._tracing.happened:
            before = untraced(functools.partial(self._see, eager_forward(module)), self._tracing)
            self._catches.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            after = untraced(self._see_result, self._tracing)
            self._catches.enter_context(module.register_forward_hook(after, prepend=True))

    def _see(self, function: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> None:
        if module not in self._caught and torch.is_grad_enabled() and not capturing():
            with unnoticed(module, self._warn):
                self._caught[module] = self._open[module] = self.call(module, function, args, kwargs)

    def _see_result(self, module: Any, _: Any, result: Any) -> None:
        call = self._open.pop(module, None)
        if call is not None and module in self._sampled and module in self.with_gradients:
            call.keep_gradients(result, self._warn)

    def end_step(self) -> dict[torch.nn.Module, Call]:
        self._catches.close()
        for module, listener in self.traced.listeners.items():
            if self._is_wanted(module) and module not in self._caught and listener.last is not None:
                args, kwargs, autocasts = listener.last
                with unnoticed(module, self._warn):
                    call = self.call(module, eager_forward(module), args, kwargs)
                    device = call.autocast[0]
                    self._caught[module] = dataclasses.replace(call, autocast=(device, *autocasts[device]))
        self.traced.end_step()
        self.ever_caught |= bool(self._caught)
        caught, self._caught, self._open = self._caught, {}, {}
        self.calls = {module: call for module, call in caught.items() if module in self._kept}
        self._sampled, self._kept = set(), set()
        return caught

    def close(self) -> None:
        self._catches.close()
        self.traced.close()
        self._wrapper.close()

    def call(self, module: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        # A cut that fails on one rank would leave the others waiting in an inner unit's all-gather.
        whole = module in self._whole or module in self.outer
        return Call.of(module, function, args, kwargs, whole=whole, largest=module in self.with_gradients)

    def retry_whole(self, call: Call) -> bool:
        """After a repeat has failed: whether the next one may not, as it will be given the whole batch."""
        if call.cut is not None:
            self._whole.add(call.module)
        return call.cut is not None

    @contextlib.contextmanager
    def gathered(self, module: torch.nn.Module) -> Iterator[None]:
        """Collective under FSDP. The module holds the weights that its passes use."""
        if (shard := self._shards.get(module)) is None:
            yield
            return
        shard.reshard()  # an evaluation may have left weights from before the update
        shard.unshard()
        try:
            yield
        finally:
            for each in filter(_is_sharded, shard.modules()):
                each.reshard()


@contextlib.contextmanager
def _announced(
    module: Any, name: str, see: Callable[..., None], done: Callable[[Any], None]
) -> Iterator[None]:
    own, original = vars(module).get(name), getattr(module, name)

    def ours(*args: Any, **kwargs: Any) -> Any:
        see(args, kwargs)
        done(result := original(*args, **kwargs))
        return result

    vars(module)[name] = ours
    try:
        yield
    finally:
        if vars(module).get(name) is ours:
            del vars(module)[name]
            if own is not None:
                vars(module)[name] = own
