"""LIIF's decoder after its feature projection: an MLP on four neighbors, and their blend."""
