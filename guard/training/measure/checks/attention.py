"""How large are the attention logits? They are reported under the layer that makes the queries."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fp8guard.hooks.capture import capturing
from fp8guard.hooks.compilation import untraced
from fp8guard.hooks.names import named_modules
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.samples import spread, unnoticed
from fp8guard.training.measure.checks.matrices import Matrix
from fp8guard.training.measure.checks.passes import StepHooks
from fp8guard.training.measure.checks.readings import Readings

_QUERIES = re.compile(r"(^|_)(w?q|w?qkv|query|c_attn|in_proj)(_|$)", re.IGNORECASE)
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_SEQUENCES, _QUERY_TOKENS, _KEY_TOKENS = 2, 32, 128
_MOST_MISSES = 2
_SDPA = torch._C._nn.scaled_dot_product_attention


def is_attention_core(module: torch.nn.Module) -> bool:
    """TE's, or Megatron's own, which is called in the same way."""
    return any(base.__name__ == "DotProductAttention" for base in type(module).__mro__)


def _find_callers(model: torch.nn.Module, matrices: Sequence[Matrix]) -> dict[Matrix, torch.nn.Module]:
    """Each innermost module that looks like attention, by its first query layer or else its first layer."""
    first = {matrix.module: matrix for matrix in reversed(matrices)}
    callers: dict[Matrix, torch.nn.Module] = {}
    for _, module in reversed(list(named_modules(model))):
        children = dict(module.named_children())
        sources = [child for name, child in children.items() if _QUERIES.search(name)]
        if _ATTENTION.search(type(module).__name__) or any(map(is_attention_core, children.values())):
            sources.append(module)
        inside = (first[each] for source in sources for each in source.modules() if each in first)
        if (matrix := next(inside, None)) and set(callers.values()).isdisjoint(module.modules()):
            callers[matrix] = module
    return callers


def _largest_logit(query: torch.Tensor, key: torch.Tensor, scale: float | None, causal: bool) -> torch.Tensor:
    """Of a few sequences and tokens, in every head. Both are batch x heads x tokens x width."""
    asking = spread(query.shape[2], 1, _QUERY_TOKENS, query.device)
    asked = spread(key.shape[2], 1, _KEY_TOKENS, key.device)
    queries, keys = query[:_SEQUENCES, :, asking].float(), key[:_SEQUENCES, :, asked].float()
    with torch.autocast(query.device.type, enabled=False):
        by_key = queries.unflatten(1, (keys.shape[1], -1))  # heads may share keys
        logits = torch.matmul(by_key, keys[:, :, None].mT)
    if causal and query.shape[2] == key.shape[2]:
        logits *= asking[:, None] >= asked
    return logits.abs().amax().mul_(query.shape[-1] ** -0.5 if scale is None else scale)


class _Calls(TorchFunctionMode):
    """Sees `scaled_dot_product_attention` under whatever name it was imported, which a patch would not."""

    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _SDPA:
            self._see(args, kwargs or {})
        return func(*args, **(kwargs or {}))


class AttentionCheck:
    def __init__(
        self,
        model: torch.nn.Module,
        matrices: Sequence[Matrix],
        hooks: StepHooks,
        readings: Readings,
        warn: Callable[[str], None],
    ) -> None:
        self._hooks, self._readings, self._warn = hooks, readings, warn
        self._callers = _find_callers(model, matrices)
        self._misses: dict[Matrix, int] = {}
        self._waiting: set[Matrix] = set()
        self._entered: dict[int, contextlib.ExitStack] = {}  # by thread, as torch keeps its modes

    def watch(self, matrices: Sequence[Matrix]) -> None:
        self._waiting = {matrix for matrix in matrices if matrix in self._callers}
        for matrix in self._waiting:
            caller, tracing = self._callers[matrix], self._hooks.tracing
            if (core := next(filter(is_attention_core, caller.modules()), None)) is not None:
                self._hooks.before(core, functools.partial(self._see_core, matrix, core))
            elif self._misses.get(matrix, 0) < _MOST_MISSES:  # or it computes attention in another way
                enter = untraced(functools.partial(self._enter, matrix), tracing)
                self._hooks.keep(caller.register_forward_pre_hook(enter))
                leave = untraced(lambda *_: self.leave(), tracing)
                self._hooks.keep(caller.register_forward_hook(leave, always_call=True))

    def _enter(self, matrix: Matrix, *_: Any) -> None:
        if matrix in self._waiting and torch.is_grad_enabled() and not capturing():
            self._misses[matrix] = self._misses.get(matrix, 0) + 1
            see = untraced(functools.partial(self._see_call, matrix), self._hooks.tracing)
            self._entered.setdefault(threading.get_ident(), contextlib.ExitStack()).enter_context(_Calls(see))

    def leave(self) -> None:
        """Also for a pass that Ctrl-C has cut short, after which torch calls no hook."""
        self._entered.pop(threading.get_ident(), contextlib.ExitStack()).close()

    def _see_call(self, matrix: Matrix, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = (
            dict(zip(("query", "key", "value", "mask", "dropout", "is_causal"), args, strict=False)) | kwargs
        )
        with unnoticed(matrix.module, self._warn):
            self._misses[matrix] = 0
            self._measure(matrix, given["query"], given["key"], given.get("scale"), given.get("is_causal"))

    def _see_core(self, matrix: Matrix, core: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        query: Any = args[0] if args else kwargs.get("query_layer")
        key: Any = args[1] if len(args) > 1 else kwargs.get("key_layer")
        layout = kwargs.get("qkv_format") or getattr(core, "qkv_format", "sbhd")
        order = {"sbhd": (1, 2, 0, 3), "bshd": (0, 2, 1, 3), "thd": (1, 0, 2)}.get(layout)
        if order and is_plain(query) and is_plain(key):
            mask = str(kwargs.get("attn_mask_type") or getattr(core, "attn_mask_type", ""))
            scale = getattr(core, "softmax_scale", None)
            self._measure(matrix, query.permute(order), key.permute(order), scale, "causal" in mask)

    def _measure(self, matrix: Matrix, query: Any, key: Any, scale: float | None, causal: Any) -> None:
        if (
            matrix in self._waiting
            and is_plain(query)
            and is_plain(key)
            and 3 <= query.dim() == key.dim() <= 4
        ):
            self._waiting.discard(matrix)
            query, key = (each if each.dim() == 4 else each[None] for each in (query, key))
            logit = _largest_logit(query, key, scale, bool(causal))
            self._readings.add_value(matrix.tensor, "layer_attention_logit", logit)
