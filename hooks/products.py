"""A few elements of a linear layer's output, beside what FP32 arithmetic gives for them."""

from typing import Any, NamedTuple

import torch

from fp8guard.hooks.samples import spread

_TOKENS, _OUTPUTS = 8, 64


class Product(NamedTuple):
    output: torch.Tensor
    product: torch.Tensor
    bias: torch.Tensor
    terms: torch.Tensor  # the sum of the squares of the product's terms


def is_plain(tensor: Any) -> bool:
    """Dense and readable. FSDP and torchtitan's recompute leave tensors that have a shape and no storage."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_sparse:
        return False
    return bool(tensor.numel() and tensor.untyped_storage().size() and not tensor.is_meta)


def some_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The same tokens of any two tensors that have equally many."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[spread(len(rows), len(rows), _TOKENS, rows.device)].float()


def product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, output: torch.Tensor
) -> Product:
    """`x` and `output` are `some_rows`."""
    at = spread(len(weight), len(weight), _OUTPUTS, weight.device)
    rows = weight[at].float().T
    exact = x @ rows
    added = torch.zeros_like(exact) if bias is None else bias[at].expand_as(exact)
    return Product(output[:, at], exact, added, x.square() @ rows.square())
