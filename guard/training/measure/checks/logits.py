"""Find the modules that compute attention, and see the queries and keys that they compute it from."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fp8guard.hooks.names import named_modules
from fp8guard.hooks.products import is_plain
from fp8guard.hooks.samples import spread
from fp8guard.hooks.storage import dequantized
from fp8guard.training.measure.checks.matrices import Matrix

_QUERIES = re.compile(r"(^|_)(w?q|w?qkv|query|c_attn|in_proj)(_|$)", re.IGNORECASE)
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_SEQUENCES, _ROWS = 2, 64
_SDPA = torch._C._nn.scaled_dot_product_attention
_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm"}
_MASKED = -1e3


def is_attention_core(module: torch.nn.Module) -> bool:
    """TE's, or Megatron's own, which is called in the same way."""
    return any(base.__name__ == "DotProductAttention" for base in type(module).__mro__)


def _is_titan_core(module: torch.nn.Module) -> bool:
    names = {base.__name__ for base in type(module).__mro__}
    return not names.isdisjoint(("FlexInnerAttention", "VarlenInnerAttention"))


@dataclass(frozen=True, eq=False)
class Attention:
    """A module that holds the projections to queries and keys. Its logits are reported under `matrix`."""

    matrix: Matrix
    module: torch.nn.Module
    core: torch.nn.Module | None  # the module that is given the queries and keys, if a known one is


def _named(function: Any, kind: type, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The names in its code, and in that of the functions and methods that it names, with their values."""
    if inspect.isfunction(function := inspect.unwrap(function)):
        for name in function.__code__.co_names:
            value = inspect.getattr_static(kind, name, function.__globals__.get(name))
            yield name, value
            if depth > 0 and inspect.isfunction(value):
                yield from _named(value, kind, depth - 1)


def named_by_forward(kind: type) -> Iterator[tuple[str, Any]]:
    return _named(inspect.getattr_static(kind, "forward"), kind)


def _calls_sdpa(kind: type) -> bool:
    return any(name == _SDPA.__name__ or value is _SDPA for name, value in named_by_forward(kind))


def find_attention(model: torch.nn.Module, matrices: Sequence[Matrix]) -> list[Attention]:
    """In the model's order. What a module calls says more than its name, so that is tried first."""
    first = {matrix.module: matrix for matrix in reversed(matrices)}
    modules = [module for _, module in named_modules(model)]
    kinds = {kind for kind in set(map(type, modules)) if kind.__module__ != "torch.nn.modules.module"}
    kinds = {kind for kind in kinds if _calls_sdpa(kind)}

    def is_core(module: torch.nn.Module) -> bool:
        return is_attention_core(module) or _is_titan_core(module)

    tests: list[Callable[[torch.nn.Module], Any]] = [
        lambda m: type(m) in kinds or any(is_core(child) or type(child) in kinds for child in m.children()),
        lambda m: _ATTENTION.search(type(m).__name__),
        lambda m: any(_QUERIES.search(name) for name, _ in m.named_children()),
    ]
    found: dict[torch.nn.Module, Attention] = {}
    taken: set[torch.nn.Module] = set()
    for test in tests:
        for module in filter(test, reversed(modules)):
            if taken.isdisjoint(module.modules()) and (matrix := next(_queries_first(module, first), None)):
                found[module] = Attention(matrix, module, next(filter(is_core, module.modules()), None))
                taken.update(module.modules())
    return [found[module] for module in modules if module in found]


def _queries_first(module: torch.nn.Module, first: dict[torch.nn.Module, Matrix]) -> Iterator[Matrix]:
    sources = [*(child for name, child in module.named_children() if _QUERIES.search(name)), module]
    return (first[each] for source in sources for each in source.modules() if each in first)


@dataclass(frozen=True)
class Scores:
    """What one attention's logits are made from. Both tensors are batch x heads x tokens x width."""

    query: torch.Tensor
    key: torch.Tensor
    scale: float | None = None
    causal: bool = False
    mask: torch.Tensor | None = None
    formed: torch.Tensor | None = None  # the scaled and masked logits, where the module forms them itself
    sequences: int = _SEQUENCES

    def largest(self, queries: int, keys: int) -> torch.Tensor:
        """Each head's largest magnitude, among so many tokens of a few sequences."""
        query, key = self.query[: self.sequences], self.key[: self.sequences]
        asking = spread(query.shape[2], 1, queries, query.device)
        asked = spread(key.shape[2], 1, keys, key.device)

        def sample(whole: torch.Tensor) -> torch.Tensor:
            whole = whole.expand(*self.query.shape[:3], key.shape[2])[: self.sequences]
            return whole[:, :, asking[:, None], asked]

        with torch.autocast(query.device.type, enabled=False):
            by_key = query[:, :, asking].float().unflatten(1, (key.shape[1], -1))  # heads may share keys
            logits = torch.matmul(by_key, key[:, :, None, asked].float().mT).flatten(1, 2).abs()
        if self.formed is not None:
            formed = sample(self.formed).float().abs()
            return formed.where(formed <= 2 * logits, 0).amax((0, 2, 3))  # a larger one is masked
        if self.causal and query.shape[2] == key.shape[2]:
            logits *= asking[:, None] >= asked
        if self.mask is not None:
            logits *= sample(self.mask) if self.mask.dtype is torch.bool else sample(self.mask) > _MASKED
        return logits.amax((0, 2, 3)).mul_(query.shape[-1] ** -0.5 if self.scale is None else self.scale)


def _scores(query: Any, key: Any, **rest: Any) -> Scores | None:
    """The first of three axes may be the batch, the heads or both, so all of it counts as one head."""
    query, key = (each.to_local() if hasattr(each, "to_local") else each for each in (query, key))
    if not (is_plain(query) and is_plain(key) and 3 <= query.dim() == key.dim()):
        return None
    if query.dim() == 4:
        return Scores(query, key, **rest)

    def folded(each: torch.Tensor) -> torch.Tensor:
        return each[:, None] if each.dim() == 3 else each.flatten(1, -3)

    rest |= {name: folded(each) for name, each in rest.items() if torch.is_tensor(each) and each.dim() > 2}
    return Scores(folded(query), folded(key), **rest, sequences=_ROWS if query.dim() == 3 else _SEQUENCES)


def core_scores(core: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Scores | None:
    query = dequantized(args[0] if args else kwargs.get("query_layer"))  # they arrive in FP8 under `fp8_mha`
    key = dequantized(args[1] if len(args) > 1 else kwargs.get("key_layer"))
    if _is_titan_core(core):
        query, key = (each[None].transpose(1, 2) for each in (query, key))
        return _scores(query, key, scale=kwargs.get("scale"), causal=True)
    axis = kwargs.get("qkv_interleave_dim", -3)
    if (packed := kwargs.get("qkv_layer")) is not None:
        query, key, _ = dequantized(packed).unbind(axis)
    elif (packed := kwargs.get("kv_layer")) is not None:
        key = dequantized(packed).select(axis, 0)
    packing = kwargs.get("packed_seq_params")  # Megatron's
    layout = kwargs.get("qkv_format") or getattr(packing or core, "qkv_format", None) or "sbhd"
    order = {"sbhd": (1, 2, 0, 3), "bshd": (0, 2, 1, 3), "thd": (0, 2, 1, 3)}.get(layout)
    if order is None or type(query) is not torch.Tensor or query.dim() != len(layout):
        return None
    query, key = (each if each.dim() == 4 else each[None] for each in (query, key))
    mask = str(kwargs.get("attn_mask_type") or getattr(core, "attn_mask_type", ""))
    scale = getattr(core, "softmax_scale", None)
    return _scores(query.permute(order), key.permute(order), scale=scale, causal="causal" in mask)


class AttentionCalls(TorchFunctionMode):
    """Sees `scaled_dot_product_attention` under whatever name it was imported, which a patch would not.

    It also sees a product of two activations that goes on to a softmax. `see` is given a way to the scores.
    """

    def __init__(self, see: Callable[[Callable[[], Scores | None]], None]) -> None:
        super().__init__()
        self._see = see
        self._factors: Sequence[torch.Tensor] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is _SDPA:
            self._see(lambda: _sdpa_scores(*args, **kwargs))
        elif name in _PRODUCTS and len(args) > 1 and min(each.dim() for each in args[-2:]) > 2:
            self._factors = args[-2:]
        elif name == "softmax" and args and self._factors:
            self._see(lambda: _formed_scores(self._factors, args[0]))
        return func(*args, **kwargs)


def _sdpa_scores(query: Any, key: Any, *rest: Any, **kwargs: Any) -> Scores | None:
    given = dict(zip(("value", "attn_mask", "dropout_p", "is_causal"), rest, strict=False)) | kwargs
    mask = given.get("attn_mask") if is_plain(given.get("attn_mask")) else None
    return _scores(query, key, scale=given.get("scale"), causal=bool(given.get("is_causal")), mask=mask)


def _formed_scores(factors: Sequence[torch.Tensor], formed: torch.Tensor) -> Scores | None:
    query, key = factors[0], factors[1].mT
    if not is_plain(formed) or formed.numel() != query.shape[:-1].numel() * key.shape[-2]:
        return None
    if query.dim() == 3 and formed.dim() == 4:  # `bmm` takes the batch and the heads as one axis
        query, key = (each.unflatten(0, formed.shape[:2]) for each in (query, key))
    return _scores(query, key, formed=formed)
