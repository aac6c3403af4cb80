"""Matmuls and 3x3 convolutions, with a bias, an activation and a residual."""
