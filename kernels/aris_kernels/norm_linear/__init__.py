"""LayerNorm and the projection that follows it."""
