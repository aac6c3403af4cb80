"""Batch upscaling of files and directories, in one process or on a Ray cluster."""
