"""Fixed-scale networks, each split into an encoder and a tail, with the plugin between them."""
