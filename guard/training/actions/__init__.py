"""Act: plan interventions that will have an effect, and carry them out."""
