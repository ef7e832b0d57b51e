"""The objects of one attached guard, in the order in which they are made."""

import contextlib
import os
import time
import weakref
from pathlib import Path
from typing import Any

import torch

from fp8guard.auditing.live import LiveAudits
from fp8guard.auditing.procedure import Auditor
from fp8guard.hooks.capture import GraphedModules
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.rules import load_rules
from fp8guard.rules.catalog import ACTIONS
from fp8guard.rules.engine import Engine
from fp8guard.rules.evaluator import state_bytes
from fp8guard.rules.gate import Gate
from fp8guard.trackers.tracking import Tracking, written_here
from fp8guard.training.actions.action import Action
from fp8guard.training.actions.alert import Alert
from fp8guard.training.actions.bad_batches import BadBatches
from fp8guard.training.actions.checkpoint import SaveCheckpoint
from fp8guard.training.actions.clip_attention import ClipAttention
from fp8guard.training.actions.executor import Executor
from fp8guard.training.actions.learning_rate import LowerRate
from fp8guard.training.actions.planner import Planner
from fp8guard.training.actions.precision import Return, ToBf16, ToRecipe
from fp8guard.training.actions.precision_fallback import Bf16Fallback, RecipeFallback
from fp8guard.training.actions.rescale import Rescale
from fp8guard.training.actions.rollback import Rollback
from fp8guard.training.actions.rollback_target import RollbackTargets
from fp8guard.training.attention.heads import Heads
from fp8guard.training.callbacks import Callbacks
from fp8guard.training.checkpoint.ledger import Ledger
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.preemption import Preemption
from fp8guard.training.checkpoint.recall import Recall
from fp8guard.training.checkpoint.restore_points import RestorePoints
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.checkpoint.trainer import TrainerCheckpoints
from fp8guard.training.commands import Commands
from fp8guard.training.consensus.reduce import Consensus
from fp8guard.training.console import Console
from fp8guard.training.control import Control
from fp8guard.training.decide.blindness import BlindnessAlerts
from fp8guard.training.decide.diagnosis import Diagnosis
from fp8guard.training.decide.divergences import Divergences
from fp8guard.training.decide.incident import IncidentFacts
from fp8guard.training.decide.judge import Judge
from fp8guard.training.decide.loss_level import LossLevel
from fp8guard.training.decide.restore_check import RestoreCheck
from fp8guard.training.decide.signals import DerivedSignals
from fp8guard.training.decide.trial.trials import Trials
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.replicas import Replicas
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.distributed.wrappers import as_module
from fp8guard.training.events import EventLog
from fp8guard.training.guard_state import GuardState, Stateful
from fp8guard.training.late_steps import LateSteps
from fp8guard.training.lifecycle import Lifecycle
from fp8guard.training.measure.adam_rms import AdamLag
from fp8guard.training.measure.checks.checksums import Checksums
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.collector import Collector
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.measure.probe import Probe
from fp8guard.training.measure.rank_faults import RankFaults
from fp8guard.training.measure.sampling import Sampling
from fp8guard.training.measure.sampling_interval import SamplingInterval
from fp8guard.training.mode import Mode
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.learning_rate import LastingCuts, LearningRate
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.optim.unjudged import UnjudgedUpdates
from fp8guard.training.optim.update import Update
from fp8guard.training.options import Options, listed
from fp8guard.training.progress import Progress
from fp8guard.training.recorded_pace import RecordedPace
from fp8guard.training.recording.figures import Figures
from fp8guard.training.recording.listener import EventListener
from fp8guard.training.recording.run_directory import lasting_cuts, open_recorder
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.rerun.generators import StepRandomness
from fp8guard.training.rerun.runner import Runner
from fp8guard.training.rerun.step_reruns import StepReruns
from fp8guard.training.rerun.weight_swap import WeightSwap
from fp8guard.training.restarts import Restarts
from fp8guard.training.resume import Resumer
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import TrainingState
from fp8guard.training.state.trust import Trust
from fp8guard.training.step import StepRunner
from fp8guard.training.update_queue import UpdateQueue, gate_device
from fp8guard.training.waiting import TURNED_OFF, Waiting

_SHARED_OPTIONS = (
    *("mode", "clip_grad_norm", "snapshot_every", "probe_every"),
    *("checkpoint_every", "keep_checkpoints", "rerun_seconds", "judge_late"),
)


class Parts:
    """Each object is given what it needs, and never this whole. `undo` collects what closing must undo."""

    def __init__(self, model: Any, optimizer: Any, options: Options, undo: contextlib.ExitStack) -> None:
        self.options, self._undo, self._status = options, undo, "failed"
        self.progress, self.mode = Progress(), Mode(enforcing=options.mode == "enforce")
        self.callbacks = Callbacks()
        self._saved: dict[str, Stateful] = {}  # by their keys in the guard's state, in the order of loading
        self.ranks = Ranks(options.process_group, listed(model))
        undo.callback(self.ranks.close)
        self.console = Console(is_rank0=self.ranks.is_rank0)
        with self.ranks.together("attach"):
            self._hook_into(as_module(model), optimizer)
        self.pace = RecordedPace(options.pace_from, self.ranks)
        self._open_run_directory()
        self._keep_state()
        self._measure()
        self._decide()
        self._act()
        self._loop()

    def _release(self, status: str) -> None:
        self._status = status
        self._undo.close()

    def _hook_into(self, model: torch.nn.Module, optimizer: Any) -> None:
        """What each rank does alone."""
        options, undo, warn = self.options, self._undo, self.console.warn
        self.model, graphs = model, GraphedModules(model, warn, whole=options.cuda_graphs)
        self.optimization = Optimization(model, optimizer, options, graphs)
        undo.enter_context(self.optimization.capture_refused())
        self.fp8 = undo.enter_context(contextlib.closing(Fp8Layers(model, warn, graphs)))
        self.state = TrainingState(model, self.optimization, self.fp8, options.state, options.gather_weights)
        self.layer_checks = LayerChecks(model, self.optimization, self.fp8, warn)
        undo.callback(self.layer_checks.close)
        self.rules = load_rules(options.rules)
        plain = self.layer_checks.plain_tensors
        self.state.rule_bytes = state_bytes(self.rules.rules, len(self.fp8.tensors), len(plain))

    def _open_run_directory(self) -> None:
        options, undo, ranks, warn = self.options, self._undo, self.ranks, self.console.warn
        settings = {"rules": self.rules.digest, **{name: getattr(options, name) for name in _SHARED_OPTIONS}}
        proposed = options.run_dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{id(self) % 9973}"
        self.topology = Topology(
            ranks, self.fp8, settings, os.fspath(proposed), self.state.size(), self.layer_checks.plain_tensors
        )
        self.run_dir = run_dir = (
            Path(options.run_dir or self.topology.ranks[0].run_dir).expanduser().absolute()
        )
        self.trust = Trust()
        self.ledger = Ledger(run_dir, self.trust, ranks, self.console)  # a stopped run's record is left alone
        daemon = undo.enter_context(contextlib.ExitStack())  # outlives the record, to report the end
        self.recorder = recorder = open_recorder(run_dir, options, ranks, self.topology, warn)
        if recorder is not None:
            undo.callback(lambda: recorder.close(self._status))
        self.tracking, listener = None, None
        if trackers := written_here(listed(options.trackers), ranks.rank, ranks.all_gather_object):
            self.tracking = tracking = Tracking(trackers, options.name, run_dir, recorder, warn)
            daemon.callback(lambda: tracking.close(self._status))
        if options.on_event is not None and ranks.is_rank0:
            listener = daemon.enter_context(contextlib.closing(EventListener(options.on_event, warn))).send
        self.events = EventLog(self.console, recorder if ranks.is_rank0 else None, self.progress, listener)
        self.control = Control(run_dir, self.rules, warn, is_rank0=ranks.is_rank0)
        undo.callback(self.control.close)
        if options.port is not None and ranks.is_rank0:
            from fp8guard.daemon.process import start

            server = daemon.enter_context(contextlib.closing(start(run_dir, options.port, warn=warn)))
            if server.url is not None:
                self.console.say(f"the run's page is at {server.url}")

    def _keep_state(self) -> None:
        options, ranks, events, warn = self.options, self.ranks, self.events, self.console.warn
        self.engine = Engine(self.rules, self.topology.own_tensors)
        self.fallbacks = LayerPrecisions()
        self.figures = Figures(self.fallbacks)
        self.cursor = DataCursor(keep_boundary=bool(options.checkpoint_every), warn=warn)
        self.store = store = CheckpointStore(
            self.run_dir, options.keep_checkpoints, self.state, self.ledger, ranks, events
        )
        self.trainer = TrainerCheckpoints(self.ledger, store, self.progress, self.mode, ranks, events)
        lasting = LastingCuts(
            lasting_cuts(self.run_dir, ranks), lambda: store.lineage, self.optimization.learning_rate
        )
        self.rate = LearningRate(self.optimization, lasting, self.mode)
        self._undo.callback(self.rate.restore)
        self.guard_state = GuardState(
            self._saved, self.progress, self.cursor, self.fp8, store, ranks.size, warn
        )
        self.memory = MemoryPlan(options, self.topology, events)
        self.snapshots = Snapshots(
            self.state, self.guard_state.save, self.memory, self.trust, options.snapshot_every, self.pace
        )
        self.checkpoints = CheckpointManager(
            options,
            store,
            self.state,
            self.guard_state,
            self.snapshots,
            self.memory,
            self.trust,
            ranks,
            events,
        )
        self._undo.callback(self.checkpoints.close)
        self.recall = Recall(
            self.ledger,
            store,
            self.trainer,
            self.state,
            self.optimization,
            self.fp8,
            self.memory,
            ranks,
            self.guard_state.save,
        )

    def _measure(self) -> None:
        options, undo, model, ranks, fp8 = self.options, self._undo, self.model, self.ranks, self.fp8
        replicas = Replicas(model, self.optimization.parameters, ranks) if ranks.size > 1 else None
        self.gradients = gradients = Gradients(options.clip_grad_norm, replicas)
        self.fp8_checks = undo.enter_context(
            contextlib.closing(Fp8Checks(model, fp8, expect_fp8=options.expect_fp8))
        )
        rank_faults = RankFaults(ranks, self.topology, self.engine, replicas.stage if replicas else 0)
        self.layer_checks.compare_ranks = rank_faults.add_signal
        self.collector = Collector(
            self.progress,
            self.optimization,
            gradients,
            AdamLag(model, self.optimization, gradients),
            fp8,
            self.fp8_checks,
            self.layer_checks,
            Checksums(model, alone=ranks.size == 1),
            self.snapshots,
            self.control,
            self.console.warn,
        )
        self.interval, place = (
            SamplingInterval(options.sample_every, self.pace),
            0.0 if replicas is None else replicas.place,
        )
        self.sampling = Sampling(
            fp8,
            self.engine,
            self.fp8_checks,
            self.layer_checks,
            self.fallbacks,
            self.progress,
            self.interval,
            rank_faults,
            place,
        )
        self.consensus = Consensus(ranks, self.topology, model, gradients, self.rules.signals)
        undo.callback(self.consensus.close)
        self.randomness = undo.enter_context(contextlib.closing(StepRandomness(model)))
        self.swap = WeightSwap(model, self.state, fp8, self.memory, ranks, self.run_dir)
        runner = Runner(model, fp8, ranks, self.optimization, self.memory.fits)
        self.reruns = StepReruns(runner, self.randomness, self.swap, gradients, fp8)

    def _decide(self) -> None:
        options, engine, events, warn = self.options, self.engine, self.events, self.console.warn
        self.level, self.divergences = LossLevel(engine, self.progress), Divergences()
        facts = IncidentFacts(self.ranks, self.topology, self.fallbacks, self.snapshots, self.control)
        checks = self.layer_checks
        self.probe = Probe(
            options.probe_every, self.reruns, facts.fp8_layers, checks.matrices, checks.readings, warn
        )
        self.diagnosis = diagnosis = Diagnosis(
            self.reruns, facts, self.level, self.progress, warn, options.rerun_seconds
        )
        self.trials = Trials(self.mode, self.snapshots, self.recall, self.swap, self.level, diagnosis, events)
        self.restarts = Restarts(
            self.ledger,
            self.store,
            self.recall,
            self.trainer,
            self.snapshots,
            self.trust,
            self.level,
            self.cursor,
            self.progress,
            self.mode,
            events,
        )
        self.restore_check = RestoreCheck(self.level, self.state, self.ranks, events)
        derived = DerivedSignals(
            options, self.fallbacks, self.rate, self.snapshots, self.divergences, self.interval
        )
        self.judge = Judge(
            engine,
            self.consensus,
            self.mode,
            derived,
            facts,
            diagnosis,
            self.level,
            self.fallbacks,
            self.swap,
        )

    def _act(self) -> None:
        progress, ranks, topology, fp8, events = (
            self.progress,
            self.ranks,
            self.topology,
            self.fp8,
            self.events,
        )
        rescale = Rescale(ranks, topology, fp8, self.fallbacks)
        needs = progress, self.mode, topology, fp8, self.engine, rescale, events
        self.bf16, self.recipes = (
            Bf16Fallback(self.fallbacks, *needs),
            RecipeFallback(self.fallbacks.recipes, *needs),
        )
        self.bad_batches = BadBatches()
        self.targets = RollbackTargets(self.snapshots, self.checkpoints, self.recall, self.engine, ranks)
        heads = Heads(self.layer_checks, self.optimization, self.state, ranks)
        self.clip = ClipAttention(heads, self.level, self.mode, progress, events)
        self.lower_rate = LowerRate(
            self.rate,
            lambda: (self.clip.since, (self.fallbacks.last_switch or [None])[0]),
            progress,
            self.run_dir,
            events,
        )
        actions = dict.fromkeys(ACTIONS, Action()) | {
            "alert": Alert(progress),
            "rescale": rescale,
            "bf16": ToBf16(self.bf16, ranks, topology, fp8, self.diagnosis),
            "fp8": Return(self.bf16),
            "recipe": ToRecipe(self.recipes, ranks, fp8, self.diagnosis),
            "restore-recipe": Return(self.recipes),
            "rollback": Rollback(
                self.targets,
                progress,
                self.state,
                self.optimization,
                self.cursor,
                self.bad_batches,
                self.restore_check,
                ranks,
                self.callbacks,
                self.restarts.before_rollback,
            ),
            "lr": self.lower_rate,
            "clip-attention": self.clip,
            "checkpoint": SaveCheckpoint(self.checkpoints, self.trainer),
        }
        self.planner = Planner(
            self.engine, actions, self.mode, self.trials, self.restarts.review, self.console.warn
        )
        self.executor = Executor(actions, progress, topology, events)

    def _loop(self) -> None:
        options, undo, progress, ranks, events = (
            self.options,
            self._undo,
            self.progress,
            self.ranks,
            self.events,
        )
        auditor = Auditor(self.model, self.fp8, ranks, self.reruns.runner, self.console.say)
        audits = undo.enter_context(
            contextlib.closing(LiveAudits(self.model, auditor, self.randomness, events))
        )
        self.commands = Commands(
            self.control,
            progress,
            self.mode,
            self.engine,
            self.consensus,
            self.executor,
            self.fallbacks,
            self.memory,
            self.level,
            self.lower_rate,
            self.clip,
            self.topology,
            events,
            audits,
        )
        steps = StepRecorder(
            self.recorder, self.topology, self.snapshots, self.trust, events, self.figures, self.tracking
        )
        preemption = Preemption(options.sigterm_grace if self.checkpoints.every else 0, self.console.warn)
        undo.callback(preemption.close)
        self.lifecycle = Lifecycle(
            self.run_dir,
            progress,
            self.checkpoints,
            preemption,
            self.cursor,
            steps,
            ranks,
            events,
            self.ledger,
            self.trainer,
            self.restarts,
            self.snapshots,
            self.trust,
            self.executor,
            self._release,
        )
        weakref.finalize(self.lifecycle, preemption.close)  # a dropped guard must not hold up SIGTERM
        self.update = Update(self.optimization, self.gradients, self.rate, self.mode)
        self.unjudged = self._undo.enter_context(
            contextlib.closing(UnjudgedUpdates(self.optimization, self.events))
        )
        self.restore_points = RestorePoints(
            self.progress,
            self.trust,
            self.snapshots,
            self.checkpoints,
            self.cursor,
            self.ranks,
            self.level.loss,
        )
        gate = Gate(self.engine, gate_device(lambda: waiting.device, len(self.fp8.tensors)))
        self.waiting = waiting = Waiting(
            engine=self.engine,
            gate=gate,
            optimization=self.optimization,
            holding=self.update.holding,
            gradients=self.gradients,
            ranks=ranks,
            mode=self.mode,
            events=events,
            always=None if options.judge_late else TURNED_OFF,
        )
        queue = UpdateQueue(
            self.collector, self.consensus, gate, self.update, self.unjudged, self.mode, ranks.size == 1
        )
        self.runner = StepRunner(
            progress=progress,
            collector=self.collector,
            probe=self.probe,
            consensus=self.consensus,
            judge=self.judge,
            planner=self.planner,
            executor=self.executor,
            update=self.update,
            commands=self.commands,
            recorder=steps,
            callbacks=self.callbacks,
        )
        self.late = LateSteps(
            runner=self.runner,
            progress=progress,
            cursor=self.cursor,
            callbacks=self.callbacks,
            waiting=waiting,
            queue=queue,
            restore_points=self.restore_points,
        )
        self.resumer = Resumer(
            self.guard_state,
            self.state,
            self.optimization,
            self.cursor,
            self.snapshots,
            self.checkpoints,
            self.callbacks,
            self.lower_rate,
            self.fp8_checks,
            ranks,
            events,
            self.ledger,
            self.restarts,
            self.level.loss,
            named_run_dir=options.run_dir is not None,
        )
        self._register()

    def _register(self) -> None:
        """Who hears of each step, and whose state is saved."""
        only_attention = bool(self.topology.possible_layers) and not self.topology.layers
        blindness = BlindnessAlerts(
            self.engine, self.events, awaits_attention=self.options.expect_fp8 and only_attention
        )
        self._undo.callback(blindness.report_unseen)
        # The swap comes first, so that the others meet the model's own weights. The level follows the rules'
        # windows, and the trials follow the level. Restore points come late, since they save the rest.
        self.callbacks.add(
            [
                *(self.swap, self.update, self.unjudged, self.collector, self.consensus, self.judge),
                *(blindness, self.restore_check, self.level, self.divergences, self.bad_batches, self.cursor),
                *(self.recipes, self.bf16, self.clip, self.lower_rate, self.sampling, self.randomness),
                *(
                    self.restore_points,
                    self.restarts,
                    self.trials,
                    self.lifecycle,
                    self.waiting,
                    self.planner,
                ),
            ]
        )
        self._saved |= {
            "counts": self.figures,
            "probation": self.bf16,
            "recipes": self.recipes,
            "engine": self.engine,
            "lr": self.rate,
            "lasting_lr": self.rate.lasting,
            "baseline": self.level,
            "divergences": self.divergences,
            "returns": self.targets,
            "attention_clip": self.clip,
            "pace": self.interval,
        }
