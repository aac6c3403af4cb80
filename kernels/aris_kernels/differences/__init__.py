"""The conv backbone's input: differences between adjacent pixels."""
