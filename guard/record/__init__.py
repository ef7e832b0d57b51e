"""The run directory: the only link between the trainer and everything that looks at it.

The trainer writes through `Recorder` and listens through `Inbox`. Everything else reads through
`RunReader`. docs/run-directory.md describes the files.
"""

from fp8guard.record.concerns import Concern
from fp8guard.record.directory import FORMAT, is_run
from fp8guard.record.health import Health, LayerHealth
from fp8guard.record.inbox import COMMANDS, Command, Inbox
from fp8guard.record.incidents import Incident
from fp8guard.record.jsonfiles import jsonable
from fp8guard.record.precision import PrecisionSpan
from fp8guard.record.reader import RunReader
from fp8guard.record.recorder import Recorder
from fp8guard.record.series import RunSeries, TensorSeries
from fp8guard.record.steps import StepRecord
from fp8guard.record.store import Limits

__all__ = [
    "COMMANDS",
    "FORMAT",
    "Command",
    "Concern",
    "Health",
    "Inbox",
    "Incident",
    "LayerHealth",
    "Limits",
    "PrecisionSpan",
    "Recorder",
    "RunReader",
    "RunSeries",
    "StepRecord",
    "TensorSeries",
    "is_run",
    "jsonable",
]
