"""The adapter for torchao's FP8, MXFP8 and NVFP4 training, and for torchtitan's layers on top of it."""
