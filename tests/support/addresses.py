"""Where each tensor of a job lies, as a CUDA graph would remember it."""

import types

import torch
from torch.multiprocessing.reductions import StorageWeakRef


def _walk(path, value, seen, *, gradients):
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.numel():
        yield path, value
    if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
        return
    seen[id(value)] = value
    inside = {}
    if isinstance(value, dict):
        inside = {id(key) if torch.is_tensor(key) else key: each for key, each in value.items()}
    elif isinstance(value, list | tuple):
        inside = dict(enumerate(value))
    elif not type(value).__module__.startswith(("fp8guard", "builtins")):
        inside = dict(getattr(value, "__dict__", {}))
    if gradients and isinstance(value, torch.nn.Parameter):
        inside["grad"] = value.grad
    for key, each in inside.items():
        yield from _walk(f"{path}.{key}", each, seen, gradients=gradients)


class Addresses:
    """Holds no tensor, so that it keeps none alive."""

    def __init__(self, *, gradients=False, **roots):
        self._roots, self._gradients = roots, gradients
        self.before = {path: (StorageWeakRef(t.untyped_storage()), t.data_ptr()) for path, t in self._now()}

    def _now(self):
        return _walk("", self._roots, {}, gradients=self._gradients)

    def freed(self):
        return [path for path, (storage, _) in self.before.items() if storage.expired()]

    def moved(self):
        """Those whose place in the job now holds another tensor, or none."""
        now = {path: tensor.data_ptr() for path, tensor in self._now()}
        moved = (path for path, (_, address) in self.before.items() if now.get(path) != address)
        return [path for path in moved if "_module_groups" not in path]  # TE's fusers only list the weights
