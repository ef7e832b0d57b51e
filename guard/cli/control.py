"""The operator's end of the inbox: send one command and wait for the trainer's answer."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fp8guard.errors import GuardError
from fp8guard.incidents.reader import RunReader
from fp8guard.record import directory, inbox
from fp8guard.record.jsonfiles import read_json, write_json
from fp8guard.record.summary import printable


@dataclass(frozen=True)
class Reply:
    outcome: str
    """"applied"; "refused"; "queued", still to be applied; or "unknown", if the trainer died holding it."""
    step: int | None
    message: str


def send(
    reader: RunReader,
    name: str,
    layers: Sequence[str] = (),
    timeout: float = 60.0,
    *,
    steps: int = 0,
    reason: str = "",
    budget: float = inbox.AUDIT_BUDGET,
    to: str = "safer",
) -> Reply:
    """Raises GuardError if no trainer is listening."""
    folder = reader.path / directory.INBOX
    if not reader.alive():
        raise GuardError(
            printable(f"{reader.path} has no live trainer to command. {reader.health(0).message}")
        )
    token = _token(folder)
    if token is None:
        raise GuardError(
            printable(f"the trainer of {reader.path} is not listening yet. Try again in a moment.")
        )
    identity = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"  # sorts in the order sent
    command, answer = folder / f"{identity}{inbox.COMMAND}", folder / f"{identity}{inbox.REPLY}"
    options = {"layers": layers, "steps": steps, "reason": reason, "budget": budget, "to": to}
    write_json(command, {"token": token, "name": name, **options})
    deadline = time.monotonic() + timeout
    try:
        while True:
            listening = _token(folder) == token and reader.alive()
            if not listening:
                time.sleep(2 * inbox.POLL_SECONDS)  # a run that this command stopped is still answering
            if reply := read_json(answer):
                answer.unlink(missing_ok=True)
                outcome = "applied" if reply.get("ok") else "refused"
                return Reply(outcome, reply.get("step"), str(reply.get("message", "")))
            if not listening:
                if _withdraw(command):
                    return Reply("refused", None, "the trainer ended before it read the command")
                return Reply("unknown", None, "the trainer ended without answering; see the journal")
            if time.monotonic() >= deadline:
                return Reply("queued", None, "it will be applied at this trainer process's next step")
            time.sleep(0.05)
    except KeyboardInterrupt:
        _withdraw(command)
        raise


def _token(folder: Path) -> object:
    return (read_json(folder / inbox.LISTENER) or {}).get("token")


def _withdraw(command: Path) -> bool:
    try:
        command.unlink()
    except FileNotFoundError:
        return False
    return True
