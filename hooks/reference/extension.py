"""Assemble the module that stands where TE's compiled `transformer_engine_torch` would."""

import enum
import functools
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from fp8guard.hooks.reference import activations, casts, formats, gemm, norms, nvfp4, per_tensor, surroundings

_KERNELS: tuple[Callable[..., Any], ...] = (
    casts.bgrad_quantize,
    casts.create_empty_quantized_tensor,
    casts.dequantize,
    casts.fused_multi_quantize,
    casts.quantize,
    casts.split_quantize,
    gemm.generic_gemm,
    gemm.te_general_grouped_gemm,
    norms.layernorm_bwd,
    norms.layernorm_fwd,
    norms.rmsnorm_bwd,
    norms.rmsnorm_bwd_add,
    norms.rmsnorm_fwd,
    nvfp4.nvfp4_2d_scale_transpose,
    nvfp4.nvfp4_data_transpose,
    per_tensor.fp8_transpose,
    per_tensor.fused_amax_and_scale_update_after_reduction,
    surroundings.dropout_bwd,
    surroundings.dropout_fwd,
    surroundings.fused_multi_row_padding,
    surroundings.fused_multi_row_unpadding,
    surroundings.fused_rope_backward,
    surroundings.fused_rope_forward,
)


class _Missing(type):
    """A name that we lack: usable as a base class, annotation or enum, but loud when called."""

    def __getattr__(cls, name: str) -> int:
        if not name.isupper() and not name.startswith("NVTE_"):
            raise AttributeError(name)
        member = len(vars(cls))
        setattr(cls, name, member)
        return member

    def __call__(cls, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"the reference kernels do not include {cls.__name__}")


def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a kernel from autograd, autocast and torch.compile, as C++ would be."""

    @functools.wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return function(*args, **kwargs)

    hidden: Callable[..., Any] = torch.compiler.disable(kernel)
    return hidden


def _enum(name: str, members: Any) -> Any:
    return enum.IntEnum(name, members, start=0, module="transformer_engine_torch")


def _slots(name: str, *patterns: str) -> Any:
    return _enum(name, [pattern.format(gemm) for gemm in (1, 2, 3) for pattern in patterns])


def build() -> ModuleType:
    module = ModuleType("transformer_engine_torch")
    names = vars(module)

    def missing(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return names.setdefault(name, _Missing(name, (), {}))

    kernels = {**{kernel.__name__: kernel for kernel in _KERNELS}, **activations.KERNELS}
    names.update(
        {name: _opaque(kernel) for name, kernel in kernels.items()},
        DType=formats.DType,
        FP8TensorMeta=type("FP8TensorMeta", (), {"__module__": module.__name__}),
        FP8FwdTensors=_slots("FP8FwdTensors", "GEMM{}_INPUT", "GEMM{}_WEIGHT", "GEMM{}_OUTPUT"),
        FP8BwdTensors=_slots("FP8BwdTensors", "GRAD_OUTPUT{}", "GRAD_INPUT{}"),
        get_cublasLt_version=lambda: 120900,
        get_cudnn_version=lambda: 91500,
        get_num_cublas_streams=lambda: 1,
    )
    if formats.TE_VERSION >= (2, 18):  # also checked for matching members at import
        backends = {"NVTE_No_Backend": -1, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
        names["NVTE_Fused_Attn_Backend"] = _enum("NVTE_Fused_Attn_Backend", backends)
    # TE's cpp_extensions star-imports this module, and needs the fallback for missing names too.
    public = [name for name in names if not name.startswith("_")]
    names.update(
        __getattr__=missing, __all__=[*public, "__getattr__"], __spec__=ModuleSpec(module.__name__, None)
    )
    return module
