"""A monitor and stability guard for FP8 training."""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from fp8guard import trainers
from fp8guard.errors import STOP_EXIT_CODE, GuardError, TrainingStopped

if TYPE_CHECKING:
    from fp8guard.auditing import Plan
    from fp8guard.training.decision import Decision
    from fp8guard.training.guard import Guard

__version__ = "0.1.0"
__all__ = [
    "STOP_EXIT_CODE",
    "Decision",
    "Guard",
    "GuardError",
    "TrainingStopped",
    "__version__",
    "attach",
    "audit",
    "declare_layer",
    "trainers",
]

# Imported on first use, so that `import fp8guard` loads no torch.
_LAZY = {"Decision": "fp8guard.training.decision", "Guard": "fp8guard.training.guard"}


def attach(
    model: Any,
    optimizer: Any,
    rules: str | os.PathLike[str] | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    mode: str | None = "enforce",
    clip_grad_norm: float | None = None,
    scheduler: Any = None,
    scaler: Any = None,
    state: Mapping[str, Any] | None = None,
    snapshot_every: int | None = None,
    sample_every: int | None = None,
    pace_from: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int | None = 3,
    sigterm_grace: float | None = 25.0,
    expect_fp8: bool | None = True,
    port: int | None = None,
    trackers: Sequence[str] | None = None,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    probe_every: int | None = None,
    flops_per_token: float | None = None,
    peak_flops: float | None = None,
    process_group: Any = None,
    gather_weights: Any = None,
    cuda_graphs: bool | None = False,
    judge_late: bool | None = True,
    rerun_seconds: float | None = 120.0,
    **unknown: NoReturn,
) -> "Guard":
    """Watch a model's training, and return the guard whose `step` replaces the optimizer's.

    docs/options.md describes each option. None stands for an option's default. Any other keyword is
    a type error, and at run time a `GuardError` that suggests the right name.
    """
    given = dict(locals())
    for taken in ("model", "optimizer", "unknown"):
        del given[taken]
    from fp8guard.training.builder import build
    from fp8guard.training.guard import Guard
    from fp8guard.training.options import Options

    return build(Guard, model, optimizer, Options.parse({**given, **unknown}))


def audit(
    model: Any,
    compute_loss: Callable[[], Any] | Iterable[Callable[[], Any]],
    budget: float = 0.15,
    *,
    process_group: Any = None,
) -> "Plan":
    """Measure which layers should leave low precision, for at most `budget` of those layers' FLOPs.

    `compute_loss` enters the autocast and returns one batch's loss, the same batch on every call. A list
    of such functions gives several batches. The model is left as it was. See docs/precision.md.
    """
    from fp8guard.auditing.standalone import audit_model

    return audit_model(model, compute_loss, budget, process_group)


def declare_layer(
    layer: Any, high_precision: Callable[..., Any] | None = None, *, transposed: bool = False
) -> None:
    """Before `attach` or `audit`: declare a module, or all of a class, to be a hand-written FP8 linear.

    `high_precision(module, x)` replaces its `forward` outside FP8, and by default is `F.linear` with its
    `weight` and `bias`. `transposed` says that the weight is stored as (inputs, outputs).
    """
    from fp8guard.hooks.custom.declarations import declare

    declare(layer, high_precision, transposed=transposed)


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'fp8guard' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
