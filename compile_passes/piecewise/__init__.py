"""Splits a graph into pieces, and runs those under CUDA graphs."""
