"""The global random generators, as plain data."""

import random
from typing import Any

import numpy as np
import torch


def torch_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def full_state() -> dict[str, Any]:
    numpy = np.random.get_state(legacy=False)
    inner: dict[str, Any] = {
        k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in numpy["state"].items()
    }
    return {**torch_state(), "python": random.getstate(), "numpy": {**numpy, "state": inner}}


def restore(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    if "python" in state:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
