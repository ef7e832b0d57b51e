"""The adapter for torchao's float8 training."""
