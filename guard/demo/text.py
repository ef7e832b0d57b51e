"""Real text that every Python has: the language reference behind `help()`, as bytes."""

import functools
from pydoc_data.topics import topics

import numpy as np
import torch

BATCH, CONTEXT = 16, 32
_VALIDATION_BATCHES = 16


@functools.cache
def _corpus() -> tuple[torch.Tensor, torch.Tensor]:
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    split = len(tokens) * 9 // 10
    return tokens[:split], tokens[split:]


def _windows(tokens: torch.Tensor, starts: np.ndarray) -> torch.Tensor:
    return tokens.unfold(0, CONTEXT + 1, 1)[torch.from_numpy(starts)]


def training_batch(seed: int, step: int) -> torch.Tensor:
    """`BATCH` rows of `CONTEXT + 1` bytes. They depend on nothing else, so twin runs see the same data."""
    tokens = _corpus()[0]
    return _windows(tokens, np.random.default_rng([seed, step]).integers(len(tokens) - CONTEXT, size=BATCH))


def validation_batches() -> tuple[torch.Tensor, ...]:
    tokens = _corpus()[1]
    starts = np.linspace(0, len(tokens) - CONTEXT - 1, _VALIDATION_BATCHES * BATCH).astype(np.int64)
    return tuple(_windows(tokens, starts).split(BATCH))
