"""The adapter for NVIDIA Transformer Engine. Imported only once the user has imported that."""
