"""Converts the global plugin's tokens back to a feature map."""
