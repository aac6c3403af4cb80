"""The entry point that assembles an upscaler from the lower layers."""
