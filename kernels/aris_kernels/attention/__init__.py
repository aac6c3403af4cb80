"""Softmax attention between any numbers of queries and keys."""
