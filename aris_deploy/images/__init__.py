"""Image input and output: arrays, PIL images and files."""
