"""Outside a graph, FlexAttention forms all its logits at once, which for long sequences fills a GPU."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_MOST_LOGITS = 2**27


@contextlib.contextmanager
def flex_attention_in_parts() -> Iterator[None]:
    """Eager calls inside take a few queries at a time. A function mode would miss a recomputed call."""
    flex: Any = sys.modules.get("torch.nn.attention.flex_attention")
    if (whole := getattr(flex, "flex_attention_hop", None)) is None:
        yield
        return
    flex.flex_attention_hop = functools.partial(_in_parts, whole)
    try:
        yield
    finally:
        flex.flex_attention_hop = whole


def _in_parts(whole: Any, query: Any, key: Any, value: Any, score_mod: Any, mask: Any, *rest: Any) -> Any:
    """Of the block mask, an eager call reads only the last item, which is its `mask_mod`."""
    rows = max(_MOST_LOGITS // (query.shape[:2].numel() * key.shape[2]), 1)
    parts = []
    for at, some in enumerate(query.split(rows, 2)):
        score, allowed = _from_row(at * rows, score_mod, mask[-1])
        parts.append(whole(some, key, value, score, (*mask[:-1], allowed), *rest))
    return tuple(torch.cat(each, 2) for each in zip(*parts, strict=True))


def _from_row(first: int, score_mod: Any, mask_mod: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda score, batch, head, row, column: score_mod(score, batch, head, row + first, column),
        lambda batch, head, row, column: mask_mod(batch, head, row + first, column),
    )
