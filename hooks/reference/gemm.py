"""Matrix products of quantized operands, accumulated in FP32."""

from collections.abc import Sequence
from typing import Any

import torch

from fp8guard.hooks.reference import activations
from fp8guard.hooks.reference.casts import emit, layout_of, load
from fp8guard.hooks.reference.formats import rows, torch_dtype


def generic_gemm(
    A: Any,
    transa: bool,
    B: Any,
    transb: bool,
    D: Any,
    quantizer: Any,
    out_dtype: Any,
    bias: torch.Tensor | None,
    bias_type: Any,
    gelu: bool,
    gelu_in: torch.Tensor | None,
    grad: bool,
    workspace: Any,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    comm_overlap: Any = None,
    comm_type: Any = None,
    extra_output: Any = None,
    bulk_overlap: bool = False,
    alpha: float = 1.0,
    beta: float | None = None,
) -> tuple[Any, torch.Tensor | None, torch.Tensor | None, None]:
    """cuBLAS is column-major, so in torch's terms the result is op(B) @ op(A)."""
    if comm_overlap is not None:
        raise NotImplementedError("the reference kernels do not overlap communication")
    kinds: tuple[type, type] = type(A), type(B)
    if layout_of(kinds[0]) is not layout_of(kinds[1]):
        raise RuntimeError(f"a GEMM cannot mix {kinds[0].__name__} and {kinds[1].__name__}")
    a, b = rows(load(A, not transa)), load(B, transb)
    out = (rows(b).T if transb else b) @ (a.T if transa else a)
    if alpha != 1.0:
        out *= alpha
    dtype = A.dtype if out_dtype is None else torch_dtype(out_dtype)
    bias_grad = pre_gelu = None
    if bias is not None and grad:
        bias_grad = rows(b).sum(0).to(torch_dtype(bias_type))
    elif bias is not None:
        out += bias
    if gelu and grad:
        out = activations.gradient(activations.gelu, out, gelu_in)
    elif gelu:
        pre_gelu, out = out.to(dtype), activations.gelu(out)
    if accumulate:
        out += (1.0 if beta is None else beta) * load(D).reshape(out.shape)
    return emit(out, quantizer, dtype, D), bias_grad, pre_gelu, None


def te_general_grouped_gemm(
    A: Sequence[Any],
    transa: bool,
    B: Sequence[Any],
    transb: bool,
    D: Sequence[torch.Tensor],
    dtype: Any,
    splits: Sequence[int],
    biases: Sequence[torch.Tensor],
    bias_type: Any,
    single_output: bool,
    pre_gelu: Any,
    grad: bool,
    workspaces: Any,
    workspace_size: int,
    accumulate: bool,
    use_split_accumulator: bool,
    sm_count: int,
) -> Sequence[torch.Tensor]:
    outputs = D[0].split(list(splits)) if single_output else D
    for a, b, out, bias in zip(A, B, outputs, biases, strict=True):
        epilogue = (bias if bias.numel() else None, bias_type, False, None, grad)
        bias_grad = generic_gemm(
            a, transa, b, transb, out, None, dtype, *epilogue, None, 0, accumulate, False
        )[1]
        if bias_grad is not None:
            bias.copy_(bias_grad)
    return biases
