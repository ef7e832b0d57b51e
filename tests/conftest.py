import gc
import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from urllib3.util import retry

from fp8guard.hooks import reference
from tests.support.trackers import OFFLINE

# A trainer may find W&B or MLflow by itself, and no test may reach their servers.
os.environ.update(OFFLINE)

# Before any test imports a trainer: their own import of TE's bare Python wheel would raise.
reference.install()
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Imports leave a million objects. Each full collection would walk them, and a fork would copy them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh_fp8_state():
    """TE never unregisters a module, so earlier tests' models would slow every later update."""
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

    FP8GlobalStateManager.reset()


@pytest.fixture(autouse=True)
def _default_signals():
    """A trainer or guard that an earlier test left open keeps its handlers, which forks inherit."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def no_sleep(monkeypatch):
    """The pauses between HTTP retries, which are noted and not made."""
    pauses = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=pauses.append, time=time.time))
    return pauses
