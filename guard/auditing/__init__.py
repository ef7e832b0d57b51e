"""The result of an audit: which layers should leave low precision, and the files that apply it."""

from fp8guard.auditing.findings import Gap, LayerScore
from fp8guard.auditing.plan import Plan

__all__ = ["Gap", "LayerScore", "Plan"]
