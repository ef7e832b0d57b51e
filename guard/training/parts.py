"""Build the pieces of one attached guard, and take them apart again."""

import contextlib
import functools
import gc
import importlib.metadata
import os
import time
from pathlib import Path
from typing import Any

import torch

import fp8guard
from fp8guard.errors import GuardError
from fp8guard.hooks.protocol import AdapterError
from fp8guard.hooks.watch import LayerWatch
from fp8guard.record import Recorder
from fp8guard.rules import Engine, RuleSet, load_rules, matches_layer
from fp8guard.training import bookkeeping, host_memory
from fp8guard.training.announcer import Announcer
from fp8guard.training.batches import Feed
from fp8guard.training.checkpoints.keeper import Checkpoints
from fp8guard.training.checks import StandingChecks
from fp8guard.training.control import Control
from fp8guard.training.council import Council
from fp8guard.training.diagnosis import Diagnosis
from fp8guard.training.learning_rate import LearningRate
from fp8guard.training.meter import Meter
from fp8guard.training.optimization import Optimization
from fp8guard.training.options import OptionError, Options, listed
from fp8guard.training.planner import Planner
from fp8guard.training.probation import Probation
from fp8guard.training.ranks import Ranks
from fp8guard.training.remedies import Remedies
from fp8guard.training.reruns import Reruns
from fp8guard.training.rollbacks import Rollbacks
from fp8guard.training.roster import Roster
from fp8guard.training.sigterm import Sigterm
from fp8guard.training.snapshots import FEWEST_SLOTS, MOST_SLOTS, Snapshots
from fp8guard.training.state import TrainingState

_SHARED_OPTIONS = (
    *("mode", "clip_grad_norm", "snapshot_every", "probe_every"),
    *("checkpoint_every", "keep_checkpoints"),
)


def _as_module(model: Any) -> torch.nn.Module:
    chunks = listed(model)
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise OptionError(
            f"The model must be a torch.nn.Module or a list of them, not a {type(model).__name__}."
        )
    whole: torch.nn.Module = chunks[0] if len(chunks) == 1 else torch.nn.ModuleList(chunks)
    return whole


@functools.cache
def _collect_once() -> None:
    """Imports leave a full garbage collection due, and an early snapshot would set it off within a step."""
    if gc.isenabled():
        gc.collect()


def _versions() -> dict[str, str]:
    found = {"fp8guard": fp8guard.__version__, "torch": str(torch.__version__)}
    for name in ("transformer_engine", "torchao"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


class Parts:
    """A failure half-way, such as a locked run directory, leaves no hook or patch behind."""

    def __init__(self, model: Any, optimizer: Any, options: Options, rules: RuleSet | None = None) -> None:
        if not hasattr(torch.nn.utils, "get_total_norm"):
            raise GuardError(f"fp8guard needs torch 2.6 or later, and this is {torch.__version__}.")
        self.options, self.status = options, "failed"
        self.enforcing = options.mode == "enforce"
        self._published: dict[str, Any] = {}
        with contextlib.ExitStack() as undo:
            self.ranks = Ranks(options.process_group)
            undo.callback(self.ranks.close)
            with self.ranks.together("attach"):
                self._look_at(model, optimizer, undo)
                rules = rules or load_rules(options.rules)
            self._join(rules, undo)
            self._build(rules, undo)
            self._introduce()
            self._undo = undo.pop_all()
        _collect_once()

    def _look_at(self, model: Any, optimizer: Any, undo: contextlib.ExitStack) -> None:
        """What each rank does alone."""
        self.model = _as_module(model)
        self.optimization = Optimization(self.model, optimizer, self.options)
        self.announcer = Announcer(lead=self.ranks.lead)
        try:
            self.watch = LayerWatch(self.model, self.announcer.warn)
        except AdapterError as error:
            raise GuardError(str(error)) from error
        undo.callback(self.watch.close)
        self.state = TrainingState(self.model, self.optimization, self.watch, self.options.state)
        self.state.books = lambda: bookkeeping.save(self, with_fp8=False)

    def _join(self, rules: RuleSet, undo: contextlib.ExitStack) -> None:
        """Meet the other ranks, and open the run directory."""
        options, ranks, watch, state, announcer = (
            self.options,
            self.ranks,
            self.watch,
            self.state,
            self.announcer,
        )
        settings = {"rules": rules.digest, **{name: getattr(options, name) for name in _SHARED_OPTIONS}}
        proposed = options.run_dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{id(self) % 9973}"
        self.roster = roster = Roster(ranks, watch, settings, os.fspath(proposed), state.size())
        self.run_dir = Path(options.run_dir or roster.members[0].run_dir).expanduser().absolute()
        daemon = undo.enter_context(contextlib.ExitStack())  # outlives the record, to report the end
        self.recorder = announcer.recorder = self._open_record(undo)
        self.control = Control(self.run_dir, rules, announcer.warn, lead=ranks.lead)
        undo.callback(self.control.close)
        if options.port is not None and ranks.lead:
            from fp8guard.daemon.process import start

            daemon.callback(start(self.run_dir, options.port, warn=announcer.warn).close)

    def _build(self, rules: RuleSet, undo: contextlib.ExitStack) -> None:
        options, optimization, announcer = self.options, self.optimization, self.announcer
        ranks, roster, watch, state = self.ranks, self.roster, self.watch, self.state
        self.snapshots = snapshots = Snapshots(state, options.snapshot_every, slots=0)
        self.checkpoints = checkpoints = Checkpoints(
            self.run_dir, options, state, snapshots, ranks, announcer
        )
        checkpoints.amend = lambda books: bookkeeping.amended(self, books)
        undo.callback(checkpoints.close)
        self.sigterm = Sigterm(options.sigterm_grace if checkpoints.every else 0, announcer.warn)
        undo.callback(self.sigterm.close)
        self.feed = Feed(keep_boundary=bool(checkpoints.every), warn=announcer.warn)
        self.rollbacks = Rollbacks(state, snapshots, checkpoints, optimization, self.feed, ranks)
        self.engine = Engine(rules, watch.tensors)
        self.meter = Meter(optimization, watch, self.snapshots, announcer.warn)
        self.checks = StandingChecks(watch, expect_fp8=options.expect_fp8)
        self.council = Council(ranks, roster, self.model, optimization)
        undo.callback(self.council.close)
        self.planner = Planner(ranks, roster, watch, self.rollbacks, checkpoints, announcer.warn)
        self.rate = LearningRate(optimization)
        undo.callback(self.rate.restore)
        self.remedies = Remedies(
            roster, watch, self.engine, self.planner, self.rollbacks, checkpoints, self.rate, announcer
        )
        self.reruns = Reruns(self.model, optimization, state, watch, ranks)
        undo.callback(self.reruns.randomness.close)
        self.diagnosis = Diagnosis(self.reruns, announcer.warn)

    def _open_record(self, undo: contextlib.ExitStack) -> Recorder | None:
        """The lead rank opens it first. If any rank cannot, all fail together."""
        ranks, recorder = self.ranks, None
        info = {
            "mode": self.options.mode,
            "rules": os.fspath(self.options.rules or "default"),
            "world_size": ranks.size,
            "ranks": self.roster.describe(),
            "versions": _versions(),
        }
        for my_turn in (ranks.lead, not ranks.lead and bool(self.roster.recorded_tensors)):
            problem = None
            try:
                if my_turn:
                    tensors, warn = self.roster.recorded_tensors, self.announcer.warn
                    recorder = Recorder(
                        self.run_dir, info=info, tensors=tensors, rank=ranks.rank, lead=ranks.lead, warn=warn
                    )
                    undo.callback(self._close_record, recorder)
            except GuardError as error:
                problem = str(error)
            if problem := next(filter(None, ranks.gather(problem)), None):
                raise GuardError(problem)
        return recorder

    def _close_record(self, recorder: Recorder) -> None:
        recorder.close(self.status)

    def _introduce(self) -> None:
        layers, announcer = self.roster.layers, self.announcer
        self.publish(layers=layers, bf16_layers=[], mode=self.options.mode)
        wanted = self.options.snapshot_every != 0 and (self.enforcing or bool(self.options.snapshot_every))
        self._divide_memory(snapshots=wanted)
        size = self.roster.members[self.ranks.rank].snapshot_bytes
        slots = self.snapshots.slots
        kept = (
            f"up to {slots} snapshots of {host_memory.describe(size)} in host memory"
            if slots
            else "no snapshots"
        )
        announcer.note(
            "start",
            f"{'guarding' if self.enforcing else 'observing'} {len(layers)} FP8 layers with "
            f"{len(self.engine.rules.rules)} rules; {kept}; run directory {self.run_dir}",
            snapshot_bytes=size,
            rules_digest=self.engine.rules.digest,
        )
        if wanted and not slots:
            self._alert_no_room()
        if self.options.expect_fp8 and not layers:
            announcer.alert(
                "no-fp8-layers",
                "the model has no FP8 layer, so only its loss and gradients are watched. Convert it before "
                "attach, or pass expect_fp8=False",
            )
        self.rules_changed()

    def _divide_memory(self, *, snapshots: bool) -> None:
        """Two snapshots come first, then the copy that checkpoints are written from, then a third."""
        room = self.roster.room()
        slots = FEWEST_SLOTS if snapshots and room >= FEWEST_SLOTS else 0
        self.checkpoints.buffered = room > slots
        self.snapshots.slots = slots and max(slots, min(MOST_SLOTS, room - bool(self.checkpoints.every)))
        if self.checkpoints.every and not self.checkpoints.buffered:
            self.announcer.warn("host memory has no room for another copy, so steps wait for each checkpoint")

    def _alert_no_room(self) -> None:
        size = host_memory.describe(max(member.snapshot_bytes for member in self.roster.members))
        self.announcer.alert(
            "snapshots-do-not-fit",
            f"two snapshots of {size} a rank do not fit in the node's free memory, so a rollback must use "
            f"the disk{'' if self.checkpoints.every else '. Set checkpoint_every'}",
        )

    def votes(self, step: int) -> dict[str, bool]:
        """What this rank knows from a clock, a disk or a signal, and all must agree on."""
        saved, sigterm = self.checkpoints.saver.ready, self.sigterm.received
        return {"snapshot": self.snapshots.wanted(step), "saved": saved, "sigterm": sigterm}

    def set_mode(self, *, enforcing: bool) -> None:
        self.enforcing = enforcing
        # What was only imagined must not count against the real budgets, nor the other way round.
        self.engine.restart()
        self.remedies.imagined.load_state_dict(self.remedies.probation.state_dict())
        self.publish(mode="enforce" if enforcing else "observe")
        if enforcing and not self.snapshots.slots and self.options.snapshot_every != 0:
            self._divide_memory(snapshots=True)
            if not self.snapshots.slots:
                self._alert_no_room()

    def rules_changed(self) -> None:
        rules = self.engine.rules
        self.council.carry(rules.signals)
        for warning in rules.warnings:
            self.announcer.note("warning", f"warning: {warning}")
        for rule in rules.rules:
            for pattern in rule.layers:
                if self.roster.layers and not any(matches_layer((pattern,), n) for n in self.roster.layers):
                    self.announcer.note(
                        "warning",
                        f"warning: rule {rule.name}: the pattern {pattern!r} matches no FP8 layer. It must "
                        f"match a whole module name, such as {self.roster.layers[0]!r}",
                    )

    @property
    def probation(self) -> Probation:
        return self.remedies.probation if self.enforcing else self.remedies.imagined

    def publish(self, **state: Any) -> None:
        if self.recorder is not None:
            self.recorder.update(**state)

    def publish_progress(self, recipe: str) -> None:
        trusted = self.snapshots.trusted[-1].progress.step if self.snapshots.trusted else None
        now = {"snapshot_step": trusted, "recipe": recipe or self._published.get("recipe")}
        if now != self._published:
            self._published = now
            self.publish(**now)

    def close(self, status: str) -> None:
        self.status = status
        self._undo.close()
