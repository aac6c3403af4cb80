"""The local plugin's attention of each query to its 2x2 nearest features."""
