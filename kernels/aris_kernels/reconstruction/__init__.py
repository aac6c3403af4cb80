"""From the conv backbone's predicted detail to the output image."""
