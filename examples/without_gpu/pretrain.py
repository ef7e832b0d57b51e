"""Run a script of Megatron-LM's, unedited, on a CPU. On a GPU, give that script to `fp8guard run` itself.

fp8guard run examples/without_gpu/pretrain.py Megatron-LM/pretrain_gpt.py --distributed-backend gloo ...
"""

import contextlib
import importlib.util
import multiprocessing
import os
import runpy
import sys
import typing
from unittest import mock

import typing_extensions

from fp8guard.hooks import reference

_TRITON_KERNELS = (  # Megatron imports these whatever the flags
    "megatron.core.transformer.custom_layers.batch_invariant_kernels",
    "megatron.core.transformer.moe.ops.paged_stash",
    "megatron.core.ssm.ops.common.causal_conv1d_varlen",
    "megatron.core.ssm.ops.mamba2.batch_invariant_decode",
)


def prepare_imports():
    reference.install()
    vars(typing).setdefault("override", typing_extensions.override)  # Megatron 0.20 asks for Python 3.12
    if not importlib.util.find_spec("triton"):
        for name in _TRITON_KERNELS:
            sys.modules.setdefault(name, mock.Mock(is_batch_invariant_mode_enabled=lambda: False))


@contextlib.contextmanager
def pretraining_on_cpu():
    prepare_imports()
    from for_megatron import on_cpu
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.training import initialize

    # Megatron would spawn the manager, and a fresh process cannot import Transformer Engine.
    with (
        multiprocessing.get_context("fork").Manager() as manager,
        mock.patch.object(filesystem_async, "_results_queue", manager.Queue()),
        mock.patch.object(initialize, "_compile_dependencies"),
        on_cpu(fused=True),
    ):
        yield


if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    with pretraining_on_cpu():
        runpy.run_path(sys.argv[0], run_name="__main__")
