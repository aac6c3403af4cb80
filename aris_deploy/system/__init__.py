"""Files, memory and optional packages of the host."""
