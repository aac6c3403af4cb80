"""One package per model family. `models.registry` lists them."""
