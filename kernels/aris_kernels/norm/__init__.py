"""Layer normalization, with the residual sum that precedes it."""
