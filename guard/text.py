"""The encoding of a file that a person or a program has saved."""

import math

import charset_normalizer

# In order of preference. The library ranks prose, and takes UTF-8 with one `±` for Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def encoding_of(data: bytes) -> str | None:
    """None if `data` is no text."""
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)
