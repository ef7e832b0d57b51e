"""Let Megatron Core's optimizers, DDP and schedules run on a CPU. On a GPU nothing here is needed."""

import contextlib
from unittest import mock

import megatron.core.optimizer as optimizers
import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads
from torch.overrides import TorchFunctionMode


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.type and len(args) == 1 and not kwargs:  # Megatron checks these names
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs)


@contextlib.contextmanager
def on_cpu():
    """Redirect device calls, and choose the plain-torch fallbacks that Megatron ships."""
    with (
        _CudaIsCpu(),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        mock.patch.multiple(
            torch.cuda, current_device=lambda: "cpu", synchronize=lambda *_: None, current_stream=mock.Mock()
        ),
        mock.patch.multiple(optimizers, Adam=torch.optim.AdamW, USING_PYTORCH_OPTIMIZER=True),
        mock.patch.multiple(
            clip_grads,
            multi_tensor_applier=utils.local_multi_tensor_applier,
            l2_norm_impl=utils.local_multi_tensor_l2_norm,
            multi_tensor_scale_impl=utils.local_multi_tensor_scale,
        ),
        mock.patch.object(optimizers.optimizer, "multi_tensor_applier", utils.local_multi_tensor_applier),
        mock.patch.object(optimizers.optimizer, "multi_tensor_scale_impl", utils.local_multi_tensor_scale),
    ):
        yield
