"""The channel attention of HAT's convolution branch."""
