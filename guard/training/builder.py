"""Construct the objects of one attached guard. Each is given what it needs, and nothing else."""

import contextlib
import functools
import gc
import os
import time
from pathlib import Path
from typing import Any, TypeVar

import torch

from fp8guard.auditing.live import LiveAudits
from fp8guard.auditing.procedure import Auditor
from fp8guard.errors import GuardError
from fp8guard.hooks.capture import GraphedModules
from fp8guard.hooks.layers import Fp8Layers
from fp8guard.hooks.protocol import AdapterError
from fp8guard.rules import load_rules
from fp8guard.rules.catalog import ACTIONS
from fp8guard.rules.engine import Engine
from fp8guard.rules.evaluator import state_bytes
from fp8guard.rules.ruleset import RuleSet
from fp8guard.trackers.tracking import Tracking
from fp8guard.training.actions.action import Action
from fp8guard.training.actions.alert import Alert
from fp8guard.training.actions.bad_batches import BadBatches
from fp8guard.training.actions.checkpoint import SaveCheckpoint
from fp8guard.training.actions.executor import Executor
from fp8guard.training.actions.learning_rate import LowerRate
from fp8guard.training.actions.planner import Planner
from fp8guard.training.actions.precision import Precision, RestoreRecipe, ToBf16, ToFp8, ToRecipe
from fp8guard.training.actions.rescale import Rescale
from fp8guard.training.actions.rollback import Rollback
from fp8guard.training.actions.rollback_target import RollbackTargets
from fp8guard.training.checkpoint.manager import CheckpointManager
from fp8guard.training.checkpoint.preemption import Preemption
from fp8guard.training.checkpoint.restore_points import RestorePoints
from fp8guard.training.checkpoint.store import CheckpointStore
from fp8guard.training.commands import Commands, warn_of_idle_rules
from fp8guard.training.consensus.reduce import Consensus
from fp8guard.training.console import Console
from fp8guard.training.control import Control
from fp8guard.training.decide.baseline import Baseline
from fp8guard.training.decide.blindness import BlindnessAlerts
from fp8guard.training.decide.diagnosis import Diagnosis
from fp8guard.training.decide.divergences import Divergences
from fp8guard.training.decide.incident import IncidentFacts
from fp8guard.training.decide.judge import Judge
from fp8guard.training.decide.signals import DerivedSignals
from fp8guard.training.decide.trials import Trials
from fp8guard.training.distributed import host_memory
from fp8guard.training.distributed.comm import Ranks
from fp8guard.training.distributed.replicas import Replicas
from fp8guard.training.distributed.topology import Topology
from fp8guard.training.events import EventLog
from fp8guard.training.guard import Guard
from fp8guard.training.guard_state import GuardState, Stateful
from fp8guard.training.lifecycle import Shutdown
from fp8guard.training.measure.adam_rms import AdamLag
from fp8guard.training.measure.checks.checksums import Checksums
from fp8guard.training.measure.checks.layer_checks import LayerChecks
from fp8guard.training.measure.checks.setup import unoptimized_warning
from fp8guard.training.measure.collector import Collector
from fp8guard.training.measure.fp8_signals import Fp8Checks
from fp8guard.training.measure.probe import Probe
from fp8guard.training.measure.sampling import Sampling
from fp8guard.training.measure.sampling_interval import SamplingInterval
from fp8guard.training.mode import Mode
from fp8guard.training.optim.grad_norm import Gradients
from fp8guard.training.optim.learning_rate import LastingCuts, LearningRate
from fp8guard.training.optim.optimizers import Optimization
from fp8guard.training.optim.update import Update
from fp8guard.training.options import OptionError, Options, listed
from fp8guard.training.progress import Progress
from fp8guard.training.recording.figures import Figures
from fp8guard.training.recording.listener import EventListener
from fp8guard.training.recording.run_directory import lasting_cuts, open_recorder
from fp8guard.training.recording.steps import StepRecorder
from fp8guard.training.rerun.runner import Reruns, StepRandomness
from fp8guard.training.rerun.weight_swap import WeightSwap
from fp8guard.training.resume import Resumer
from fp8guard.training.state.data_loader import DataCursor
from fp8guard.training.state.fallbacks import LayerPrecisions
from fp8guard.training.state.memory import MemoryPlan
from fp8guard.training.state.snapshots import Snapshots
from fp8guard.training.state.training_state import TrainingState
from fp8guard.training.state.trust import Trust
from fp8guard.training.step import StepRunner

G = TypeVar("G", bound=Guard)
_SHARED_OPTIONS = (
    *("mode", "clip_grad_norm", "snapshot_every", "probe_every"),
    *("checkpoint_every", "keep_checkpoints", "rerun_seconds"),
)


def build(kind: type[G], model: Any, optimizer: Any, options: Options) -> G:
    """A failure half-way, such as a locked run directory, leaves no hook or patch behind."""
    if not hasattr(torch.nn.utils, "get_total_norm"):
        raise GuardError(f"fp8guard needs torch 2.6 or later, and this is {torch.__version__}.")
    with contextlib.ExitStack() as on_failure:
        undo = on_failure.enter_context(contextlib.ExitStack())
        guard = _construct(kind, model, optimizer, options, undo)
        on_failure.pop_all()
    _collect_once()
    return guard


def _construct(kind: type[G], model: Any, optimizer: Any, options: Options, undo: contextlib.ExitStack) -> G:
    # What each rank does alone.
    ranks = Ranks(options.process_group, listed(model))
    undo.callback(ranks.close)
    console = Console(is_rank0=ranks.is_rank0)
    warn, progress, mode = console.warn, Progress(), Mode(enforcing=options.mode == "enforce")
    with ranks.together("attach"):
        model = _as_module(model)
        graphs = GraphedModules(model, warn, whole=options.cuda_graphs)
        optimization = Optimization(model, optimizer, options, graphs)
        undo.enter_context(optimization.capture_refused())
        fp8 = undo.enter_context(contextlib.closing(_fp8_layers(model, console, graphs)))
        state = TrainingState(model, optimization, fp8, options.state, options.gather_weights)
        layer_checks = LayerChecks(model, optimization, fp8.tensors, warn)
        undo.callback(layer_checks.close)
        rules = load_rules(options.rules)
        state.rule_bytes = state_bytes(rules.rules, len(fp8.tensors), len(layer_checks.plain_tensors))

    # The other ranks, and the run directory.
    settings = {"rules": rules.digest, **{name: getattr(options, name) for name in _SHARED_OPTIONS}}
    proposed = options.run_dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{id(state) % 9973}"
    topology = Topology(ranks, fp8, settings, os.fspath(proposed), state.size(), layer_checks.plain_tensors)
    run_dir = Path(options.run_dir or topology.ranks[0].run_dir).expanduser().absolute()
    daemon = undo.enter_context(contextlib.ExitStack())  # outlives the record, to report the end
    recorder, status = open_recorder(run_dir, options, ranks, topology, warn), "failed"
    if recorder is not None:
        undo.callback(lambda: recorder.close(status))

    def release(final: str) -> None:
        nonlocal status
        status = final
        undo.close()

    tracking, listener = None, None
    if options.trackers and recorder is not None and ranks.is_rank0:
        tracking = Tracking(listed(options.trackers), options.name, recorder, warn)
        daemon.callback(lambda: tracking.close(status))
    if options.on_event is not None and ranks.is_rank0:
        listener = daemon.enter_context(contextlib.closing(EventListener(options.on_event, warn))).send
    events = EventLog(console, recorder if ranks.is_rank0 else None, progress, listener)
    control = undo.enter_context(contextlib.closing(Control(run_dir, rules, warn, is_rank0=ranks.is_rank0)))
    if options.port is not None and ranks.is_rank0:
        from fp8guard.daemon.process import start

        server = daemon.enter_context(contextlib.closing(start(run_dir, options.port, warn=warn)))
        if server.url is not None:
            console.say(f"the run's page is at {server.url}")

    # The guard's own state.
    engine, trust, fallbacks = Engine(rules, topology.own_tensors), Trust(), LayerPrecisions()
    baseline, divergences = Baseline(engine, progress), Divergences()
    cursor = DataCursor(keep_boundary=bool(options.checkpoint_every), warn=warn)
    store = CheckpointStore(run_dir, options.keep_checkpoints, state, ranks, events)
    rate = LearningRate(optimization, LastingCuts(lasting_cuts(run_dir, ranks), lambda: store.lineage), mode)
    undo.callback(rate.restore)
    rescale = Rescale(ranks, topology, fp8, fallbacks)
    precision = Precision(fallbacks, progress, topology, fp8, engine, rescale, events)
    figures, pace = Figures(fallbacks), SamplingInterval(options.sample_every)
    owners: dict[str, Stateful] = {
        "counts": figures,
        "probation": precision,
        "recipes": precision.recipes,
        "engine": engine,
        "lr": rate,
        "lasting_lr": rate.lasting,
        "baseline": baseline,
        "divergences": divergences,
        "pace": pace,
    }
    guard_state = GuardState(owners, progress, cursor, fp8, store, ranks.size, warn)

    # Snapshots and checkpoints.
    memory = MemoryPlan(options, topology, events)
    snapshots = Snapshots(state, guard_state.save, memory, trust, options.snapshot_every)
    checkpoints = CheckpointManager(
        options, store, state, guard_state, snapshots, memory, trust, ranks, events
    )
    undo.callback(checkpoints.close)
    preemption = Preemption(options.sigterm_grace if checkpoints.every else 0, warn)
    undo.callback(preemption.close)

    # Measure and agree.
    replicas = Replicas(model, optimization.parameters, ranks) if ranks.size > 1 else None
    gradients = Gradients(options.clip_grad_norm, replicas)
    checks = Fp8Checks(model, fp8, expect_fp8=options.expect_fp8)
    undo.callback(checks.close)
    adam = AdamLag(model, optimization, gradients)
    checksums = Checksums(model, alone=ranks.size == 1)
    collector = Collector(
        progress,
        optimization,
        gradients,
        adam,
        fp8,
        checks,
        layer_checks,
        checksums,
        snapshots,
        control,
        warn,
    )
    place = 0.0 if replicas is None else replicas.place
    sampling = Sampling(fp8, engine, checks, layer_checks, fallbacks, progress, pace, place)
    consensus = Consensus(ranks, topology, model, optimization, gradients, rules.signals)
    undo.callback(consensus.close)

    # Judge.
    randomness = undo.enter_context(contextlib.closing(StepRandomness(model)))
    reruns = Reruns(randomness, optimization, gradients, state, fp8, ranks, memory)
    facts = IncidentFacts(ranks, topology, fallbacks, snapshots, control)
    diagnosis = Diagnosis(reruns, facts, baseline, progress, warn, options.rerun_seconds)
    swap = WeightSwap(model, state, fp8, memory, ranks)
    trials = Trials(progress, snapshots, store, swap, baseline, diagnosis, divergences, events)
    probe = Probe(reruns, facts, layer_checks.matrices, layer_checks.readings, warn)
    derived = DerivedSignals(options, ranks.size, fallbacks, rate, snapshots, divergences, probe, events)
    blindness = BlindnessAlerts(engine, events)
    judge = Judge(engine, consensus, mode, derived, facts, diagnosis, baseline, fallbacks, trials, blindness)

    # Act.
    bad_batches, targets = BadBatches(), RollbackTargets(snapshots, checkpoints, ranks)
    on_restore = (
        optimization.zero_gradients,
        collector.forget,
        randomness.forget,
        trials.forget,
        divergences.rolled_back,
    )
    lower_rate = LowerRate(rate, progress, run_dir, events)
    rollback = Rollback(
        targets, progress, state, optimization, cursor, bad_batches, engine, baseline, ranks, on_restore
    )
    actions = dict.fromkeys(ACTIONS, Action()) | {
        "alert": Alert(progress),
        "rescale": rescale,
        "bf16": ToBf16(precision, ranks, topology, fp8, diagnosis),
        "fp8": ToFp8(precision),
        "recipe": ToRecipe(precision, ranks, fp8, diagnosis),
        "restore-recipe": RestoreRecipe(precision),
        "rollback": rollback,
        "lr": lower_rate,
        "checkpoint": SaveCheckpoint(checkpoints),
    }
    planner, executor = Planner(actions, engine, mode, precision, warn), Executor(actions, topology, events)
    auditor = Auditor(model, fp8, ranks, console.say)
    audits = LiveAudits(model, auditor, randomness, reruns, optimization, events)
    undo.callback(audits.close)
    commands = Commands(
        control,
        progress,
        mode,
        engine,
        consensus,
        planner,
        executor,
        fallbacks,
        memory,
        baseline,
        lower_rate,
        topology,
        events,
        audit=audits.answer,
    )

    # Record, and the loop itself.
    steps = StepRecorder(recorder, topology, snapshots, trust, events, figures, tracking)
    shutdown = Shutdown(
        run_dir, progress, checkpoints, preemption, cursor, steps, trials, blindness, ranks, events, release
    )
    update = Update(optimization, gradients, rate, mode)
    runner = StepRunner(
        progress=progress,
        mode=mode,
        cursor=cursor,
        control=control,
        collector=collector,
        sampling=sampling,
        consensus=consensus,
        judge=judge,
        baseline=baseline,
        trials=trials,
        randomness=randomness,
        planner=planner,
        executor=executor,
        bad_batches=bad_batches,
        precision=precision,
        update=update,
        commands=commands,
        audits=audits,
        restore_points=RestorePoints(progress, trust, snapshots, checkpoints, cursor, ranks),
        recorder=steps,
        shutdown=shutdown,
    )
    resumer = Resumer(
        guard_state,
        state,
        optimization,
        cursor,
        snapshots,
        checkpoints,
        rollback,
        lower_rate,
        checks,
        ranks,
        events,
        named_run_dir=options.run_dir is not None,
    )
    _introduce(run_dir, options, rules, topology, memory, events)
    if unoptimized := ranks.first_problem(layer_checks.unoptimized):
        events.note("warning", f"warning: {unoptimized_warning(unoptimized)}")
    return kind(
        run_dir=run_dir,
        progress=progress,
        cursor=cursor,
        fallbacks=fallbacks,
        fp8=fp8,
        collector=collector,
        runner=runner,
        update=update,
        optimization=optimization,
        commands=commands,
        trials=trials,
        integrity=state.integrity,
        snapshots=snapshots,
        checkpoints=checkpoints,
        guard_state=guard_state,
        resumer=resumer,
        figures=figures,
        shutdown=shutdown,
        ranks=ranks,
        events=events,
    )


def _as_module(model: Any) -> torch.nn.Module:
    chunks = listed(model)
    if not chunks or not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
        raise OptionError(
            f"The model must be a torch.nn.Module or a list of them, not a {type(model).__name__}."
        )
    whole: torch.nn.Module = chunks[0] if len(chunks) == 1 else torch.nn.ModuleList(chunks)
    return whole


def _fp8_layers(model: torch.nn.Module, console: Console, graphs: GraphedModules) -> Fp8Layers:
    try:
        return Fp8Layers(model, console.warn, graphs)
    except AdapterError as error:
        raise GuardError(str(error)) from error


def _introduce(
    run_dir: Path, options: Options, rules: RuleSet, topology: Topology, memory: MemoryPlan, events: EventLog
) -> None:
    layers, size = topology.layers, topology.ranks[0].snapshot_bytes
    events.publish(layers=layers, bf16_layers=[], recipes={}, mode=options.mode)
    kept = f"up to {memory.slots} snapshots of {host_memory.describe(size)} in host memory"
    events.note(
        "start",
        f"{'guarding' if options.mode == 'enforce' else 'observing'} {len(layers)} FP8 layers with "
        f"{len(rules.rules)} rules; {kept if memory.slots else 'no snapshots'}; run directory {run_dir}",
        snapshot_bytes=size,
        rules_digest=rules.digest,
    )
    memory.report_shortage()
    if options.expect_fp8 and not layers:
        events.alert(
            "no-fp8-layers",
            "the model has no FP8 layer, so only its loss and gradients are watched. Convert it before "
            "attach, or pass expect_fp8=False",
        )
    warn_of_idle_rules(rules, topology, events)


@functools.cache
def _collect_once() -> None:
    """Imports leave a full garbage collection due, and an early snapshot would set it off within a step."""
    if gc.isenabled():
        gc.collect()
