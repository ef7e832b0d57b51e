"""What travels back to the trainer: operator commands and GPU readings, as files in `inbox/`.

A command carries the token of the process it was meant for, so no later process obeys it. Whoever deletes
its file owns it: the trainer to apply it, or the sender to withdraw it.
"""

import contextlib
import math
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fp8guard.record import directory
from fp8guard.record.jsonfiles import Json, number, read_json, write_json
from fp8guard.rules import catalog

COMMANDS = tuple(catalog.COMMANDS)
LISTENER = "listener.json"
COMMAND, REPLY, READINGS = ".command", ".reply", ".gpu"
AUDIT_BUDGET = 0.15
FRESH_SECONDS = 15.0
POLL_SECONDS = 0.1
_SLOW_POLL_SECONDS = 1.0
_KEEP_SECONDS = 3600.0
_CLOSE_SECONDS = 5.0


@dataclass(frozen=True)
class Command:
    id: str
    name: str
    layers: tuple[str, ...] = ()  # patterns; none means the whole model
    steps: int = 0  # these two are for `expect-change`
    reason: str = ""
    budget: float = AUDIT_BUDGET
    to: str = "safer"  # for `recipe`


def worst_readings(readings: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Combine `gpu_*` signals of several GPUs or nodes: the lowest utilization, the highest of the rest."""
    combined: dict[str, float] = {}
    for signals in readings:
        for name, value in signals.items():
            pick = min if name == "gpu_utilization" else max
            combined[name] = pick(value, combined.get(name, value))
    return combined


class Inbox:
    """Polls the inbox on a thread of its own. No method touches the disk, and only `close` waits."""

    def __init__(self, run_dir: str | os.PathLike[str], warn: Callable[[str], None]) -> None:
        self._folder = Path(run_dir).absolute() / directory.INBOX
        self._warn, self._warned, self._announced = warn, False, False
        self._token, self._pid = uuid.uuid4().hex, os.getpid()
        self._commands: deque[Command] = deque()
        self._replies: deque[tuple[str, Json]] = deque()
        self._readings: tuple[float, dict[str, float]] = (0.0, {})  # with when they go stale
        self._closing = threading.Event()
        self._attempt(self._announce)
        self._thread = threading.Thread(target=self._work, name="fp8guard-inbox", daemon=True)
        self._thread.start()

    def take(self) -> list[Command]:
        """The commands that have arrived, oldest first. Each is returned once."""
        return [self._commands.popleft() for _ in range(len(self._commands))]

    def acknowledge(self, command: Command, step: int | None, ok: bool, message: str) -> None:
        self._replies.append((command.id, {"step": step, "ok": ok, "message": message}))

    def readings(self) -> dict[str, float]:
        """The `gpu_*` signals, worst over all nodes. Stale ones are left out."""
        expiry, signals = self._readings
        return dict(signals) if time.time() < expiry else {}

    def close(self) -> None:
        if self._closing.is_set() or os.getpid() != self._pid:
            return
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _work(self) -> None:
        due = 0.0
        while not self._closing.wait(POLL_SECONDS):
            self._attempt(self._reply)
            self._attempt(self._collect)
            if time.monotonic() >= due:
                due = time.monotonic() + _SLOW_POLL_SECONDS
                self._attempt(self._stay_announced)
                self._attempt(self._read_gpus)
        self._attempt(self._collect)
        for command in self.take():
            self.acknowledge(command, None, False, "the run ended before its next step")
        self._attempt(self._reply)
        self._attempt(self._sign_off)

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except (FileNotFoundError, NotADirectoryError):
            return  # the directory was deleted, which the recorder reports and mends
        except Exception as error:
            if not self._warned:
                self._warned = True
                with contextlib.suppress(Exception):
                    self._warn(f"cannot use {self._folder}: {error}. `fp8guard ctl` may not reach this run.")

    def _listening(self) -> bool:
        return (read_json(self._folder / LISTENER) or {}).get("token") == self._token

    def _announce(self) -> None:
        self._folder.mkdir(exist_ok=True)
        write_json(self._folder / LISTENER, {"token": self._token})
        self._announced = True

    def _stay_announced(self) -> None:
        # Another token means that this job's directory was moved, and a new job has the path.
        if not self._announced or read_json(self._folder / LISTENER) is None:
            self._announce()

    def _sign_off(self) -> None:
        if self._listening():
            (self._folder / LISTENER).unlink()

    def _collect(self) -> None:
        names = sorted(name for name in os.listdir(self._folder) if name.endswith(COMMAND))
        for name in names if names and self._listening() else ():
            path = self._folder / name
            fields = read_json(path) or {}
            try:
                path.unlink()
            except FileNotFoundError:
                continue  # withdrawn
            layers = fields.get("layers", [])
            command = Command(name.removesuffix(COMMAND), str(fields.get("name")))
            if fields.get("token") != self._token:
                self.acknowledge(command, None, False, "it was meant for an earlier process of this run")
            elif command.name not in COMMANDS or not isinstance(layers, list):
                self.acknowledge(command, None, False, f"this trainer knows only {', '.join(COMMANDS)}")
            else:
                steps = fields["steps"] if type(fields.get("steps")) is int else 0
                options = tuple(map(str, layers)), max(steps, 0), str(fields.get("reason", ""))
                budget = min(1.0, max(0.0, number(fields.get("budget"), AUDIT_BUDGET)))
                to = str(fields.get("to", command.to))
                self._commands.append(Command(command.id, command.name, *options, budget=budget, to=to))

    def _reply(self) -> None:
        while self._replies:
            name, reply = self._replies.popleft()
            write_json(self._folder / f"{name}{REPLY}", reply)

    def _read_gpus(self) -> None:
        now, expiry, nodes = time.time(), math.inf, []
        for path in self._folder.iterdir():
            if path.suffix == READINGS:
                node = read_json(path) or {}
                taken, signals = number(node.get("time")), node.get("signals")
                if abs(now - taken) < FRESH_SECONDS and isinstance(signals, dict):
                    expiry = min(expiry, taken + FRESH_SECONDS)
                    values = {name: number(value) for name, value in signals.items()}
                    nodes.append(
                        {k: v for k, v in values.items() if k.startswith("gpu_") and math.isfinite(v)}
                    )
            elif path.suffix == REPLY:
                with contextlib.suppress(FileNotFoundError):
                    if now - path.stat().st_mtime > _KEEP_SECONDS:  # its sender did not wait
                        path.unlink()
        self._readings = (expiry, worst_readings(nodes))
