"""Decoding and encoding video with PyAV, which is imported on first use."""
