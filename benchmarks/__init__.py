"""Measurements for the docs. Run each as `python -m benchmarks.NAME`."""
