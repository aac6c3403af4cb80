"""The backends that execute networks. `base` defines the interface, and imports no torch."""
