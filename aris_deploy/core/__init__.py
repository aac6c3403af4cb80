"""Geometry, resampling and errors. Nothing here imports torch."""
