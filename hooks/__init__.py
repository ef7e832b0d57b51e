"""Find FP8 layers, read their numerics, and change their scale or precision."""
