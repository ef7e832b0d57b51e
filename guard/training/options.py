"""The options of `attach`, checked before anything is touched."""

import dataclasses
import difflib
import importlib.util
import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, InstanceOf, StrictBool

from fp8guard.errors import GuardError

TRACKERS = ("tensorboard", "wandb", "mlflow")


class OptionError(GuardError, ValueError, TypeError):
    """A wrong argument."""


def _holds(test: Callable[[Any], object], what: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if not test(value):
            raise ValueError(what)
        return value

    return BeforeValidator(check)


_NUMERIC = _holds(lambda value: not isinstance(value, str | bool), "a number")
_Path = Annotated[
    str | InstanceOf[os.PathLike[str]], _holds(lambda value: isinstance(value, str | os.PathLike), "a path")
]
_Positive = Annotated[float, Field(gt=0), _NUMERIC]
_Whole = Annotated[int, Field(ge=0), _NUMERIC]
_Count = Annotated[int, Field(ge=1), _NUMERIC]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    rules: _Path | None = None
    """A YAML file or the name of a pack."""
    run_dir: _Path | None = None
    """Where the record, the journal and the checkpoints go. Default: a new folder under `runs/`."""
    name: Annotated[str, Field(pattern=r"\S")] | None = None
    """What every view calls the run. Default: the name of its directory."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`observe` records what would have been done and changes nothing."""
    clip_grad_norm: _Positive | None = None
    """Clip here rather than in the loop: the guard must see the gradients first."""
    scheduler: Annotated[
        Any, _holds(lambda given: all(hasattr(s, "step") for s in listed(given)), "an LR scheduler")
    ] = None
    scaler: Annotated[Any, _holds(lambda given: hasattr(given, "unscale_"), "a torch.amp.GradScaler")] = None
    state: InstanceOf[Mapping[str, Any]] = field(default_factory=dict)
    """More objects with `state_dict` and `load_state_dict` to snapshot, by name."""
    snapshot_every: _Whole | None = None
    """Steps between snapshots. Default: as often as 0.5% of wall time allows. 0 turns them off."""
    sample_every: _Count | None = None
    """Steps between the layers' turns to be sampled. Default: as often as 0.25% of wall time allows."""
    pace_from: _Path | None = None
    """An earlier run's directory. Sample and take snapshots when it did, and not by the clock."""
    checkpoint_every: _Whole | None = None
    """Steps between checkpoints on disk."""
    keep_checkpoints: _Count = 3
    """How many checkpoints stay on disk."""
    sigterm_grace: Annotated[float, Field(ge=0, le=86400), _NUMERIC] = 25.0
    """With `checkpoint_every`: seconds that SIGTERM waits for a step to end and save. 0 leaves it alone."""
    expect_fp8: StrictBool = True
    """False for a baseline run, where finding no FP8 is no alert."""
    port: Annotated[_Whole, Field(lt=65536)] | None = None
    """Start the daemon beside the trainer on this port."""
    trackers: list[str] | str = field(default_factory=list)
    """Also write to these: `tensorboard`, `wandb` or `mlflow`."""
    on_event: Callable[[dict[str, Any]], object] | None = None
    """Receives each journal entry, on the first rank."""
    probe_every: _Whole | None = None
    """Steps between runs of one batch in both FP8 and BF16. Needs `replay`."""
    flops_per_token: _Positive | None = None
    """With `peak_flops` (of one rank's GPU), turns tokens per second into MFU."""
    peak_flops: _Positive | None = None
    process_group: Any = None
    """The ranks that decide together. Default: all of them."""
    gather_weights: Callable[[], Any] | None = None
    """For a trainer that overlaps its parameter gather with the next pass: a function that completes it."""
    cuda_graphs: StrictBool = False
    """The whole forward and backward pass is, or will be, replayed from a CUDA graph."""
    judge_late: StrictBool = True
    """False waits for the GPU before every update, even where a step could be judged during the next."""
    rerun_seconds: _Positive = 120.0
    """The time that reruns may take for one incident. Any 1,000 steps get five times as much."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        known = [option.name for option in dataclasses.fields(cls)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
            raise OptionError(f"attach has no option {name!r}. {hint}")
        try:
            options = cls(**{name: value for name, value in given.items() if value is not None})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            what = re.sub(r"^\w+ should ", "", first["msg"].replace("Value error,", "be"))
            raise OptionError(f"{first['loc'][0]} must {what}, not {first['input']!r}.") from None
        options._check_objects()
        return options

    def _check_objects(self) -> None:
        for name, value in self.state.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise OptionError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be snapshotted. "
                    "Give it state_dict() and load_state_dict()."
                )
        if inspect.iscoroutinefunction(self.on_event):
            raise OptionError("on_event is called and never awaited, so it cannot be an async function.")
        for tracker in listed(self.trackers):
            if tracker not in TRACKERS:
                raise OptionError(f"trackers takes a list of {', '.join(TRACKERS)}, and not {tracker!r}.")
            if importlib.util.find_spec(tracker) is None:
                raise OptionError(f"The tracker {tracker} is not installed: pip install {tracker}.")
        if (self.flops_per_token is None) != (self.peak_flops is None):
            raise OptionError("MFU needs both flops_per_token and peak_flops.")


def listed(value: Any) -> list[Any]:
    """Models, optimizers and schedulers may each be given alone or as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
