"""Planning and executing a model on an image. Only `backends` imports torch."""
