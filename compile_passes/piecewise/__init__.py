"""Splits a graph into pieces, and runs those under CUDA graphs.

A *piece* is a subgraph between two calls that must not be captured. It is compiled on its own.
"""
