"""The audit: measure what low precision costs each layer, and plan which layers should leave it.

`procedure` measures, and needs torch. `plan` holds the result, and does not.
"""

from fp8guard.auditing.findings import Gap, LayerScore
from fp8guard.auditing.plan import Plan

__all__ = ["Gap", "LayerScore", "Plan"]
