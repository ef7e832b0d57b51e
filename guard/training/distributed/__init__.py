"""The ranks, and the guard's channel between them."""
