"""The FP8 casts of weights that TE keeps from one micro-batch to the next.

A CUDA graph holds their addresses. So they are never dropped, but cast again in place.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp8guard.hooks.te import private
from fp8guard.hooks.wrapping import wrap_forward


class CachedWeights:
    def __init__(self, holders: Callable[[Any], list[Any]]) -> None:
        """`holders` gives a module itself and its `Casts`, each of which has a cache."""
        self._holders = holders
        self._waiting: dict[Any, Callable[[], None]] = {}

    def refresh(self, module: Any) -> None:
        """Where FSDP holds the weights in shards just now, the cast waits for the module's next call."""

        def late(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._waiting.pop(module)()
            self._recast(module)
            return forward(*args, **kwargs)

        if not self._recast(module) and module not in self._waiting:
            self._waiting[module] = wrap_forward(module, late, outermost=True)

    def _recast(self, module: Any) -> bool:
        caches = map(private.cached_weights, self._holders(module))
        done = [private.recast(module, key, cached) for cache in caches for key, cached in cache.items()]
        return all(done)

    @contextlib.contextmanager
    def kept(self, module: Any) -> Iterator[None]:
        """Inside, the casts are fresh. Afterwards they are as they were, whatever TE has replaced."""
        with contextlib.ExitStack() as undo:
            for cache in map(private.cached_weights, self._holders(module)):
                undo.callback(cache.update, dict(cache))
                undo.callback(cache.clear)
                for attributes in [cached.__dict__ for cached in cache.values()]:
                    undo.callback(attributes.update, dict(attributes))
                    for part in filter(torch.is_tensor, attributes.values()):
                        undo.callback(part.data.copy_, part.clone())
            self.refresh(module)
            if module in self._waiting:  # the passes inside will use up the late cast
                undo.callback(self.refresh, module)
            yield

    def close(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1]()
