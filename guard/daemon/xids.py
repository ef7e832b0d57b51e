"""What an XID code says of the GPU."""

FELL_OFF_THE_BUS = 79
CLASSES = ("application", "other", "fatal")
"""The least serious first."""

# A job's own fault, or the clean-up after one. NVIDIA's Kubernetes device plugin ignores the same codes.
_APPLICATION = frozenset({13, 31, 43, 45, 68, 109})
# Memory errors that were not contained or remapped, NVLink faults, a lost GPU and failed GPU firmware.
_FATAL = frozenset({48, 64, 74, FELL_OFF_THE_BUS, 95, 119, 120, 140})


def class_of(xid: int) -> str:
    return "fatal" if xid in _FATAL else "application" if xid in _APPLICATION else "other"
