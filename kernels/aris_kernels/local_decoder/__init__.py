"""The whole local plugin: projections, local attention and the feed-forward layer."""
