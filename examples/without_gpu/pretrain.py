"""Run a script of Megatron-LM's, unedited, on a CPU. On a GPU, give that script to `fp8guard run` itself.

fp8guard run examples/without_gpu/pretrain.py Megatron-LM/pretrain_gpt.py --distributed-backend gloo ...
"""

import contextlib
import importlib.util
import multiprocessing
import os
import runpy
import sys
from unittest import mock

from fp8guard.hooks import reference


@contextlib.contextmanager
def pretraining_on_cpu():
    reference.install()
    if not importlib.util.find_spec("triton"):  # Megatron imports this whatever the flags
        sys.modules["megatron.core.transformer.custom_layers.batch_invariant_kernels"] = mock.Mock()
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
