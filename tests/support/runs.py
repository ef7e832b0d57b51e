"""Synthetic run directories, written by the real Recorder.

build_run(tmp_path / "run")                         # 300 finished steps with three incidents
build_run(path, steps=2000, layers=100, faults={})  # a healthy run

with SyntheticRun(path) as run:                     # a live run, step by step
    run.advance(50)
    run.fault("overflow", layer=2)
"""

import math
import os
import socket
import time

import numpy as np

from fp8guard.record import Recorder

KINDS = ("input", "weight", "grad_output")
LAYER_KINDS = ("attention.qkv", "attention.proj", "mlp.up", "mlp.down")
FAULTS = {60: ("overflow", 2), 140: ("underflow", 5), 220: ("spike", 0)}


def layer_names(count):
    return [f"blocks.{index // 4}.{LAYER_KINDS[index % 4]}" for index in range(count)]


def tensor_names(layers):
    return [(layer, kind, "") for layer in layers for kind in KINDS]


class SyntheticRun:
    """A trainer's worth of plausible numbers.

    `layers` is a count or a list of names. With `started`, steps are dated from that time, `step_seconds`
    apart; without it they are dated now. Other options, such as `limits` or `rank`, go to the Recorder.
    """

    def __init__(
        self,
        path,
        *,
        layers=8,
        first_step=0,
        name=None,
        mode="enforce",
        ranks=1,
        seed=0,
        started=None,
        step_seconds=0.5,
        **options,
    ):
        self.path, self.step, self.mode, self.ranks = path, first_step, mode, ranks
        self.layers = layer_names(layers) if isinstance(layers, int) else list(layers)
        self.tensors = tensor_names(self.layers)
        self.bf16, self.warnings = [], []
        self._rng = np.random.default_rng(seed)
        self._amax = self._rng.lognormal(0, 1, len(self.tensors)).astype(np.float32)
        self._noise = self._rng.uniform(0.6, 1.0, len(self.tensors) + 997).astype(np.float32)
        self._now, self._step_seconds = started, step_seconds
        hosts = [socket.gethostname() if rank < 8 else f"node-{rank // 8}" for rank in range(ranks)]
        info = {
            "name": name,
            "mode": mode,
            "rules": "default",
            "recipe": "DelayedScaling",
            "world_size": ranks,
            "ranks": [
                {"rank": rank, "host": host, "pid": os.getpid(), "gpu_uuid": f"GPU-fake-{rank}"}
                for rank, host in enumerate(hosts)
            ],
        }
        clock = time.time if started is None else lambda: self._now
        options.setdefault("warn", self.warnings.append)
        self.recorder = Recorder(path, info=info, tensors=self.tensors, clock=clock, **options)
        self.recorder.update(mode=mode, layers=self.layers, bf16_layers=[])
        self.recorder.event(first_step, None, None, kind="start", message="guard attached")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, status="finished"):
        self.recorder.event(max(0, self.step - 1), None, None, kind="close", message=status)
        self.recorder.close(status)

    def advance(self, steps=1, **run):
        """Take healthy steps, with these run signals changed, and flush."""
        for index in range(steps):
            self.record(run)
            if index % 32 == 31 and (len(self.tensors) > 300 or index % 4096 == 4095):
                self.recorder.flush()  # a real trainer is never this far ahead of the disk
        self.recorder.flush()

    def record(self, run=None, tensors=None, incident=False):
        """Take one step. `tensors` is {signal: {tensor index: value}}."""
        noise = self._noise[self.step * 31 % 997 :][: len(self.tensors)]
        sampled = np.full(len(self.tensors), np.nan, np.float32)
        first = 3 * (self.step * 4 % max(1, len(self.layers)))
        sampled[first : first + 12] = noise[first : first + 12]
        signals = {
            "amax": self._amax * noise,
            "scale": 448 / self._amax,
            "overflow_ratio": noise.copy(),
            "range_bits": 17 + noise,
            "underflow_fraction": sampled * 0.02,
            "overflow_fraction": sampled * 0,
            "quantization_error": sampled * 0.03,
            "kurtosis": sampled * 5,
        }
        for layer in self.bf16:
            for values in signals.values():
                values[3 * self.layers.index(layer) :][:3] = np.nan
        for signal, changes in (tensors or {}).items():
            for index, value in changes.items():
                signals.setdefault(signal, np.full_like(noise, np.nan))[index] = value
        values = {
            "step": self.step,
            "loss": 2 + 2.5 / math.sqrt(1 + self.step / 40) + self._rng.normal(0, 0.02),
            "grad_norm": self._rng.lognormal(-0.5, 0.1),
            "lr": 3e-4,
            "nonfinite": 0,
            "overflow": float((signals["overflow_ratio"] > 1).any()),
            "large_overflow": float((signals["overflow_ratio"] > 4).any()),
            "step_seconds": self._step_seconds,
            "tokens": 4096,
            "tokens_per_second": 4096 / self._step_seconds,
            "mfu": 0.41,
            "memory_bytes": 2**33,
            "guard_seconds": self._step_seconds / 200,
            "fp8_layers": len(self.layers) - len(self.bf16),
            "bf16_layers": len(self.bf16),
            "snapshot_age": self.step % 10,
            **({"val_loss": 2.05 + 2.5 / math.sqrt(1 + self.step / 40)} if self.step % 50 == 0 else {}),
            **(run or {}),
        }
        ranks = None
        if self.ranks > 1:
            ranks = {
                name: np.full(self.ranks, values[name]) for name in ("loss", "grad_norm", "step_seconds")
            }
            ranks["flagged"] = (np.arange(self.ranks) == self.ranks - 1) & incident
        if self._now is not None:
            self._now += self._step_seconds
        self.recorder.record(self.step, values, signals, incident=incident, ranks=ranks)
        self.step += 1

    def act(self, rule, actions, layers=(), reason="", **fields):
        """Journal a verdict at the coming step."""
        for action in actions:
            message = f"step {self.step}: {rule}: {reason} -> {action}"
            line = {"reason": reason, "message": message, "applied": self.mode == "enforce", "source": "rule"}
            where = {"rank": self.ranks - 1, "host": socket.gethostname()}
            self.recorder.event(self.step, rule, action, layers, **{**line, **where, **fields})

    def fault(self, kind, layer=0):
        """Take one faulty step with its journal lines: "overflow", "underflow", "spike" or "nan"."""
        name = self.layers[layer % len(self.layers)]
        index = 3 * self.layers.index(name)
        if kind == "overflow":
            fields = {"value": 3.1e5, "threshold": 16.0, "tensors": [f"{name}/input"]}
            self.act("overflow", ["skip", "rescale"], [name], "overflow_ratio 3.1e+05 > 16", **fields)
            self.record({}, {"overflow_ratio": {index: 3.1e5}, "amax": {index: 1e6}}, incident=True)
        elif kind == "underflow":
            fields = {"value": 0.93, "threshold": 0.6, "tensors": [f"{name}/input"], "cause": "precision"}
            self.act("underflow", ["bf16"], [name], "underflow_fraction 0.93 > 0.6", **fields)
            self.record({}, {"underflow_fraction": {index: 0.93}}, incident=True)
            if self.mode == "enforce":
                self.bf16.append(name)
                self.recorder.update(bf16_layers=self.bf16)
        elif kind == "spike":
            lost = {"restored_step": max(0, self.step - 12), "steps_lost": 12, "tokens_lost": 12 * 4096}
            fields = {"value": 41.0, "threshold": 8.0, "cause": "weights", **lost}
            self.act("loss-spike", ["rollback"], [], "zscore(loss, 128) 41 > 8", **fields)
            self.record({"loss": 9.5, "grad_norm": 55.0}, incident=True)
        elif kind == "nan":
            self.act(
                "nonfinite", ["skip"], [], "nonfinite 1 > 0", value=1.0, threshold=0.0, cause="transient"
            )
            self.record({"loss": math.nan, "grad_norm": math.inf, "nonfinite": 1}, incident=True)
        else:
            raise ValueError(kind)
        self.recorder.flush()

    def recover(self):
        self.recorder.event(self.step, None, None, kind="recovered", message="healthy again")


def build_run(path, *, steps=300, faults=FAULTS, status="finished", **options):
    """Write a closed run that ended just now, and return its path.

    `faults` is {step: (kind, layer index)}; each is followed by a "recovered" line ten steps later. Other
    options go to SyntheticRun.
    """
    options.setdefault("started", time.time() - steps * options.get("step_seconds", 0.5))
    run = SyntheticRun(path, **options)
    stop = run.step + steps
    recoveries = {step + 10 for step in faults}
    for step in sorted(at for at in {*faults, *recoveries} if run.step <= at < stop):
        run.advance(step - run.step)
        if step in faults:
            run.fault(*faults[step])
        else:
            run.recover()
    run.advance(stop - run.step)
    run.close(status)
    assert not run.warnings, run.warnings
    return path
