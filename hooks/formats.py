"""Low-precision number formats, and their rounding in numpy."""

from dataclasses import dataclass

import numpy as np

from fp8guard.hooks.protocol import Array


@dataclass(frozen=True)
class Format:
    name: str
    largest: float
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    bits: int = 8

    @property
    def smallest(self) -> float:
        """The smallest positive value, a subnormal."""
        return float(2.0 ** (self.min_exponent - self.mantissa_bits))

    def spacing(self, magnitudes: Array) -> Array:
        """The gap between the two values of the format that enclose each of these."""
        binade = (magnitudes.view(np.int32) & 0x7F800000).view(np.float32)  # the power of two below each
        gaps: Array = np.maximum(binade * 2.0**-self.mantissa_bits, self.smallest)
        return gaps

    def round(self, magnitudes: Array) -> Array:
        """Round non-negative values to nearest even, saturating as the GPU's casts do."""
        clipped = np.minimum(magnitudes, self.largest)
        spacing = self.spacing(clipped)
        rounded: Array = np.rint(clipped / spacing) * spacing
        return rounded


E4M3 = Format("e4m3", 448.0, 3, -6)
E5M2 = Format("e5m2", 57344.0, 2, -14)
# AMD's MI300 has no negative zero and no Inf, and an exponent bias that is greater by one.
E4M3_FNUZ = Format("e4m3fnuz", 240.0, 3, -7)
E5M2_FNUZ = Format("e5m2fnuz", 57344.0, 2, -15)
E2M1 = Format("e2m1", 6.0, 1, 0, bits=4)
