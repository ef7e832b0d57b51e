"""Real optimizers that keep their state in unusual ways, made to run on a CPU."""

import contextlib
from unittest import mock

import torch
from transformer_engine.pytorch.optimizers import FusedAdam, fused_adam

HALF, BF16, FP8 = torch.float16, torch.bfloat16, torch.uint8
FUSED = {
    "fp32": {},
    "fp16 moments": {"exp_avg_dtype": HALF, "exp_avg_sq_dtype": HALF},
    "bf16 moments": {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16},
    "fp8 moments": {"exp_avg_dtype": FP8, "exp_avg_sq_dtype": FP8},
    "fp16 masters": {"master_weight_dtype": HALF},
    "remainders": {"store_param_remainders": True},
}


def joined(weight, remainder):
    """The FP32 master that TE's kernel makes of a BF16 weight and 16 more bits."""
    upper = weight.view(torch.int16) - (remainder < 0).short()
    return torch.stack([remainder, upper], -1).view(torch.float32).squeeze(-1)


def adam_kernel(_kernel, _flag, lists, lr, beta1, beta2, eps, step, *_):
    for grad, weight, first, second, *master in zip(*lists, strict=True):
        kept = master[0] if master else weight
        exact = joined(weight, kept) if kept.dtype is torch.int16 else kept
        first.lerp_(grad.to(first.dtype), 1 - beta1)
        second.lerp_(grad.float().square().to(second.dtype), 1 - beta2)
        exact -= lr * first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)
        if kept.dtype is torch.int16:
            lower, upper = exact.view(torch.int16).unflatten(-1, (-1, 2)).unbind(-1)
            kept.copy_(lower)
            weight.copy_((upper + (lower < 0).short()).view(BF16))
        else:
            weight.copy_(exact)


def fused(kind):
    return lambda parameters: FusedAdam(parameters, lr=1e-2, master_weights=True, **FUSED[kind])


def low_bit(name):
    import torchao.optim

    return lambda parameters: getattr(torchao.optim, name)(parameters, lr=1e-2)


@contextlib.contextmanager
def without_a_gpu():
    """TE's multi-tensor kernel in plain torch, and streams and pinned memory that do nothing."""
    empty_like, stream = torch.empty_like, mock.Mock()
    with (
        mock.patch.object(fused_adam, "multi_tensor_applier", adam_kernel),
        mock.patch("torchao.optim.cpu_offload.get_available_devices", lambda: ["cuda"]),
        mock.patch.multiple(
            torch.cuda, Stream=stream, current_stream=stream, stream=lambda _: contextlib.nullcontext()
        ),
        mock.patch("torch.empty_like", lambda *args, pin_memory=False, **more: empty_like(*args, **more)),
        mock.patch("torch.Tensor.pin_memory", lambda tensor: tensor),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def torchao_offload(parameters, **options):
    from torchao.optim import CPUOffloadOptimizer

    return CPUOffloadOptimizer(parameters, **{"lr": 1e-2, **options})


def megatron_offload(parameters):
    """The first parameter is updated on the host, and the others by FusedAdam."""
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    parameters = list(parameters)
    on_device = set(map(id, parameters))
    with mock.patch("torch.Tensor.is_cuda", property(lambda tensor: id(tensor) in on_device)):
        return HybridDeviceOptimizer(
            parameters,
            offload_fraction=0.1,
            cpu_optimizer_cls=torch.optim.AdamW,
            gpu_optimizer_cls=FusedAdam,
            pin_cpu_grads=False,
            lr=1e-2,
        )
