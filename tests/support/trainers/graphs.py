"""A CUDA graph on a CPU: it records a pass's operators, and replays them on the same tensors."""

import contextlib
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from tests.support.toys import WIDTH


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._written = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass calls plain operators in turn
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        if operator._schema.is_mutable and torch.is_tensor(target := args[0]):
            self._written.append((target.data, target.data.clone()))
        result = operator(*args, **kwargs or {})
        self._calls.append(
            (operator, pytree.tree_map_only(torch.Tensor, _alias, (args, kwargs or {}, result)))
        )
        return result

    def register_generator_state(self, _):
        pass

    @contextlib.contextmanager
    def capture(self, **_):
        with (
            mock.patch.multiple(
                torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
            ),
            self,
        ):
            yield
        for target, before in reversed(self._written):  # a capture computes nothing
            target.copy_(before)

    @torch.no_grad()
    def replay(self):
        for operator, (args, kwargs, kept) in self._calls:
            result = operator(*args, **kwargs)
            for old, new in zip(pytree.tree_leaves(kept), pytree.tree_leaves(result), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _alias(tensor):
    return tensor.data


def graphs_on_cpu():
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=Graph,
        graph=lambda graph, **_: graph.capture(),
        graph_pool_handle=object,
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        stream=lambda _: contextlib.nullcontext(),
    )


class Capturable(torch.nn.Module):
    """Stands in for the task, whose forward pass reads values."""

    def __init__(self, _faults=None):
        torch.manual_seed(0)
        super().__init__()
        self.first, self.head = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 8)
        convert_to_float8_training(
            self, config=Float8LinearConfig(emulate=True), module_filter_fn=lambda _, name: name == "first"
        )
        self.losses, self.weights = {}, {}

    def forward(self, x, labels, **_):
        logits = self.head(self.first(x.to(self.head.weight.dtype)).relu())
        return {"loss": torch.nn.functional.cross_entropy(logits.float(), labels)}
