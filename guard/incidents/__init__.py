"""What a journal means: incidents, their outcomes and explanations, and the health of a run."""
