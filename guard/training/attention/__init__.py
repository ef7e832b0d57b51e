"""Scale the projections of attention heads whose logits have run away."""
