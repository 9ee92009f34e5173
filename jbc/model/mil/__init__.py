"""Multiple-instance learning: pool a bag's instances by the mean, top-k or gated attention."""
