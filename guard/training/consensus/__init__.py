"""Agree: from each rank's numbers to facts that all ranks share."""
