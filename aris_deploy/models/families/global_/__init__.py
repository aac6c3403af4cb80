"""A backbone with the global plugin, as in the paper: fixed tiles at listed scales."""
