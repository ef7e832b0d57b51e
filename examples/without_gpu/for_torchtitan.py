"""Let torchtitan's Trainer run on a CPU and a stable torch. On a GPU nothing here is needed.

Import this before `torchtitan.trainer`.
"""

import contextlib
import importlib
import importlib.util
import sys
import types
from unittest import mock

import torch
import torch.distributed.pipelining as pipelining

# Only torchtitan's own data loaders and loggers use these, and the example has no need of those.
_OPTIONAL = {
    "grain": ("grain", "grain.python", "grain.experimental", "grain.python.experimental"),
    "datasets": ("datasets", "datasets.distributed"),
    "renderers": ("renderers", "renderers.configs"),
    "tensorboard": ("torch.utils.tensorboard",),
}


class _Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        inner = sys.modules.get(f"{self.__name__}.{name}")
        return inner or type(name, (), {"__class_getitem__": classmethod(lambda cls, _: cls)})


def _import_trainer():
    names = [name for key, names in _OPTIONAL.items() if not importlib.util.find_spec(key) for name in names]
    sys.modules.update({name: _Placeholder(name) for name in names})
    # Its mixture-of-experts runtime imports these from torch's nightly builds.
    nightly = ("analyze_pipeline_activation_liveness", "PipelineStageInfo")
    try:
        with mock.patch.multiple(
            pipelining, create=True, **{n: getattr(pipelining, n, None) for n in nightly}
        ):
            importlib.import_module("torchtitan.trainer")
    finally:
        for name in names:
            del sys.modules[name]


_import_trainer()


@contextlib.contextmanager
def on_cpu():
    """Stand a CPU in for the device. The default process group must exist."""
    device = mock.Mock()
    device.get_device_name.return_value = "CPU"
    device.get_device_properties.return_value.total_memory = 1
    device.memory_stats.return_value = {}
    replaced = {
        "device_type": "cpu",
        "device_module": device,
        "get_local_device": lambda: torch.device("cpu"),
        "set_pg_timeouts": lambda **_: None,
    }
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("torchtitan."):
                for key in replaced.keys() & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, key, replaced[key]))
        yield
