"""Checkpoints on disk, in the format of torch.distributed.checkpoint.

That package takes a second to import, so the modules that need it are imported on first use.
"""
