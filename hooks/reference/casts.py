"""Quantize and dequantize, whatever the recipe."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from fp8guard.hooks.reference import blockwise, formats, mxfp8, nvfp4, per_tensor


class Layout(Protocol):
    """How one family of recipes stores a tensor."""

    def empty(
        self, quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Any: ...

    def write(self, values: torch.Tensor, quantizer: Any, out: Any) -> None: ...

    def read(self, tensor: Any, columnwise: bool | None) -> torch.Tensor: ...


# By the start of a class name, which covers each quantizer, tensor and storage class of TE 2.5 to 2.21.
_LAYOUTS: dict[tuple[str, ...], Layout] = {
    ("Float8Quantizer", "Float8CurrentScalingQuantizer", "Float8Tensor"): per_tensor,
    ("Float8Block",): blockwise,
    ("MXFP8",): mxfp8,
    ("NVFP4",): nvfp4,
}


@functools.cache
def layout_of(kind: type) -> Layout | None:
    for base in kind.__mro__:
        for names, layout in _LAYOUTS.items():
            if base.__name__.startswith(names):
                return layout
    return None


def _layout_for(quantizer: Any) -> Layout:
    kind: type = type(quantizer)
    layout = layout_of(kind)
    if layout is None:
        raise NotImplementedError(f"the reference kernels do not include {kind.__name__}")
    return layout


def load(tensor: Any, columnwise: bool | None = None) -> torch.Tensor:
    """FP32 values of any tensor. A GEMM passes `columnwise` to demand the buffer that a GPU would read."""
    kind: type = type(tensor)
    layout = layout_of(kind)
    return tensor.detach().float() if layout is None else layout.read(tensor, columnwise)


def emit(values: torch.Tensor, quantizer: Any, dtype: torch.dtype, out: Any = None) -> Any:
    """Store FP32 `values` as `dtype`, or quantized if there is a quantizer."""
    if quantizer is None:
        if out is None:
            return values.to(dtype).contiguous()
        out.data.copy_(values.reshape(out.shape))
        return out
    layout = _layout_for(quantizer)
    if out is None:
        out = layout.empty(quantizer, values.shape, dtype, values.device)
    layout.write(values, quantizer, out)
    return out


def is_fused(quantizer: Any) -> bool:
    """Whether an activation's kernel casts its FP32 result itself.

    A scale that follows from the whole result, or from a tile of it, takes a second kernel. That one reads
    what the first has stored in the layer's type, so the values are rounded twice.
    """
    layout = quantizer is not None and _layout_for(quantizer)
    return layout is mxfp8 or (layout is per_tensor and per_tensor.is_delayed(quantizer))


def emit_activation(values: torch.Tensor, quantizer: Any, dtype: torch.dtype) -> Any:
    if quantizer is None or is_fused(quantizer):
        return emit(values, quantizer, dtype)
    stored = values.to(dtype).float()
    if _layout_for(quantizer) is not per_tensor:
        return emit(stored, quantizer, dtype)
    out = per_tensor.empty(quantizer, values.shape, dtype, values.device)
    per_tensor.write(stored, quantizer, out, formats.amax_of(values))  # the first kernel takes the amax
    return out


def emit_norm(values: torch.Tensor, quantizer: Any, dtype: torch.dtype, out: Any) -> Any:
    """Unlike an activation's, a norm's amax is of the stored values, and its MXFP8 cast is not fused."""
    fused = is_fused(quantizer) and _layout_for(quantizer) is per_tensor
    return emit(values if fused else values.to(dtype).float(), quantizer, dtype, out)


def create_empty_quantized_tensor(
    quantizer: Any, shape: Sequence[int], dtype: torch.dtype, device: Any = None, pin_memory: bool = False
) -> Any:
    device = torch.device(device or "cuda")
    if device.type == "cuda" and not torch.cuda.is_available():
        device = torch.device("cpu")
    return _layout_for(quantizer).empty(quantizer, shape, dtype, device)


def quantize(tensor: Any, quantizer: Any, output: Any = None, noop: torch.Tensor | None = None) -> Any:
    if noop is not None and noop.item() == 1:
        return output
    return emit(load(tensor), quantizer, tensor.dtype, output)


def dequantize(tensor: Any, otype: Any) -> torch.Tensor:
    return load(tensor).to(formats.torch_dtype(otype)).contiguous()


def split_quantize(
    tensor: torch.Tensor, sections: Sequence[int], quantizers: Sequence[Any], *_: Any, **__: Any
) -> list[Any]:
    return [quantize(*pair) for pair in zip(tensor.split(list(sections)), quantizers, strict=True)]


def fused_multi_quantize(
    tensors: Sequence[torch.Tensor], outputs: Sequence[Any] | None, quantizers: Sequence[Any], otype: Any
) -> list[Any]:
    """What TE 2.5 calls in place of `split_quantize`."""
    return [quantize(*one) for one in zip(tensors, quantizers, outputs or [None] * len(tensors), strict=True)]


def bgrad_quantize(grad: torch.Tensor, quantizer: Any) -> tuple[torch.Tensor, Any]:
    return formats.rows(grad.float()).sum(0).to(grad.dtype), quantize(grad, quantizer)
