"""Image metadata: its representation, and its correction for a resized image."""
