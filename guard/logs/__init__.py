"""Read training logs of any trainer as one stream of points.

Each format's module turns a file into rows of named numbers and knows no trainer. `names` says what a name
means, `choice` picks the training loss from all that was found, and `points` joins rows into steps.

Which loss is read:

1. The plainest frequent name wins: `loss` before `lm_loss`, and both before a smoothed or averaged one.
   Auxiliary losses such as `z_loss` are read only on request. Validation losses alone are an error.
2. Estimates on evaluation lines and end-of-run summaries are not points. Neither is a last line that was cut
   off, or a table row whose loss is no number.
3. Ranks that print the same step give one point: the first loss printed, or a non-finite one.
4. Scripts that follow one another in a console log are all read, even if their wording differs.
5. A counter that starts again with each epoch is one run, and its steps are added up. A counter with
   fractions is ignored.

Each of these gives a note, with a count and the first place:

- A counter that returns to a step which every rank has printed, or to an earlier run's start, is a restart.
  Unlabelled ranks whose whole outputs follow one another cannot be told from that.
- Rows that are late, reversed or shuffled are sorted by step.
- A JSON loss that is `null` from some step to the end, for at least two steps and longer than any earlier
  gap, is NaN. Other empty or unreadable losses are left out, as is the string "nan" in a series of numbers.
- A malformed row or an unclosed quote costs that row, and at most the one that it ran into. A TensorBoard
  event that fails its checksum is left out.
- Under a progress bar that rounds its counter, each new loss is a point, with a step within the rounding.
"""

from fp8guard.logs.files import refuse_to_overwrite
from fp8guard.logs.log import Log, open_log
from fp8guard.logs.points import Point

__all__ = ["Log", "Point", "open_log", "refuse_to_overwrite"]
