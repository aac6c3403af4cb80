"""Training of a plugin, and optionally its backbone, on a directory of images."""
