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


def _miscast(values: torch.Tensor) -> torch.Tensor:
    """The values themselves, and what is left of them by casts whose scales are ever larger, or too small."""
    levels = values.abs().max() * 2 ** -torch.arange(0, 10, 1 / 12, device=values.device)[:, None, None]
    clips, steps = levels[::9], 2 * levels[1:37]
    return torch.cat([values.clamp(-clips, clips), (values / steps).round() * steps])


def miscast_fits(x: torch.Tensor, weight: torch.Tensor, found: Product) -> torch.Tensor:
    """The cosines of the output with the true product, and then with the products of miscast operands."""
    rows = weight[spread(len(weight), len(weight), _OUTPUTS, weight.device)].float()
    products = torch.einsum("atk,bok->abto", _miscast(x), _miscast(rows)).reshape(-1, found.output.numel())
    return torch.cosine_similarity(products, (found.output - found.bias).reshape(1, -1), eps=1e-30)


def product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, output: torch.Tensor
) -> Product:
    """`x` and `output` are `some_rows`."""
    at = spread(len(weight), len(weight), _OUTPUTS, weight.device)
    rows = weight[at].float().T
    exact = x @ rows
    added = torch.zeros_like(exact) if bias is None else bias[at].expand_as(exact)
    return Product(output[:, at], exact, added, x.square() @ rows.square())
