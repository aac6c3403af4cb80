"""The window attention of HAT and SwinIR."""
