"""A few thousand numbers that stand for a whole gradient, so that no copy of it is needed."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
import torch

Sketch = npt.NDArray[np.float64]
# A prime, so that the alike rows of a weight's gradient do not fall on the same places.
SIZE = 4093


def sketch(gradients: Iterable[torch.Tensor | None]) -> Sketch:
    """Sum stretches of the gradients under fixed random signs, which keeps distances on average."""
    sums: dict[torch.device, torch.Tensor] = {}
    for index, gradient in enumerate(gradients):
        if gradient is None:
            continue
        values = gradient.to_dense().reshape(-1)
        rows, rest = divmod(len(values), SIZE)
        random = np.random.default_rng(index)
        signs = torch.from_numpy(random.choice([-1.0, 1.0], rows + 1)).to(values.device, torch.float32)
        total = sums.setdefault(values.device, signs.new_zeros(SIZE))
        total += signs[:rows] @ values[: rows * SIZE].view(rows, SIZE).float()
        start = int(random.integers(SIZE - rest))  # or all small tensors would share the first places
        total[start : start + rest] += signs[rows] * values[rows * SIZE :]
    return sum((total.cpu().numpy() for total in sums.values()), np.zeros(SIZE))
