"""The part of fp8guard that runs inside the trainer. Importing it loads torch."""
