"""Arrays in a saved state. As text they suit JSON and `weights_only`, and take a sixth of a list's memory."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT, COUNT, STEP = np.dtype("<f4"), np.dtype("<i4"), np.dtype("<i8")


class Packer:
    """For one state. Equal arrays become one object, in memory and in a pickle."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def __call__(self, values: NDArray[Any], dtype: np.dtype[Any]) -> str:
        text = base64.b64encode(np.ascontiguousarray(values, dtype).data).decode("ascii")
        return self._texts.setdefault(text, text)


def unpack(packed: str | list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Earlier releases stored lists."""
    return (
        np.frombuffer(base64.b64decode(packed), dtype) if isinstance(packed, str) else np.array(packed, dtype)
    )


def packed_bytes(count: int, *dtypes: np.dtype[Any]) -> int:
    """Of one array of `count` values for each type."""
    return sum(4 * -(-count * dtype.itemsize // 3) for dtype in dtypes)
