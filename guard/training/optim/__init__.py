"""The user's optimizers, their gradients and their rate."""
