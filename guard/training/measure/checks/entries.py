"""The modules through which a pass enters compiled or graphed code, where their calls can still be seen."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule

from fp8guard.hooks.capture import capturing, is_graphed
from fp8guard.hooks.compilation import Tracing, untraced
from fp8guard.hooks.names import unwrapped
from fp8guard.hooks.samples import unnoticed
from fp8guard.hooks.wrapping import own_forward
from fp8guard.training.measure.checks.calls import Call, eager_forward, pre_hooks_from
from fp8guard.training.measure.checks.logits import Attention, named_by_forward

# Megatron's layers pass their arguments to this method on every call, before a graph can skip their hooks.
_MEGATRON_SWITCH = "_should_call_local_cudagraph"
_MEGATRON_FSDP = "megatron.core.distributed.fsdp."


def _is_megatron_graph(module: Any) -> bool:
    kind = getattr(getattr(module, "config", None), "cuda_graph_impl", None)
    if kind not in ("local", "transformer_engine"):
        return False
    # The block around the layers has the method too, but its graph is only for inference.
    return [each for each in module.modules() if hasattr(type(each), _MEGATRON_SWITCH)] == [module]


def _is_traced(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def _is_compiled(module: torch.nn.Module) -> bool:
    traced = _is_traced(own_forward(module) or vars(type(module)).get("forward"))
    is_te = type(module).__module__.startswith("transformer_engine.")
    return (traced and not is_te) or isinstance(module, OptimizedModule) or bool(module._compiled_call_impl)


def _calls_compiled(module: torch.nn.Module) -> bool:
    for each in module.modules():
        if not type(each).__module__.startswith(("transformer_engine.", "torch.nn.")):
            values = (*vars(each).values(), *(value for _, value in named_by_forward(type(each))))
            if any(map(_is_traced, filter(inspect.isfunction, values))):
                return True
    return any(map(_is_compiled, module.modules()))


def _is_sharded(module: Any) -> bool:
    return hasattr(module, "_get_fsdp_state")


def has_compiled() -> bool:
    return bool(torch._dynamo.convert_frame.input_codes.seen)


def _as_called(model: torch.nn.Module) -> torch.nn.Module:
    """A loop may give the guard its model, and call the wrapper that `torch.compile` made of it."""
    if isinstance(model, OptimizedModule) or not has_compiled():
        return model
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), OptimizedModule))
    return next((each for each in wrappers if unwrapped(each) is unwrapped(model)), model)


class Entries:
    def __init__(self, model: torch.nn.Module, warn: Callable[[str], None]) -> None:
        self._model, self._tracing, self._warn = model, Tracing(), warn
        self._root: torch.nn.Module | None = None
        self.of: dict[torch.nn.Module, torch.nn.Module] = {}
        """The entry of each module in which a hook would not run, or would cost a compile."""
        self.graphed: set[torch.nn.Module] = set()
        self.never_gathered = any(pre_hooks_from(each, _MEGATRON_FSDP) for each in model.modules())
        """Whether weights are whole only inside the trainer's passes, so that no call can be repeated."""
        self.calls: dict[torch.nn.Module, Call] = {}
        """Those that were caught on the last step."""
        self._caught: dict[torch.nn.Module, Call] = {}
        self._wanted: set[torch.nn.Module] = set()
        self._catches = contextlib.ExitStack()
        self._outer: set[torch.nn.Module] = set()  # entries that hold other entries
        self._shards: dict[torch.nn.Module, Any] = {}
        self._whole: set[torch.nn.Module] = set()
        self._partly_compiled: set[torch.nn.Module] = set()

    def find(self, attentions: Iterable[Attention]) -> None:
        """After a pass, since a model is often compiled or captured after attach."""
        self._root = _as_called(self._model) if self._root is None else self._root
        self.of, self.graphed = {}, set()
        # Attention without a known core is seen through a function mode, which would cost a compile too.
        coreless = (each.module for each in attentions if each.core is None)
        self._partly_compiled = set(filter(_calls_compiled, coreless))
        self._visit(self._root, None, None)

    def _visit(self, module: torch.nn.Module, entry: torch.nn.Module | None, shard: Any) -> None:
        if entry is None:
            if is_graphed(module) or _is_megatron_graph(module):
                self.graphed.add(entry := module)
            elif _is_compiled(module) or module in self._partly_compiled:
                entry = module
        elif entry not in self.graphed and _is_sharded(module):
            self._outer.add(entry)
            entry = module  # FSDP's hooks break a compiled graph, so this call is made in Python
        self._shards[module] = shard = module if _is_sharded(module) else shard
        if entry is not None:
            self.of[module] = entry
        for child in module.children():
            self._visit(child, entry, shard)

    def compiled(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """The module's entry, if that is compiled and can be repeated to its end without FSDP's hooks."""
        entry = self.of.get(module)
        return None if entry in self.graphed or entry in self._outer else entry

    def catch(self, module: Any) -> None:
        """Keep the module's first call in the coming step's training passes."""
        # If a compiled function calls the model, each new hook would cost a compile.
        if module in self._wanted or self._tracing.happened or self.never_gathered:
            return
        self._wanted.add(module)
        name = _MEGATRON_SWITCH if _is_megatron_graph(module) else None
        if module._compiled_call_impl is not None and not _is_sharded(module):
            name = "_compiled_call_impl"  # the compiler may have traced the module's own hooks
        if name is None:
            hook = untraced(functools.partial(self._see, eager_forward(module)), self._tracing)
            self._catches.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        else:
            see = functools.partial(self._see, module._call_impl, module)
            self._catches.enter_context(_announced(module, name, see))

    def _see(self, function: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> None:
        if module not in self._caught and torch.is_grad_enabled() and not capturing():
            with unnoticed(module, self._warn):
                self._caught[module] = self.call(module, function, args, kwargs)

    def end_step(self) -> None:
        self._catches.close()
        self.calls, self._caught, self._wanted = self._caught, {}, set()

    def call(self, module: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        return Call.of(module, function, args, kwargs, whole=module in self._whole)

    def retry_whole(self, call: Call) -> bool:
        """After a repeat has failed: whether the next one may not, as it will be given the whole batch."""
        if call.is_cut:
            self._whole.add(call.module)
        return call.is_cut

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
def _announced(module: Any, name: str, see: Callable[..., None]) -> Iterator[None]:
    own, original = vars(module).get(name), getattr(module, name)

    def ours(*args: Any, **kwargs: Any) -> Any:
        see(args, kwargs)
        return original(*args, **kwargs)

    vars(module)[name] = ours
    try:
        yield
    finally:
        if vars(module).get(name) is ours:
            del vars(module)[name]
            if own is not None:
                vars(module)[name] = own
