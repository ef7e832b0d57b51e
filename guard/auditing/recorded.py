"""Read a live run's audit back from its journal."""

import time

from fp8guard.auditing.plan import Plan
from fp8guard.errors import GuardError
from fp8guard.incidents.reader import RunReader

# The journal and the trainer's answer are written by different threads, so either may come first.
_PATIENCE_SECONDS = 30.0


def recorded_plan(reader: RunReader, step: int | None, budget: float) -> Plan:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for event in reversed(reader.events()):
            if event.get("kind") == "audit" and (event["step"], event["plan"]["budget"]) == (step, budget):
                return Plan.from_dict(event["plan"])
        time.sleep(0.05)
    raise GuardError(f"the audit of step {step} has not reached the journal. Check the run's disk.")
