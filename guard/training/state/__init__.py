"""The training state, and its copies in host memory."""
