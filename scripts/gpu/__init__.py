"""The parts of gpu_check.py. They need only the standard library until a stage starts."""
