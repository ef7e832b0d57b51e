"""Attach a guard, and say what it has found."""

import contextlib
import functools
import gc
from typing import Any, TypeVar

import torch

from fp8guard.errors import GuardError
from fp8guard.training.commands import introduce_rules
from fp8guard.training.decide.blindness import alert_no_fp8
from fp8guard.training.guard import Guard
from fp8guard.training.measure.checks.setup import unoptimized_warning
from fp8guard.training.options import Options
from fp8guard.training.parts import Parts
from fp8guard.training.state.memory import describe

G = TypeVar("G", bound=Guard)


def build(
    kind: type[G],
    model: Any,
    optimizer: Any,
    options: Options,
    *,
    waits: str | None = None,
    waits_to_act: str | None = None,
) -> G:
    """`waits` is why the loop has to wait for every step, and `waits_to_act` why it has to when enforcing.

    A failure half-way, such as a locked run directory, leaves no hook or patch behind.
    """
    if not hasattr(torch.nn.utils, "get_total_norm"):
        raise GuardError(f"fp8guard needs torch 2.6 or later, and this is {torch.__version__}.")
    with contextlib.ExitStack() as on_failure:
        parts = Parts(model, optimizer, options, on_failure.enter_context(contextlib.ExitStack()))
        parts.waiting.always = waits or parts.waiting.always
        parts.waiting.if_enforcing = waits_to_act
        _introduce(parts)
        guard = kind(parts)
        on_failure.pop_all()
    _collect_once()
    return guard


def _introduce(parts: Parts) -> None:
    options, rules, topology, memory, events = (
        parts.options,
        parts.rules,
        parts.topology,
        parts.memory,
        parts.events,
    )
    layers, size = topology.layers, topology.ranks[0].size
    events.publish(layers=layers, bf16_layers=[], recipes={}, mode=options.mode)
    kept = f"up to {memory.slots} snapshots of {describe(size)} in host memory"
    events.note(
        "start",
        f"{'guarding' if options.mode == 'enforce' else 'observing'} {len(layers)} FP8 "
        f"layer{'s' * (len(layers) != 1)} with {len(rules.rules)} rules; "
        f"{kept if memory.slots else 'no snapshots'}; "
        f"{parts.waiting.introduce()}; run directory {parts.run_dir}",
        snapshot_bytes=size.snapshot,
        rules_digest=rules.digest,
    )
    memory.report_shortage()
    if options.expect_fp8 and not topology.possible_layers:
        alert_no_fp8(events)
    introduce_rules(rules, topology, events)
    if unoptimized := parts.ranks.first_problem(parts.layer_checks.unoptimized):
        events.note("warning", f"warning: {unoptimized_warning(unoptimized)}")


@functools.cache
def _collect_once() -> None:
    """Imports leave a full garbage collection due, and an early snapshot would set it off within a step."""
    if gc.isenabled():
        gc.collect()
