"""Compare checksums between the ranks that give the same key."""

import numpy as np

from fp8guard.training.consensus.signal_row import Column


class Peers:
    """Keys seldom change, so who is compared with whom is kept from step to step. NaN is no key."""

    def __init__(self) -> None:
        self._keys = b""
        self._earlier = self._later = np.empty(0, np.intp)

    def differing(self, keys: Column, checksums: Column) -> set[int] | None:
        """The keys whose checksums are not all equal, or None if no key is given twice."""
        keys, checksums = keys.ravel(), checksums.ravel()
        if (now := keys.tobytes()) != self._keys:
            order = np.argsort(keys, kind="stable")
            alike = keys[order[1:]] == keys[order[:-1]]
            self._keys, self._earlier, self._later = now, order[:-1][alike], order[1:][alike]
        if not len(self._later):
            return None
        differ = checksums[self._earlier] != checksums[self._later]
        return set(map(int, keys[self._later[differ]].tolist()))
