"""What this machine and this Python can do for an FP8 run, found without loading torch here."""

from fp8guard.doctor.findings import Check, DoctorReport, examine

__all__ = ["Check", "DoctorReport", "examine"]
