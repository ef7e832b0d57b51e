"""Let Megatron's models, optimizers, schedules and `pretrain()` run on a CPU. A GPU needs none of this."""

import contextlib
import sys
import types
from unittest import mock

import megatron.core.optimizer as optimizers
import torch
from megatron.core import utils
from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers, random
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode
from transformer_engine.pytorch.optimizers import fused_adam
from transformer_engine.pytorch.tensor import utils as te_utils


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if function is torch.device and _is_cuda(args[0]):
            return function("cpu")
        if function is torch.Tensor.to:
            args = ["cpu" if _is_cuda(arg) else arg for arg in args]
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:  # Megatron checks these names
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs)


def _to_megatron(answer, real):
    """torch itself, and the guard, must go on seeing no GPU."""
    return lambda: answer if sys._getframe(1).f_globals["__name__"].startswith("megatron.") else real()


def _cpu_mesh(group, device_type, from_group=DeviceMesh.from_group, **options):
    return from_group(group, "cpu", **options)


def _scaled_for_sum(gradients, factor, _config):
    """gloo cannot scale as it reduces."""
    gradients.mul_(factor or 1)
    return torch.distributed.ReduceOp.SUM


def _scaled_copies(_kernel, _flag, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * scale)


def _adamw(_kernel, _flag, lists, lr, beta1, beta2, eps, step, _mode, _corrected, weight_decay):
    for tensors in zip(*lists, strict=True):
        grad, weight, mean, square = (getattr(each, "_local_tensor", each) for each in tensors)
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.sub_(lr * (update + weight_decay * weight))


@contextlib.contextmanager
def on_cpu(*, fused=False):
    """Redirect device calls, and choose the plain-torch fallbacks that Megatron ships.

    `fused` keeps Transformer Engine's FusedAdam and replaces its kernel: Megatron cannot resume AdamW.
    """
    gpu = types.SimpleNamespace(name="CPU", major=9, minor=0, total_memory=2**36)
    with (
        _CudaIsCpu(),
        torch.compiler.set_stance("force_eager"),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        mock.patch.object(DeviceMesh, "from_group", _cpu_mesh),
        mock.patch.object(param_and_grad_buffer, "gradient_reduce_preprocessing", _scaled_for_sum),
        mock.patch.multiple(torch.cuda.nvtx, range_push=lambda _: None, range_pop=lambda: None),
        mock.patch.multiple(
            torch.cuda,
            is_available=_to_megatron(True, torch.cuda.is_available),
            device_count=_to_megatron(1, torch.cuda.device_count),
            current_device=lambda: "cpu",
            set_device=lambda _: None,
            set_stream=lambda _: None,
            synchronize=lambda *_: None,
            get_device_properties=lambda *_: gpu,
            is_current_stream_capturing=lambda: False,
            current_stream=mock.Mock(),
            Stream=mock.Mock(),
            stream=lambda _: contextlib.nullcontext(),
            # The CPU's generator stands in for the device's.
            manual_seed=lambda seed: torch.default_generator.manual_seed(seed),
            get_rng_state=lambda *_, **__: torch.get_rng_state(),
            set_rng_state=lambda state, *_: torch.set_rng_state(state),
        ),
        mock.patch.multiple(
            random,
            _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
            _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
        ),
        mock.patch.object(fused_adam, "multi_tensor_applier", _adamw)
        if fused
        else mock.patch.multiple(optimizers, Adam=torch.optim.AdamW, USING_PYTORCH_OPTIMIZER=True),
        mock.patch.multiple(
            clip_grads,
            multi_tensor_applier=utils.local_multi_tensor_applier,
            l2_norm_impl=utils.local_multi_tensor_l2_norm,
            multi_tensor_scale_impl=utils.local_multi_tensor_scale,
            multi_tensor_scale_tensor_impl=None,
            create=True,
        ),
        mock.patch.object(optimizers.optimizer, "multi_tensor_applier", utils.local_multi_tensor_applier),
        mock.patch.object(optimizers.optimizer, "multi_tensor_scale_impl", utils.local_multi_tensor_scale),
        mock.patch.object(te_utils, "multi_tensor_applier", _scaled_copies, create=True),
        mock.patch.object(layers, "_grad_accum_fusion_available", True),
    ):
        yield
