"""Read training logs of any trainer as one stream of points.

Each format's module turns a file into rows of named numbers and knows no trainer. `names` says what a name
means, `choice` picks the training loss from all that was found, and `points` joins rows into steps.
"""

from fp8guard.logs.files import refuse_to_overwrite
from fp8guard.logs.log import Log, open_log
from fp8guard.logs.points import Point

__all__ = ["Log", "Point", "open_log", "refuse_to_overwrite"]
