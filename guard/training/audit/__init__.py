"""Measure what low precision costs a model, layer by layer. `fp8guard.auditing` holds the result."""

from fp8guard.training.audit.standalone import audit_model

__all__ = ["audit_model"]
