"""Decide: from the facts that all ranks share to what the guard will do about them."""
