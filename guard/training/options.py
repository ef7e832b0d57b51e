"""The options of `attach`, checked before anything is touched."""

import ast
import dataclasses
import difflib
import importlib.util
import inspect
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Annotated, Any, Literal, cast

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
    """A rule file, or the name of a pack. Without it, the `default` pack applies."""
    run_dir: _Path | None = None
    """The directory for the run's signals, journal and checkpoints. Without it, a new folder is made under
    `runs/`."""
    name: Annotated[str, Field(pattern=r"\S")] | None = None
    """What pages and metrics call the run. Without it, the run is named after its directory."""
    mode: Literal["enforce", "observe"] = "enforce"
    """`enforce` acts on the rules. `observe` records what would have been done and changes nothing."""
    clip_grad_norm: _Positive | None = None
    """Clip the gradients to this norm. Do it here rather than in the loop, because the guard must see them
    before they are clipped."""
    scheduler: Annotated[
        Any, _holds(lambda given: all(hasattr(s, "step") for s in listed(given)), "an LR scheduler")
    ] = None
    """A learning-rate scheduler, or a list of them. It is stepped on every step, skipped or not. Step a
    `ReduceLROnPlateau` yourself."""
    scaler: Annotated[Any, _holds(lambda given: hasattr(given, "unscale_"), "a torch.amp.GradScaler")] = None
    """A `GradScaler`. Its own overflows, up to 24 in a row, do not count as an incident."""
    state: InstanceOf[Mapping[str, Any]] = field(default_factory=dict)
    """More objects to snapshot, by name, such as an EMA or Transformer Engine's RNG tracker. Each needs
    `state_dict` and `load_state_dict`."""
    snapshot_every: _Whole | None = None
    """Steps between snapshots, or 0 for none. Without it, they come as often as 0.2% of wall time allows, and
    a guard that only observes takes none."""
    sample_every: _Count | None = None
    """Steps between the layers' turns to be sampled. Without it, turns come as often as 0.25% of wall time
    allows."""
    pace_from: _Path | None = None
    """An earlier run's directory. Samples and snapshots come when they did there, and not by the clock, so
    that the same seed gives the same interventions."""
    checkpoint_every: _Whole | None = None
    """Steps between the guard's own checkpoints on disk."""
    keep_checkpoints: _Count = 3
    """How many of those stay on disk. The newest good one may stay beyond that."""
    sigterm_grace: Annotated[float, Field(ge=0, le=86400), _NUMERIC] = 25.0
    """With `checkpoint_every`, the seconds that SIGTERM waits for a step to end and be saved. 0 leaves the
    signal alone."""
    expect_fp8: StrictBool = True
    """Whether to alert when no layer runs in FP8. Turn it off for a BF16 baseline."""
    port: Annotated[_Whole, Field(lt=65536)] | None = None
    """Serve the live page and the metrics on this port, from a daemon beside the trainer."""
    trackers: list[str] | str = field(default_factory=list)
    """Also write to any of `tensorboard`, `wandb` and `mlflow`."""
    on_event: Callable[[dict[str, Any]], object] | None = None
    """A function that receives each journal entry as a dict. It runs on the first rank, in a thread of its
    own, and must not call the guard."""
    probe_every: _Whole | None = None
    """Steps between probes, which run one batch both in FP8 and in BF16. They need `replay`."""
    flops_per_token: _Positive | None = None
    """The model's FLOPs for one token. With `peak_flops`, it turns tokens per second into MFU."""
    peak_flops: _Positive | None = None
    """The peak FLOPs per second of one rank's GPU."""
    process_group: Any = None
    """The ranks that decide together. Without it, all of them do."""
    gather_weights: Callable[[], Any] | None = None
    """If the parameter gather overlaps the next pass, a function that completes it. It is called before
    weights are copied or overwritten."""
    cuda_graphs: StrictBool = False
    """Says that the whole forward and backward pass is, or will be, replayed from a CUDA graph. Gradients are
    then zeroed in place."""
    judge_late: StrictBool = True
    """Whether a healthy step may be judged while the next one runs. Without that, the guard waits for the GPU
    before every update."""
    rerun_seconds: _Positive = 120.0
    """The time that reruns may take for one incident, though the first may take longer. Any 1,000 steps get
    five times as much."""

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


def descriptions() -> dict[str, str]:
    """The string under each field, which Python does not keep. `--help` and the manual show it."""
    (definition,) = ast.parse(inspect.getsource(Options)).body
    return {
        ast.unparse(option.target): " ".join(ast.literal_eval(after.value).split())
        for option, after in itertools.pairwise(cast(ast.ClassDef, definition).body)
        if isinstance(option, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def listed(value: Any) -> list[Any]:
    """Models, optimizers and schedulers may each be given alone or as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
