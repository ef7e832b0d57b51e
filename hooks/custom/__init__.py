"""FP8 layers that the user has written, with casts that the guard cannot see."""
