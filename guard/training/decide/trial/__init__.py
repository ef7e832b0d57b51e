"""Let a snapshot prove that it is better than the present weights, before a rollback returns to it."""
