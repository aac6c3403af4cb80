"""The limit that keeps gray regions gray."""
