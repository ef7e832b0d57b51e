"""The options of `attach`, checked before anything is touched."""

import dataclasses
import difflib
import importlib.util
import inspect
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fp8guard.errors import GuardError

MODES = ("enforce", "observe")
TRACKERS = ("tensorboard", "wandb", "mlflow")


class OptionError(GuardError, ValueError, TypeError):
    """A wrong argument."""


@dataclass(frozen=True, kw_only=True)
class Options:
    rules: str | os.PathLike[str] | None = None
    """A YAML file or the name of a pack."""
    run_dir: str | os.PathLike[str] | None = None
    """Where the record, the journal and the checkpoints go. Default: a new folder under `runs/`."""
    name: str | None = None
    """What every view calls the run. Default: the name of its directory."""
    mode: str = "enforce"
    """`observe` records what would have been done and changes nothing."""
    clip_grad_norm: float | None = None
    """Clip here rather than in the loop: the guard must see the gradients first."""
    scheduler: Any = None
    scaler: Any = None
    state: Mapping[str, Any] = field(default_factory=dict)
    """More objects with `state_dict` and `load_state_dict` to snapshot, by name."""
    snapshot_every: int | None = None
    """Steps between snapshots. Default: as often as 0.5% of wall time allows. 0 turns them off."""
    sample_every: int | None = None
    """Steps between the layers' turns to be sampled. Default: as often as 0.25% of wall time allows."""
    checkpoint_every: int | None = None
    """Steps between checkpoints on disk."""
    keep_checkpoints: int = 3
    """How many checkpoints stay on disk."""
    sigterm_grace: float = 25.0
    """With `checkpoint_every`: seconds that SIGTERM waits for a step to end and save. 0 leaves it alone."""
    expect_fp8: bool = True
    """False for a baseline run, where finding no FP8 is no alert."""
    port: int | None = None
    """Start the daemon beside the trainer on this port."""
    trackers: Sequence[str] = ()
    """Also write to these: `tensorboard`, `wandb` or `mlflow`."""
    on_event: Callable[[dict[str, Any]], object] | None = None
    """Receives each journal entry, on the first rank."""
    probe_every: int | None = None
    """Steps between runs of one batch in both FP8 and BF16. Needs `replay`."""
    flops_per_token: float | None = None
    """With `peak_flops` (of one rank's GPU), turns tokens per second into MFU."""
    peak_flops: float | None = None
    process_group: Any = None
    """The ranks that decide together. Default: all of them."""
    gather_weights: Any = None
    """For a trainer that overlaps its parameter gather with the next pass: a function that completes it."""
    cuda_graphs: bool = False
    """The whole forward and backward pass is, or will be, replayed from a CUDA graph."""
    rerun_seconds: float = 120.0
    """The time that reruns may take for one incident. Any 1,000 steps get five times as much."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        known = [option.name for option in dataclasses.fields(cls)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise OptionError(f"attach has no option {name!r}. {hint}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        self._need("mode", self.mode in MODES, " or ".join(map(repr, MODES)))
        for name in ("expect_fp8", "cuda_graphs"):
            self._need(name, isinstance(getattr(self, name), bool), "True or False")
        self._need("gather_weights", callable(self.gather_weights), "a function")
        self._need("name", isinstance(self.name, str) and bool(self.name.strip()), "some text")
        for name in ("rules", "run_dir"):
            self._need(name, isinstance(getattr(self, name), str | os.PathLike), "a path")
        for name in ("clip_grad_norm", "flops_per_token", "peak_flops", "rerun_seconds"):
            value = getattr(self, name)
            self._need(name, _is_a(value, numbers.Real) and 0 < value <= math.inf, "a number above 0")
        for name in ("snapshot_every", "checkpoint_every", "probe_every"):
            value = getattr(self, name)
            self._need(name, _is_a(value, numbers.Integral) and value >= 0, "a whole number of steps")
        every = self.sample_every
        self._need("sample_every", _is_a(every, numbers.Integral) and (every or 0) >= 1, "steps, from 1")
        keep, grace = self.keep_checkpoints, self.sigterm_grace
        self._need("keep_checkpoints", _is_a(keep, numbers.Integral) and keep >= 1, "a whole number from 1")
        self._need(
            "sigterm_grace", _is_a(grace, numbers.Real) and 0 <= grace <= 86400, "seconds, up to a day"
        )
        self._need("port", _is_a(self.port, numbers.Integral) and 0 <= (self.port or 0) < 65536, "a TCP port")
        self._need("scaler", hasattr(self.scaler, "unscale_"), "a torch.amp.GradScaler")
        self._need("scheduler", all(hasattr(s, "step") for s in listed(self.scheduler)), "an LR scheduler")
        self._need("state", isinstance(self.state, Mapping), "a dict of objects by name")
        for name, value in self.state.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise OptionError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be snapshotted. "
                    "Give it state_dict() and load_state_dict()."
                )
        self._need("on_event", callable(self.on_event), "a function that takes a journal entry")
        if inspect.iscoroutinefunction(self.on_event):
            raise OptionError("on_event is called and never awaited, so it cannot be an async function.")
        for tracker in listed(self.trackers):
            if tracker not in TRACKERS:
                raise OptionError(f"trackers takes a list of {', '.join(TRACKERS)}, and not {tracker!r}.")
            if importlib.util.find_spec(tracker) is None:
                raise OptionError(f"The tracker {tracker} is not installed: pip install {tracker}.")
        if (self.flops_per_token is None) != (self.peak_flops is None):
            raise OptionError("MFU needs both flops_per_token and peak_flops.")

    def _need(self, name: str, holds: bool, what: str) -> None:
        value = getattr(self, name)
        if value is not None and not holds:
            raise OptionError(f"{name} must be {what}, not {value!r}.")


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def listed(value: Any) -> list[Any]:
    """Models, optimizers and schedulers may each be given alone or as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_module(model: Any) -> torch.nn.Module:
    chunks = listed(model)
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise OptionError(
            f"The model must be a torch.nn.Module or a list of them, not a {type(model).__name__}."
        )
    whole: torch.nn.Module = chunks[0] if len(chunks) == 1 else torch.nn.ModuleList(chunks)
    return whole
