"""Casts that have been wrong for long, which no comparison with their own past would show."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fp8guard.hooks.protocol import Array, TensorId

FLUSHED, STUCK = "layer_gradient_flushed", "layer_scale_stuck"
BACKWARD_ERRORS = ("layer_input_gradient_error", "layer_weight_gradient_error")
_MUCH = 0.25
_CASTS_AT_ONE = 8  # the first is by design, and so is the first after a rollback to the start
# A scale is rightly 1 if the history holds the format's maximum itself. The amax is then seldom far below it.
_FAR_BELOW = 1 / 16
# With this much range below the amax, a sample that is mostly lost has missed the elements that matter.
_ENOUGH_BITS = 12


class CastCheck:
    """It takes no samples, and reads the FP8 layers' own signals."""

    def __init__(self, tensors: Sequence[TensorId]) -> None:
        self._is_gradient = np.array([kind == "grad_output" for _, kind, _ in tensors], bool)
        index = {name: at for at, name in enumerate(tensors)}
        self._weight_of = {
            at: index.get((layer, "weight", part), at)
            for (layer, kind, part), at in index.items()
            if kind == "grad_output"
        }
        self._casts_at_one: Array | None = None

    def weights_of(self, tensors: Iterable[int]) -> list[int]:
        """These tensors, with the weight of its product in place of each output's gradient."""
        return [self._weight_of.get(tensor, tensor) for tensor in tensors]

    def decode(self, signals: dict[str, Array], run: Mapping[str, float]) -> None:
        if "underflow_fraction" in signals:
            # Zeros alone do no harm: most of a softmax's gradient is lost, and none of it matters.
            lost = np.minimum(signals["underflow_fraction"], signals["quantization_error"])
            # A delayed scale is 1 on its first cast, which loses most gradients.
            judged = self._is_gradient & (signals.get("scale", 0) != 1)
            if "range_bits" in signals:
                judged &= ~(signals["range_bits"] > _ENOUGH_BITS)
            signals[FLUSHED] = np.where(judged, lost, np.float32(np.nan))
            self._claim_products(signals)
        if "scale" in signals and "overflow_ratio" in signals:
            self._follow_scales(signals, frozen=bool(run.get("scales_frozen")))

    def _claim_products(self, signals: dict[str, Array]) -> None:
        """A backward product that is wrong by no more than the cast's zeros explain is the same finding."""
        flushed, lost = signals[FLUSHED], signals["underflow_fraction"]
        for gradient in (lost > _MUCH).nonzero()[0].tolist():
            if np.isnan(flushed[gradient]) or signals["format_bits"][gradient] != 8:
                continue
            weight, zeros = self._weight_of[gradient], lost[gradient]
            for errors in (signals[name] for name in BACKWARD_ERRORS if name in signals):
                if _MUCH < errors[weight] <= np.sqrt(zeros):
                    flushed[gradient] = max(flushed[gradient], min(zeros, errors[weight]))
                    errors[weight] = np.nan

    def _follow_scales(self, signals: dict[str, Array], *, frozen: bool) -> None:
        """An update that does not run at all has an alert of its own."""
        scale, ratio = signals["scale"], signals["overflow_ratio"]
        at_one = scale == 1
        if frozen or (self._casts_at_one is None and not at_one.any()):
            self._casts_at_one = None
            return
        counts = np.zeros_like(scale) if self._casts_at_one is None else self._casts_at_one
        counts += at_one & (ratio < _FAR_BELOW)
        counts[~at_one & ~np.isnan(scale)] = 0  # an idle expert keeps its count
        self._casts_at_one = counts if counts.any() else None
        if (stuck := at_one & (counts >= _CASTS_AT_ONE)).any():
            signals[STUCK] = np.where(stuck, counts, np.float32(np.nan))
