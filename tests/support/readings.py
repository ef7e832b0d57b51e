"""Read a watch as the guard does."""

import numpy as np

from fp8guard.hooks.transfer import Transfer


class Seen:
    """What a watch has seen since it was last asked."""

    def __init__(self, watch):
        transfer = Transfer()
        watch.collect(transfer)
        transfer.run()
        self.numerics, self.tensors = watch.decode(transfer), watch.tensors
        self.signals = self.numerics.signals

    def __call__(self, signal, kind, layer="model", part=""):
        values = self.signals.get(signal)
        return np.nan if values is None else float(values[self.tensors.index((layer, kind, part))])
