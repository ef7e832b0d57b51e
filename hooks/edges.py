"""See the gradient that one call of a module passes to an input, without adding to the autograd graph.

A hook on the input itself would get the sum over all its uses, and an extra view could reorder that sum.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

_MOST_NODES = 48
_TORCH_PRODUCTS = ("MmBackward0", "AddmmBackward0", "BmmBackward0")
# One of torch's own operations, other than products, sums, casts, padding and changes of shape.
_MORE = re.compile(
    r"(?!(Mm|Addmm|Bmm|Add|ToCopy|Clone|Alias|T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Expand|Squeeze"
    r"|Unsqueeze|Slice|Cat|ConstantPadNd)Backward)\w+Backward\d"
)


class Edge(NamedTuple):
    node: Any
    at: int  # among the gradients that the node returns
    transposed: bool

    def on_gradient(self, hook: Callable[[torch.Tensor | None], None]) -> RemovableHandle:
        at, transposed = self.at, self.transposed  # a hook that held its node would keep the graph alive

        def see(gradients: Any, _: Any) -> None:
            hook(gradients[at].t() if transposed and gradients[at] is not None else gradients[at])

        handle: RemovableHandle = self.node.register_hook(see)
        return handle


class CallGraph(NamedTuple):
    edges: list[Edge | None]  # for each input, None unless the output depends on it by exactly one edge
    torch_multiplies: bool  # torch's own matrix product is in it, as opposed to one with a custom backward
    does_more: bool  # it holds an activation, a mask, a multiplier or a residual
    has_residual: bool  # it uses an input twice


def _transposes_to(tensor: torch.Tensor, node: Any, number: int) -> int | None:
    """None unless only casts and transposes lie between the node and the tensor.

    The edge must end above those: autocast shares one cast among all calls, and they run only on demand.
    """
    count = 0
    while node is not tensor.grad_fn and (name := type(node).__name__) in ("ToCopyBackward0", "TBackward0"):
        count += name == "TBackward0"
        node, number = node.next_functions[0]
    if tensor.grad_fn is None:
        return count if getattr(node, "variable", None) is tensor else None
    return count if node is tensor.grad_fn and number == tensor.output_nr else None


def call_graph(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> CallGraph:
    found: list[list[Edge]] = [[] for _ in inputs]
    nodes: list[Any] = [output.grad_fn]
    for node in nodes:
        if len(nodes) > _MOST_NODES:
            return CallGraph([None] * len(inputs), torch_multiplies=False, does_more=True, has_residual=False)
        for at, (below, number) in enumerate(node.next_functions):
            if below is None:
                continue
            for edges, each in zip(found, inputs, strict=True):
                if (count := _transposes_to(each, below, number)) is not None:
                    edges.append(Edge(node, at, count % 2 == 1))
                    break
            else:
                if below.next_functions and below not in nodes:
                    nodes.append(below)
    has_residual = any(len(edges) > 1 for edges in found)
    return CallGraph(
        [edges[0] if len(edges) == 1 else None for edges in found],
        any(type(node).__name__ in _TORCH_PRODUCTS for node in nodes),
        has_residual or any(_MORE.match(type(node).__name__) for node in nodes),
        has_residual,
    )


class WeightHook:
    """A hook on a weight's gradient, which costs nothing once it is removed.

    torch's own handle leaves an empty hook, for which every later backward pass would enter Python.
    """

    def __init__(self, weight: torch.Tensor, hook: Callable[[Any], None]) -> None:
        self._weight, self._handle = weight, weight.register_hook(hook)

    def remove(self) -> None:
        self._handle.remove()
        if self._weight._backward_hooks == {}:
            self._weight._backward_hooks = None


def leaves_below(node: Any) -> list[torch.Tensor]:
    """The nearest of the tensors that the backward pass under way would reach through this node."""
    nodes = [node] if node is not None and torch._C._will_engine_execute_node(node) else []
    for each in itertools.islice(nodes, _MOST_NODES):
        nodes += [below for below, _ in each.next_functions if below is not None and below not in nodes]
    return [each.variable for each in nodes if hasattr(each, "variable")]


def on_output_gradient(output: torch.Tensor, hook: Callable[[torch.Tensor | None], None]) -> RemovableHandle:
    """The gradient as the module gets it, after any hook that the user has put on the output."""
    # After an in-place operation on a view, such as that of a batch of sequences, gradients bypass its node.
    node: Any = output.grad_fn
    number = output.output_nr
    if type(node).__name__ == "ViewBackward0" and node._saved_self_sym_sizes[-1:] == output.shape[-1:]:
        node, number = node.next_functions[0]
    handle: RemovableHandle = node.register_prehook(lambda gradients: hook(gradients[number]))
    return handle
