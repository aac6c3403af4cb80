"""The released model's Fourier positional encoding of a square grid."""
