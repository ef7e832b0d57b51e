"""What a TE module should have put out for a few tokens, from its weights as they are now."""

from typing import Any

import torch
import transformer_engine.pytorch as te

from fp8guard.hooks.products import Product, is_plain, product, some_rows
from fp8guard.hooks.te import recompute


def product_of(module: Any, key: str, x: Any, splits: Any, output: Any) -> Product | None:
    """`key` names a weight, and `splits` are a grouped linear's. None where this rank cannot tell."""
    if not (is_plain(x) and is_plain(output)) or (mode := parallel_mode(module)) in ("row", "both"):
        return None
    if mode and module.sequence_parallel:
        output = own_tokens(module, output)
    if isinstance(module, te.GroupedLinear):
        if (span := span_of(key, splits)) is None:
            return None
        x, output = (recompute.rows(whole)[span] for whole in (x, output))
    elif not isinstance(module, te.Linear | te.LayerNormLinear | te.LayerNormMLP):
        return None
    tokens: torch.Tensor | None = some_rows(x)
    if isinstance(module, te.LayerNormLinear | te.LayerNormMLP):
        bias = None if module.normalization == "RMSNorm" else module.layer_norm_bias
        tokens = recompute.normed(some_rows(x), module, module.layer_norm_weight, bias)
    if isinstance(module, te.LayerNormMLP) and tokens is not None:
        tokens, key = _hidden(module, tokens), "fc2_weight"
    if tokens is None or (weight := recompute.values_of(getattr(module, key))) is None:
        return None
    # Of a linear that splits its weight, this is the first piece, and so gives the first outputs.
    bias = getattr(module, key.replace("weight", "bias")) if module.apply_bias else None
    return product(tokens, weight, bias, some_rows(output))


def span_of(key: str, splits: Any) -> slice | None:
    """The tokens of one expert of a grouped linear. None if it has none, or only the GPU knows them."""
    expert = key.removeprefix("weight")
    if not expert.isdigit() or (torch.is_tensor(splits) and not splits.is_cpu):
        return None
    *before, own = (int(size) for size in splits[: int(expert) + 1])
    return slice(sum(before), sum(before) + own) if own else None


def parallel_mode(module: Any) -> str | None:
    """Under tensor parallelism: `column`, `row`, or `both` for a fused MLP. Else None."""
    return getattr(module, "parallel_mode", "both") if getattr(module, "tp_size", 1) > 1 else None


def own_tokens(module: Any, gathered: torch.Tensor) -> torch.Tensor:
    """The rows that sequence parallelism leaves to this rank outside the layer."""
    return recompute.rows(gathered).chunk(module.tp_size)[torch.distributed.get_rank(module.tp_group)]


def _hidden(module: Any, tokens: torch.Tensor) -> torch.Tensor | None:
    activation, weight = recompute.activation(module.activation), recompute.values_of(module.fc1_weight)
    if activation is None or weight is None:
        return None
    hidden = recompute.times(tokens, weight.T)
    return activation(hidden + module.fc1_bias if module.use_bias else hidden)
