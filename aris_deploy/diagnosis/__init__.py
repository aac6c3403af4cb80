"""Backend availability and parity checks for `aris doctor`."""
